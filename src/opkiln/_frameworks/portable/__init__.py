"""Portable operators: a library that describes its own kernels, and a binding for each framework."""

from __future__ import annotations

import hashlib
import os
from typing import TYPE_CHECKING, Any

from opkiln._errors import LoadError
from opkiln._frameworks.base import Framework, Opened, Setting
from opkiln._spec.request import Request
from opkiln._variants import Library

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary

ABI_VERSION = 1
ENTRY_PREFIX = "opkiln_operators_v"


class Adapter(Framework):
    name = "portable"
    folder = os.path.join(os.path.dirname(__file__), "include")
    compile_memory = 2**28

    def __init__(self) -> None:
        self.facts = {"opkiln ABI": f">={ABI_VERSION}"}
        headers = hashlib.sha256()
        for path in sorted(f"{top}/{name}" for top, _, names in os.walk(self.folder) for name in names):
            with open(path, "rb") as file:
                headers.update(file.read())
        self.identity = [headers.hexdigest()]

    def include_dirs(self) -> list[str]:
        return [self.folder]

    def compile_flags(self, request: Request, language: str) -> list[str]:
        return [] if language == "c" else ["-std=c++17"]

    def link_flags(self, request: Request) -> list[str]:
        return ["-pthread"]

    def inspect(self, binary: Binary) -> dict[str, Any]:
        entries = (s.name for s in binary.dynamic if s.defined and s.name.startswith(ENTRY_PREFIX))
        return {"entries": sorted(entries)}

    def open(self, library: Library, setting: Setting) -> Opened:
        from opkiln._frameworks.portable.operators import open_operators

        entries, entry = library.record["contents"]["entries"], f"{ENTRY_PREFIX}{ABI_VERSION}"
        if entry not in entries:
            raise LoadError(
                f"it describes its operators by {entries[0]}, which needs a newer opkiln. Upgrade opkiln."
                if entries
                else f"it does not export {entry}. Include <opkiln/op.h>, and let no version script hide that symbol."
            )
        return open_operators(library, entry)
