"""The facts about this process and its installed frameworks that decide what a library binds to."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple, Self

from opkiln import _platform
from opkiln._base.errors import UnavailableError
from opkiln._platform.binary import BinaryError
from opkiln._platform.linux import search
from opkiln._platform.linux.elf import ElfFile
from opkiln._spec.request import FRAMEWORKS
from opkiln._target import find_framework

LIBRARY_NAME = re.compile(r"\.so(\.\d[\w.]*)?$")
GPU_HALF = re.compile(r"(lib.+)_(?:cuda|gpu)\.so")
"""A framework's GPU code is in libraries that are named after those of its CPU code."""


class Installed(NamedTuple):
    name: str
    title: str
    """With its version."""
    root: str
    folders: list[str]
    global_libraries: list[str]

    def libraries(self) -> list[str]:
        return libraries_in(self.folders)

    def is_cpu_only(self) -> bool:
        return not any(GPU_HALF.fullmatch(os.path.basename(path)) for path in self.libraries())


class Environment:
    """The end of a `with` block closes the files opened through it. It can be used again."""

    def __init__(self) -> None:
        _platform.require_linux("an audit")
        self._files: dict[str, ElfFile | None] = {}
        self.program = search.program()
        self.loaded = search.mapped_code()
        self.library_path = search.split_path(search.variable_at_start("LD_LIBRARY_PATH"))
        self.cache = search.cached_libraries()
        self.frameworks = list(filter(None, map(_installed, dict.fromkeys(FRAMEWORKS))))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        while self._files:
            if file := self._files.popitem()[1]:
                file.close()

    def open(self, path: str) -> ElfFile | None:
        if path not in self._files:
            self._files[path] = open_native(path)
        return self._files[path]

    def framework_of(self, path: str) -> Installed | None:
        real = os.path.realpath(path)
        return next((each for each in self.frameworks if real.startswith(f"{each.root}/")), None)

    def later_library_path(self) -> list[str]:
        """Returns the folders that were added to LD_LIBRARY_PATH too late for the dynamic linker to see."""
        now = search.split_path(os.environ.get("LD_LIBRARY_PATH", ""))
        return [folder for folder in now if folder not in self.library_path]

    def prefix_folders(self) -> list[str]:
        """Returns the library folders of this Python's packages, which the dynamic linker does not search."""
        folders = [f"{sys.prefix}/lib"]
        for vendor in (f"{entry}/nvidia" for entry in sys.path if os.path.isabs(entry)):
            folders += [f"{vendor}/{name}/lib" for name in _listing(vendor)]
        return folders

    def all_libraries(self) -> list[str]:
        """Returns every library that could have been linked, the likelier first."""
        folders = [folder for each in self.frameworks for folder in each.folders]
        paths = libraries_in([*folders, *self.library_path, *self.prefix_folders()])
        return [*paths, *(path for listed in self.cache.values() for path in listed), *self.loaded]


def open_native(path: str) -> ElfFile | None:
    """Opens an ELF file for this machine, or returns None if the dynamic linker would pass over it."""
    try:
        file = ElfFile(path) if os.path.isfile(path) else None
    except (OSError, BinaryError):
        return None
    return file if file and file.machine == _platform.machine() else None


def libraries_in(folders: Iterable[str]) -> list[str]:
    return [
        f"{folder}/{name}" for folder in folders for name in _listing(folder) if LIBRARY_NAME.search(name)
    ]


def _listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _installed(name: str) -> Installed | None:
    try:
        framework = find_framework(name)
    except UnavailableError:
        return None
    if not framework.folder or not (folders := framework.library_dirs()):
        return None
    title = f"{name} {framework.facts.get(name, '')}".strip()
    return Installed(
        name,
        title,
        os.path.realpath(framework.folder),
        folders,
        list(filter(os.path.exists, framework.global_libraries())),
    )
