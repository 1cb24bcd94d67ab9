"""Reads, from a library's symbols, what it will register with torch's dispatcher."""

from __future__ import annotations

import re
from typing import Any

from opkiln._frameworks.binary import Binary

_BLOCK = r"L(?P<length>\d+)(?P<rest>(?:STABLE_)?TORCH_LIBRARY(?P<kind>_FRAGMENT|_IMPL)?_static_init_.*)"
_REGISTERING_CALLS = ("_ZN5torch7LibraryC", "_ZN3c1017RegisterOperators", "aoti_torch_library_init")


def registrations(binary: Binary, library_header: str) -> dict[str, Any] | None:
    """Returns the namespaces of each kind of block, or None if the library registers nothing."""
    calls = [s.name for s in binary.dynamic if not s.defined and s.name.startswith(_REGISTERING_CALLS)]
    if not calls:
        return None
    found: dict[str | None, set[str]] = {None: set(), "_FRAGMENT": set(), "_IMPL": set()}
    foreseeable = binary.macros is not None and not any("RegisterOperators" in call for call in calls)
    with open(library_header, encoding="utf-8") as header:  # older versions take the name as it was typed
        macros = (binary.macros or {}) if "C10_STRINGIZE(ns)" in header.read() else {}
    for symbol in binary.static:
        # In a C++ namespace the mangled name has a prefix and a suffix.
        if "_static_init_" in symbol.name and (match := re.search(_BLOCK, symbol.name)):
            name = match["rest"][: int(match["length"])].partition("_static_init_")[2]
            if match["kind"]:  # there may be many such blocks, so a counter follows
                name = name.rpartition("_")[0]
            # The symbol has the name as it was typed, and torch gets it with macros expanded.
            expanded = macros.get(name, name)
            foreseeable &= expanded is not None and expanded not in macros
            found[match["kind"]].add(expanded or name)
    return {
        "owned": sorted(found[None]),
        "shared": sorted(found["_FRAGMENT"]),
        "implemented": sorted(found["_IMPL"]),
        "foreseeable": foreseeable and any(found.values()),
    }
