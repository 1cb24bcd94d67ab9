"""A quick reading of a source and the project's headers that it includes, with no preprocessor.

It sees every branch of each #if, so it may report too much. It follows an #include of a macro only
if a #define spells the name out.
"""

from __future__ import annotations

import functools
import io
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opkiln._base.namedtuple import cached_property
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
_NAME = re.compile(r"namespace +\w+(?= *[;{\n])|[A-Za-z_]\w*(?:::\w+)*")
WORD = re.compile(r"[A-Za-z_]\w*")
CONDITIONS = ("if", "ifdef", "ifndef", "elif", "elifdef", "elifndef")


class Statement(NamedTuple):
    directive: str
    """Empty for a line of code."""
    text: str


_CODE = Statement("", "")


class File:
    def __init__(self, text: str) -> None:
        self._code = without_comments(text)
        self._mentioned: dict[tuple[str, ...], bool] = {}
        self.statements: list[Statement] = []
        pieces = _DIRECTIVE.split(f"\n{self._code}")
        for code, directive, rest in itertools.zip_longest(pieces[::3], pieces[1::3], pieces[2::3]):
            self.statements += [_CODE] if code and not code.isspace() else []
            self.statements += [Statement(directive, rest.strip())] if directive else []

    @cached_property
    def names(self) -> frozenset[str]:
        """Returns its identifiers with their qualifiers, and "namespace x" for each that is opened or used."""
        code = re.sub(r'(?m)^(?![ \t]*#[ \t]*include).*".*$', _without_strings, self._code)
        joined = "::".join(map(str.strip, code.split("::")))
        names = {match[0] for match in _NAME.finditer(joined)}
        opened = [name.split()[1] for name in names if " " in name]
        return frozenset((*names, *opened))

    def mentions(self, patterns: tuple[str, ...]) -> bool:
        if patterns not in self._mentioned:
            self._mentioned[patterns] = any(re.search(pattern, self._code) for pattern in patterns)
        return self._mentioned[patterns]

    @cached_property
    def tested_macros(self) -> set[str]:
        """Returns the names in its conditions, its own include guard aside."""
        conditions = [text for directive, text in self.statements if directive in CONDITIONS]
        return set(WORD.findall(" ".join(conditions))) - {self.guard()}

    @cached_property
    def macro_texts(self) -> list[tuple[str, list[str]]]:
        """Returns each macro that it defines, with the names in its text."""
        definitions = (WORD.findall(text) for directive, text in self.statements if directive == "define")
        return [(words[0], words[1:]) for words in definitions if words]

    def defined_macros(self) -> list[str]:
        return [
            name
            for directive, text in self.statements
            if directive == "define"
            for name in WORD.findall(text)[:1]
        ]

    def guard(self) -> str | None:
        first = [statement for statement in self.statements[:3] if statement.directive != "pragma"][:2]
        if [directive for directive, _ in first] != ["ifndef", "define"]:
            return None
        tested, defined = first
        return (
            tested.text if tested.text == defined.text and self.statements[-1].directive == "endif" else None
        )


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
