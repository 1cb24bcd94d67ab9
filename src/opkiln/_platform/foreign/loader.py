"""The dynamic linker of a process on Windows or macOS."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator


def open_library(path: str) -> ctypes.CDLL:
    # Windows seeks a library's own needs beside it only if the path has backslashes alone.
    return ctypes.CDLL(os.path.normpath(path))


def open_loaded(name: str, folder: str) -> ctypes.CDLL:
    return ctypes.CDLL(f"{name}.dll" if sys.platform == "win32" else f"{folder}/lib{name}.dylib")


def c_library() -> ctypes.CDLL:
    return ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)


def is_loaded(path: str) -> bool:
    if sys.platform == "win32":
        return bool(ctypes.WinDLL("kernel32").GetModuleHandleW(os.path.normpath(path)))
    try:
        return bool(ctypes.CDLL(path, os.RTLD_NOLOAD))
    except OSError:
        return False


@contextlib.contextmanager
def keeping_float_modes() -> Iterator[None]:
    modes = ctypes.create_string_buffer(256)
    c_library().fegetenv(modes)
    try:
        yield
    finally:
        c_library().fesetenv(modes)
