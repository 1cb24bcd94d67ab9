"""Takes the folders of one project and one environment out of paths, and puts them back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from opkiln._platform import find_program


class PathMap:
    """`/home/me/proj/a.h` is `<root>/a.h`; `<PATH>/as` is whichever `as` the PATH has today."""

    def __init__(self, folders: Mapping[str, str], programs: Mapping[str, str | None] = {}) -> None:
        self.folders = {label: folder.rstrip("/") for label, folder in folders.items()}
        self._programs = programs
        self._longest_first = sorted(self.folders.items(), key=lambda item: -len(item[1]))

    def to_placeholder(self, path: str) -> str:
        for label, folder in self._longest_first:
            if is_within(path, folder):
                return f"<{label}>{path[len(folder) :]}"
        return path

    def to_path(self, name: str) -> str:
        """Returns the path that `name` stands for here, or "", which no file is called, if there is none."""
        if name[0] != "<":
            return name
        label, _, rest = name[1:].partition(">")
        if label in self.folders:
            return self.folders[label] + rest or "/"
        if label == "PATH":
            return find_program(rest[1:]) or ""
        program = self._programs.get(label) or ""
        # `<CXX>/g++` is the g++ that a wrapper finds on the PATH.
        return find_program(rest[1:], skip=program) or "" if rest else program


def is_within(path: str, folder: str) -> bool:
    return path.startswith(folder) and path[len(folder) : len(folder) + 1] in ("", "/")


def is_within_any(path: str, folders: Iterable[str]) -> bool:
    return f"{path}/".startswith(tuple([f"{folder}/" for folder in folders]))
