"""The line on stderr that a build of more than a moment shows."""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Self

from opkiln._base import log
from opkiln._base.threads import start_thread
from opkiln._frameworks import is_in_distributed_job

_MOMENT_SECONDS = 1.0
_PLAIN_INTERVAL_SECONDS = 30.0


class Progress:
    """On a terminal one line is redrawn. Elsewhere whole lines are written, and seldom."""

    def __init__(self, activity: str, outcome: str | None = None, plain: bool = False) -> None:
        self.activity, self._outcome = activity, outcome
        self.expected_end: float | None = None
        """By `time.monotonic`."""
        self._terminal = not plain and _is_terminal()
        self._started = time.monotonic()
        self._shown = False
        self._said = activity if log.shows_info() else None
        self._done = threading.Event()
        self._ticker: threading.Thread | None = None

    def __enter__(self) -> Self:
        log.logger.info("%s", self.activity)
        self._ticker = start_thread(self._tick, "opkiln-progress")
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        self._done.set()
        if self._ticker:
            self._ticker.join()
        if self._shown and self._terminal:
            log.write("\r\x1b[K")
        if self._outcome and not failure:
            message = f"{self._outcome} in {self._elapsed():.1f} s"
            log.logger.info("%s", message)
            if self._shown and not log.shows_info():
                log.say(message)

    def _tick(self) -> None:
        delay = _MOMENT_SECONDS
        while not self._done.wait(delay):
            self._shown = True
            if is_in_distributed_job():
                log.warn_once(
                    "a build inside a distributed job can outlast the timeout of the ranks that wait for this one. "
                    "Call ext.load() on every rank before the process group starts, or run `opkiln build` first."
                )
            if self._terminal:
                line = f"opkiln: {self.activity}{self._time_left()} [{self._elapsed():.0f} s]"
                log.write(f"\r\x1b[K{line[: _columns() - 1]}")
            elif self._said != self.activity:
                self._said = self.activity
                log.say(self._said + self._time_left())
            delay = 0.5 if self._terminal else _PLAIN_INTERVAL_SECONDS

    def _time_left(self) -> str:
        left = (self.expected_end or 0) - time.monotonic()
        if left < 1:
            return ""
        return f", about {left / 60:.0f} min left" if left >= 100 else f", about {left:.0f} s left"

    def _elapsed(self) -> float:
        return time.monotonic() - self._started


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):
        return False


def _columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except (OSError, ValueError):
        return 80
