"""Whether a wheel's tags admit this Python and this machine."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Sequence

from opkiln import _platform
from opkiln._audit.findings import Finding
from opkiln._formats import version_numbers

_OLD_NAMES = {
    "manylinux1": "manylinux_2_5",
    "manylinux2010": "manylinux_2_12",
    "manylinux2014": "manylinux_2_17",
}


def objections(wheel: str, tags: Sequence[str]) -> list[Finding]:
    """Returns why each of a wheel's tags, such as "py2.py3-none-any", does not fit; nothing if any one fits."""
    findings = []
    for tag in tags:
        pythons, abis, platforms = (part.split(".") for part in tag.lower().split("-"))
        if not any(map(_is_this_platform, platforms)):
            here = f"Linux on {_platform.machine()}" + (
                f" with glibc {_platform.glibc()}" if _platform.glibc() else ""
            )
            findings.append(Finding("platform", tag, wheel, detail=here))
        elif not any(itertools.starmap(_is_this_python, itertools.product(pythons, abis))):
            findings.append(Finding("python", tag, wheel, detail=_platform.python_abi()))
        else:
            return []
    return findings


def _is_this_python(python: str, abi: str) -> bool:
    major, minor = sys.version_info[:2]
    own, so_far = f"cp{major}{minor}", [f"{major}{earlier}" for earlier in range(minor + 1)]
    if abi == "none":
        return python in (own, f"py{major}", *(f"py{version}" for version in so_far))
    if abi == ("abi3t" if "t" in sys.abiflags else "abi3"):
        return python in (f"cp{version}" for version in so_far)
    return python == own and abi in (own + sys.abiflags, own + sys.abiflags.replace("d", ""))


def _is_this_platform(platform: str) -> bool:
    if platform == "any":
        return True
    system, glibc = platform.removesuffix(f"_{_platform.machine()}"), _platform.glibc()
    if needed := re.fullmatch(r"manylinux_(\d{1,4})_(\d{1,4})", _OLD_NAMES.get(system, system)):
        return tuple(map(int, needed.groups())) <= version_numbers(glibc or "0")
    return system == "linux" or bool(re.fullmatch(r"musllinux_\d+_\d+", system) and not glibc)
