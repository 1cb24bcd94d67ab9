"""GPUs. `protocols.py` says what a vendor supplies: `cuda` is NVIDIA's package, and `rocm` is AMD's."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opkiln._formats import CudaRecord, vendor_in
from opkiln._spec.request import HIP, Request

if TYPE_CHECKING:
    from opkiln._gpu.protocols import GpuFramework, Vendor

VENDORS = {"cuda": "NVIDIA", "rocm": "AMD"}


def vendor(name: str) -> Vendor:
    found: Vendor = importlib.import_module(f"{__name__}.{name}")
    return found


def vendor_of(built: CudaRecord) -> Vendor:
    return vendor(vendor_in(built))


def choose_vendor(
    request: Request, framework: GpuFramework, gpu_sources: Sequence[str], may_emulate: bool
) -> str:
    """Returns whose GPUs a request is built for here. docs/cuda.md lists the rules in this order."""
    if request.audience.vendor:
        return request.audience.vendor
    if _is_only_hip(gpu_sources):
        return "rocm"
    if may_emulate or framework.gpu_vendor:
        return "cuda" if may_emulate else str(framework.gpu_vendor)
    from opkiln._gpu.rocm import devices, places

    if places.of_torch():
        return "rocm"
    if len(declared := _declared(request)) == 1:
        return declared.pop()
    has_amd = (devices.visible() and places.runtime()) or (
        os.environ.get(places.ARCHS_VARIABLE) and not os.environ.get(framework.cuda_archs_variable)
    )
    return "rocm" if has_amd and not vendor("cuda").visible_gpus() else "cuda"


def vendors_of_a_wheel(request: Request, sources: Sequence[str]) -> list[str]:
    """Returns each vendor for which a wheel gets a library of an extension with GPU code."""
    from opkiln._gpu.rocm import places

    declared, gpu_sources = _declared(request), [path for path in sources if request.language(path) == "cuda"]
    has_hip = any(path.endswith(HIP) for path in gpu_sources)
    is_listed = os.environ.get(places.ARCHS_VARIABLE) and request.framework in places.FRAMEWORKS
    wanted = {
        "cuda": declared != {"rocm"} and not _is_only_hip(gpu_sources),
        "rocm": has_hip or "rocm" in declared or (is_listed and not request.cmake),
    }
    return [name for name in VENDORS if wanted[name]]


def sources_for(name: str, sources: Sequence[str]) -> list[str]:
    """Returns a vendor's sources. For AMD, a .hip file takes the place of a .cu file of its name."""
    hip = [path for path in sources if path.endswith(HIP)]
    left_out = {f"{path.removesuffix(HIP)}.cu" for path in hip} if name == "rocm" else set(hip)
    return [path for path in sources if path not in left_out]


def _is_only_hip(gpu_sources: Sequence[str]) -> bool:
    return bool(gpu_sources) and all(path.endswith(HIP) for path in gpu_sources)


def _declared(request: Request) -> set[str]:
    from opkiln._spec.architectures import codes_of

    return {name for name in VENDORS if codes_of(name, request.cuda_archs)}
