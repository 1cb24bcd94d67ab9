"""Loads a library in a new process first, to see whether its static constructors would abort this one."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Collection
from typing import Any

from opkiln import _platform
from opkiln._load import trial_process
from opkiln._load.trial_process import LOADING, SURVIVED
from opkiln._platform import processes
from opkiln._platform.binary import BinaryError

_SECONDS = 60
_RUNTIME = re.compile(r"lib(c|m|dl|rt|pthread|util|gcc_s|stdc\+\+|c\+\+(abi)?|g?omp|atomic)\.so|ld-")


def abort_message(
    path: str,
    prepare: Callable[[Any], None] | None = None,
    state: object = None,
    without: Collection[str] = (),
    must_load: bool = False,
) -> str | None:
    """Returns what the process said if loading aborted it; None if it did not, or if that cannot be told.

    The process first loads those of our libraries that could clash with this one, but for those `without` names,
    and then calls `prepare(state)`. With `must_load`, whatever else keeps it from loading this one raises OSError.
    """
    argv, said, reached, status = processes.script_command(trial_process.__file__), "", "", 0
    trial = {
        "path": [folder for folder in sys.path if isinstance(folder, str)],
        "libraries": [other for other in _related_to(path) if other not in without],
        "prepare": prepare and [prepare.__module__, prepare.__name__, state],
        "library": path,
    }
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if argv:
            done = processes.capture(argv, _SECONDS, given=json.dumps(trial).encode())
            (_, reached, said), status = (
                done.stderr.decode(errors="replace").partition(LOADING),
                done.returncode,
            )
    # Where SIGCHLD is ignored, every exit status reads 0.
    aborted = status == -signal.SIGABRT or (not status and "terminat" in said)
    if must_load and SURVIVED not in said and not (reached and aborted):
        raise OSError(
            said or "it could not be tried in a new process first. Restart the process to use the new code."
        )
    return said if reached and aborted and SURVIVED not in said else None


def _related_to(path: str) -> list[str]:
    """Returns the loaded libraries that it needs, and those that need one of them, in the order of their loading."""
    with _platform.open_binary(path) as library:
        needed = {name for name in library.needed() if not _RUNTIME.match(name)}
    related = []
    for other in _platform.link_map().loaded_libraries():
        try:
            with _platform.open_binary(other) as file:
                if needed.intersection((file.soname(), os.path.basename(other), *file.needed())):
                    related.append(other)
        except (OSError, BinaryError):
            continue
    return related
