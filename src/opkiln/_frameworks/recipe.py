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
    umbrella_headers: tuple[str, ...] = ()
    extras: Mapping[str, tuple[str, ...]] = {}
    """Pattern: the headers that follow each of `umbrella_headers` in a source with such a name."""


class SupportRecipe(NamedTuple):
    """A header-only library among the framework's headers, whose large functions are compiled once."""

    library: str
    """Its folder and its namespace."""
    entry: str
    """Its header that defines them all."""
    functions: tuple[tuple[str, tuple[str, ...]], ...]
    """Each header, and names in it. None may be worth inlining into an operator's call."""
    umbrella_header: str
    """The umbrella header that brings the library."""
    used_by: str
    """A pattern for the names of a source that gets the library."""
    configured_by: str
    """A pattern for the macros that could change those functions."""
    tested_versions: tuple[str, str]
    """One of its headers, and a pattern that it matches in those versions. No other version is rewritten."""


class HeaderRecipe(NamedTuple):
    overlays: tuple[Overlay, ...]
    umbrella_headers: Mapping[str, str]
    """Each umbrella header that is worth precompiling, and the usual header of equal meaning."""
    namespaces: tuple[str, ...]
    """Those whose names a source may reach without saying so."""
    doubtful_macros: str
    """A pattern for the macros that the lean headers may lack. An #if on one is checked."""
    usual_source: str
    """`opkiln warm` precompiles what this source needs."""
    support: SupportRecipe | None = None
    named_by: tuple[str, ...] = ()
    """Patterns for the text of a header that may use the framework. Other headers' names do not count."""
