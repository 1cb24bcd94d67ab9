"""This machine and its binaries. The four functions that follow choose the platform; `linux` is the only one."""

from __future__ import annotations

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from typing import TYPE_CHECKING

from opkiln._base.errors import UnavailableError

if TYPE_CHECKING:
    from opkiln._platform.binary import BinaryFile
    from opkiln._platform.protocols import Linker, Loader, Search


def open_binary(path: str) -> BinaryFile:
    """Opens a library or an object file. Raises BinaryError or OSError."""
    from opkiln._platform.linux.elf import ElfFile

    return ElfFile(path)


def loader() -> Loader:
    from opkiln._platform.linux import loader

    return loader


def search() -> Search:
    from opkiln._platform.linux import search

    return search


def linker() -> Linker:
    from opkiln._platform.linux import linker

    return linker


def require_supported() -> None:
    if sys.platform != "linux":
        raise UnavailableError(
            f"opkiln builds and loads extensions on Linux only, and this is {sys.platform}. "
            "Use a Linux machine or container, or WSL."
        )


def machine() -> str:
    return os.uname().machine


def glibc() -> str | None:
    """Returns glibc's version, such as "2.36", or None under another C library."""
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2] or None
    except (OSError, ValueError):
        return None


def python_abi() -> str:
    return EXTENSION_SUFFIXES[0].split(".")[1]


def find_program(name: str, skip: str = "") -> str | None:
    """Finds a program as shutil.which does, but passes over `skip`, so as to look behind a wrapper."""
    candidates = [name] if "/" in name else (f"{folder or '.'}/{name}" for folder in os.get_exec_path())
    for path in candidates:
        if os.access(path, os.X_OK) and os.path.isfile(path) and not (skip and os.path.samefile(path, skip)):
            return os.path.abspath(path)
    return None
