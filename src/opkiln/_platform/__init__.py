"""This machine and its binaries. opkiln builds on Linux. On Windows and macOS it only loads."""

from __future__ import annotations

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from typing import TYPE_CHECKING

from opkiln._base.errors import UnavailableError

if TYPE_CHECKING:
    from opkiln._platform.binary import BinaryFile, LibraryFile
    from opkiln._platform.protocols import Linker, LinkMap, Loader, Search

IS_LINUX: bool = sys.platform == "linux"


def open_binary(path: str) -> BinaryFile:
    """Opens a library or an object file of Linux. Raises BinaryError or OSError."""
    from opkiln._platform.linux.elf import ElfFile

    return ElfFile(path)


def read_library(path: str) -> LibraryFile:
    """Opens a library of any platform. Raises BinaryError or OSError."""
    with open(path, "rb") as file:
        if not file.read(4).startswith((b"MZ", b"\xcf\xfa\xed\xfe")):
            return open_binary(path)
    from opkiln._platform.foreign.libraries import ForeignLibrary

    return ForeignLibrary(path)


def loader() -> Loader:
    if IS_LINUX:
        return link_map()
    from opkiln._platform.foreign import loader

    return loader


def link_map() -> LinkMap:
    from opkiln._platform.linux import loader

    return loader


def search() -> Search:
    from opkiln._platform.linux import search

    return search


def linker() -> Linker:
    from opkiln._platform.linux import linker

    return linker


def why_not_building() -> str | None:
    if IS_LINUX:
        return None
    system = {"win32": "Windows", "darwin": "macOS"}.get(sys.platform, sys.platform)
    return (
        f"opkiln compiles only on Linux, and on {system} it loads the portable and ctypes libraries of wheels. "
        "Install a wheel that was built for this machine with OPKILN_TARGET, or work in a Linux container or WSL."
    )


def require_linux(task: str) -> None:
    if not IS_LINUX:
        raise UnavailableError(f"{task} needs Linux. Use a Linux machine or container, or WSL.")


def machine() -> str:
    """Returns "x86_64" or "aarch64" on Linux, and such as "windows-x86_64" or "macos-aarch64" elsewhere."""
    if IS_LINUX:
        return os.uname().machine
    if sys.platform == "win32":  # the interpreter's kind counts, which Windows on Arm may emulate
        return "windows-x86_64" if "(AMD64)" in sys.version else "windows-other"
    return f"{sys.platform.replace('darwin', 'macos')}-{os.uname().machine.replace('arm64', 'aarch64')}"


def glibc() -> str | None:
    """Returns glibc's version, such as "2.36", or None under another C library."""
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2] or None
    except (AttributeError, OSError, ValueError):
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
