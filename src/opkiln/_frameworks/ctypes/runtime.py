"""Opens a plain C library."""

from __future__ import annotations

from collections.abc import Collection

from opkiln import _platform
from opkiln._base.errors import LoadError
from opkiln._formats import Library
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
    return Opened(
        library.record["contents"]["functions"],
        _platform.loader().open_library(library.path).__getitem__,
        hint,
    )
