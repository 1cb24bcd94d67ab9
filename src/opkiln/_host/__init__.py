"""Facts about this machine and its binaries. All that is particular to Linux and ELF is here."""

from __future__ import annotations

import os
import sys

from opkiln._errors import UnavailableError


def require_linux() -> None:
    if sys.platform != "linux":
        raise UnavailableError(
            f"opkiln builds and loads extensions on Linux only, and this is {sys.platform}. "
            "Use a Linux machine or container, or WSL."
        )


def machine() -> str:
    return os.uname().machine


def glibc() -> str | None:
    """Such as "2.36"; None under another C library."""
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2] or None
    except (OSError, ValueError):
        return None


def python_abi() -> str:
    from importlib.machinery import EXTENSION_SUFFIXES

    return EXTENSION_SUFFIXES[0].split(".")[1]


def find_program(name: str, skip: str = "") -> str | None:
    """Like shutil.which, but passes over the program that `skip` is, so as to look behind a wrapper."""
    candidates = [name] if "/" in name else (f"{folder or '.'}/{name}" for folder in os.get_exec_path())
    for path in candidates:
        if os.access(path, os.X_OK) and os.path.isfile(path) and not (skip and os.path.samefile(path, skip)):
            return os.path.abspath(path)
    return None
