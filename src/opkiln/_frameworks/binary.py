"""What an adapter is shown of a library, to make its record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opkiln._host.elf import Symbol


class Binary(NamedTuple):
    name: str
    """The extension's."""
    dynamic: Sequence[Symbol]
    static: Sequence[Symbol]
    """With those of the objects, which stripping does not touch."""
    macros: Mapping[str, str | None] | None
    """Those that the project defines, with their values where certain. None if another tool compiled it."""
