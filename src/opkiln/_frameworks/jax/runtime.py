"""Opens a library for JAX."""

from __future__ import annotations

import ctypes
from collections.abc import Collection

import jax  # noqa: F401

from opkiln import _platform
from opkiln._formats import Library
from opkiln._frameworks import LoadContext, Opened, modules
from opkiln._frameworks.jax import Adapter, handlers


def claims(library: Library) -> Collection[str]:
    return ()


def open_library(library: Library, context: LoadContext) -> Opened:
    contents = library.record["contents"]
    handle = _platform.loader().open_library(library.path)
    module = modules.import_module(library) if contents["module"] else None
    functions = {
        name: ctypes.cast(handle[name], ctypes.c_void_p).value or 0 for name in contents["functions"]
    }
    members = {name: getattr(module, name) for name in modules.public_names(module)} if module else {}
    names = {form for name in (*functions, *members) for form in (name, handlers.operator_name(name))}
    hint = "Define it with XLA_FFI_DEFINE_HANDLER_SYMBOL, and do not hide it with -fvisibility=hidden."
    return Opened(names, handlers.Handlers(library, functions, members, Adapter().api).find, hint, module)
