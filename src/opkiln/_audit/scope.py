"""A model of the dynamic linker: which files a library would bring in, found as dlopen would find them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from opkiln._audit.environment import Environment, Installed
from opkiln._audit.extensions import dependency_near, vendors_library
from opkiln._platform.linux import search
from opkiln._platform.linux.elf import ElfFile


class Unpacked(NamedTuple):
    """A wheel in a temporary folder."""

    root: str
    libraries: Sequence[str]
    site: str
    """Where it would be installed, which a run path may reach into."""


class Module:
    def __init__(
        self, file: ElfFile, parent: Module | None, framework: Installed | None, loaded: bool
    ) -> None:
        self.file, self.path = file, file.path
        self.parent, self.framework, self.loaded = parent, framework, loaded
        self.needs: dict[str, Module] = {}


class Absence(NamedTuple):
    """A needed library that the dynamic linker would not find."""

    name: str
    user: Module
    searched: tuple[str, ...]
    stand_in: Module | None
    """A file of that name where the dynamic linker does not look."""
    reason: str
    """Where the stand-in is: "framework", "late", "beside" or "elsewhere"."""


class Scope:
    """The libraries of the `imported` frameworks count as loaded, so they win over others of their name."""

    def __init__(
        self, environment: Environment, imported: Sequence[Installed] = (), wheel: Unpacked | None = None
    ) -> None:
        self._environment, self._imported, self._wheel = environment, imported, wheel
        self._by_name: dict[str, Module] = {}
        self._by_file: dict[str, Module] = {}
        self._expanded: set[Module] = set()
        self.absences: list[Absence] = []
        self._program = self._open(environment.program, None)
        preloaded = (self._find(name, self._program) for name in search.preloads() if self._program)
        self.everywhere = self.closure(filter(None, [self._program, *preloaded]))
        """Those whose symbols every library sees: Python, what it is linked to, and LD_PRELOAD."""

    def load(self, path: str) -> list[Module]:
        """Returns the library, then all that it needs."""
        return self.closure(filter(None, [self._open(path, None)]))

    def closure(self, roots: Iterable[Module]) -> list[Module]:
        """Returns `roots` and all they need, breadth first: the first file found under a name serves everyone."""
        modules = list(dict.fromkeys(roots))
        for module in modules:
            if module not in self._expanded:
                self._expanded.add(module)
                for name in module.file.needed():
                    if found := self._find(name, module) or self._note_absence(name, module):
                        module.needs[name] = found
            modules += [each for each in dict.fromkeys(module.needs.values()) if each not in modules]
        return modules

    def _find(self, name: str, user: Module) -> Module | None:
        if "/" in name:
            return self._open(search.expand(name, user.path), user)
        found = self._by_name.get(name) or self._already_loaded(name)
        if found := found or self._first(self._candidates(name, user), user):
            self._by_name[name] = found
        return found

    def _candidates(self, name: str, user: Module) -> Iterator[str]:
        yield from dependency_near(user.path, name)
        yield from (f"{folder}/{name}" for framework in self._imported for folder in framework.folders)
        for _, folder in self._places(user):
            yield from (
                self._environment.cache.get(name, []) if folder == search.CACHE else [f"{folder}/{name}"]
            )
        yield from vendors_library(user.path, name)

    def _already_loaded(self, name: str) -> Module | None:
        stem = name.partition(".so")[0]
        for path in self._environment.loaded:
            file_name = os.path.basename(path)
            file = self._environment.open(path) if file_name.startswith(stem) else None
            if file and name == (file.soname() or file_name):
                return self._open(path, None)
        return None

    def _places(self, user: Module) -> Iterator[tuple[str, str]]:
        """Yields the places to search, in the order of ld.so(8), each with what put it on the list."""
        if not user.file.runpath():
            # An RPATH serves all that a file brings in, a RUNPATH only what it names itself.
            chain = [user]
            while parent := chain[-1].parent:
                chain.append(parent)
            for module in dict.fromkeys(filter(None, [*chain, self._program])):
                if not module.file.runpath():
                    yield from self._expand("RPATH", module.file.rpath(), module.path)
        yield from self._expand("LD_LIBRARY_PATH", self._environment.library_path, self._environment.program)
        yield from self._expand("RUNPATH", user.file.runpath(), user.path)
        if not user.file.shuns_default_folders():
            yield from (("", folder) for folder in (search.CACHE, *search.default_folders()))

    def _expand(self, origin: str, entries: Iterable[str], owner: str) -> Iterator[tuple[str, str]]:
        for entry in entries:
            folder = search.expand(entry, owner)
            yield origin, folder
            if self._wheel and folder.startswith(self._wheel.root):
                yield origin, os.path.normpath(self._wheel.site + folder.removeprefix(self._wheel.root))

    def _note_absence(self, name: str, user: Module) -> Module | None:
        """Notes a missing library, and returns any stand-in of its name, so that its symbols go unreported."""
        environment, file_name = self._environment, os.path.basename(name)
        packaged = map(os.path.dirname, self._wheel.libraries if self._wheel else ())
        elsewhere = {
            "beside": [os.path.dirname(user.path), *dict.fromkeys(packaged)],
            "framework": [folder for each in environment.frameworks for folder in each.folders],
            "late": environment.later_library_path(),
            "elsewhere": environment.prefix_folders(),
        }
        copies = (
            (copy, reason)
            for reason, folders in elsewhere.items()
            if (copy := self._first([f"{folder}/{file_name}" for folder in folders], user))
        )
        stand_in, reason = next(copies, (None, ""))
        places = [("", os.path.dirname(name))] if "/" in name else self._places(user)
        searched = dict.fromkeys(f"{folder} ({origin})" if origin else folder for origin, folder in places)
        self.absences.append(Absence(name, user, tuple(searched), stand_in, reason))
        return stand_in

    def _first(self, paths: Iterable[str], user: Module) -> Module | None:
        return next(filter(None, (self._open(path, user) for path in paths)), None)

    def _open(self, path: str, parent: Module | None) -> Module | None:
        if not os.path.exists(path):
            return None
        real = os.path.realpath(path)
        if real not in self._by_file:
            file = self._environment.open(search.located(path))
            if not file:
                return None
            environment = self._environment
            self._by_file[real] = Module(
                file, parent, environment.framework_of(real), real in environment.loaded
            )
            if soname := file.soname():
                self._by_name.setdefault(soname, self._by_file[real])
        return self._by_file[real]
