"""C++ names as the programmer wrote them."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable


def demangle(symbol: str) -> str:
    """The symbol itself if it is not mangled, or if this machine has no C++ library."""
    return (symbol.startswith("_Z") and _demangler()(symbol)) or symbol


@functools.cache
def _demangler() -> Callable[[str], str | None]:
    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return lambda symbol: None
    function.restype = ctypes.c_void_p
    free = ctypes.CDLL(None).free

    def call(symbol: str) -> str | None:
        address = function(os.fsencode(symbol), None, None, None)
        if not address:
            return None
        try:
            return os.fsdecode(ctypes.string_at(address))
        finally:
            free(ctypes.c_void_p(address))

    return call
