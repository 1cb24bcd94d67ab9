"""`guard.py OWNER SESSION MARK` kills a build's processes once their owner has died.

It runs beside every build, so it imports nothing that takes time.
"""

import os
import sys
import time

_KILL, _STOP = 9, 19


def kill_marked(mark: str, session: int) -> None:
    """Kills the processes with `mark` in their environment, and their descendants.

    A server that a compiler has started, such as sccache's, has left the session and lives on.
    """
    members: set[int] = set()
    # Each is stopped before its children are listed, so that none can start another unseen.
    while new := _members(mark.encode(), session, members) - members:
        _send(new, _STOP)
        members |= new
    _send(members, _KILL)


def _members(mark: bytes, session: int, known: set[int]) -> set[int]:
    found = set()
    for name in filter(str.isdecimal, os.listdir("/proc")):
        fields = _read(f"/proc/{name}/stat").rpartition(b")")[2].split()
        if fields and (
            int(fields[1]) in known
            or (int(fields[3]) == session and mark in _read(f"/proc/{name}/environ").split(b"\0"))
        ):
            found.add(int(name))
    return found


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _send(processes: set[int], signal: int) -> None:
    for process in processes:
        try:
            os.kill(process, signal)
        except OSError:  # it has just ended
            continue


if __name__ == "__main__":
    while os.getppid() == int(sys.argv[1]):
        time.sleep(0.1)
    kill_marked(sys.argv[3], int(sys.argv[2]))
