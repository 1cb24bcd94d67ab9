"""The names of GPU architectures and CPU levels."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

_V2 = ("sse3", "ssse3", "sse4_1", "sse4_2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V8_2 = ("crc32", "atomics", "qrdmx")
_SVE = (*_V8_2, "fp16_vector_arithmetic", "sve")
# The value of -march: the machine, and the features that it takes.
CPU_LEVELS = {
    "x86-64": ("x86_64", ()),
    "x86-64-v2": ("x86_64", _V2),
    "x86-64-v3": ("x86_64", _V3),
    "x86-64-v4": ("x86_64", (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")),
    "armv8-a": ("aarch64", ()),
    "armv8.2-a": ("aarch64", _V8_2),
    "armv8.2-a+sve": ("aarch64", _SVE),
    "armv9-a": ("aarch64", (*_SVE, "sve2")),
}
_AMD_CODE = r"gfx[1-9]\d?\d[\da-f](:(xnack|sramecc)[+-])*"
_GPU_NAMES = {
    "kepler+tesla": "3.7",
    "kepler": "3.5+PTX",
    "maxwell+tegra": "5.3",
    "maxwell": "5.0 5.2+PTX",
    "pascal": "6.0 6.1+PTX",
    "volta+tegra": "7.2",
    "volta": "7.0+PTX",
    "turing": "7.5+PTX",
    "ampere+tegra": "8.7",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell+tegra": "11.0",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "rubin": "10.7+PTX",
}


def gpu_codes(texts: Iterable[str], names: Mapping[str, str] = {}) -> tuple[str, ...]:
    """Returns `sm_90` for machine code and `compute_90` for PTX, then AMD's. Empty stands for the visible GPUs."""
    codes, of_amd = [], set()
    for word in re.findall(r"[^\s,;]+", " ".join(texts)):
        for item in {**_GPU_NAMES, **names}.get(word.lower().removesuffix("+ptx"), word).split():
            match = re.fullmatch(r"(?:(sm|compute)_?)?([1-9]\d?)\.?(\d)([af]?)(\+ptx)?", item.lower())
            if match:
                number = "".join(match.group(2, 3, 4))
                codes += [f"{match[1] or 'sm'}_{number}", *([f"compute_{number}"] if match[5] else [])]
            elif re.fullmatch(_AMD_CODE, item.lower()):
                of_amd.add(item.lower())
            elif item.lower() != "native":
                raise ValueError(
                    f"{word!r}, which is no GPU architecture. Write 8.0, sm_90a, 10.0f, 9.0+PTX, Hopper or gfx942."
                )
    return (*sorted(set(codes), key=lambda code: (split_code(code)[1:], code)), *sorted(of_amd))


def codes_of(vendor: str, codes: Iterable[str]) -> tuple[str, ...]:
    return tuple(code for code in codes if code.startswith("gfx") == (vendor == "rocm"))


def split_code(code: str) -> tuple[bool, tuple[int, int], str]:
    """Splits a code such as sm_90a into whether it is PTX, its compute capability, and its suffix."""
    kind, _, rest = code.partition("_")
    digits = rest.rstrip("af")
    return kind == "compute", divmod(int(digits), 10), rest[len(digits) :]
