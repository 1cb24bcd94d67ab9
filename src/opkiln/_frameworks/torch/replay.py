"""Repeats this process's registrations in that of a trial load, which does not import torch."""

from __future__ import annotations

import ctypes
import functools
import os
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


_kept = functools.cache(os.fsencode)  # torch keeps the pointers
