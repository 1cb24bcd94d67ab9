"""What the framework's own headers declare that the lean ones leave out.

It takes a preprocessor run, not a compile. That tells a typo from a name that the overlay lacks.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from opkiln._builder import depfile, plan
from opkiln._builder.context import BuildContext
from opkiln._builder.scan import WORD
from opkiln._cache import digest
from opkiln._toolchain.flags import as_system

_MARKER = re.compile(r'^# \d+ "((?:\\.|[^"\\])*)".*\n', re.M)
_TOKEN = re.compile(r""""(?:\\.|[^"\\\n])*"|(?<!\w)'(?:\\.|[^'\\\n])*'|[A-Za-z_]\w*|::|[{}();:<]""")
_UNDECLARED = re.compile(
    r"""['"]([\w:]+)['"](?: was not declared| has not been declared| is not a member of| does not name a"""
    r"""| in namespace '| is not a (?:namespace|template|type)| is undefined)"""
    r"""|(?:undeclared identifier|unknown type name|no (?:template|type|struct|class) named) '(\w+)'"""
    r"""|no member named '(\w+)' in (?:the global )?namespace|namespace "[\w:]+" has no member "(\w+)["]"""
)
_SOURCES_OWN_FAULT = re.compile(
    r"has no member|no member named|No such file|file not found|cannot open source"
)
_NEEDS_A_DEFINITION = re.compile(
    r"incomplete type|undefined template|expected namespace name|must be a (class or )?namespace name"
)
_NOT_NAMES = ("__attribute__", "decltype", "noexcept", "static_assert", "void", "sizeof", "requires")


class Omissions(NamedTuple):
    macros: list[str]
    names: Mapping[str, list[str]]
    """Every identifier at namespace scope, by its innermost namespace."""
    declared: Mapping[str, list[str]]
    """Those among them that are the names of functions and classes."""

    def missing_names(self, message: str, source_line: str, namespaces: Collection[str]) -> list[str] | None:
        """Returns the left-out names that may have caused an error, or None if the error is the source's own."""
        visible = {"", *namespaces, *re.findall(r"(\w+)::", message), *re.findall(r"::(\w+)", message)}
        if match := _UNDECLARED.search(message):
            name = next(filter(None, match.groups())).rpartition("::")[2]
            known = name in self.macros or any(name in self.names.get(space, ()) for space in visible)
            return [name] if known else None
        if _SOURCES_OWN_FAULT.search(message):
            return None
        left_out = [*self.macros, *(name for space in visible for name in self.declared.get(space, ()))]
        found = sorted(set(WORD.findall(f"{message} {source_line}")).intersection(left_out))
        return found if found or _NEEDS_A_DEFINITION.search(message) else None


def find_omissions(
    context: BuildContext, umbrella_headers: Sequence[str], lean_folders: Sequence[str], lean: object
) -> Omissions | None:
    """Returns what the lean headers omit, or None if the preprocessor fails.

    `lean` says what `lean_folders` hold, for the key under which the answer is kept.
    """
    key = digest.of_value(
        [context.compiler_identity("c++"), context.target.environment, umbrella_headers, lean]
    )
    if known := context.store.read_note(key):
        return Omissions(*known)
    folder = context.folder()
    source, text, rule = (os.path.join(folder, name) for name in ("umbrella.h", "umbrella.i", "umbrella.d"))
    with open(source, "w", encoding="utf-8") as file:
        file.writelines(f"#include <{umbrella_header}>\n" for umbrella_header in umbrella_headers)
    host = context.compilers["c++"]
    start = [*host.argv, *plan.family_flags(host.family, "c++")]
    end = [*context.flags["c++"], "-w", "-x", "c++", source]
    commands = [
        [*start, *as_system(lean_folders), *end, "-M", "-MF", rule],
        [*start, *end, "-E", "-dD", "-o", text],
    ]
    if any(outcome.status for outcome in context.runner.map(context.run, commands, 2)):
        return None
    with open(text, encoding="utf-8", errors="surrogateescape") as file:
        found = omissions_in(file.read(), set(depfile.read_depfile(rule, context.root)))
    context.store.write_note(key, found)
    return found


def omissions_in(preprocessed: str, lean_files: Collection[str]) -> Omissions:
    """Finds what `lean_files` omit of `preprocessed`, the output of -E -dD with the framework's own headers."""
    pieces = _MARKER.split(preprocessed)
    chunks = [(_unescaped(name), text) for name, text in zip(pieces[1::2], pieces[2::2], strict=True)]
    text = "".join(chunk for name, chunk in chunks if name not in lean_files and name[0] != "<")
    kept = "".join(chunk for name, chunk in chunks if name in lean_files)
    names: dict[str, set[str]] = {}
    declared: dict[str, set[str]] = {}
    for space, before, token, after in _at_namespace_scope(re.sub(r"(?m)^#.*", "", text)):
        names.setdefault(space, set()).add(token)
        is_class = before in ("class", "struct") and after != ";"
        is_function = before != "::" and (after == "(" or token == "operator") and token not in _NOT_NAMES
        if is_class or is_function:
            declared.setdefault(space, set()).add(token)
    return Omissions(
        sorted(_defined(text) - _defined(kept)),
        {space: sorted(found) for space, found in names.items()},
        {space: sorted(found) for space, found in declared.items()},
    )


def _defined(text: str) -> set[str]:
    return set(re.findall(r"(?m)^#define (\w+)", text))


def _unescaped(name: str) -> str:
    raw = name.encode(errors="surrogateescape")
    plain = re.sub(rb"\\([0-7]{3}|.)", lambda m: bytes([int(m[1], 8)]) if len(m[1]) == 3 else m[1], raw)
    return plain.decode(errors="surrogateescape")


def _at_namespace_scope(text: str) -> Iterator[tuple[str, str, str, str]]:
    """Yields each identifier outside classes, bodies and parameter lists, with its namespace and neighbours."""
    tokens = ["", *_TOKEN.findall(text), ""]
    spaces, depth = [""], 0
    opening: str | None = None  # the namespace that the next brace will be in
    naming = False
    for index, token in enumerate(tokens):
        if depth:
            depth += (token in ("(", "{")) - (token in (")", "}"))
        elif token == "{" and opening is not None:
            spaces.append(opening)
        elif token in ("(", "{"):
            depth = 1
        elif token == "}":
            spaces = spaces[:-1] or [""]
        elif token in ("namespace", "enum", '"C"', '"C++"'):
            opening, naming = spaces[-1], token == "namespace" and tokens[index - 1] != "inline"
        elif token.isidentifier():
            yield opening if naming and opening else spaces[-1], tokens[index - 1], token, tokens[index + 1]
            if naming and token != "__attribute__":
                opening = token
        if token in ("{", ";") or (token == "(" and not naming):
            opening, naming = None, False
