"""The lock that chooses one builder. It only saves work: every result is right without it."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from opkiln._base.forks import holding_forks
from opkiln._base.threads import at_fork, is_elsewhere, start_thread
from opkiln._cache.store import Store

if sys.platform != "win32":  # which has no cache
    import fcntl

HEARTBEAT_SECONDS = 2.0
# A holder that is stopped, or whose host is cut off, keeps its lock but not its heartbeat.
PATIENCE_SECONDS = 30.0
_POLL_SECONDS = 0.02

_open_locks: set[int] = set()
_held: dict[str, int] = {}
"""The thread that holds each lock of this process, by path."""


class BuildLock:
    """Chooses one builder per key.

    The holder unlinks the file when it is done, so a word that it leaves there reaches exactly the
    processes that were waiting.
    """

    def __init__(self, store: Store, key: str) -> None:
        self._path = os.path.join(store.make_folder("locks"), key)
        self._mode = store.mode() & 0o666
        self._descriptor = -1
        self._held = False
        self._process, self._thread = os.getpid(), threading.get_ident()
        self.is_nested = _held.get(self._path) == self._thread
        """Whether this very thread has it, in a build that a signal handler has interrupted."""
        self._done = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        if self._process != os.getpid():
            return
        if self._held:
            _held.pop(self._path, None)
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        self._close()

    def acquire(self) -> bool:
        """Takes the lock, or returns False if another process builds. Where locks do not work, everyone builds."""
        if self.is_nested:
            return True
        while True:
            try:
                with holding_forks():
                    self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, self._mode)
                    _open_locks.add(self._descriptor)
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:
                self._held = self._descriptor >= 0
                return True
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(self._descriptor), os.stat(self._path)):
                    break
            self._close()
        self._held, _held[self._path] = True, self._thread
        with contextlib.suppress(OSError):
            os.fchmod(self._descriptor, self._mode)
        self.write_result({"holder": f"process {os.getpid()} on {os.uname().nodename}"})
        start_thread(self._beat, "opkiln-lock")
        return True

    def write_result(self, word: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            os.ftruncate(self._descriptor, 0)
            os.pwrite(self._descriptor, json.dumps(word).encode(), 0)

    def wait(self, waiting_for: Callable[[str], None]) -> dict[str, Any] | None:
        """Waits until the holder is done or dead and returns its last word, or None if it stops making progress."""
        last_beat, heard = None, time.monotonic()
        while time.monotonic() - heard < PATIENCE_SECONDS:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return self._word()
            except BlockingIOError:
                pass
            except OSError:  # the file vanished on another host
                return {}
            with contextlib.suppress(OSError):
                if (beat := os.fstat(self._descriptor).st_mtime_ns) != last_beat:
                    last_beat, heard = beat, time.monotonic()
                    waiting_for(self._word().get("holder", "another process"))
            time.sleep(_POLL_SECONDS)
        return None

    def _word(self) -> dict[str, Any]:
        try:
            return dict(json.loads(os.pread(self._descriptor, 2**20, 0)))
        except (OSError, ValueError, TypeError):
            return {}

    def _beat(self) -> None:
        while not self._done.wait(HEARTBEAT_SECONDS):
            # A builder that the program has turned to other work may be waiting for its own waiters.
            if not is_elsewhere(self._thread):
                with contextlib.suppress(OSError):
                    os.utime(self._path)

    def _close(self) -> None:
        if self._descriptor in _open_locks:
            with holding_forks():
                _open_locks.discard(self._descriptor)
                os.close(self._descriptor)
        self._descriptor = -1


def _drop_inherited_locks() -> None:
    # A forked child shares its parent's locks, and would hold them past the parent's death.
    _held.clear()
    while _open_locks:
        os.close(_open_locks.pop())


at_fork(after_in_child=_drop_inherited_locks)
