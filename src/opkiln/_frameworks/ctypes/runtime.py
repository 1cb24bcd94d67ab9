"""Opens a plain C library."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from opkiln import _platform
from opkiln._base.errors import LoadError, OpkilnError
from opkiln._formats import EMULATOR_FACT, EMULATOR_SYMBOL, Library
from opkiln._frameworks import LoadContext, Opened


def claims(library: Library) -> Collection[str]:
    return ()


def open_library(library: Library, context: LoadContext) -> Opened:
    # One from elsewhere may belong to a framework after all, and register with it as it loads.
    may_abort = library.record["contents"]["may_register"] and not _platform.loader().is_loaded(library.path)
    if may_abort and (message := context.abort_message()) is not None:
        raise LoadError(
            f"loading it would abort the process: {message.strip()[:500]}\n"
            "If it registers operators with a framework, declare that framework."
        )
    hint = 'A function must not be static or hidden, and in C++ it must be extern "C".'
    opened = _platform.loader().open_library(library.path)
    names = [name for name in library.record["contents"]["functions"] if name != EMULATOR_SYMBOL]
    is_emulated = EMULATOR_FACT in library.record["facts"]
    return Opened(
        names, functools.partial(_raising_faults, opened) if is_emulated else opened.__getitem__, hint
    )


def _raising_faults(library: Any, name: str) -> Any:
    """Returns a function of an emulated library, which raises what has gone wrong in its kernels."""
    import ctypes

    function, take_fault = library[name], library[EMULATOR_SYMBOL]
    take_fault.restype = ctypes.c_char_p

    def check(result: Any, called: Any, arguments: Any) -> Any:
        if fault := take_fault():
            raise OpkilnError(f"{name}: {fault.decode(errors='replace')}")
        return result

    function.errcheck = check
    return function
