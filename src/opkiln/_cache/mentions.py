"""The files that a source names, and that no dependency file lists."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from typing import NamedTuple

from opkiln._cache import digest

_PROBE = re.compile(
    r"""(defined\s*\(?\s*|def\s+)?\b\w*?has_(?:include|embed)\w*(?:\s*\(\s*[<"]([^>"\n]+)[>"])?""", re.I
)
_CONDITION = re.compile(r"(?m)^[ \t]*#[ \t]*(?:el)?if\b.*")
_EMBEDS = re.compile(r'\.incbin\b|\.include\s*\\?"')
# Whatever could be a file's name, in quotes, in escaped quotes or in angle brackets.
_LITERAL = re.compile(r'(?=[<"]([^<>"\\\n\0]{1,255}+)(?:[>"]|\\"))')


class Mentions(NamedTuple):
    probed: Collection[str] = ()
    """The names whose existence it tests."""
    probes_by_macro: bool = False
    embeds: bool = False
    """Whether it has the assembler read a file."""
    literals: Collection[str] = ()


def mentions_of(path: str, is_own: bool) -> Mentions:
    """A system header is read only for what it plainly tests."""
    try:
        return digest.parsed(path, _in_own_file if is_own else _in_system_file)
    except OSError:
        return Mentions()


def mentions_in(text: str) -> Mentions:
    text = re.sub(r"\\\r?\n", "", text)
    probes = _probes(text)
    # Any macro may stand for __has_include, so every name in a condition counts.
    tested = _LITERAL.findall("\n".join(_CONDITION.findall(text)))
    literals = {match[1] for match in _LITERAL.finditer(text)}
    return Mentions({*filter(None, probes), *tested}, not all(probes), bool(_EMBEDS.search(text)), literals)


def _in_own_file(data: bytes) -> Mentions:
    return mentions_in(os.fsdecode(data))


def _in_system_file(data: bytes) -> Mentions:
    return Mentions(set(filter(None, _probes(os.fsdecode(data)))))


def _probes(text: str) -> list[str]:
    """Returns an empty name for each that is not spelled out."""
    if "has_include" not in (lower := text.lower()) and "has_embed" not in lower:
        return []
    return [name for is_only_tested, name in _PROBE.findall(text) if not is_only_tested]
