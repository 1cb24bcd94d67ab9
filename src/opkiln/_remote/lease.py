"""Chooses one builder in a fleet, by creating an object that must not exist yet. It only saves work.

The holder rewrites its lease while it lives, and deletes it when it is done or has failed. A lease that stops
changing is passed over by creating the next of its series, so no clock is shared and nothing is overwritten.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import threading
import time
from collections.abc import Callable
from typing import Literal, Self

from opkiln._formats import REMOTE_LAYOUT
from opkiln._remote.address import Refused, RemoteError
from opkiln._remote.bucket import Bucket, Found, TooLarge, start_thread

HEARTBEAT_SECONDS = 5.0
PATIENCE_SECONDS = 30.0
LONGEST_WAIT_SECONDS = 1800.0
# Clocks may differ, but hardly by this much.
_SURELY_DEAD_SECONDS = 900
_POLL_SECONDS = (0.5, 5.0)
_LARGEST = 1024
_RESIGNED = b"resigned"

Outcome = Literal["absent", "ended", "dead", "too long"]
# Its own generator, since the program may have seeded the shared one alike on every rank.
_random = random.SystemRandom()


class Lease:
    def __init__(self, bucket: Bucket, name: str) -> None:
        self._bucket, self._name = bucket, name
        self._token = f"{os.urandom(8).hex()} process {os.getpid()} on {os.uname().nodename}"
        self._generation = 0
        self.has_waited = False
        self._started = time.monotonic()
        self._done = threading.Event()
        self._heart: threading.Thread | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if not self._heart:
            return
        self._done.set()
        self._heart.join()
        with contextlib.suppress(RemoteError):  # then the others pass it over
            if failure and not issubclass(failure, Exception):  # interrupted, so one other node should go on
                self._bucket.put(self._path(self._generation), _RESIGNED)
                return
            for generation in range(self._generation + 1):
                self._bucket.delete(self._path(generation))

    def abandon(self) -> None:
        """Stops the heartbeat and leaves the lease in place, for when the remote has stopped answering."""
        self._done.set()
        self._heart = None

    def acquire(self) -> bool:
        if not self._bucket.replace(self._path(self._generation), f"0 {self._token}".encode(), None):
            return False
        self._heart = start_thread(self._beat)
        return True

    def wait(self, waiting_for: Callable[[str], None], expects_successor: bool) -> Outcome:
        """Waits for the holder and returns the outcome. After "dead", it moves on to the series' next lease."""
        last, heard = None, time.monotonic()
        while (waited := time.monotonic() - self._started) < LONGEST_WAIT_SECONDS:
            try:
                found = self._bucket.get(self._path(self._generation), _LARGEST)
            except TooLarge:
                return self._pass_over()
            except Refused:
                found = None
            silence = time.monotonic() - heard
            if not found:
                if last is not None:
                    self._generation = 0  # its holder has deleted the whole series
                    return "ended"
                if not (expects_successor and self.has_waited) or silence > PATIENCE_SECONDS / 2:
                    return "absent"
            elif self._is_given_up(found) or (found.data == last and silence > PATIENCE_SECONDS):
                return self._pass_over()
            elif found.data != last:
                last, heard, self.has_waited = found.data, time.monotonic(), True
                holder = found.data.decode(errors="replace").split(" ", 2)[-1]
                waiting_for(holder if holder.isprintable() else "another node")
            time.sleep(min(max(waited / 4, _POLL_SECONDS[0]), _POLL_SECONDS[1]) * _random.uniform(0.75, 1.25))
        return "too long"

    def _is_given_up(self, found: Found) -> bool:
        # It is our own if the answer to our write was lost, and the write was repeated.
        is_ours = found.data.endswith(self._token.encode())
        return is_ours or found.data == _RESIGNED or 0 < found.modified < time.time() - _SURELY_DEAD_SECONDS

    def _pass_over(self) -> Outcome:
        self._generation += 1
        return "dead"

    def _beat(self) -> None:
        for count in itertools.count(1):
            if self._done.wait(HEARTBEAT_SECONDS):
                return
            with contextlib.suppress(RemoteError):
                self._bucket.put(self._path(self._generation), f"{count} {self._token}".encode())

    def _path(self, generation: int) -> str:
        return f"{REMOTE_LAYOUT}/leases/{self._name}.{generation}"
