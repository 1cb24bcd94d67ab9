"""Threads, and a lock between them that cannot be waited for in vain."""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from opkiln._base.errors import LoadError

PATIENCE_SECONDS = 30.0

_owners: dict[str, int] = {}
_awaited: dict[int, str] = {}


def start_thread(
    work: Callable[[], object], name: str, daemon: bool | None = True
) -> threading.Thread | None:
    """Starts a thread and returns it, or None if the process may have no more threads."""
    thread = threading.Thread(target=work, name=name, daemon=daemon)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def at_fork(**hooks: Callable[[], object]) -> None:
    """Does what os.register_at_fork does, where processes can fork."""
    if hasattr(os, "fork"):
        os.register_at_fork(**hooks)


def _without_collecting(builtin: Callable[[], Any]) -> Any:
    """Calls a built-in that makes frame objects for other threads.

    Python 3.11 may collect garbage at any allocation. Inside sys._current_frames that can deadlock the whole
    interpreter, and inside f_back it can let the frame's thread return, and then read freed memory.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return builtin()
    try:
        # No bytecode runs between the three, so no other thread sees the collector off, or forks it so.
        return tuple(map(operator.call, (gc.disable, builtin, gc.enable)))[1]
    except BaseException:  # from an audit hook
        gc.enable()
        raise


def innermost_frames() -> dict[int, FrameType]:
    """Returns the frame that each thread is in."""
    frames: dict[int, FrameType] = _without_collecting(sys._current_frames)  # noqa: TID251
    return frames


def stack_of(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields this frame, and then its callers'."""
    while frame:
        yield frame
        frame = _without_collecting(functools.partial(getattr, frame, "f_back"))


def package_of(frame: FrameType) -> str:
    return (
        str(frame.f_globals.get("__name__"))
        .partition(".")[0]
        .removeprefix("_frozen_")
        .removesuffix("_external")
    )


def is_elsewhere(thread: int) -> bool:
    """Tells whether a thread runs the program's own code, such as a hook or a signal handler, and not opkiln's."""
    modules = map(package_of, stack_of(innermost_frames().get(thread)))
    return next((name for name in modules if name not in sys.stdlib_module_names), "opkiln") != "opkiln"


@contextlib.contextmanager
def exclusive(task: str) -> Iterator[None]:
    """Lets one thread at a time do `task`, which completes "another thread is ...".

    A thread for which the owner is waiting, directly or not, goes in as the owner itself would.
    """
    thread = threading.get_ident()
    is_nested = _owners.get(task) == thread
    try:
        if _owners.setdefault(task, thread) != thread:
            _wait(task, thread)
        yield
    finally:
        if not is_nested and _owners.get(task) == thread:
            del _owners[task]


def _wait(task: str, thread: int) -> None:
    blocked_at, since = None, time.monotonic()
    try:
        _awaited[thread] = task
        while (owner := _owners.setdefault(task, thread)) != thread and not _waits_for(owner, thread):
            frame = innermost_frames().get(owner)
            is_blocked = frame and package_of(frame) in ("threading", "importlib") and is_elsewhere(owner)
            if not is_blocked or frame is not blocked_at:
                blocked_at, since = frame, time.monotonic()
            elif time.monotonic() - since > PATIENCE_SECONDS:
                raise LoadError(
                    f"another thread is {task}, and has been waiting there for {PATIENCE_SECONDS:.0f} s, perhaps "
                    "for this thread or for a module that it is importing. Move that wait out of the hook."
                )
            time.sleep(0.002)
    finally:
        _awaited.pop(thread, None)


def _waits_for(owner: int | None, thread: int) -> bool:
    chain: list[int] = []
    while owner and owner not in chain:
        chain.append(owner)
        owner = _owners.get(_awaited.get(owner, ""))
    return thread in chain


def _forget_other_threads() -> None:
    _awaited.clear()
    for task in [task for task, owner in _owners.items() if owner != threading.get_ident()]:
        del _owners[task]


at_fork(after_in_child=_forget_other_threads)
