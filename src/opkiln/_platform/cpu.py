"""Which instructions this CPU runs, and which a compiler was allowed to use."""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
from collections.abc import Collection

from opkiln._platform import IS_LINUX, machine
from opkiln._spec.architectures import CPU_LEVELS

_EAX, _EBX, _ECX, _EDX = range(4)
# Feature: glibc's index of the CPUID leaf, register, bit. The compiler's macro is __FEATURE__.
_X86 = {
    "sse3": (0, _ECX, 0), "pclmul": (0, _ECX, 1), "ssse3": (0, _ECX, 9), "fma": (0, _ECX, 12),
    "sse4_1": (0, _ECX, 19), "sse4_2": (0, _ECX, 20), "movbe": (0, _ECX, 22), "popcnt": (0, _ECX, 23),
    "aes": (0, _ECX, 25), "avx": (0, _ECX, 28), "f16c": (0, _ECX, 29),
    "bmi": (1, _EBX, 3), "avx2": (1, _EBX, 5), "bmi2": (1, _EBX, 8), "avx512f": (1, _EBX, 16),
    "avx512dq": (1, _EBX, 17), "adx": (1, _EBX, 19), "avx512ifma": (1, _EBX, 21),
    "avx512cd": (1, _EBX, 28), "sha": (1, _EBX, 29), "avx512bw": (1, _EBX, 30), "avx512vl": (1, _EBX, 31),
    "avx512vbmi": (1, _ECX, 1), "avx512vbmi2": (1, _ECX, 6), "gfni": (1, _ECX, 8), "vaes": (1, _ECX, 9),
    "vpclmulqdq": (1, _ECX, 10), "avx512vnni": (1, _ECX, 11), "avx512bitalg": (1, _ECX, 12),
    "avx512vpopcntdq": (1, _ECX, 14), "amx_bf16": (1, _EDX, 22), "avx512fp16": (1, _EDX, 23),
    "amx_tile": (1, _EDX, 24), "amx_int8": (1, _EDX, 25),
    "lzcnt": (2, _ECX, 5), "sse4a": (2, _ECX, 6), "xop": (2, _ECX, 11), "fma4": (2, _ECX, 16),
    "avxvnni": (6, _EAX, 4), "avx512bf16": (6, _EAX, 5),
}  # fmt: skip
_CPUINFO_SPELLING = {"pni": "sse3", "pclmulqdq": "pclmul", "bmi1": "bmi", "sha_ni": "sha", "abm": "lzcnt"}
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# Feature: auxiliary vector entry, bit. The compiler's macro is __ARM_FEATURE_FEATURE.
_ARM = {
    "aes": (_AT_HWCAP, 3), "sha2": (_AT_HWCAP, 6), "crc32": (_AT_HWCAP, 7), "atomics": (_AT_HWCAP, 8),
    "fp16_vector_arithmetic": (_AT_HWCAP, 10), "qrdmx": (_AT_HWCAP, 12), "complex": (_AT_HWCAP, 14),
    "rcpc": (_AT_HWCAP, 15), "sha3": (_AT_HWCAP, 17), "dotprod": (_AT_HWCAP, 20), "sve": (_AT_HWCAP, 22),
    "fp16_fml": (_AT_HWCAP, 23), "sve2": (_AT_HWCAP2, 1), "matmul_int8": (_AT_HWCAP2, 13),
    "bf16_vector_arithmetic": (_AT_HWCAP2, 14),
}  # fmt: skip
# Windows tells only of SSE4.2, AVX2 and AVX512F, each by its number here. A CPU with one has its whole level.
_WINDOWS_LEVELS = {38: "x86-64-v2", 40: "x86-64-v3", 41: "x86-64-v4"}
_BEYOND_APPLES_FIRST = {"sve", "sve2", "matmul_int8", "bf16_vector_arithmetic"}


def features_in(macros: Collection[str]) -> list[str]:
    """Returns the features that code may use when the compiler predefines these macros."""
    if "__aarch64__" in macros:
        return [name for name in _ARM if f"__ARM_FEATURE_{name.upper()}" in macros]
    return [name for name in _X86 if f"__{name.upper()}__" in macros]


@functools.cache
def features() -> frozenset[str]:
    """Returns this CPU's features. The C library is asked first: in an emulator, /proc/cpuinfo is the host's."""
    if sys.platform == "win32":
        has = ctypes.WinDLL("kernel32").IsProcessorFeaturePresent
        return frozenset(
            f for code, level in _WINDOWS_LEVELS.items() if has(code) for f in CPU_LEVELS[level][1]
        )
    if not IS_LINUX:
        return frozenset(_ARM.keys() - _BEYOND_APPLES_FIRST)
    libc = ctypes.CDLL(None)
    if machine() == "aarch64":
        libc.getauxval.restype = ctypes.c_ulong
        return frozenset(name for name, (entry, bit) in _ARM.items() if libc.getauxval(entry) >> bit & 1)
    try:
        leaf = libc["__x86_get_cpuid_feature_leaf"]
    except AttributeError:  # before glibc 2.33
        listed = _cpuinfo().get("flags", "").split()
        spelled = {_CPUINFO_SPELLING.get(flag, flag).replace("_", "") for flag in listed}
        return frozenset(name for name in _X86 if name.replace("_", "") in spelled)
    leaf.restype = ctypes.POINTER(ctypes.c_uint)
    # The second four words hold the features that the operating system has enabled too.
    return frozenset(name for name, (index, word, bit) in _X86.items() if leaf(index)[4 + word] >> bit & 1)


def identity() -> list[str]:
    """Returns the CPU model and features that `-march=native` stands for here."""
    described = _cpuinfo() if IS_LINUX else {}
    keys = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
    return [described.get(key, "") for key in keys] + sorted(features())


@functools.cache
def _cpuinfo() -> dict[str, str]:
    with open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
        first_processor = itertools.takewhile(str.strip, file)
        pairs = (line.partition(":") for line in first_processor)
        return {key.strip(): value.strip() for key, _, value in pairs}
