"""Spells nvcc's commands for one build. `_gpu/protocols.py` describes the methods."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence

from opkiln._base.errors import UnavailableError
from opkiln._base.log import warn_once
from opkiln._cache import digest
from opkiln._formats import version_numbers
from opkiln._gpu.cuda import arguments, nvcc
from opkiln._gpu.protocols import StepRunner
from opkiln._platform import find_program
from opkiln._spec.architectures import split_code
from opkiln._spec.request import Request
from opkiln._toolchain import launchers
from opkiln._toolchain.commands import Command
from opkiln._toolchain.compiler import Compiler
from opkiln._toolchain.flags import as_system, split_options

_DEVICE_LTO = ("-dlto", "--dlink-time-opt")
_RELOCATABLE_DEVICE_CODE = re.compile(r"(^| )(-dc|--device-c|(-rdc|--relocatable-device-code)[= ]true)( |$)")
_MAJORS_WITH_KNOWN_STEPS = (12, 13)
_CUDA_DEFINES = "opkiln_defines.h"


class CudaToolkit:
    language = "cu"

    def __init__(
        self,
        request: Request,
        command: Command,
        installed: nvcc.Installation,
        codes: Sequence[str],
        clang: Command | None,
    ) -> None:
        self._request, self._command, self._installed, self._codes = request, command, installed, codes
        self._clang, self.needs_steps = clang, bool(clang)
        self.version = installed.version
        self.include_dirs: Sequence[str] = [*installed.include_dirs, *installed.wheel_include_dirs]
        self.library_dirs: Sequence[str] = installed.library_dirs
        self.unlinked_libraries: Mapping[str, str] = installed.wheel_libraries
        self.system_dirs: Sequence[str] = [
            installed.home,
            *map(os.path.dirname, self.unlinked_libraries.values()),
        ]

    def generated_headers(self, defines: Sequence[str]) -> dict[str, str]:
        pairs = (flag.removeprefix("-D").partition("=") for flag in defines)
        text = "".join(f"#define {name} {value if has_value else 1}\n" for name, has_value, value in pairs)
        return {} if all(map(_survives_nvcc, defines)) else {_CUDA_DEFINES: text}

    def default_flags(self, defaults: Sequence[str], includes: Sequence[str]) -> list[str]:
        """Returns the defaults and includes. nvcc refuses a second -O or -std, so a default gives way."""
        own = [flag.lstrip("-") for flag in arguments.for_nvcc_or_its_host(self._request.cudaflags)]
        given = tuple(mark for mark in ("-O", "-std") if any(flag.startswith(mark[1:]) for flag in own))
        return [
            *(flag for flag in defaults if not flag.startswith(given)),
            *arguments.with_paths_kept(includes),
        ]

    def own_flags(
        self, defines: Sequence[str], includes: Sequence[str], host: Sequence[str], generated: str | None
    ) -> list[str]:
        if self.generated_headers(defines):
            defines = ["-include", f"{generated}/{_CUDA_DEFINES}"]
        architectures = arguments.architecture_flags(self._codes)
        if self._optimizes_at_link():
            architectures = [flag.replace("code=sm_", "code=lto_") for flag in architectures]
        return [
            *self.source_flags([*defines, *includes], host),
            *architectures,
            *(flag for flag in self._request.cudaflags if flag not in _DEVICE_LTO or not architectures),
            *arguments.with_paths_kept(as_system(self._installed.wheel_include_dirs)),
        ]

    def source_flags(self, includes: Sequence[str], host: Sequence[str]) -> list[str]:
        return [*arguments.with_paths_kept(includes), *arguments.for_host(host)]

    def compiler(
        self, cxx: Compiler, flags: Sequence[str], may_replace_cxx: bool, probe: Callable[[Command], Compiler]
    ) -> Compiler:
        """Returns nvcc with its host: the one that is chosen for it, else the C++ compiler or an older one."""
        host, words = cxx, [*self._command.arguments, *flags]
        if self._clang:
            return self._with_clang(probe(self._clang), cxx, flags)
        name = arguments.host_in(words) or os.environ.get("NVCC_CCBIN")
        if not name and (name := nvcc.older_host(cxx, self._installed, words, may_replace_cxx)):
            warn_once(
                f"{cxx.version} is too new for nvcc {self.version}, so .cu files are compiled with {name}"
            )
        if name:
            path = find_program(f"{name}/gcc" if os.path.isdir(name) else name)
            host = probe(Command("NVCC_CCBIN", (), name, path, ()))
            drivers = {
                os.path.abspath(found) if "/" in name or found != path else f"<PATH>/{name}": found
                for found in host.drivers.values()
            }
            host = host._replace(drivers=drivers, include_dirs=(*cxx.include_dirs, *host.include_dirs))
        return nvcc.as_compiler(self._command, self._installed, host, flags, self._request.root)

    def _with_clang(self, clang: Compiler, cxx: Compiler, flags: Sequence[str]) -> Compiler:
        if arguments.host_in(flags) or self._is_relocatable():
            raise UnavailableError(
                "CUDACXX names clang, with which opkiln takes neither -ccbin nor relocatable device code. "
                "Unset CUDACXX, or take that out of 'cudaflags'."
            )
        drivers = {path: path for path in clang.drivers.values()}
        host = clang._replace(drivers=drivers, include_dirs=(*cxx.include_dirs, *clang.include_dirs))
        compiler = nvcc.as_compiler(self._command, self._installed, host, flags, self._request.root)
        return compiler._replace(version=f"{clang.version} for CUDA {self.version}")

    def compile_in_steps(
        self, steps: StepRunner, argv: Sequence[str], source: str, name: str
    ) -> Sequence[str] | None:
        from opkiln._gpu.cuda.clang import compile_with_clang
        from opkiln._gpu.cuda.recipe import read_recipe
        from opkiln._gpu.cuda.steps import compile_with_nvcc

        listing = steps.attempt(
            [*argv, "--dryrun", "-x", "cu", "-c", source, "-o", f"{steps.folder()}/unit.o"], []
        )
        is_known = not listing.status and version_numbers(self.version)[0] in _MAJORS_WITH_KNOWN_STEPS
        recipe = (
            read_recipe(listing.output, [*argv, *arguments.injected_flags().split()]) if is_known else None
        )
        if not recipe and self._clang and not listing.status:
            raise UnavailableError(
                f"CUDACXX names clang, but with these flags nvcc {self.version} would compile {source} in a way "
                "that opkiln cannot hand to clang. Unset CUDACXX, or take out flags such as -dlto and --keep."
            )
        if not recipe:
            return None
        steps.variables = recipe.variables
        name = f"{self._request.name} {name}"
        if self._clang:
            # conda keeps the headers, and links to all else that clang seeks, in a folder for each machine.
            homes = [self._installed.home, *map(os.path.dirname, self._installed.include_dirs)]
            home = next((home for home in homes if os.path.isdir(f"{home}/include/crt")), homes[0])
            return compile_with_clang(steps, recipe, home, name)
        return compile_with_nvcc(steps, recipe, name)

    def flags_of_source(self, compiler: Compiler, source: str) -> list[str]:
        """Returns the flags that keep a process id and random numbers out of the object.

        sccache moves nvcc's temporary files itself.
        """
        flags = [] if launchers.may_distribute(compiler.launcher) else ["--objdir-as-tempdir"]
        if version_numbers(self.version) >= (12, 9):
            flags.append(f"--frandom-seed={int(digest.of_value(source)[:7], 16)}")
        return flags

    def architecture_count(self, flags: Sequence[str]) -> int:
        return len(set(re.findall(r"_(\d+\w?)", " ".join(arguments.targets_in(flags))))) or 1

    def own_threads(self, compiler: Compiler, flags: Sequence[str]) -> int | None:
        threads, most = arguments.threads_in([*compiler.argv, *flags]), self.architecture_count(flags)
        return None if threads is None else min(threads or most, most)

    def thread_flags(self, threads: int) -> list[str]:
        return [f"--threads={threads}"]

    def device_link(self, compiler: Compiler, new_folder: Callable[[], str]) -> list[str] | None:
        if not self._is_relocatable():
            return None
        given = self._request.style.device_link_flags
        flags = [
            *("-dlink", "-Xcompiler", "-fPIC"),
            *arguments.architecture_flags(self._codes),
            *(flag.replace("lto_", "sm_") for flag in arguments.targets_in(self._request.cudaflags)),
            *(["-dlto"] if self._optimizes_at_link() and "-dlto" not in given else []),
            *(f"-L{folder}" for folder in self.library_dirs),
            *(flag for flag in given if flag != "-dlink"),
        ]
        mended = nvcc.with_nvvm(self._installed, new_folder()) if "-dlto" in flags else None
        return [mended or compiler.argv[0], *compiler.argv[1:], *flags]

    def runtime_flags(self, framework_flags: Sequence[str] | None) -> list[str]:
        flags = ["-lcudadevrt"] if self._is_relocatable() else []
        if framework_flags is None:
            return [*flags, "-lcudart_static", "-ldl", "-lrt", "-lpthread"]
        # The framework has loaded this runtime, and two would not share their state.
        return [*flags, *framework_flags, f"-l:libcudart.so.{self.version.partition('.')[0]}"]

    def cmake_variables(self, compiler: Compiler, flags: Sequence[str]) -> dict[str, str]:
        for_cmake, for_torch = [], []
        for is_ptx, (major, minor), suffix in map(split_code, self._codes):
            for_cmake.append(f"{major}{minor}{suffix}-{'virtual' if is_ptx else 'real'}")
            for_torch.append(f"{major}.{minor}{suffix}{'+PTX' if is_ptx else ''}")
        return {
            "CMAKE_CUDA_COMPILER": compiler.argv[0],
            "CMAKE_CUDA_HOST_COMPILER": arguments.host_in([*compiler.argv, *flags]) or "",
            "CMAKE_CUDA_ARCHITECTURES": ";".join(for_cmake) or "OFF",
            "CUDAToolkit_ROOT": self._installed.home,
            # torch's CMake files heed these two alone.
            "CUDA_TOOLKIT_ROOT_DIR": self._installed.home,
            "TORCH_CUDA_ARCH_LIST": " ".join(for_torch),
        }

    def cmake_environment(
        self, own: Sequence[str], host: Sequence[str], library_dirs: Sequence[str]
    ) -> dict[str, str]:
        # CMake adds the architectures itself, and nvcc's own response files have yet another syntax.
        own = [flag for flag in own if flag not in arguments.architecture_flags(self._codes)]
        folders = [f"-L{folder}" for folder in library_dirs]  # for CMake's trial programs
        # find_library and find_path look in these last.
        last = {"CMAKE_LIBRARY_PATH": library_dirs, "CMAKE_INCLUDE_PATH": self._installed.wheel_include_dirs}
        return {
            "CUDAFLAGS": shlex.join([*arguments.for_host(host), *own, *folders]),
            **{name: ":".join(filter(None, [os.environ.get(name), *found])) for name, found in last.items()},
        }

    def editor_flags(self, flags: Sequence[str]) -> list[str]:
        options = split_options(flags, ("-D", "-U", "-I", "-isystem", "-include", "-std"))
        return [
            *("-x", "cuda", "--cuda-host-only", "--no-cuda-version-check"),
            f"--cuda-path={self._installed.home}",
            *(f"-isystem{folder}" for folder in self._installed.include_dirs),
            *(option + value.strip('"') for option, value in options if option),
        ]

    def _is_relocatable(self) -> bool:
        request = self._request
        return bool(
            request.style.device_link_flags or _RELOCATABLE_DEVICE_CODE.search(" ".join(request.cudaflags))
        )

    def _optimizes_at_link(self) -> bool:
        return any(flag in _DEVICE_LTO or "lto_" in flag for flag in self._request.cudaflags)


def _survives_nvcc(flag: str) -> bool:
    """Tells whether a define survives nvcc's split at commas and its shell. Any other goes in a header."""
    return bool(re.fullmatch(r"[\w.=:+/-]*", flag, re.A))
