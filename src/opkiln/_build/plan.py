"""The flags for a job. Nothing here starts a process."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from opkiln._cache.anchors import is_within
from opkiln._host import python
from opkiln._job import Job
from opkiln._spec.exports import export_header
from opkiln._toolchain import nvcc
from opkiln._toolchain.flags import (
    as_system,
    for_nvcc_or_its_host,
    split_options,
    with_responses,
    without_dependency_output,
)

# The linker must hear of these too. -ffast-math is not among them: it would change the whole process.
_ALSO_FOR_LINKING = (
    "-fopenmp", "-pthread", "-fsanitize", "-fno-sanitize", "-flto", "--coverage", "-fprofile-arcs",
    "-fprofile-generate", "-fprofile-instr-generate", "-stdlib=", "--sysroot=", "--gcc-toolchain=",
)  # fmt: skip
_DEVICE_LTO = ("-dlto", "--dlink-time-opt")
_RELOCATABLE_DEVICE_CODE = re.compile(r"(^| )(-dc|--device-c|(-rdc|--relocatable-device-code)[= ]true)( |$)")
_CUDA_DEFINES = "opkiln_defines.h"
SONAME_BLANK = "0" * 20


class Plan:
    """`generated` is the folder of `generated_headers`. `codes` are the GPU architectures to build."""

    def __init__(
        self,
        job: Job,
        generated: str | None = None,
        toolkit: nvcc.Toolkit | None = None,
        codes: Sequence[str] = (),
        links: str | None = None,
    ) -> None:
        self.links = links
        """The folder in which -l finds the libraries of NVIDIA's wheels."""
        self._job, self._request = job, job.request
        self._generated, self._toolkit, self._codes = generated, toolkit, codes

    def compile_flags(self, language: str) -> list[str]:
        """Defaults, then the environment's flags, then the declaration's, so that the later win."""
        request = self._request
        defaults = [
            *(["-O3"] if request.tuned else []),
            *self._job.framework.compile_flags(request, language),
        ]
        if language == "cuda":
            own = [flag.lstrip("-") for flag in for_nvcc_or_its_host(request.cudaflags)]
            given = tuple(mark for mark in ("-O", "-std") if any(flag.startswith(mark[1:]) for flag in own))
            defaults = [flag for flag in defaults if not flag.startswith(given)]
        fixed = as_system(fixed_include_dirs(self._job))
        return [
            *defaults,
            *(nvcc.with_paths_kept(fixed) if language == "cuda" else fixed),
            *self.own_flags(language),
        ]

    def own_flags(self, language: str) -> list[str]:
        """What the declaration and the environment ask for. A CMake project gets only these."""
        return without_dependency_output(self._asked_flags(language))

    def _asked_flags(self, language: str) -> list[str]:
        job, request = self._job, self._request
        includes = [f"-I{folder}" for folder in (*job.include_dirs, *filter(None, [self._generated]))]
        if request.inline and request.tuned:
            includes += ["-I", request.root] if language == "cuda" else ["-iquote", request.root]
        # So that no definition can miss the declaration that exports it.
        if language != "c" or job.link_language == "c":
            includes += [word for header in job.public_headers for word in ("-include", header)]
        host = ["-fPIC", *(["-fopenmp"] if request.openmp else [])]
        host += ["-fvisibility=hidden"] if job.public_headers else []
        level = [f"-march={job.cpu_level}"] if job.cpu_level else []
        defines = [*([("OPKILN_WITH_CUDA", None)] if job.cuda else []), *request.defines]
        flags = [f"-D{name}" if value is None else f"-D{name}={value}" for name, value in defines]
        preprocessor = job.flag_variables["CPPFLAGS"]
        if language == "cuda":
            understood = split_options(preprocessor, ("-D", "-U", "-I", "-isystem"))
            includes += [word for option, value in understood if option for word in (option, value)]
            if not all(map(_survives_nvcc, flags)):
                flags = ["-include", f"{self._generated}/{_CUDA_DEFINES}"]
            architectures = nvcc.architecture_flags(self._codes)
            if self._optimizes_at_link():
                architectures = [flag.replace("code=sm_", "code=lto_") for flag in architectures]
            return [
                *nvcc.with_paths_kept([*flags, *includes]),
                *nvcc.for_host([*host, *level]),
                *architectures,
                *(flag for flag in request.cudaflags if flag not in _DEVICE_LTO or not architectures),
                *nvcc.with_paths_kept(as_system(self._toolkit.wheel_include_dirs if self._toolkit else ())),
            ]
        if self._toolkit:
            includes += as_system([*self._toolkit.include_dirs, *self._toolkit.wheel_include_dirs])
        variables = [*preprocessor, *job.flag_variables["CFLAGS" if language == "c" else "CXXFLAGS"]]
        return [
            *host,
            *includes,
            *variables,
            *flags,
            *request.cflags,
            *(request.cxxflags if language != "c" else ()),
            *level,
        ]

    def device_link_flags(self) -> list[str] | None:
        """None unless device code is relocatable, and so needs a link step of its own."""
        request = self._request
        if not self._toolkit or not (
            request.device_link_flags or _RELOCATABLE_DEVICE_CODE.search(" ".join(request.cudaflags))
        ):
            return None
        chosen = [flag.replace("lto_", "sm_") for flag in nvcc.targets_in(request.cudaflags)]
        chosen += ["-dlto"] if self._optimizes_at_link() and "-dlto" not in request.device_link_flags else []
        folders = [f"-L{folder}" for folder in self._toolkit.library_dirs]
        extra = [flag for flag in request.device_link_flags if flag != "-dlink"]
        return [
            "-dlink",
            "-Xcompiler",
            "-fPIC",
            *nvcc.architecture_flags(self._codes),
            *chosen,
            *folders,
            *extra,
        ]

    def _optimizes_at_link(self) -> bool:
        return any(flag in _DEVICE_LTO or "lto_" in flag for flag in self._request.cudaflags)

    def library_dirs(self) -> list[str]:
        """Returns the folders of CUDA's libraries."""
        return [*self._toolkit.library_dirs, *filter(None, [self.links])] if self._toolkit else []

    def link_flags(self, objects: Sequence[str]) -> list[str]:
        job, request = self._job, self._request
        compiled_with = [
            flag for language in job.commands if language != "cuda" for flag in self.compile_flags(language)
        ]
        flags = [] if request.executable else ["-shared"]
        if request.tuned and not request.executable:
            # The library's own symbols win over equal names elsewhere in the process, such as libc's `step`.
            flags += ["-Wl,-Bsymbolic", f"-Wl,-soname,libopkiln-{request.name}-{SONAME_BLANK}.so"]
        flags += dict.fromkeys(
            flag for flag in with_responses(compiled_with, request.root) if flag.startswith(_ALSO_FOR_LINKING)
        )
        framework = job.framework.link_flags(request) if request.links_framework else []
        return [*flags, *objects, *self.own_link_flags(), *framework, *self._cuda_link_flags(), "-lm"]

    def own_link_flags(self) -> list[str]:
        job, request = self._job, self._request
        flags = [*job.flag_variables["LDFLAGS"], *request.ldflags]
        for folder in map(request.path, request.library_dirs):
            run_path = self._run_path(folder)
            flags += [f"-L{folder}", *(["-Xlinker", "-rpath", "-Xlinker", run_path] if run_path else [])]
        if job.dependencies:  # named even if no symbol is found there, so that a diagnosis looks there
            paths = [dependency.library.path for dependency in job.dependencies]
            flags += ["-Wl,--push-state,--no-as-needed", *paths, "-Wl,--pop-state"]
        return [*flags, *(f"-l{name}" for name in request.libraries), *request.last_ldflags]

    def _run_path(self, folder: str) -> str | None:
        request = self._request
        if not request.for_wheel or not request.package:
            return folder if request.tuned else None
        # A shipped library lies three folders below its opkiln.toml.
        inside = os.path.relpath(folder, os.path.dirname(request.package.file))
        return f"$ORIGIN/../../../{inside}" if is_within(folder, request.root) else None

    def _cuda_link_flags(self) -> list[str]:
        if not self._toolkit:
            return []
        framework = self._job.framework
        flags = [f"-L{folder}" for folder in self.library_dirs()]
        flags += ["-lcudadevrt"] if self.device_link_flags() else []
        if framework.links_cuda:  # the framework has loaded this runtime, and two would not share their state
            runtime = f"-l:libcudart.so.{self._toolkit.version.partition('.')[0]}"
            return [*flags, *framework.cuda_link_flags(), runtime]
        return [*flags, "-lcudart_static", "-ldl", "-lrt", "-lpthread"]


def generated_headers(job: Job) -> dict[str, str]:
    """File name and text."""
    requests = (job.request, *(dependency.request for dependency in job.dependencies))
    headers = dict(
        export_header(request.family or request.name) for request in requests if request.public_headers
    )
    if job.cuda:
        defines = [("OPKILN_WITH_CUDA", None), *job.request.defines]
        lines = [f"#define {name} {1 if value is None else value}\n" for name, value in defines]
        if not all(_survives_nvcc(f"{name}={value}") for name, value in defines):
            headers[_CUDA_DEFINES] = "".join(lines)
    return headers


def fixed_include_dirs(job: Job) -> list[str]:
    """Their files count as the framework's and Python's identity."""
    return [*job.framework.include_dirs(), *(python.include_dirs() if job.framework.uses_python else ())]


def family_flags(family: str, language: str) -> list[str]:
    """For the host's compiler."""
    if family != "gcc":
        return []
    # Resolved links would hide a link that is pointed elsewhere later.
    flags = ["-fno-canonical-system-headers"]
    # Otherwise a rebuilt library would read the static variables of the one that it replaces.
    return flags if language == "c" else [*flags, "-fno-gnu-unique"]


def prefix_maps(folders: dict[str, str]) -> list[str]:
    """Keeps folders out of __FILE__ and debug information. `folders` maps a folder to what is shown."""
    return [f"-ffile-prefix-map={folder}={folders[folder]}" for folder in sorted(folders, key=len)]


def shown_folders(job: Job) -> dict[str, str]:
    names = {"root": ".", "framework": job.framework.name}
    return {folder: names.get(label, label) for label, folder in job.anchors.folders.items() if folder}


def _survives_nvcc(flag: str) -> bool:
    """nvcc splits a define at commas and hands it to a shell, so any other goes in a header."""
    return bool(re.fullmatch(r"[\w.=:+/-]*", flag, re.A))
