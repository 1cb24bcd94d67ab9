"""A plain C library."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opkiln._frameworks.base import Framework, Opened, Setting
from opkiln._host.linker import open_library
from opkiln._variants import Library

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary


class Adapter(Framework):
    name = "ctypes"

    def inspect(self, binary: Binary) -> dict[str, Any]:
        return {"functions": c_functions(binary)}

    def open(self, library: Library, setting: Setting) -> Opened:
        hint = 'A function must not be static or hidden, and in C++ it must be extern "C".'
        return Opened(library.record["contents"]["functions"], open_library(library.path).__getitem__, hint)


def c_functions(binary: Binary) -> list[str]:
    names = {
        symbol.name for symbol in binary.dynamic if symbol.defined and symbol.function and not symbol.local
    }
    return sorted(name for name in names - {"_init", "_fini"} if not name.startswith("_Z"))
