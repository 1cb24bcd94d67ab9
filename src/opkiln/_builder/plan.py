"""The flags for a target. Nothing here starts a process."""

from __future__ import annotations

import os
from collections.abc import Sequence

from opkiln import _emulator, _platform
from opkiln._cache.path_map import is_within
from opkiln._gpu.protocols import Toolkit
from opkiln._platform import python
from opkiln._spec.exports import export_header
from opkiln._target import Target
from opkiln._toolchain.flags import (
    as_system,
    split_options,
    with_responses,
    without_dependency_output,
)

# The linker must hear of these too. -ffast-math is not among them: it would change the whole process.
_ALSO_FOR_LINKING = (
    "-fopenmp", "-pthread", "-fsanitize", "-fno-sanitize", "-flto", "--coverage", "-fprofile-arcs",
    "-fprofile-generate", "-fprofile-instr-generate", "-stdlib=", "--sysroot=", "--gcc-toolchain=",
)  # fmt: skip
# The check of vptr needs type information that the frameworks do not export.
_SANITIZERS = (
    "-fsanitize=address",
    "-fsanitize=undefined",
    "-fno-sanitize=vptr",
    "-fno-sanitize-recover=all",
)


class Plan:
    """`generated` is the folder of `generated_headers`.

    `links` is the folder in which -l finds the toolkit's unlinked libraries.
    """

    def __init__(
        self,
        target: Target,
        generated: str | None = None,
        toolkit: Toolkit | None = None,
        links: str | None = None,
    ) -> None:
        self.links = links

        self._target, self._request = target, target.request
        self._generated, self._toolkit = generated, toolkit

    def compile_flags(self, language: str) -> list[str]:
        """Returns the default flags, then the environment's, then the declaration's, so that the later win."""
        request = self._request
        defaults = [
            *(["-O3"] if request.style.opkiln_defaults else []),
            *self._target.framework.compile_flags(request, language, bool(self._target.gpu)),
        ]
        fixed = as_system(fixed_include_dirs(self._target))
        if language == "cuda" and self._toolkit:
            return [*self._toolkit.default_flags(defaults, fixed), *self.own_flags(language)]
        return [*defaults, *fixed, *self.own_flags(language)]

    def own_flags(self, language: str) -> list[str]:
        """Returns the flags that the declaration and the environment ask for. A CMake project gets only these."""
        return without_dependency_output(self._asked_flags(language))

    def _asked_flags(self, language: str) -> list[str]:
        target, request = self._target, self._request
        includes = [f"-I{folder}" for folder in (*target.include_dirs, *filter(None, [self._generated]))]
        if target.inline and request.style.opkiln_defaults:
            includes += ["-I", request.root] if language == "cuda" else ["-iquote", request.root]
        # So that no definition can miss the declaration that exports it.
        if language != "c" or target.link_language == "c":
            includes += [word for header in target.public_headers for word in ("-include", header)]
        host = ["-fPIC", *(["-fopenmp"] if request.openmp else [])]
        host += ["-fvisibility=hidden"] if target.public_headers else []
        spell_level = target.platform.level_flag if target.platform else "-march={}".format
        level = [spell_level(target.cpu_level)] if target.cpu_level else []
        level += target.platform.compile_flags(request.framework) if target.platform else []
        last = [*level, *testing_flags(target)]
        preprocessor = target.flag_variables["CPPFLAGS"]
        if target.emulates:
            includes += _emulator.host_flags()
        if language == "cuda" and target.emulates:
            own = _emulator.gpu_source_flags(request.cudaflags)
            return [*host, *includes, *preprocessor, *_defines(target), *own, *last]
        if language == "cuda" and self._toolkit:
            understood = split_options(preprocessor, ("-D", "-U", "-I", "-isystem"))
            includes += [word for option, value in understood if option for word in (option, value)]
            return self._toolkit.own_flags(_defines(target), includes, [*host, *last], self._generated)
        if self._toolkit:
            includes += as_system(self._toolkit.include_dirs)
        variables = [*preprocessor, *target.flag_variables["CFLAGS" if language == "c" else "CXXFLAGS"]]
        return [
            *host,
            *includes,
            *variables,
            *_defines(target),
            *request.cflags,
            *(request.cxxflags if language != "c" else ()),
            *last,
        ]

    def library_dirs(self) -> list[str]:
        """Returns the folders of the toolkit's libraries."""
        return [*self._toolkit.library_dirs, *filter(None, [self.links])] if self._toolkit else []

    def link_flags(self, objects: Sequence[str]) -> list[str]:
        target, request = self._target, self._request
        compiled_with = [
            flag
            for language in target.commands
            if language != "cuda"
            for flag in self.compile_flags(language)
        ]
        flags = [] if request.style.executable else ["-shared"]
        if target.platform:
            flags += target.platform.library_flags(request.name)
        elif request.style.opkiln_defaults and not request.style.executable:
            flags += _platform.linker().library_flags(request.name)
            flags += [_platform.linker().NO_EXECUTABLE_STACK] * target.has_assembly()
        flags += dict.fromkeys(
            flag for flag in with_responses(compiled_with, request.root) if flag.startswith(_ALSO_FOR_LINKING)
        )
        framework = target.framework.link_flags(request) if request.style.links_framework else []
        return [*flags, *objects, *self.own_link_flags(), *framework, *self._gpu_link_flags(), "-lm"]

    def own_link_flags(self) -> list[str]:
        target, request = self._target, self._request
        flags = [*target.flag_variables["LDFLAGS"], *request.ldflags]
        for folder in map(request.path, request.library_dirs):
            run_path = self._run_path(folder)
            flags += [f"-L{folder}", *(_platform.linker().run_path(run_path) if run_path else [])]
        if target.dependencies:  # named even if no symbol is found there, so that a diagnosis looks there
            paths = [dependency.library.path for dependency in target.dependencies]
            flags += paths if target.platform else _platform.linker().linked(paths, always=True)
        libraries = _emulator.libraries(request.libraries) if target.emulates else request.libraries
        if target.vendor == "rocm":  # whose own runtime is always linked
            libraries = [name for name in libraries if not name.startswith("cudart")]
        return [*flags, *(f"-l{name}" for name in libraries), *request.style.last_ldflags]

    def _run_path(self, folder: str) -> str | None:
        request, platform = self._request, self._target.platform
        if platform and not platform.is_linux():
            return None
        if not request.audience.wheel or not request.package:
            return folder if request.style.opkiln_defaults else None
        # A shipped library lies three folders below its opkiln.toml.
        inside = os.path.relpath(folder, os.path.dirname(request.package.file))
        return (
            f"{_platform.linker().OWN_FOLDER}/../../../{inside}" if is_within(folder, request.root) else None
        )

    def _gpu_link_flags(self) -> list[str]:
        if not self._toolkit:
            return []
        framework = self._target.framework
        shared = framework.cuda_link_flags() if framework.links_cuda else None
        return [*(f"-L{folder}" for folder in self.library_dirs()), *self._toolkit.runtime_flags(shared)]


def generated_headers(target: Target, toolkit: Toolkit | None) -> dict[str, str]:
    """Returns the name and text of each header that opkiln writes for this build."""
    requests = (target.request, *(dependency.request for dependency in target.dependencies))
    headers = dict(
        export_header(request.family or request.name) for request in requests if request.public_headers
    )
    return headers | (toolkit.generated_headers(_defines(target)) if toolkit else {})


def _defines(target: Target) -> list[str]:
    own = {"OPKILN_WITH_CUDA": target.with_gpu, "OPKILN_DEBUG": target.debugs}
    own["__HIP_PLATFORM_AMD__"] = target.vendor == "rocm"
    defines = [*((name, None) for name, is_set in own.items() if is_set), *target.request.defines]
    return [f"-D{name}" if value is None else f"-D{name}={value}" for name, value in defines]


def testing_flags(target: Target) -> list[str]:
    """Returns the host compiler's flags for OPKILN_DEBUG and OPKILN_SANITIZE."""
    return [
        *(["-g", "-fno-omit-frame-pointer", "-Og"] if target.has_debug_information else []),
        *(_SANITIZERS if target.sanitizes else []),
    ]


def fixed_include_dirs(target: Target) -> list[str]:
    """Returns the framework's and Python's header folders, whose files count as part of their identity."""
    return [
        *target.framework.include_dirs(),
        *(python.include_dirs() if target.framework.uses_python else ()),
    ]


def family_flags(family: str, language: str) -> list[str]:
    """Returns the flags that a host compiler of this family always gets."""
    if family != "gcc":
        return []
    # Resolved links would hide a link that is pointed elsewhere later.
    flags = ["-fno-canonical-system-headers"]
    # Otherwise a rebuilt library would read the static variables of the one that it replaces.
    return flags if language == "c" else [*flags, "-fno-gnu-unique"]


def prefix_maps(folders: dict[str, str]) -> list[str]:
    """Keeps folders out of __FILE__ and debug information. `folders` maps a folder to what is shown."""
    return [f"-ffile-prefix-map={folder}={folders[folder]}" for folder in sorted(folders, key=len)]


def shown_folders(target: Target) -> dict[str, str]:
    names = {"root": ".", "framework": target.framework.name}
    return {folder: names.get(label, label) for label, folder in target.paths.folders.items() if folder}
