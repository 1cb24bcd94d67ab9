"""Spells clang's commands for the HIP of one build. `_gpu/protocols.py` describes the methods."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from opkiln._base.errors import UnavailableError
from opkiln._cache import digest
from opkiln._gpu.protocols import StepRunner
from opkiln._gpu.rocm import places
from opkiln._spec.request import HIP, Request
from opkiln._toolchain.commands import Command
from opkiln._toolchain.compiler import Compiler
from opkiln._toolchain.flags import as_system, split_options

# One declaration serves both vendors, so 'cudaflags' may have the options of NVIDIA's compiler.
_TRANSLATED = {
    # Not -ffast-math, which unlike this option assumes that there is no infinity.
    "use_fast_math": (
        "-fgpu-approx-transcendentals",
        "-fgpu-flush-denormals-to-zero",
        "-fno-hip-fp32-correctly-rounded-divide-sqrt",
    ),
    "lineinfo": ("-gline-tables-only",),
    "generate-line-info": ("-gline-tables-only",),
    "G": ("-g",),
    **dict.fromkeys(("expt-relaxed-constexpr", "expt-extended-lambda", "extended-lambda"), ()),
    **dict.fromkeys(
        ("allow-unsupported-compiler", "extra-device-vectorization", "Wno-deprecated-gpu-targets"), ()
    ),
}
_WITH_A_VALUE = re.compile(
    r"--?(Xcompiler|compiler-options|std|fmad|ftz|rdc|relocatable-device-code|X(ptxas|cudafe|fatbin|nvlink)|"
    r"ptxas-options|gencode|generate-code|arch|code|gpu-architecture|maxrregcount|threads|t|diag-suppress|ccbin|"
    r"prec-div|prec-sqrt)(?:=(?P<value>.*))?"
)
_SWITCHES = {("fmad", "false"): "-ffp-contract=off", ("ftz", "true"): "-fgpu-flush-denormals-to-zero"}


class RocmToolkit:
    language = "hip"
    needs_steps = False
    unlinked_libraries: Mapping[str, str] = {}

    def __init__(
        self, request: Request, command: Command, home: str, cuda_headers: str, codes: Sequence[str]
    ) -> None:
        self._request, self._command, self._home, self._codes = request, command, home, codes
        self._cuda_headers, self._bitcode = cuda_headers, str(places.bitcode_of(home))
        self.version = places.version_of(home)
        # Named again, the system's own folder would hide the C++ library's headers.
        self.include_dirs: Sequence[str] = [cuda_headers, *([f"{home}/include"] * (home != "/usr"))]
        self.library_dirs: Sequence[str] = [f"{home}/lib"]
        self.system_dirs: Sequence[str] = [home, self._bitcode]

    def generated_headers(self, defines: Sequence[str]) -> dict[str, str]:
        return {}

    def default_flags(self, defaults: Sequence[str], includes: Sequence[str]) -> list[str]:
        return [*defaults, *includes]

    def own_flags(
        self, defines: Sequence[str], includes: Sequence[str], host: Sequence[str], generated: str | None
    ) -> list[str]:
        return [
            f"--rocm-path={self._home}",
            f"--hip-version={self.version}",  # clang would seek a file that not every package has
            f"--rocm-device-lib-path={self._bitcode}",
            *self.source_flags([*defines, *includes, *as_system(self.include_dirs)], host),
            *(f"--offload-arch={code}" for code in self._codes),
            *self._for_clang(self._request.cudaflags),
        ]

    def source_flags(self, includes: Sequence[str], host: Sequence[str]) -> list[str]:
        return [*includes, *(word for flag in host for word in _for_host(flag))]

    def compiler(
        self, cxx: Compiler, flags: Sequence[str], may_replace_cxx: bool, probe: Callable[[Command], Compiler]
    ) -> Compiler:
        clang = probe(self._command)
        if clang.family != "clang":
            raise UnavailableError(f"{clang.argv[0]} is not clang, so it cannot compile HIP. Correct HIPCXX.")
        folders = [value for option, value in split_options(flags, ("-I", "-isystem")) if option]
        libraries = [f"{self._bitcode}/{name}.bc" for name in ("ocml", "ockl")]
        return clang._replace(
            version=f"{clang.version} for ROCm {self.version}",
            tools=clang.tools | {path: path for path in libraries if os.path.isfile(path)},
            include_dirs=(*map(self._request.path, folders), *cxx.include_dirs, *clang.include_dirs),
            cpu=cxx.cpu,
        )

    def flags_of_source(self, compiler: Compiler, source: str) -> list[str]:
        """Like NVIDIA's compiler, this includes the runtime's header unasked in a .cu file."""
        implied = [] if source.endswith(HIP) else ["-include", f"{self._cuda_headers}/cuda_source.h"]
        return [*implied, f"-cuid={digest.of_value([self._request.name, source])}"]

    def compile_in_steps(self, steps: StepRunner, argv: Sequence[str], source: str, name: str) -> None:
        return None

    def architecture_count(self, flags: Sequence[str]) -> int:
        return 1  # clang takes them in turn

    def own_threads(self, compiler: Compiler, flags: Sequence[str]) -> int:
        return 1

    def thread_flags(self, threads: int) -> list[str]:
        return []

    def device_link(self, compiler: Compiler, new_folder: Callable[[], str]) -> None:
        return None

    def runtime_flags(self, framework_flags: Sequence[str] | None) -> list[str]:
        return ["-lamdhip64"]

    def editor_flags(self, flags: Sequence[str]) -> list[str]:
        return ["-x", "hip", "--offload-host-only", "-include", f"{self._cuda_headers}/cuda_source.h", *flags]

    def _for_clang(self, flags: Sequence[str]) -> Iterator[str]:
        remaining = iter(flags)
        for flag in remaining:
            if not (match := _WITH_A_VALUE.fullmatch(flag)):
                self._require_whole_program(flag in ("-dc", "--device-c", "-fgpu-rdc", "-dlto"))
                yield from _TRANSLATED.get(flag.lstrip("-"), [flag]) if flag.startswith("-") else [flag]
                continue
            name, value = match[1], match["value"] or next(remaining, "")
            self._require_whole_program(name in ("rdc", "relocatable-device-code") and value == "true")
            if name in ("Xcompiler", "compiler-options"):
                yield from (word for part in re.split("[, ]+", value) for word in _for_host(part))
            elif name == "std":
                yield f"-std={value}"
            elif (name, value) in _SWITCHES:
                yield _SWITCHES[name, value]

    def _require_whole_program(self, is_relocatable: bool) -> None:
        if is_relocatable:
            raise UnavailableError(
                f"extension {self._request.name!r} asks for relocatable device code, which opkiln does not build "
                "for AMD's GPUs. Put the device functions in headers, and take that flag out."
            )


def _for_host(flag: str) -> list[str]:
    return ["-Xarch_host", flag] if flag.startswith(("-m", "-fsanitize", "-fopenmp")) else [flag]
