"""Makes a fork wait for a moment at which its child can go on using opkiln.

A child has only the thread that forked. It would wait for ever for a module that another thread was importing,
and it would keep open the pipes of a process that another thread was starting.
"""

from __future__ import annotations

import _imp
import contextlib
import itertools
import logging  # noqa: F401  # its hook takes a lock that imports need, so it must be registered before ours
import threading
import time
from collections.abc import Iterable, Iterator
from types import FrameType

from opkiln._base.threads import at_fork, exclusive, innermost_frames, package_of, stack_of

# The importing thread may itself be waiting for the one that forks.
_PATIENCE_SECONDS = 60.0

_IMPORTING = ("_find_and_load", "_lock_unlock_module")

_holders: list[int] = []
_forking: list[int] = []
"""The threads whose fork is under way. Each has the interpreter's import lock, so no import can start."""


@contextlib.contextmanager
def holding_forks() -> Iterator[None]:
    """Makes other threads' forks wait until this short block has ended."""
    thread = threading.get_ident()
    try:
        _holders.append(thread)
        while _forking and thread not in _forking and _holders.count(thread) == 1:
            _holders.remove(thread)
            time.sleep(0.001)
            _holders.append(thread)
        yield
    finally:
        with contextlib.suppress(ValueError):  # an interrupt came before it was added
            _holders.remove(thread)


@contextlib.contextmanager
def registering() -> Iterator[None]:
    """Guards dlopen and the frameworks' registries. Builds and hooks run outside it."""
    with exclusive("loading a library"), holding_forks():
        yield


def is_importing_for_opkiln(frames: Iterable[FrameType]) -> bool:
    """Tells whether these frames, from the innermost, have an import that opkiln's code has started."""
    inside = itertools.dropwhile(lambda frame: frame.f_code.co_name not in _IMPORTING, frames)
    return any(package_of(frame) == "opkiln" for frame in inside)


def _await_a_safe_moment() -> None:
    thread, deadline = threading.get_ident(), time.monotonic() + _PATIENCE_SECONDS
    while True:
        _imp.acquire_lock()
        _forking.append(thread)
        stacks = [stack_of(frame) for other, frame in innermost_frames().items() if other != thread]
        is_safe = set(_holders) <= {thread} and not any(map(is_importing_for_opkiln, stacks))
        if is_safe or time.monotonic() > deadline:
            return
        _let_others_go_on()
        time.sleep(0.002)


def _let_others_go_on() -> None:
    if (thread := threading.get_ident()) in _forking:
        _forking.remove(thread)
        _imp.release_lock()


def _forget_other_threads() -> None:
    _holders[:] = [thread for thread in _holders if thread == threading.get_ident()]
    _let_others_go_on()


at_fork(before=_await_a_safe_moment, after_in_parent=_let_others_go_on, after_in_child=_forget_other_threads)
