"""The process of a trial load. trial.py gives it its instructions on standard input."""

import contextlib
import ctypes
import importlib
import json
import os
import sys

LOADING, SURVIVED = "<opkiln: loading>", "<opkiln: survived>"
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _KILL = 1, 4, 9


def _main() -> None:
    trial, libc = json.load(sys.stdin), ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, _KILL)
    libc.prctl(_PR_SET_DUMPABLE, 0)  # leave no core file
    sys.path[:] = trial["path"]
    for path in trial["libraries"]:
        _load(path)
    if trial["prepare"]:
        module, function, state = trial["prepare"]
        getattr(importlib.import_module(module), function)(state)
    os.write(2, LOADING.encode())
    try:
        ctypes.CDLL(trial["library"])
    except OSError as error:
        os.write(2, os.fsencode(str(error)))
        os._exit(1)
    os.write(2, SURVIVED.encode())
    os._exit(0)


def _load(path: str) -> None:
    with contextlib.suppress(OSError):  # the real load reports it
        ctypes.CDLL(path)


if __name__ == "__main__":
    _main()
