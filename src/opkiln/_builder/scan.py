"""A quick reading of a source and the project's headers that it includes, with no preprocessor.

It sees every branch of each #if, so it may report too much. It follows an #include of a macro only
if a #define spells the name out.
"""

from __future__ import annotations

import functools
import io
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opkiln._cache import digest

# Each branch starts with a plain character, which lets the search skip all others.
_COMMENT_OR_LITERAL = re.compile(
    r"""\#[ \t]*include[ \t]*<[^>\n]*>
        |/(?:/[^\n]*|\*(?:[^*]++|\*(?!/))*+(?:\*/)?)
        |"(?:(?<=\bR")|(?<=\b[uUL]R")|(?<=\bu8R"))(?P<mark>[^\s()\\]{0,16})\(.*?(?:\)(?P=mark)"|\Z)
        |"(?:\\.|[^"\\\n]++)*+"?
        |'(?<!\w')(?:\\.|[^'\\\n]++)*+'?""",
    re.S | re.X,
)
_DIRECTIVE = re.compile(r"\n[ \t]*#[ \t]*(\w*)[ \t]*(.*)")
_HEADER = re.compile(r'([<"])([^>"]+)[>"]')
_MANY_HEADERS = 40
# A header in a folder, but for the system's and opkiln's own.
_OF_A_LIBRARY = re.compile(r"(?!(sys|linux|arpa|netinet|opkiln)/).*/")
WORD = re.compile(r"[A-Za-z_]\w*")


class Statement(NamedTuple):
    directive: str
    text: str


class File:
    def __init__(self, text: str) -> None:
        self.statements = [
            Statement(name, rest.strip()) for name, rest in _DIRECTIVE.findall(f"\n{without_comments(text)}")
        ]

    def defined_macros(self) -> list[str]:
        return [
            name
            for directive, text in self.statements
            if directive == "define"
            for name in WORD.findall(text)[:1]
        ]


class Scanner:
    def __init__(self, include_dirs: Sequence[str]) -> None:
        self._include_dirs = include_dirs
        self._files: dict[str, File] = {}
        self._included: dict[str, list[str]] = {}
        self._real_folder = functools.cache(os.path.realpath)

    def file(self, path: str) -> File:
        if path not in self._files:
            try:
                self._files[path] = digest.parsed(path, _file_of)
            except OSError:
                return File("")
        return self._files[path]

    def find(self, includer: str, text: str) -> str | None:
        """Returns the project's file that `#include text` names, or None."""
        if not (match := _HEADER.match(text)):
            return None
        folders = [os.path.dirname(includer)] if match[1] == '"' else []
        paths = (os.path.join(folder, match[2]) for folder in (*folders, *self._include_dirs))
        return next(filter(os.path.isfile, paths), None)

    def closure(self, starts: Iterable[str]) -> list[str]:
        # A link to a header is a file of its own, since it can be pointed elsewhere.
        found = {self._located(path): path for path in starts}
        pending = list(found.values())
        while pending:
            includer = pending.pop()
            for path in self._included_by(includer):
                if (real := self._located(path)) not in found:
                    found[real] = path
                    pending.append(path)
        return list(found.values())

    def _included_by(self, includer: str) -> list[str]:
        if includer not in self._included:
            self._included[includer] = [
                path for text in self.includes(includer) if (path := self.find(includer, text))
            ]
        return self._included[includer]

    def _located(self, path: str) -> str:
        folder, _, name = path.rpartition("/")
        return f"{self._real_folder(folder or '/')}/{name}"

    def includes(self, path: str) -> list[str]:
        """Returns what a file includes, and each header name that one of its macros holds, which may be included."""
        statements = self.file(path).statements
        named = (
            "".join(text.split(None, 1)[1:]).strip()
            for directive, text in statements
            if directive == "define"
        )
        return [
            *(text for directive, text in statements if directive.startswith("include")),
            *filter(_HEADER.fullmatch, named),
        ]


def may_be_large(scanner: Scanner, files: Sequence[str]) -> bool:
    """Guesses whether a source with these files of the project's includes a large library."""
    return len(files) > _MANY_HEADERS or any(
        _OF_A_LIBRARY.match(header_name(text) or "") and not scanner.find(path, text)
        for path in files
        for text in scanner.includes(path)
    )


def _file_of(data: bytes) -> File:
    return File(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace").read())


def without_comments(text: str) -> str:
    return _COMMENT_OR_LITERAL.sub(
        lambda m: " " if m[0][0] == "/" or m.lastgroup else m[0], text.replace("\\\n", "")
    )


def header_name(text: str) -> str | None:
    match = _HEADER.match(text)
    return match[2] if match else None


def _without_strings(line: re.Match[str]) -> str:
    return re.sub(r'"(?:\\.|[^"\\]++)*+"?', " ", line[0])
