"""Loads a library in a new process first, to see whether its static constructors would abort this one."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from opkiln import _platform
from opkiln._load import trial_process
from opkiln._load.trial_process import LOADING, SURVIVED
from opkiln._platform import processes
from opkiln._platform.binary import BinaryError

_SECONDS = 60
_RUNTIME = re.compile(r"lib(c|m|dl|rt|pthread|util|gcc_s|stdc\+\+|c\+\+(abi)?|g?omp|atomic)\.so|ld-")


def abort_message(
    path: str, prepare: Callable[[Any], None] | None = None, state: object = None
) -> str | None:
    """Returns what the process said if loading aborted it; None if it did not, or if that cannot be told.

    The process first loads those of our libraries that could clash with this one, then calls `prepare(state)`.
    """
    if not (argv := processes.script_command(trial_process.__file__)):
        return None
    trial = {
        "path": [folder for folder in sys.path if isinstance(folder, str)],
        "libraries": _related_to(path),
        "prepare": prepare and [prepare.__module__, prepare.__name__, state],
        "library": path,
    }
    try:
        done = processes.capture(argv, _SECONDS, given=json.dumps(trial).encode())
    except (OSError, subprocess.TimeoutExpired):
        return None
    _, reached, said = done.stderr.decode(errors="replace").partition(LOADING)
    # Where SIGCHLD is ignored, every exit status reads 0.
    aborted = done.returncode == -signal.SIGABRT or (not done.returncode and "terminat" in said)
    return said if reached and aborted and SURVIVED not in said else None


def _related_to(path: str) -> list[str]:
    """Returns the loaded libraries that it needs, and those that need one of them, in the order of their loading."""
    with _platform.open_binary(path) as library:
        needed = {name for name in library.needed() if not _RUNTIME.match(name)}
    related = []
    for other in _platform.loader().loaded_libraries():
        try:
            with _platform.open_binary(other) as file:
                if needed.intersection((file.soname(), os.path.basename(other), *file.needed())):
                    related.append(other)
        except (OSError, BinaryError):
            continue
    return related
