"""A request as it stands on this machine now: its files, its framework, its compilers and its key."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from opkiln import _host
from opkiln._cache import digest
from opkiln._cache.anchors import Anchors, is_within, is_within_any
from opkiln._errors import DeclarationError, UnavailableError
from opkiln._frameworks import find_framework
from opkiln._records import NamedTuple
from opkiln._settings import Settings, read_words
from opkiln._spec.request import LANGUAGES, Request
from opkiln._toolchain import commands, flags
from opkiln._variants import Library

if TYPE_CHECKING:
    from opkiln._job.cuda import Cuda

# Raise this when the same request starts to give other commands, lean headers or support object.
RECIPE_VERSION = 2
_FLAG_FIELDS = ("cflags", "cxxflags", "cudaflags", "ldflags", "device_link_flags", "last_ldflags")
# These count only when they are set, so that the keys of the first release stay as they were.
_UNSET: dict[str, object] = {"last_ldflags": [], "framework_cudaflags": None, "revisions": []}
_SYSTEM_FOLDERS = ("/usr", "/usr/local")
_SYSTEM_SEARCH = ("/usr/include", "/usr/local/include", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/lib")


class Dependency(NamedTuple):
    request: Request
    library: Library


class Job:
    """Reads the disk and the environment, but starts no process and writes nothing."""

    def __init__(self, request: Request, settings: Settings, dependencies: Sequence[Dependency] = ()) -> None:
        """`dependencies` has the indirect ones too. `request.cuda` is not "optional" by now."""
        _host.require_linux()
        self.settings, self.dependencies = settings, dependencies
        self.framework = find_framework(request.framework)
        self.sources = find_sources(request)
        if request.cuda == "off":
            request = request._replace(
                inline=tuple(item for item in request.inline if not item[0].endswith(".cu"))
            )
        languages = set(map(request.language, [*self.sources, *dict(request.inline)]))
        if not languages and not request.cmake:
            raise UnavailableError(
                f"extension {request.name!r} has only CUDA sources, and CUDA is off or not to be had. "
                "Set cuda='required' to learn why."
            )
        with_cuda = "cuda" in languages or request.cuda == "required"
        self.request = request = request._replace(cuda="required" if with_cuda else "off")
        self.public_headers = find_public_headers(request)
        offered = (folder for dependency in dependencies for folder in _interface_dirs(dependency.request))
        self.include_dirs = list(
            dict.fromkeys([*map(request.path, request.include_dirs), *_interface_dirs(request), *offered])
        )
        self.cpu_level: str | None = None
        if request.cpu_variants:
            from opkiln._job.cpu import best_level

            self.cpu_level = best_level(request)

        # Frameworks, and objects among the flags, may need the C++ runtime.
        is_plain_c = languages == {"c"} and not (self.framework.folder or with_cuda)
        self.link_language = "c" if is_plain_c else "c++"
        needed = {*languages, self.link_language, *(commands.VARIABLES if request.cmake else ())} - {"cuda"}
        self.commands = {language: commands.command_for(language) for language in sorted(needed)}
        self.cuda: Cuda | None = None
        if with_cuda:
            from opkiln._job import cuda

            self.cuda = cuda.Cuda(request, self.framework)
            self.commands["cuda"] = self.cuda.command
        self.flag_variables = {variable: read_words(variable) for variable in commands.FLAG_VARIABLES}
        self._require_distinct_flags()
        self.search_variables = {
            variable: os.environ[variable].split(":")
            for variable in commands.SEARCH_VARIABLES
            if os.environ.get(variable)
        }
        self.anchors = Anchors(
            self._anchor_folders(), {command.variable: command.program for command in self.commands.values()}
        )
        self.environment = self._describe_environment()
        self.description = self._describe_request() | self.environment
        self.key = self.key_of(self.description)

    def key_of(self, description: dict[str, object]) -> str:
        # A folder that is still spelled out, as in a define, ties the result to that folder.
        text = repr(description)
        spelled_out = [folder for folder in self.own_folders().values() if repr(folder)[1:-1] in text]
        return digest.of_value([description, spelled_out])

    def can_compile(self) -> bool:
        return self.settings.jit and all(
            command.program and not command.obstacle for command in self.commands.values()
        )

    def is_for_this_cpu_only(self) -> bool:
        return any("=native" in word for word in flags.with_responses(self._all_flags(), self.request.root))

    def has_device_code(self) -> bool:
        """CUDA may also be in only for its headers and runtime."""
        request = self.request
        languages = map(request.language, [*self.sources, *dict(request.inline)])
        return bool(request.cmake or request.device_link_flags or "cuda" in languages)

    def own_folders(self) -> dict[str, str]:
        """The project's folders, by anchor."""
        folders = self.anchors.folders.items()
        return {label: folder for label, folder in folders if label.startswith(("root", "dir")) and folder}

    def abstract_flags(self, words: Iterable[str]) -> list[str]:
        return flags.with_paths_mapped(words, self.anchors.abstract)

    def _require_distinct_flags(self) -> None:
        request = self.request
        for name in _FLAG_FIELDS if request.tuned else ():
            if problem := flags.why_swallowed(getattr(request, name), request.root):
                raise DeclarationError(f"extension {request.name!r}: field {name!r} {problem}")

    def _revisions(self) -> list[str]:
        """Names each change to the recipe that gives this request other commands than it once had."""
        request, words = self.request, flags.with_responses(self._all_flags(), self.request.root)
        plain = {*request.cflags, *request.cxxflags, *itertools.chain(*self.flag_variables.values())} & {
            "-MMD"
        }
        hidden = [word for word in words if word not in plain]
        cxx = self.commands.get("c++")
        left_out = set(request.cudaflags if self.cuda else ()) - {
            *flags.for_nvcc_or_its_host(request.cudaflags)
        }
        applies = {
            "whole list of headers": flags.mentions_dependency_output(hidden),
            "host's -O beside the device's": any(
                flag.lstrip("-").startswith(("O", "std")) for flag in left_out
            ),
            "host from NVCC_CCBIN": self.cuda and os.environ.get("NVCC_CCBIN"),
            "framework's count of threads": self.framework.threads_source is not None
            and (request.openmp or "-fopenmp" in words)
            and "clang" in os.path.realpath((cxx and cxx.program) or "/"),
        }
        return [name for name, does in applies.items() if does]

    def _all_flags(self) -> list[str]:
        request = self.request
        variables = [word for words in self.flag_variables.values() for word in words]
        compilers = [word for command in self.commands.values() for word in command.arguments]
        options = [
            word for _, value in (request.cmake.options if request.cmake else ()) for word in value.split()
        ]
        declared = [word for name in _FLAG_FIELDS for word in getattr(request, name)]
        return [*declared, *variables, *compilers, *options]

    def _anchor_folders(self) -> dict[str, str]:
        request = self.request
        folders = {"root": request.root}
        if self.framework.folder:
            folders["framework"] = self.framework.folder
        if self.cuda and self.cuda.home:
            folders["cuda"] = self.cuda.home
        outside = [
            *map(os.path.dirname, self.sources),
            *self.include_dirs,
            *request.library_dirs,
            *([request.cmake.source_dir] if request.cmake else ()),
            *flags.values_of(self._all_flags(), flags.FOLDER_OPTIONS),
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

    def _describe_environment(self) -> dict[str, object]:
        """The part of the key that each object shares with the library."""
        abstract, own = self.anchors.abstract, self.own_folders()
        native: list[str] = []
        if flags.mentions_native_cpu(self._all_flags()):
            from opkiln._host import cpu

            native = cpu.identity()
        uses_python = self.framework.uses_python or self.request.cmake
        return {
            "recipe": RECIPE_VERSION,
            "framework": [self.framework.name, *self.framework.identity],
            "machine": [_host.machine(), *native, *(self.cuda.native_identity() if self.cuda else ())],
            "python": [_host.python_abi(), sys.hexversion] if uses_python else None,
            "fast headers": self.settings.fast_headers if self.framework.folder else None,
            "nesting": [
                [inner, outer, own[inner][len(own[outer]) :]]
                for inner in own
                for outer in own
                if inner != outer and is_within(own[inner], own[outer])
            ],
            **{name: list(map(abstract, listed)) for name, listed in self.search_variables.items()},
            **{name: os.environ[name] for name in commands.OTHER_VARIABLES if name in os.environ},
        }

    def _describe_request(self) -> dict[str, object]:
        request, abstract = self.request, self.anchors.abstract
        description: dict[str, object] = request._asdict()
        # A library for more GPUs serves a request for fewer, so architectures are matched, not keyed.
        for name in ("root", "package", "cuda_archs", "as_for_cpu", "nvcc"):
            del description[name]
        description |= {
            "sources": [[abstract(path), _digest_of_source(request, path)] for path in self.sources],
            "inline": [[name, digest.of_value(code)] for name, code in request.inline],
            "include_dirs": list(map(abstract, self.include_dirs)),
            "public_headers": list(map(abstract, self.public_headers)),
            "depends": [
                [dependency.request.name, dependency.library.digest] for dependency in self.dependencies
            ],
            "cpu_variants": self.cpu_level,
            # A library is loaded from where it was linked, so the result holds these in full.
            "library_dirs": [
                request.path(folder)
                if request.tuned and not request.for_wheel
                else abstract(request.path(folder))
                for folder in request.library_dirs
            ],
            **{name: self.abstract_flags(getattr(request, name)) for name in _FLAG_FIELDS},
            **{name: self.abstract_flags(words) for name, words in self.flag_variables.items()},
            **{
                command.variable: self.abstract_flags(command.arguments) for command in self.commands.values()
            },
        }
        if request.cmake:
            description["cmake"] = request.cmake._replace(
                source_dir=abstract(request.path(request.cmake.source_dir))
            )
            steering = (name for name in os.environ if name.startswith(("CMAKE_", "PKG_CONFIG_")))
            description |= {name: abstract(os.environ[name]) for name in steering if "PARALLEL" not in name}
        if request.executable:
            description["run path"] = self.framework.folder
        description["revisions"] = self._revisions()
        return {
            name: value for name, value in description.items() if name not in _UNSET or value != _UNSET[name]
        }


def find_sources(request: Request) -> list[str]:
    declared = [name for name in request.sources if request.cuda != "off" or not name.endswith(".cu")]
    found = _find_files(request, declared, "source file", lambda path: os.path.splitext(path)[1] in LANGUAGES)
    return [path for path in found if request.cuda != "off" or not path.endswith(".cu")]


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
            from opkiln._job.patterns import expand

            found += expand(request, name, what, wanted)
    return list(dict.fromkeys(found))


def _interface_dirs(request: Request) -> list[str]:
    """Where a dependant finds this extension's public headers, and the headers that those include."""
    declared = [request.path(folder) for folder in request.include_dirs if request.public_headers]
    headers = find_public_headers(request)
    return [
        *declared,
        *(os.path.dirname(header) for header in headers if not is_within_any(header, declared)),
    ]


def _digest_of_source(request: Request, path: str) -> str:
    try:
        return digest.of_file(path)[0]
    except OSError as error:
        raise DeclarationError(
            f"extension {request.name!r}: cannot read the source file {path} ({error.strerror})."
        ) from None
