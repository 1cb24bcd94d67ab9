"""Imports a Python module that needs no framework."""

from __future__ import annotations

import functools
from collections.abc import Collection

from opkiln._base.errors import LoadError
from opkiln._formats import Library
from opkiln._frameworks import LoadContext, Opened, modules


def claims(library: Library) -> Collection[str]:
    return ()


def open_library(library: Library, context: LoadContext) -> Opened:
    if not library.record["contents"]["module"]:
        raise LoadError(
            "it defines no Python module. Add PYBIND11_MODULE, NB_MODULE or a PyInit_ function, "
            'or declare framework="ctypes" for plain C functions.'
        )
    module = modules.import_module(library)
    return Opened(
        modules.public_names(module), functools.partial(getattr, module), "Bind it in the module.", module
    )
