"""Registers and takes back through torch's C interface, which a trial process has without importing torch."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Collection
from typing import Any

from opkiln import _platform


def register_again(state: dict[str, Any]) -> None:
    """Registers namespaces and schemas through torch's C interface, which takes no import and ignores a duplicate."""
    core, handle = _platform.loader().open_library("libtorch_cpu.so"), ctypes.c_void_p()
    for name, found in state.items():
        if found["owner"] is not None:
            file, _, line = found["owner"].rpartition(":")
            core.aoti_torch_library_init_def(_kept(name), _kept(file), int(line or 0), ctypes.byref(handle))
        core.aoti_torch_library_init_fragment(_kept(name), b"", 0, ctypes.byref(handle))
        for schema in found["schemas"]:
            core.aoti_torch_library_def(handle, schema.encode())


def reload_again(state: list[Any]) -> None:
    """Does that, and then loads and takes back each earlier build of an extension."""
    others, history = state
    register_again(others)
    for path, kept, freed in history:
        _platform.loader().open_library(path)
        take_back(path, kept, freed)


@functools.cache
def blocks_in(path: str) -> list[tuple[str, int]]:
    """Returns the name and the address of the variable of each TORCH_LIBRARY block of a loaded library."""
    with _platform.open_binary(path) as file:
        found = [(name, at) for name, at in file.variables("_static_init_") if "TORCH_LIBRARY" in name]
    return [(name, _platform.link_map().base_of(path) + at) for name, at in found]


def take_back(path: str, kept: Collection[str], freed: Collection[str]) -> None:
    """Empties the library's blocks. The dispatcher's entries for the operators in `kept` stay, and the `freed` go."""
    core = _platform.loader().open_library("libtorch_cpu.so")
    for operator in set(kept) - _keepers.keys():
        namespace, keeper = operator.partition("::")[0], _keepers.setdefault(operator, ctypes.c_void_p())
        core.aoti_torch_library_init_impl(_kept(namespace), _UNUSED_KEY, b"opkiln", 0, ctypes.byref(keeper))
        core.aoti_torch_library_impl(keeper, _kept(operator), ctypes.pythonapi.abort)
    for operator in _keepers.keys() & freed:
        core.aoti_torch_delete_library_object(_keepers.pop(operator))
    for name, address in blocks_in(path):
        # The variable is a torch::Library, or in the stable interface a pointer to one.
        library = ctypes.c_void_p.from_address(address) if "STABLE_" in name else ctypes.c_void_p(address)
        core["_ZN5torch7Library5resetEv"](library)


_UNUSED_KEY = b"TESTING_ONLY_GenericWrapper"
_keepers: dict[str, ctypes.c_void_p] = {}
_kept = functools.cache(os.fsencode)  # torch keeps the pointers
