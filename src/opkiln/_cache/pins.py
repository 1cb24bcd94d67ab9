"""Shared locks that keep pruning away from files in use."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Self

if sys.platform != "win32":  # which has no cache
    import fcntl

_TRIES = 200


class Pin:
    """Keeps a file in the store until the end of a `with` block, or for as long as it is referred to."""

    _descriptor = -1

    def __init__(self, path: str) -> None:
        """Pins the file, or raises FileNotFoundError if pruning came first."""
        self._descriptor = os.open(path, os.O_RDONLY)
        for _ in range(_TRIES):
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:  # a pruner is looking at it
                time.sleep(0.005)
                continue
            except OSError:  # locks do not work here
                pass
            break
        if not os.path.exists(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0 and os:  # None as the interpreter ends
            os.close(descriptor)

    __del__ = __exit__


@contextlib.contextmanager
def unless_pinned(paths: Iterable[str]) -> Iterator[bool | None]:
    """Yields True if none is pinned, and then none can be until the block ends. None where locks cannot tell."""
    with contextlib.ExitStack() as files:
        is_free: bool | None = True
        for path in paths:
            try:
                fcntl.flock(files.enter_context(open(path, "r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                is_free = False
                break
            except OSError:
                is_free = None
        yield is_free
