"""AMD's GPUs: this package is the `Vendor` of `_gpu/protocols.py`.

Every GPU extension imports it to learn whether it applies, so it loads the rest only when that is needed.
"""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from opkiln._formats import CudaRecord
from opkiln._gpu.rocm import devices, places
from opkiln._spec.request import Request

if TYPE_CHECKING:
    from opkiln._gpu.protocols import GpuFramework, Selection

_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
_BUNDLES_INDEX_BYTES = 4096
_ONLY_NVIDIAS = (
    r"'(cu[bdfrst]|nv|mma|thrust|cooperative_groups)\S*' file not found|invalid (in|out)put constraint|"
    r"no matching function for call to '(atomic|__[a-z])|invalid instruction|"
    r"(undeclared identifier|unknown type name) '(cuda|__[a-z]|nv)"
)


def select(request: Request, framework: GpuFramework) -> Selection:
    from opkiln._gpu.rocm.selection import RocmSelection

    return RocmSelection(request, framework)


def visible_gpus() -> devices.RocmGpus:
    runtime = places.runtime()
    return devices.RocmGpus(devices.visible(), runtime.major if runtime else None)


def codes_in(path: str) -> list[str]:
    codes: set[str] = set()
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.find(_BUNDLE)
        while start >= 0:
            codes.update(_targets_in(data[start : start + _BUNDLES_INDEX_BYTES]))
            start = data.find(_BUNDLE, start + 1)
    return sorted(codes)


def _targets_in(index: bytes) -> Iterator[str]:
    """Each entry is an offset, a size, its name's length, and that name."""
    at = len(_BUNDLE) + 8
    for _ in range(min(int.from_bytes(index[at - 8 : at], "little"), len(index))):
        length = int.from_bytes(index[at + 16 : at + 24], "little")
        if target := index[at + 24 : at + 24 + length].partition(b"amdgcn-amd-amdhsa--")[2]:
            yield target.decode(errors="replace")
        at += 24 + length


def shared_runtime() -> str | None:
    """A stream of one HIP runtime means nothing to another."""
    runtime = places.of_torch()
    return runtime.path if runtime else None


def runtime_library(name: str, built: CudaRecord) -> str | None:
    return next(filter(os.path.isfile, (f"{home}/lib/{name}" for _, home in places.homes())), None)


def remedy(message: str, has_toolkit: bool) -> str | None:
    if re.search(_ONLY_NVIDIAS, message):
        return (
            "This is a build for AMD's GPUs. Put what only NVIDIA's have under `#ifndef __HIP__`, "
            "or list a .hip file of the same name, which then takes this one's place."
        )
    return None


def report() -> Iterator[tuple[str, str, str]]:
    command, home = places.find_toolkit()
    found = f"{places.version_of(home or '')} at {home}, with {command.program}"
    yield "toolkit", "absent" if command.obstacle else "ok", command.obstacle or found
    gpus = ", ".join(devices.visible())
    yield "GPUs", "ok" if gpus else "absent", gpus or "none visible"
