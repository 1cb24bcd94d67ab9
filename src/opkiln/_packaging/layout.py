"""Where a wheel puts each file that a package's extensions read."""

from __future__ import annotations

import importlib.metadata
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from opkiln._cache.path_map import is_within
from opkiln._spec.outside import COPIES, INSTALLED, index_key, split_installed
from opkiln._spec.request import Request

_LICENCE = re.compile(r"(LICEN[CS]E|COPYING|NOTICE)\b", re.I)


class Layout:
    """A file of the package keeps its place. One from elsewhere is copied to a folder beside opkiln.toml.

    Places are spelled as paths of the source tree, as if the wheel were unpacked over it.
    """

    def __init__(self, requests: Sequence[Request], home: str, place: str, project: str) -> None:
        """`home` is the folder of the requests' opkiln.toml, and `place` is that folder's path in the wheel."""
        self.home, self._requests = home, requests
        self._package = os.path.normpath(os.path.join(home, *[os.pardir] * place.count("/")))
        self._installed = {
            split_installed(path)[0]: path.removeprefix(INSTALLED).partition("/")[0]
            for request in requests
            for path in _declared_paths(request)
            if path.startswith(INSTALLED)
        }
        # The environment may lie inside the project, so its folders come first.
        self._moves = {folder: f"{home}/{COPIES}/installed/{top}" for folder, top in self._installed.items()}
        self._moves[self._package] = self._package
        self._moves.setdefault(project, f"{home}/{COPIES}/project")

    def source_folder(self, path: str) -> str | None:
        """Returns the package, project or installed package that has this file; None if it is the machine's."""
        return next((folder for folder in self._moves if is_within(os.path.normpath(path), folder)), None)

    def is_installed(self, path: str) -> bool:
        return self.source_folder(path) in self._installed

    def place_of(self, path: str) -> str:
        """Returns where a file will be. For one that is not copied, that is `path` as it was spelled."""
        folder = self.source_folder(path)
        if folder in (None, self._package):
            return path
        return self._moves[folder] + os.path.normpath(path).removeprefix(folder)

    def origin_of(self, place: str) -> str:
        """Undoes `place_of`."""
        plain = os.path.normpath(place)
        moved = (
            f + plain.removeprefix(to) for f, to in self._moves.items() if f != to and is_within(plain, to)
        )
        return next(moved, place)

    def copies(self) -> dict[str, str]:
        """Returns the index by which the installed package finds its copies."""
        return {
            index_key(declared, request.root, self.home): os.path.relpath(place, self.home)
            for request in self._requests
            for declared in _declared_paths(request)
            if not os.path.isabs(declared)
            and (place := self.place_of(request.path(declared))) != request.path(declared)
        }

    def licences(self, files: Collection[str]) -> Iterator[tuple[str, str]]:
        """Yields the path and the place of each licence that covers a copied file."""
        folders = {
            parent
            for path in files
            if (top := self.source_folder(path)) and top != self._package
            for parent in Path(path).parents
            if parent.is_relative_to(top) and (str(parent) != top or top in self._installed)
        }
        for path in (path for folder in folders for path in folder.iterdir()):
            if _LICENCE.match(path.name) and path.is_file():
                yield str(path), self.place_of(str(path))
        for folder in self._installed.keys() & set(map(self.source_folder, files)):
            top = self._installed[folder]
            for distribution in importlib.metadata.distributions(path=[os.path.dirname(folder)]):
                listed = distribution.files or ()
                for file in listed if any(file.parts[0] == top for file in listed) else ():
                    if file.parts[0].endswith(".dist-info") and _LICENCE.match(file.name):
                        yield (
                            str(file.locate()),
                            f"{self._moves[folder]}/licenses/{distribution.name}/{file.name}",
                        )


def _declared_paths(request: Request) -> list[str]:
    return [*request.sources, *request.include_dirs, *request.public_headers]
