"""Chooses the ROCm toolkit and the GPU architectures of a target."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from opkiln._base.errors import BuildError, DeclarationError, UnavailableError
from opkiln._base.log import warn_once
from opkiln._cache import digest
from opkiln._gpu.rocm import devices, places
from opkiln._spec.architectures import codes_of, gpu_codes
from opkiln._spec.request import Request

if TYPE_CHECKING:
    from opkiln._gpu.protocols import GpuFramework, Toolkit

_CUDA_HEADERS = os.path.join(os.path.dirname(__file__), "include")
_DEFAULT_CODES = ("gfx90a", "gfx942")


class RocmSelection:
    def __init__(self, request: Request, framework: GpuFramework) -> None:
        if obstacle := _obstacle(request, framework):
            raise UnavailableError(
                f"extension {request.name!r} is to be built for AMD's GPUs, but {obstacle}"
            )
        self._request = request
        self.command, self.home = places.find_toolkit()
        version, of_torch = places.version_of(self.home or ""), places.of_torch()
        if (
            self.home
            and of_torch
            and version.partition(".")[0] != of_torch.major
            and not request.audience.wheel
        ):
            self.command = self.command._replace(
                obstacle=f"{self.home} is of ROCm {version}, but torch is built for ROCm {of_torch.major}. "
                f"Set ROCM_PATH to a {of_torch.major}.x toolkit."
            )
        self.chosen_by_flags = any(flag.startswith("--offload-arch") for flag in request.cudaflags)
        self.listed: tuple[str, ...] = ()
        if not self.chosen_by_flags:
            self.listed = codes_of("rocm", request.cuda_archs) or _listed_in_environment()

    def native_identity(self) -> list[str]:
        headers = [digest.of_file(f"{_CUDA_HEADERS}/{name}")[0] for name in sorted(os.listdir(_CUDA_HEADERS))]
        is_native = "--offload-arch=native" in self._request.cudaflags
        return ["ROCm", digest.of_value(headers), *(devices.visible() if is_native else ())]

    def revisions(self) -> list[str]:
        return []

    def wanted_gpus(self) -> list[object]:
        return [*self.listed] or [*sorted(set(devices.visible()))]

    def require_architectures(self) -> None:
        from opkiln._toolchain.compiler import run_probe

        flags = [f"--offload-arch={code}" for code in self.listed]
        argv = [
            *self.command.require(),
            "-###",
            "-x",
            "hip",
            "-nogpuinc",
            "-nogpulib",
            *flags,
            "-c",
            os.devnull,
        ]
        try:
            run_probe(argv, "/", os.environ)
        except BuildError as error:
            raise UnavailableError(
                f"extension {self._request.name!r}: {str(error).splitlines()[0]}. "
                "Correct the list of architectures, or use a later ROCm."
            ) from None

    def toolkit(
        self, host: str, paths: Sequence[str], environment: Mapping[str, str], has_device_code: bool
    ) -> Toolkit:
        from opkiln._gpu.rocm.toolkit import RocmToolkit

        self.require_architectures()
        codes = self._codes_to_build() if has_device_code and not self.chosen_by_flags else ()
        return RocmToolkit(self._request, self.command, str(self.home), _CUDA_HEADERS, codes)

    def _codes_to_build(self) -> Sequence[str]:
        is_for_wheel = self._request.audience.wheel
        if codes := self.listed or (() if is_for_wheel else sorted(set(devices.visible()))):
            return codes
        warn_once(
            f"{self._request.name} {'is going into a wheel' if is_for_wheel else 'sees no GPU'} and lists no "
            f"architectures of AMD's, so it is built for {', '.join(_DEFAULT_CODES)}. "
            f"Set {places.ARCHS_VARIABLE} to the ones you need."
        )
        return _DEFAULT_CODES


def _obstacle(request: Request, framework: GpuFramework) -> str | None:
    if request.cmake:
        return "opkiln does not drive CMake for those. List its 'sources', or build it yourself and give 'library'."
    if request.audience.wheel:
        return (
            None
            if framework.name in places.FRAMEWORKS
            else "only a portable, ctypes or JAX one can be prebuilt."
        )
    if framework.name in ("torch", "jax", "paddle") and framework.gpu_vendor != "rocm":
        return f"this {framework.name} is not for ROCm. Install torch or JAX for ROCm, or set cuda='off'."
    return None


def _listed_in_environment() -> tuple[str, ...]:
    try:
        return codes_of("rocm", gpu_codes([os.environ.get(places.ARCHS_VARIABLE, "")]))
    except ValueError as error:
        raise DeclarationError(f"{places.ARCHS_VARIABLE} has {error}") from None
