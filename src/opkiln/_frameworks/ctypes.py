"""A plain C library."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from opkiln._errors import LoadError
from opkiln._frameworks.base import Framework, Opened, Setting
from opkiln._host.linker import is_loaded, open_library
from opkiln._variants import Library

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary

_OTHERS_CXX = r"_ZN(?!K?S[tabsiod]|K?9__gnu_cxx|10__cxxabiv1)"


class Adapter(Framework):
    name = "ctypes"

    def inspect(self, binary: Binary) -> dict[str, Any]:
        uses_cxx_library = any(not s.defined and re.match(_OTHERS_CXX, s.name) for s in binary.dynamic)
        return {"functions": binary.c_functions(), "may_register": uses_cxx_library and binary.macros is None}

    def open(self, library: Library, setting: Setting) -> Opened:
        # One from elsewhere may belong to a framework after all, and register with it as it loads.
        if library.record["contents"]["may_register"] and not is_loaded(library.path):
            from opkiln._host.trial import abort_message

            if (message := abort_message(library.path)) is not None:
                raise LoadError(
                    f"loading it would abort the process: {message.strip()[:500]}\n"
                    "If it registers operators with a framework, declare that framework."
                )
        hint = 'A function must not be static or hidden, and in C++ it must be extern "C".'
        return Opened(library.record["contents"]["functions"], open_library(library.path).__getitem__, hint)
