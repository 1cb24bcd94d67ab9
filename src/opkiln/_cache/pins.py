"""Shared locks that keep pruning away from files in use."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator


def pin_forever(path: str) -> int:
    """Keeps pruning away from a file until the descriptor is closed."""
    descriptor = os.open(path, os.O_RDONLY)
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return descriptor


@contextlib.contextmanager
def pin(path: str) -> Iterator[None]:
    descriptor = pin_forever(path)
    try:
        yield
    finally:
        os.close(descriptor)


def is_pinned(path: str) -> bool | None:
    """None where locks cannot tell."""
    try:
        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False
