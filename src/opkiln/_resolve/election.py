"""One process builds, and the others that want the same library wait for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from opkiln._cache.location import writable_store
from opkiln._cache.locks import BuildLock
from opkiln._cache.store import Store
from opkiln._errors import BuildError, UnavailableError
from opkiln._job import Job
from opkiln._log import warn_once
from opkiln._resolve.reasons import why_not_cached
from opkiln._variants import Library

if TYPE_CHECKING:
    from opkiln._resolve import Resolved


def build_or_wait(
    job: Job, force: bool, look_up: Callable[[Job], Resolved | None]
) -> tuple[Library, Store, bool]:
    """The library, its store, and whether it is still what the sources say."""
    if not job.settings.jit:
        raise compiling_is_off(job)
    store = writable_store(job.settings.cache_dir)
    while True:
        with _storage_errors(job, store), BuildLock(store, job.key) as lock:
            word = None if lock.acquire() else _wait(job, lock)
            if not force and (found := look_up(job)):
                return found.library, store, True
            if word is None:
                return _build(job, store, force, lock)
        if "error" in word:
            from opkiln._build.library import state_of_sources

            if word["sources"] == state_of_sources(job):
                raise BuildError(word["error"])


def compiling_is_off(job: Job) -> UnavailableError:
    reasons = "".join(f"\n  {reason}" for reason in why_not_cached(job))
    return UnavailableError(
        f"cannot load extension {job.request.name!r}: no library fits, and compiling is off.{reasons}\n"
        "Unset OPKILN_JIT (now 0) to compile it here, or fill the cache on a machine that may compile."
    )


def _build(job: Job, store: Store, force: bool, lock: BuildLock) -> tuple[Library, Store, bool]:
    from opkiln._build.library import build_library, state_of_sources

    sources = state_of_sources(job)
    try:
        library, current = build_library(job, store, force)
    except BuildError as error:
        if error._repeatable:
            lock.leave_word({"error": str(error), "sources": sources})
        raise
    return library, store, current


def _wait(job: Job, lock: BuildLock) -> dict[str, Any] | None:
    from opkiln._build.progress import Progress

    name = job.request.name
    with Progress(f"waiting for another process, which is building {name}") as progress:

        def waiting_for(holder: str) -> None:
            progress.activity = f"waiting for {holder}, which is building {name}"

        word = lock.wait(waiting_for)
    if word is None:
        warn_once(f"the process that was building {name} has stopped responding; building it here")
    return word


@contextlib.contextmanager
def _storage_errors(job: Job, store: Store) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        from opkiln._build.diagnostics import storage_error

        raise storage_error(job.request.name, store, error) from error
