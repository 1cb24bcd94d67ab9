"""The dynamic linker of this process."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator


class _LinkMap(ctypes.Structure):
    """What a handle of dlopen points to."""

    _fields_ = (
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("dynamic", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


def open_library(path: str) -> ctypes.CDLL:
    """Loads a library and binds every symbol now, so that a missing one is an OSError and not a later crash."""
    return ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL)


def open_loaded(name: str, folder: str) -> ctypes.CDLL:
    return ctypes.CDLL(f"lib{name}.so", os.RTLD_NOLOAD)


def c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def is_loaded(path: str) -> bool:
    return loaded_as(path) is not None


def loaded_as(name: str) -> str | None:
    """Returns the file that this process has loaded, and would hand out, for a path or a needed name."""
    try:
        return os.fsdecode(_LinkMap.from_address(ctypes.CDLL(name, os.RTLD_NOLOAD)._handle).name)
    except OSError:
        return None


def base_of(path: str) -> int:
    """Returns where a loaded library is in memory."""
    return int(_LinkMap.from_address(ctypes.CDLL(path, os.RTLD_NOLOAD)._handle).base or 0)


def is_replaced(path: str) -> bool:
    """Returns whether this process has mapped an earlier file of this name, which dlopen would hand out again."""
    with open("/proc/self/maps", "rb") as maps:
        return os.fsencode(f" {os.path.realpath(path)} (deleted)\n") in maps.read()


def missing_library(message: str) -> str | None:
    """Returns the library that an error of the dynamic linker says it did not find."""
    name, is_missing, _ = message.partition(": cannot open shared object file")
    return name if is_missing else None


def lacks_version(library: str, version: str, symbol: str) -> bool:
    """Returns whether the `library` that this process has, or would get, is too old for a versioned symbol."""
    try:
        handle = ctypes.CDLL(library)._handle
    except OSError:
        return True
    lookup = ctypes.CDLL(None).dlvsym
    lookup.restype = ctypes.c_void_p
    return not lookup(ctypes.c_void_p(handle), symbol.encode(), version.encode())


def loaded_libraries() -> list[str]:
    """Returns the paths of this process's libraries, in the order in which they were loaded."""
    paths, address = [], ctypes.CDLL(None)._handle
    while address:
        entry = _LinkMap.from_address(address)
        paths.append(os.fsdecode(entry.name or b""))
        address = entry.next
    return [path for path in paths if "/" in path]


@contextlib.contextmanager
def keeping_float_modes() -> Iterator[None]:
    """Restores this thread's float modes afterwards: a library linked with -ffast-math flushes all subnormals."""
    libm, modes = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    libm.fegetenv(modes)
    try:
        yield
    finally:
        libm.fesetenv(modes)
