"""What the framework's own headers declare that the lean ones leave out.

It takes a preprocessor run, not a compile. That tells a typo from a name that the overlay lacks.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from opkiln._build.scan import WORD

_MARKER = re.compile(r'^# \d+ "((?:\\.|[^"\\])*)".*\n', re.M)
_TOKEN = re.compile(r"""\"(?:\\.|[^"\\\n])*"|(?<!\w)'(?:\\.|[^'\\\n])*'|[A-Za-z_]\w*|::|[{}();:<]""")
_UNDECLARED = re.compile(
    r"""['"]([\w:]+)['"](?: was not declared| has not been declared| is not a member of| does not name a"""
    r"""| in namespace '| is not a (?:namespace|template|type)| is undefined)"""
    r"""|(?:undeclared identifier|unknown type name|no (?:template|type) named|no (?:struct|class) named) '(\w+)'"""
    r"""|no member named '(\w+)' in (?:the global )?namespace|namespace "[\w:]+" has no member "(\w+)\""""
)
_CLASS_LACKS_MEMBER = re.compile(r"has no member|no member named")
_NEEDS_A_DEFINITION = re.compile(r"incomplete type|undefined template|used but never defined|expected namespace name")


class Survey(NamedTuple):
    macros: list[str]
    names: list[str]
    """Every identifier at namespace scope."""
    declared: list[str]
    """Those among them that are the names of functions and classes."""

    def culprits(self, message: str, source_line: str) -> list[str] | None:
        """The left-out names that may have caused an error; None if the error is the source's own."""
        if match := _UNDECLARED.search(message):
            name = next(filter(None, match.groups())).rpartition("::")[2]
            return [name] if name in self.names or name in self.macros else None
        if _CLASS_LACKS_MEMBER.search(message) or re.search("No such file|file not found", message):
            return None
        suspects = set(WORD.findall(f"{message} {source_line}"))
        found = sorted(suspects.intersection([*self.declared, *self.macros]))
        return found if found or _NEEDS_A_DEFINITION.search(message) else None


def survey(preprocessed: str, lean_files: Collection[str]) -> Survey:
    """`preprocessed` is the output of -E -dD with the framework's own headers."""
    pieces = _MARKER.split(preprocessed)
    chunks = [(_unescaped(name), text) for name, text in zip(pieces[1::2], pieces[2::2], strict=True)]
    text = "".join(chunk for name, chunk in chunks if name not in lean_files and name[0] != "<")
    kept = "".join(chunk for name, chunk in chunks if name in lean_files)
    macros = set(_defined(text)) - set(_defined(kept))
    names, declared = set(), set()
    for before, token, after in _at_namespace_scope(re.sub(r"(?m)^#.*", "", text)):
        names.add(token)
        is_class = before in ("class", "struct") and after != ";"
        if is_class or (before != "::" and (after == "(" or token == "operator")):
            declared.add(token)
    declared -= {"__attribute__", "decltype", "noexcept", "static_assert", "void", "sizeof", "requires"}
    return Survey(sorted(macros), sorted(names), sorted(declared))


def _defined(text: str) -> list[str]:
    return re.findall(r"(?m)^#define (\w+)", text)


def _unescaped(name: str) -> str:
    raw = name.encode(errors="surrogateescape")
    plain = re.sub(rb"\\([0-7]{3}|.)", lambda m: bytes([int(m[1], 8)]) if len(m[1]) == 3 else m[1], raw)
    return plain.decode(errors="surrogateescape")


def _at_namespace_scope(text: str) -> Iterator[tuple[str, str, str]]:
    tokens = ["", *_TOKEN.findall(text), ""]
    depth, opens_scope = 0, False
    for index, token in enumerate(tokens):
        if token == "(" or (token == "{" and not opens_scope):
            depth += 1
        elif token in (")", "}"):
            depth = max(0, depth - 1)
        elif depth == 0 and token.isidentifier():
            yield tokens[index - 1], token, tokens[index + 1]
        if token in ("{", ";", "("):
            opens_scope = False
        elif depth == 0 and token in ("namespace", "enum", '"C"', '"C++"'):
            opens_scope = True
