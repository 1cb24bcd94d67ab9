"""NVIDIA's GPUs: this package is the `Vendor` of `_gpu/protocols.py`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from opkiln._formats import CudaRecord
from opkiln._gpu.cuda import devices, places
from opkiln._gpu.cuda.fatbin import codes_in
from opkiln._gpu.cuda.fitness import CudaGpus
from opkiln._gpu.cuda.selection import CudaSelection as select

__all__ = ["codes_in", "remedy", "report", "runtime_library", "select", "shared_runtime", "visible_gpus"]

_OF_CUDA = r"""(^|[ '"]|-l)(cuda(rt|_\w+)?|cu(blas|dnn|fft|rand|solver|sparse)\w*|nvrtc)(\.h['":]|:|$)"""
_NOT_RELOCATABLE = r"Unresolved extern function|requires separate compilation mode|only be configured on"


def visible_gpus() -> CudaGpus:
    return CudaGpus(devices.visible(), devices.driver())


def shared_runtime() -> None:
    """NVIDIA's runtimes share their streams through the driver, so a library may have its own."""


def runtime_library(name: str, built: CudaRecord) -> str | None:
    return places.find_library(name, (built["toolkit"] or "13").partition(".")[0])


def remedy(message: str, has_toolkit: bool) -> str | None:
    if re.search(_NOT_RELOCATABLE, message):
        return "Device code that calls into another file, or launches a kernel, needs '-rdc=true' in 'cudaflags'."
    if not has_toolkit and re.search(_OF_CUDA, message):
        return 'That is a part of the CUDA toolkit, which a build with no .cu source gets only with cuda="required".'
    return None


def report() -> Iterator[tuple[str, str, str]]:
    for place in places.places():
        if defect := place.defect():
            yield place.source, "problem", defect
        elif place.nvcc:
            yield place.source, "ok", f"{place.version() or 'unknown version'} at {place.nvcc}"
        else:
            yield place.source, "problem" if place.explicit else "absent", f"no nvcc ({place.sought})"
    gpus = ", ".join(f"sm_{major}{minor}" for major, minor in devices.visible())
    driver = "; the driver supports CUDA {}.{}".format(*version) if (version := devices.driver()) else ""
    yield "GPUs", "ok" if gpus else "absent", gpus + driver or "none visible"
