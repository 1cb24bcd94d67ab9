"""A request as it stands on this machine now: its files, its framework, its compilers and its key."""

from __future__ import annotations

import importlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from opkiln import _gpu, _platform
from opkiln._base.errors import DeclarationError, UnavailableError
from opkiln._base.namedtuple import NamedTuple
from opkiln._base.settings import Settings, read_words
from opkiln._cache.path_map import PathMap, is_within_any
from opkiln._formats import EMULATOR_FACT, Library
from opkiln._frameworks import Framework
from opkiln._spec.request import ASSEMBLY, GPU_SOURCES, LANGUAGES, Request
from opkiln._target import key
from opkiln._toolchain import commands, flags

if TYPE_CHECKING:
    from opkiln._gpu.protocols import Selection
    from opkiln._platform.cross import Platform

_EMULATED_FRAMEWORKS = ("portable", "ctypes")
_SYSTEM_FOLDERS = ("/usr", "/usr/local")
_SYSTEM_SEARCH = ("/usr/include", "/usr/local/include", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/lib")


class Dependency(NamedTuple):
    request: Request
    library: Library


class Target:
    """Reads the disk and the environment, but starts no process and writes nothing."""

    def __init__(
        self,
        request: Request,
        settings: Settings,
        dependencies: Sequence[Dependency] = (),
        with_gpu: bool | None = None,
    ) -> None:
        """Computes the key. `dependencies` has the indirect ones too. `with_gpu` decides for `cuda="optional"`."""
        self.request, self.settings, self.dependencies = request, settings, dependencies
        self.framework = find_framework(request.framework)
        if with_gpu is None:
            with_gpu = {"required": True, "off": False}.get(request.cuda or "")
        self.platform: Platform | None = None
        """The one that it is built for, where OPKILN_TARGET names one."""
        if request.audience.platform:
            from opkiln._target.cross import platform_for

            self.platform = platform_for(request)
        self.sources = find_sources(request, with_gpu is not False)
        self.inline = [
            item for item in request.inline if with_gpu is not False or not item[0].endswith(GPU_SOURCES)
        ]
        # What is shipped is never built for testing.
        is_for_here = not request.audience.wheel
        may_emulate = settings.emulate and is_for_here and request.framework in _EMULATED_FRAMEWORKS
        gpu_sources = [name for name in (*self.sources, *dict(self.inline)) if name.endswith(GPU_SOURCES)]
        self.vendor: str | None = None
        if with_gpu or gpu_sources:
            _require_gpus_possible(request)
            self.vendor = _gpu.choose_vendor(request, self.framework, gpu_sources, may_emulate)
            self.sources = _gpu.sources_for(self.vendor, self.sources)
        self._languages = languages = set(map(request.language, [*self.sources, *dict(self.inline)]))
        if not languages and not request.cmake:
            raise UnavailableError(
                f"extension {request.name!r} has only CUDA sources, and CUDA is off or not to be had. "
                "Set cuda='required' to learn why."
            )
        self.with_gpu = bool(self.vendor)
        self.debugs, self.sanitizes = settings.debug and is_for_here, settings.sanitize and is_for_here
        self.has_debug_information = self.debugs or self.sanitizes
        self.emulates = may_emulate and self.vendor == "cuda" and not request.cmake
        if self.emulates:
            self.framework.facts = {**self.framework.facts, EMULATOR_FACT: "1"}
        self.public_headers = find_public_headers(request)
        offered = (folder for dependency in dependencies for folder in _interface_dirs(dependency.request))
        self.include_dirs = list(
            dict.fromkeys([*map(request.path, request.include_dirs), *_interface_dirs(request), *offered])
        )
        self.cpu_level: str | None = None
        if request.cpu_variants:
            from opkiln._target.cpu import best_level

            self.cpu_level = best_level(request)

        # Frameworks, and objects among the flags, may need the C++ runtime.
        is_plain_c = languages == {"c"} and not (self.framework.folder or self.with_gpu)
        self.link_language = "c" if is_plain_c else "c++"
        needed = {*languages, self.link_language, *(commands.VARIABLES if request.cmake else ())} - {"cuda"}
        self.commands = {
            language: commands.command_for(language, self.platform) for language in sorted(needed)
        }
        self.gpu: Selection | None = None
        if self.emulates:
            self.commands["cuda"] = self.commands["c++"]
        elif self.vendor:
            self.gpu = _gpu.vendor(self.vendor).select(request, self.framework)
            self.commands["cuda"] = self.gpu.command
        self.flag_variables = {variable: read_words(variable) for variable in commands.FLAG_VARIABLES}
        self._require_distinct_flags()
        self.search_variables = {
            variable: os.environ[variable].split(":")
            for variable in commands.SEARCH_VARIABLES
            if os.environ.get(variable)
        }
        self.paths = PathMap(
            self._movable_folders(), {command.variable: command.program for command in self.commands.values()}
        )
        self.environment = key.describe_environment(self)
        self.description = key.describe_request(self) | self.environment
        self.key = self.key_of(self.description)

    def key_of(self, description: dict[str, object]) -> str:
        return key.digest_of(description, self.own_folders().values())

    def can_compile(self) -> bool:
        return self.settings.jit and all(
            command.program and not command.obstacle for command in self.commands.values()
        )

    def is_for_this_cpu_only(self) -> bool:
        return any("=native" in word for word in flags.with_responses(self.all_flags(), self.request.root))

    def has_device_code(self) -> bool:
        """Tells whether the build may compile GPU code. CUDA may also be in only for its headers and runtime."""
        return bool(self.request.cmake or self.request.style.device_link_flags or "cuda" in self._languages)

    def has_assembly(self) -> bool:
        return any(source.endswith((*ASSEMBLY,)) for source in self.sources)

    def own_folders(self) -> dict[str, str]:
        """Returns the project's folders, by placeholder."""
        folders = self.paths.folders.items()
        return {label: folder for label, folder in folders if label.startswith(("root", "dir")) and folder}

    def with_placeholders(self, words: Iterable[str]) -> list[str]:
        return flags.with_paths_mapped(words, self.paths.to_placeholder)

    def _require_distinct_flags(self) -> None:
        request = self.request
        for name, words in self.declared_flags().items() if request.style.opkiln_defaults else ():
            if problem := flags.why_swallowed(words, request.root):
                raise DeclarationError(f"extension {request.name!r}: field {name!r} {problem}")

    def declared_flags(self) -> dict[str, tuple[str, ...]]:
        request = self.request
        return {
            "cflags": request.cflags,
            "cxxflags": request.cxxflags,
            "cudaflags": request.cudaflags,
            "ldflags": request.ldflags,
            "device_link_flags": request.style.device_link_flags,
            "last_ldflags": request.style.last_ldflags,
        }

    def all_flags(self) -> list[str]:
        request = self.request
        variables = [word for words in self.flag_variables.values() for word in words]
        compilers = [word for command in self.commands.values() for word in command.arguments]
        options = [
            word for _, value in (request.cmake.options if request.cmake else ()) for word in value.split()
        ]
        declared = [word for words in self.declared_flags().values() for word in words]
        return [*declared, *variables, *compilers, *options]

    def _movable_folders(self) -> dict[str, str]:
        request = self.request
        folders = {"root": request.root}
        if self.framework.folder:
            folders["framework"] = self.framework.folder
        if self.gpu and self.gpu.home:
            folders["cuda"] = self.gpu.home
        outside = [
            *map(os.path.dirname, self.sources),
            *self.include_dirs,
            *request.library_dirs,
            *([request.cmake.source_dir] if request.cmake else ()),
            *flags.values_of(self.all_flags(), flags.FOLDER_OPTIONS),
            *(folder for listed in self.search_variables.values() for folder in listed),
        ]
        # These are known by position, so moving them costs no compile. Their content is still checked.
        numbers = itertools.count(1)
        for folder in outside:
            is_movable = os.path.isabs(folder) and folder.rstrip("/") not in _SYSTEM_SEARCH
            if is_movable and not is_within_any(folder, folders.values()):
                folders[f"dir{next(numbers)}"] = folder.rstrip("/")
        for label, prefix in (("prefix", sys.prefix), ("python", sys.base_prefix)):
            if prefix not in (*_SYSTEM_FOLDERS, *folders.values()):
                folders[label] = prefix
        return folders


def _require_gpus_possible(request: Request) -> None:
    if request.audience.platform or not _platform.IS_LINUX:
        where = request.audience.platform or _platform.machine()
        raise UnavailableError(
            f"extension {request.name!r} has GPU code, which opkiln builds only on Linux and without OPKILN_TARGET, "
            f"and not for {where}. With cuda='optional' it gets its CPU kernels there."
        )


def find_framework(name: str) -> Framework:
    """Returns the adapter without importing the framework. Raises UnavailableError if that is not installed."""
    return adapter_for(name)()


def adapter_for(name: str) -> type[Framework]:
    package = "opkiln._portable" if name == "portable" else f"opkiln._frameworks.{name}"
    adapter: type[Framework] = importlib.import_module(package).Adapter
    return adapter


def find_sources(request: Request, with_gpu: bool) -> list[str]:
    """Returns the sources' paths. With a GPU, those of every vendor are among them."""
    declared = [name for name in request.sources if with_gpu or not name.endswith(GPU_SOURCES)]
    found = _find_files(request, declared, "source file", lambda path: os.path.splitext(path)[1] in LANGUAGES)
    return [path for path in found if with_gpu or not path.endswith(GPU_SOURCES)]


def find_public_headers(request: Request) -> list[str]:
    return _find_files(request, request.public_headers, "public header", bool)


def _find_files(
    request: Request, declared: Iterable[str], what: str, wanted: Callable[[str], bool]
) -> list[str]:
    found: list[str] = []
    for name in declared:
        if os.path.isfile(path := request.path(name.removeprefix("./"))):
            found.append(path)
        else:
            from opkiln._target.patterns import expand

            found += expand(request, name, what, wanted)
    return list(dict.fromkeys(found))


def _interface_dirs(request: Request) -> list[str]:
    """Returns the folders where a dependant finds this extension's public headers, and those that they include."""
    declared = [request.path(folder) for folder in request.include_dirs if request.public_headers]
    headers = find_public_headers(request)
    return [
        *declared,
        *(os.path.dirname(header) for header in headers if not is_within_any(header, declared)),
    ]
