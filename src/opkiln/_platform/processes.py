"""Starts other programs."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from opkiln._base.forks import holding_forks
from opkiln._platform import guard

PROCESS_LIMIT = (
    "this user or container may start no more processes or threads. "
    "Raise that limit (`ulimit -u`, or the container's pids limit), or lower OPKILN_JOBS."
)


def start(argv: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Starts a program while forks wait, since a child that was forked meanwhile would keep the pipes open."""
    with holding_forks():
        return subprocess.Popen(argv, **{"stdin": subprocess.DEVNULL, **options})


def capture(
    argv: Sequence[str],
    seconds: float,
    cwd: str | None = None,
    environment: Mapping[str, str] | None = None,
    given: bytes = b"",
) -> subprocess.CompletedProcess[bytes]:
    """Runs a program and captures its output, as subprocess.run does. Raises OSError or TimeoutExpired."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with start(argv, cwd=cwd, env=environment, **pipes) as process:
        try:
            output, errors = process.communicate(given, seconds)
        finally:
            process.kill()
    return subprocess.CompletedProcess(argv, process.returncode, output, errors)


def met_the_limit(output: str) -> bool:
    """Returns whether a program has said that it could not start another."""
    return bool(re.search(r"Resource temporarily unavailable|[Cc]annot fork|can't fork", output))


def why_not_started(error: OSError) -> str:
    return (
        PROCESS_LIMIT if error.errno == errno.EAGAIN else f"{error.strerror}. Repair it, or choose another."
    )


def script_command(path: str) -> list[str] | None:
    """Returns the command for a script that needs no package; None in a program that has no Python to start."""
    if not sys.executable or getattr(sys, "frozen", False):
        return None
    return [sys.executable, "-I", "-S", path]


class Family:
    """The processes of one build, and theirs. They end with this process, however it ends."""

    def __init__(self) -> None:
        self.variables = {"OPKILN_BUILD_ID": os.urandom(8).hex()}
        """Each member must be started with these."""
        self._mark = "{}={}".format(*next(iter(self.variables.items())))
        self._owner = os.getpid()
        self._guard: subprocess.Popen[bytes] | None = None

    def guard(self) -> None:
        """Starts the process that stops the members if this one dies."""
        if not self._guard and (argv := script_command(guard.__file__)):
            quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
            with contextlib.suppress(OSError):  # then the compiler cannot start either, and that is reported
                self._guard = start(
                    [*argv, str(self._owner), str(os.getsid(0)), self._mark],
                    cwd="/",
                    start_new_session=True,
                    **quiet,
                )

    def kill(self) -> None:

        if self._owner == os.getpid():
            guard.kill_marked(self._mark, os.getsid(0))

    def release(self) -> None:
        if self._guard and self._owner == os.getpid():
            self._guard.kill()
            self._guard.wait()
