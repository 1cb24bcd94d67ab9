"""The string literals of a library, which outlast its stripping."""

from __future__ import annotations

import os

# A compiler may store a short string as constants of this many bytes, each inside an instruction.
_PIECE = 8


class Literals:
    """Searches a library's bytes for a text. Either answer may be yes by chance."""

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            self._data = file.read()

    def has_whole(self, text: str) -> bool:
        return os.fsencode(text) in self._data

    def has_start_of(self, text: str) -> bool:
        """Tells whether the library has the first bytes of a text, which may have become a std::string."""
        return os.fsencode(text)[:_PIECE] in self._data
