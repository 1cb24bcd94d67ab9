"""The tail of a source: its lines after the last #include, which can be compiled as they were typed."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from opkiln._cache import digest
from opkiln._fast_headers.slicing import Slice

_DIRECTIVE = re.compile(rb"(?m)^[ \t]*#[ \t]*(if|endif|include|import)(?:.*\\\r?\n)*.*\n")
_MARKER = re.compile(rb"(?m)^# \d+ .*$")
# Each piece is a literal, a word, or any other character but a space.
_PIECE = re.compile(rb""" "(?:\\.|[^"\\\n])*" | \w+ | \S """, re.X)
_MOST_COUNTED = 100_000


class Typed(NamedTuple):
    line: int
    """The tail's first."""
    before: str
    """A digest of the lines before it."""
    tail: bytes
    """With a line marker."""


def split(source: str) -> Typed | None:
    """Finds a source's tail. A wrong split does no harm, since `restored_macros` checks it."""
    text = Path(source).read_bytes()
    depth = start = 0
    is_pending = False
    for directive in _DIRECTIVE.finditer(text):
        depth += (directive[1] == b"if") - (directive[1] == b"endif")
        is_pending |= directive[1] in (b"include", b"import")
        if is_pending and not depth:
            start, is_pending = directive.end(), False
    if not start:
        return None
    line, name = text.count(b"\n", 0, start) + 1, re.sub(rb'["\\]', rb"\\\g<0>", os.fsencode(source))
    return Typed(line, digest.of_bytes(text[:start]), b'# %d "%s"\n%s' % (line, name, text[start:]))


def restored_macros(typed: Typed, sliced: Slice, expand: Callable[[bytes], bytes | None]) -> bytes | None:
    """Returns the directives after which the typed tail means what it did in the whole text, or None if none do."""
    macros, wanted = sliced.read("macros.h"), _pieces(sliced.read("tail.ii"))
    for _ in range(2):
        found = _pieces(expand(macros + typed.tail) or b"")
        if found == wanted:
            return macros
        # The headers may have advanced __COUNTER__, by as much as the first number differs.
        pair = next((pair for pair in zip(wanted, found, strict=False) if pair[0] != pair[1]), (b"", b""))
        numbers = [int(number) for piece in pair for number in re.findall(rb"\d{1,9}", piece)[-1:]]
        if len(numbers) != 2 or not 0 < numbers[0] - numbers[1] < _MOST_COUNTED:
            break
        macros += b"#if __COUNTER__\n#endif\n" * (numbers[0] - numbers[1])
    return None


def _pieces(text: bytes) -> list[bytes]:
    return _PIECE.findall(_MARKER.sub(b"", text))
