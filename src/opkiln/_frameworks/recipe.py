"""How an adapter describes cheaper stand-ins for its framework's umbrella headers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Overlay(NamedTuple):
    """A folder of lean headers, searched before the framework's own.

    Patterns are regular expressions, searched in the source's names, one qualified name a line.
    """

    folder: str
    unless: str
    """A source with such a name gets the framework's own headers in place of this folder's."""
    doors: tuple[str, ...] = ()
    extras: Mapping[str, tuple[str, ...]] = {}
    """Pattern: the headers that follow each of `doors` in a source with such a name."""


class HeaderRecipe(NamedTuple):
    overlays: tuple[Overlay, ...]
    doors: Mapping[str, str]
    """Each umbrella header that is worth precompiling, and the usual header of equal meaning."""
    namespaces: tuple[str, ...]
    """Those whose names a source may reach without saying so."""
    doubtful_macros: str
    """A pattern for the macros that the lean headers may lack. An #if on one is checked."""
    usual_source: str
    """`opkiln warm` precompiles what this source needs."""
