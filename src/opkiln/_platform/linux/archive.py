"""The symbol index of a static library."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator

_INDEX_WIDTHS = {b"/": 4, b"/SYM64/": 8}


class Archive:
    """Answers as an ElfFile does. Any other kind of file counts as an empty archive."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._names: set[str] = set()
        with open(path, "rb") as file:
            magic, header = file.read(8), file.read(60)
            width, size = _INDEX_WIDTHS.get(header[:16].rstrip()), header[48:58].strip()
            if magic in (b"!<arch>\n", b"!<thin>\n") and width and size.isdigit():
                index = file.read(int(size))
                count = int.from_bytes(index[:width], "big")
                self._names = set(os.fsdecode(index[width * (count + 1) :]).split("\0"))

    def exports(self, name: str, version: str | None = None) -> bool:
        return name in self._names

    def exports_containing(self, fragment: str) -> Iterator[str]:
        return iter(sorted(name for name in self._names if fragment in name))

    def definitions(self, names: Collection[str]) -> set[str]:
        return self._names.intersection(names)
