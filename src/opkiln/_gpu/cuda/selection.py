"""Chooses the CUDA toolkit and the GPU architectures of a target."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from opkiln._base.errors import DeclarationError, UnavailableError
from opkiln._base.log import warn_once
from opkiln._gpu.cuda import arguments, devices
from opkiln._gpu.cuda.places import chosen_clang, find_toolkit, mismatch_message
from opkiln._spec.architectures import codes_of, gpu_codes, split_code
from opkiln._spec.request import Request

if TYPE_CHECKING:
    from opkiln._gpu.cuda.toolkit import CudaToolkit
    from opkiln._gpu.protocols import GpuFramework

# Between them these run on every GPU from Turing on but Jetson Thor; the last also as PTX, for GPUs to come.
_DEFAULT_CODES = ("sm_75", "sm_80", "sm_90", "sm_100", "sm_120")
_FIRST_MAJOR_WITH = {"": 0, "a": 9, "f": 10}
_CHOOSES_ARCHITECTURE = re.compile(r"--?(gencode|generate-code|arch|gpu-architecture)(=|$)")


class CudaSelection:
    def __init__(self, request: Request, framework: GpuFramework) -> None:
        # An operator that links to none of the framework's CUDA parts can be built for a wheel without them.
        if (lack := framework.lacks_cuda()) and (framework.links_cuda or not request.audience.wheel):
            raise UnavailableError(f"extension {request.name!r} needs CUDA, but {lack}")
        self._request, self._framework = request, framework
        self.command, self.home = find_toolkit(
            framework.name, framework.cuda_version, request.style.gpu_compiler
        )
        self._clang = None if request.cmake or request.style.gpu_compiler else chosen_clang()
        self.chosen_by_flags = any(map(_CHOOSES_ARCHITECTURE.match, request.cudaflags))
        self.listed: tuple[str, ...] = ()
        if not self.chosen_by_flags:
            self.listed = codes_of("cuda", request.cuda_archs) or codes_of(
                "cuda", _listed_in_environment(framework)
            )

    def native_identity(self) -> list[str]:
        """Returns what `-arch=native` stands for here."""
        is_native = self.chosen_by_flags and any(flag.endswith("native") for flag in self._request.cudaflags)
        return [f"sm_{major}{minor}" for major, minor in devices.visible()] if is_native else []

    def revisions(self) -> list[str]:
        flags = self._request.cudaflags
        left_out = set(flags) - {*arguments.for_nvcc_or_its_host(flags)}
        applies = {
            "host's -O beside the device's": any(
                flag.lstrip("-").startswith(("O", "std")) for flag in left_out
            ),
            "host from NVCC_CCBIN": os.environ.get("NVCC_CCBIN"),
            f"compiled by {self._clang and (self._clang.program, self._clang.arguments)}": self._clang,
        }
        return [name for name, does in applies.items() if does]

    def wanted_gpus(self) -> list[object]:
        return [*self.listed] or [*sorted(set(devices.visible()))]

    def require_architectures(self) -> None:
        from opkiln._gpu.cuda.nvcc import offer_of

        if self.listed:
            self.codes_to_build(*offer_of(self.command, "/", os.environ))

    def toolkit(
        self, host: str, paths: Sequence[str], environment: Mapping[str, str], has_device_code: bool
    ) -> CudaToolkit:
        from opkiln._gpu.cuda import nvcc
        from opkiln._gpu.cuda.toolkit import CudaToolkit

        arguments.require_plain_paths(paths)
        found = nvcc.probe_installation(self.command, host, self._request.root, environment)
        name, wanted = self._framework.name, self._framework.cuda_version
        if wanted and wanted.partition(".")[0] != found.version.partition(".")[0]:
            raise UnavailableError(mismatch_message(str(self.command.program), found.version, name, wanted))
        codes = self.codes_to_build(found.architectures, found.version) if has_device_code else ()
        return CudaToolkit(self._request, self.command, found, codes, self._clang)

    def codes_to_build(self, offered: Collection[int], version: str) -> tuple[str, ...]:
        """Returns the codes to build, such as sm_90. `offered` are the architectures that nvcc has, such as 90."""
        name = self._request.name
        if self.chosen_by_flags:
            return ()
        # A wheel is for other machines, whatever GPU this one has.
        visible = (
            ()
            if self._request.audience.wheel
            else sorted({major * 10 + minor for major, minor in devices.visible()})
        )
        if not self.listed and not visible:
            machine_code = [code for code in _DEFAULT_CODES if int(code[3:]) in offered]
            codes = (*machine_code, machine_code[-1].replace("sm", "compute"))
            reason = "is going into a wheel" if self._request.audience.wheel else "sees no GPU"
            warn_once(
                f"{name} {reason} and lists no architectures, so it is built for {', '.join(codes)}. "
                "Set TORCH_CUDA_ARCH_LIST to the ones you need to build faster."
            )
            return codes
        codes = self.listed or tuple(_code_for(number, offered) for number in visible)
        if (
            not self.listed and not self._request.style.opkiln_defaults
        ):  # torch's builder adds this, for GPUs to come
            codes += (codes[-1].replace("sm", "compute"),)
        for code in codes:
            _, (major, minor), suffix = split_code(code)
            if major * 10 + minor not in offered or major < _FIRST_MAJOR_WITH[suffix]:
                remedy = "Correct the list of architectures, or use" if self.listed else "For this GPU, use"
                raise UnavailableError(
                    f"extension {name!r}: nvcc {version} cannot build for {code}. It offers "
                    f"{' '.join(f'{n // 10}.{n % 10}' for n in sorted(offered))}, with 'a' from 9.0 and 'f' "
                    f"from 10.0. {remedy} another CUDA toolkit."
                )
        return tuple(dict.fromkeys(codes))


def _code_for(number: int, offered: Collection[int]) -> str:
    """Returns a GPU's code: if nvcc does not know it, machine code of an earlier minor version, or earlier PTX."""
    nearest = max((other for other in offered if other <= number), default=number)
    return f"sm_{nearest}" if nearest // 10 == number // 10 else f"compute_{nearest}"


def _listed_in_environment(framework: GpuFramework) -> tuple[str, ...]:
    own = framework.cuda_archs_variable
    variable = own if os.environ.get(own) else "TORCH_CUDA_ARCH_LIST"
    text = os.environ.get(variable, "")
    try:
        return gpu_codes(
            [text], framework.gpu_names() if re.search("[A-Za-z]{3}", text.replace("PTX", "")) else {}
        )
    except ValueError as error:
        raise DeclarationError(f"{variable} has {error}") from None
