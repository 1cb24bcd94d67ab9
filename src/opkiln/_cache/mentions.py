"""The files that a source names, and that no dependency file lists."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from typing import NamedTuple

from opkiln._cache import digest

_PROBE = re.compile(r"""_(?:has_include|has_embed|HAS_INCLUDE)\w*(?:\s*\(\s*[<"]([^>"\n]+)[>"])?""")
_ONLY_TESTED = re.compile(r"def(ined)?[\s(]+\w*$")
_CONDITION = re.compile(r"#[ \t]*(?:el)?if\b.*")
_EMBEDS = re.compile(r'\.inc(?:bin\b|lude\s*\\?")')
# Whatever could be a file's name, in quotes, in escaped quotes or in angle brackets.
_LITERAL = re.compile(r'[<"](?=([^<>"\\\n\0]{1,255}+)(?:[>"]|\\"))')


class Mentions(NamedTuple):
    probed: Collection[str] = ()
    """The names whose existence it tests."""
    probes_by_macro: bool = False
    embeds: bool = False
    """Whether it has the assembler read a file."""
    literals: Collection[str] = ()


def mentions_of(path: str, is_own: bool) -> Mentions:
    """Returns the files that a source or header names. A system header is read only for what it plainly tests."""
    try:
        return digest.parsed(path, _in_own_file if is_own else _in_system_file)
    except OSError:
        return Mentions()


def mentions_in(text: str) -> Mentions:
    text = text.replace("\\\r\n", "").replace("\\\n", "")
    probes = _probes(text)
    # Any macro may stand for __has_include, so every name in a condition counts.
    tested = _LITERAL.findall("\n".join(_CONDITION.findall(text)))
    literals = set(_LITERAL.findall(text))
    return Mentions({*filter(None, probes), *tested}, not all(probes), bool(_EMBEDS.search(text)), literals)


def _in_own_file(data: bytes) -> Mentions:
    return mentions_in(os.fsdecode(data))


def _in_system_file(data: bytes) -> Mentions:
    return Mentions(set(filter(None, _probes(os.fsdecode(data)))))


def _probes(text: str) -> list[str]:
    """Returns the names that __has_include and its like test, with "" for each that is not spelled out."""
    found = _PROBE.finditer(text)
    return [m[1] or "" for m in found if not _ONLY_TESTED.search(text, max(0, m.start() - 40), m.start())]
