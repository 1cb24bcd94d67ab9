"""A plain C library."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from opkiln._frameworks import Framework

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary

_OTHERS_CXX = r"_ZN(?!K?S[tabsiod]|K?9__gnu_cxx|10__cxxabiv1)"


class Adapter(Framework):
    name = "ctypes"

    def inspect(self, binary: Binary) -> dict[str, Any]:
        uses_cxx_library = any(not s.defined and re.match(_OTHERS_CXX, s.name) for s in binary.dynamic)
        return {"functions": binary.c_functions(), "may_register": uses_cxx_library and binary.macros is None}
