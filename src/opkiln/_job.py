"""A request as it stands on this machine now: its files, its framework, its compilers and its key."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable

from opkiln import _host
from opkiln._cache import digest
from opkiln._cache.anchors import Anchors, is_within, is_within_any
from opkiln._errors import DeclarationError, did_you_mean
from opkiln._frameworks import find_framework
from opkiln._settings import Settings, read_words
from opkiln._spec.request import LANGUAGES, Request
from opkiln._toolchain import commands, flags

# Raise this when the same request starts to give other commands or other lean headers.
RECIPE_VERSION = 1
_SYSTEM_FOLDERS = ("/usr", "/usr/local")
_SYSTEM_SEARCH = ("/usr/include", "/usr/local/include", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/lib")


class Job:
    """Reads the disk and the environment, but starts no process and writes nothing."""

    def __init__(self, request: Request, settings: Settings) -> None:
        _host.require_linux()
        self.request, self.settings = request, settings
        self.framework = find_framework(request.framework)
        self.sources = _find_sources(request)
        names = [*self.sources, *dict(request.inline)]
        languages = commands.VARIABLES if request.cmake else set(map(request.language, names))
        # Frameworks and objects among the flags may need the C++ runtime.
        self.link_language = "c" if set(languages) == {"c"} and not self.framework.folder else "c++"
        self.commands = {
            name: commands.command_for(name) for name in sorted({*languages, self.link_language})
        }
        self.flag_variables = {variable: read_words(variable) for variable in commands.FLAG_VARIABLES}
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

    def own_folders(self) -> dict[str, str]:
        """The project's folders, by anchor."""
        folders = self.anchors.folders.items()
        return {label: folder for label, folder in folders if label.startswith(("root", "dir")) and folder}

    def abstract_flags(self, words: Iterable[str]) -> list[str]:
        return flags.with_paths_mapped(words, self.anchors.abstract)

    def _all_flags(self) -> list[str]:
        request = self.request
        variables = [word for words in self.flag_variables.values() for word in words]
        compilers = [word for command in self.commands.values() for word in command.arguments]
        options = [
            word for _, value in (request.cmake.options if request.cmake else ()) for word in value.split()
        ]
        return [*request.cflags, *request.cxxflags, *request.ldflags, *variables, *compilers, *options]

    def _anchor_folders(self) -> dict[str, str]:
        request = self.request
        folders = {"root": request.root}
        if self.framework.folder:
            folders["framework"] = self.framework.folder
        outside = [
            *map(os.path.dirname, self.sources),
            *request.include_dirs,
            *request.library_dirs,
            *([request.cmake.source_dir] if request.cmake else ()),
            *flags.values_of(self._all_flags(), flags.FOLDER_OPTIONS),
            *(folder for listed in self.search_variables.values() for folder in listed),
        ]
        # These are known by position, so moving them costs no compile. Their content is still checked.
        for folder in outside:
            is_movable = os.path.isabs(folder) and folder.rstrip("/") not in _SYSTEM_SEARCH
            if is_movable and not is_within_any(folder, folders.values()):
                folders[f"dir{len(folders)}"] = folder.rstrip("/")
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
            "machine": [_host.machine(), *native],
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
        del description["root"]
        description |= {
            "sources": [[abstract(path), _digest_of_source(request, path)] for path in self.sources],
            "inline": [[name, digest.of_value(code)] for name, code in request.inline],
            "include_dirs": [abstract(request.path(folder)) for folder in request.include_dirs],
            # A library is loaded from where it was linked, so the result holds these in full.
            "library_dirs": [request.path(folder) for folder in request.library_dirs],
            **{
                name: self.abstract_flags(getattr(request, name))
                for name in ("cflags", "cxxflags", "ldflags")
            },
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
        return description


def _find_sources(request: Request) -> list[str]:
    found: list[str] = []
    for declared in request.sources:
        path = request.path(declared.removeprefix("./"))
        if os.path.isfile(path):
            found.append(path)
        elif request.tuned and any(mark in declared for mark in "*?["):
            found += _expand(request, declared)
        else:
            raise DeclarationError(_missing_source(request, declared, path))
    return list(dict.fromkeys(found))


def _expand(request: Request, pattern: str) -> list[str]:
    import glob

    root = request.root.rstrip("/") + "/"
    matches = glob.glob(pattern.removeprefix(root).removeprefix("./"), root_dir=root, recursive=True)
    paths = [request.path(match) for match in sorted(matches) if os.path.splitext(match)[1] in LANGUAGES]
    if not paths:
        raise DeclarationError(
            f"extension {request.name!r}: the pattern {pattern!r} matches no source file in {request.root}. "
            "Correct it, or set 'root' to the folder that it starts from."
        )
    return paths


def _missing_source(request: Request, declared: str, path: str) -> str:
    folder, name = os.path.split(path)
    hint = (
        did_you_mean(name, os.listdir(folder)) if os.access(folder, os.R_OK) and os.path.isdir(folder) else ""
    )
    start = (
        "" if os.path.isabs(declared) else f" Relative paths start at {request.root}; 'root' changes that."
    )
    return f"extension {request.name!r}: the source file {path} does not exist.{hint}{start or ' Correct the path.'}"


def _digest_of_source(request: Request, path: str) -> str:
    try:
        return digest.of_file(path)[0]
    except OSError as error:
        raise DeclarationError(
            f"extension {request.name!r}: cannot read the source file {path} ({error.strerror})."
        ) from None
