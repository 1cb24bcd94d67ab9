"""The dynamic linker of this process."""

from __future__ import annotations

import ctypes
import os

_REHEARSAL_SECONDS = 20
_PR_SET_DUMPABLE = 4


def open_library(path: str) -> ctypes.CDLL:
    """Binds every symbol now, so that a missing one is an OSError and not a crash at the first call."""
    return ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL)


def is_loaded(path: str) -> bool:
    try:
        ctypes.CDLL(path, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def is_replaced(path: str) -> bool:
    """Whether this process has mapped an earlier file of this name, which dlopen would hand out again."""
    with open("/proc/self/maps", "rb") as maps:
        return os.fsencode(f" {os.path.realpath(path)} (deleted)\n") in maps.read()


def lacks_version(library: str, version: str, symbol: str) -> bool:
    """Whether the `library` that this process has, or would get, is too old for a versioned symbol."""
    try:
        handle = ctypes.CDLL(library)._handle
    except OSError:
        return True
    lookup = ctypes.CDLL(None).dlvsym
    lookup.restype = ctypes.c_void_p
    return not lookup(ctypes.c_void_p(handle), symbol.encode(), version.encode())


def fatal_output(path: str) -> str | None:
    """Loads the library in a throwaway copy of this process; gives its last words if that kills it."""
    import signal
    import tempfile

    # The C library's fork, since os.fork runs hooks that are meant for a child that lives on.
    libc = ctypes.PyDLL(None)
    name = os.fsencode(path)
    with tempfile.TemporaryFile() as output:
        child = libc.fork()
        if child == 0:
            try:
                libc.prctl(_PR_SET_DUMPABLE, 0)  # leave no core file
                for number in (signal.SIGALRM, signal.SIGABRT):
                    libc.signal(number, None)
                libc.alarm(_REHEARSAL_SECONDS)
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                libc.dlopen(name, os.RTLD_NOW)
            finally:
                os._exit(0)
        if child < 0:
            return None
        try:
            aborted: bool | None = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGABRT
        except ChildProcessError:  # SIGCHLD is ignored: the child is gone by now, and so is its status
            aborted = None
        output.seek(0)
        words = output.read().decode(errors="replace")
        return words if aborted or (aborted is None and "terminat" in words) else None
