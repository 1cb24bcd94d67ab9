"""Portable operators: a library that describes its own kernels, and a binding for each framework."""

from __future__ import annotations

import hashlib
import os
from typing import TYPE_CHECKING, Any

from opkiln._frameworks import Framework
from opkiln._spec.request import Request

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary

ABI_VERSION = 2
ENTRY_PREFIX = "opkiln_operators_v"


class Adapter(Framework):
    name = "portable"
    folder = os.path.join(os.path.dirname(os.path.dirname(__file__)), "include")
    compile_memory = 2**28

    def __init__(self) -> None:
        self.facts = {"opkiln ABI": f">={ABI_VERSION}"}
        headers = hashlib.sha256()
        for path in sorted(
            f"{top}/{name}" for top, _, names in os.walk(self.folder) for name in names if name.endswith(".h")
        ):
            with open(path, "rb") as file:
                headers.update(file.read())
        self.identity = [headers.hexdigest()]

    def include_dirs(self) -> list[str]:
        return [self.folder]

    def compile_flags(self, request: Request, language: str, with_gpu: bool) -> list[str]:
        return [] if language == "c" else ["-std=c++17"]

    def link_flags(self, request: Request) -> list[str]:
        return ["-pthread"]

    def cmake_variables(self) -> dict[str, str]:
        return {"opkiln_DIR": os.path.join(os.path.dirname(self.folder), "cmake")}

    def inspect(self, binary: Binary) -> dict[str, Any]:
        entries = (s.name for s in binary.dynamic if s.defined and s.name.startswith(ENTRY_PREFIX))
        return {"entries": sorted(entries)}
