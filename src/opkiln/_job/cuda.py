"""The CUDA side of a job: its toolkit and its GPU architectures. Nothing here starts a process."""

from __future__ import annotations

import os
import re
from collections.abc import Collection

from opkiln._errors import DeclarationError, UnavailableError
from opkiln._frameworks.base import Framework
from opkiln._host import gpu
from opkiln._log import warn_once
from opkiln._spec.request import Request
from opkiln._spec.targets import gpu_codes, split_code
from opkiln._toolchain.toolkit import find_toolkit

# Between them these run on every GPU from Turing on but Jetson Thor; the last also as PTX, for GPUs to come.
_DEFAULT_CODES = ("sm_75", "sm_80", "sm_90", "sm_100", "sm_120")
_FIRST_MAJOR_WITH = {"": 0, "a": 9, "f": 10}
_CHOOSES_ARCHITECTURE = re.compile(r"--?(gencode|generate-code|arch|gpu-architecture)(=|$)")


class Cuda:
    def __init__(self, request: Request, framework: Framework) -> None:
        # An operator that links to none of the framework's CUDA parts can be built for a wheel without them.
        if (lack := framework.lacks_cuda()) and (framework.links_cuda or not request.for_wheel):
            raise UnavailableError(f"extension {request.name!r} needs CUDA, but {lack}")
        self._request = request
        self.command, self.home = find_toolkit(framework.name, framework.cuda_version, request.nvcc)
        self.chosen_by_flags = any(map(_CHOOSES_ARCHITECTURE.match, request.cudaflags))
        self.listed = () if self.chosen_by_flags else request.cuda_archs or _listed_in_environment(framework)
        """The architectures that were asked for. Empty if any will do that serve the visible GPUs."""

    def native_identity(self) -> list[str]:
        """What `-arch=native` stands for here."""
        is_native = self.chosen_by_flags and any(flag.endswith("native") for flag in self._request.cudaflags)
        return [f"sm_{major}{minor}" for major, minor in gpu.visible()] if is_native else []

    def audience(self) -> list[object]:
        """Equal on two machines that would build for the same GPUs."""
        return [*self.listed] or [*sorted(set(gpu.visible()))]

    def codes_to_build(self, offered: Collection[int], version: str) -> tuple[str, ...]:
        """`offered` are the architectures that nvcc has, such as 90."""
        name = self._request.name
        if self.chosen_by_flags:
            return ()
        # A wheel is for other machines, whatever GPU this one has.
        visible = (
            () if self._request.for_wheel else sorted({major * 10 + minor for major, minor in gpu.visible()})
        )
        if not self.listed and not visible:
            machine_code = [code for code in _DEFAULT_CODES if int(code[3:]) in offered]
            codes = (*machine_code, machine_code[-1].replace("sm", "compute"))
            reason = "is going into a wheel" if self._request.for_wheel else "sees no GPU"
            warn_once(
                f"{name} {reason} and lists no architectures, so it is built for {', '.join(codes)}. "
                "Set TORCH_CUDA_ARCH_LIST to the ones you need to build faster."
            )
            return codes
        codes = self.listed or tuple(_code_for(number, offered) for number in visible)
        if not self.listed and not self._request.tuned:  # torch's builder adds this, for GPUs to come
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
    """A GPU that nvcc does not know runs the machine code of an earlier minor version, or else earlier PTX."""
    nearest = max((other for other in offered if other <= number), default=number)
    return f"sm_{nearest}" if nearest // 10 == number // 10 else f"compute_{nearest}"


def _listed_in_environment(framework: Framework) -> tuple[str, ...]:
    own = framework.cuda_archs_variable
    variable = own if os.environ.get(own) else Framework.cuda_archs_variable
    text = os.environ.get(variable, "")
    try:
        return gpu_codes(
            [text], framework.gpu_names() if re.search("[A-Za-z]{3}", text.replace("PTX", "")) else {}
        )
    except ValueError as error:
        raise DeclarationError(f"{variable} has {error}") from None
