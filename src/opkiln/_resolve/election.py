"""One process builds, and the others that want the same library wait for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from opkiln._cache.location import writable_store
from opkiln._cache.locks import BuildLock
from opkiln._cache.store import Store
from opkiln._errors import BuildError, UnavailableError
from opkiln._job import Job
from opkiln._log import warn_once
from opkiln._resolve.reasons import note_build, why_no_library, why_not_cached, why_not_prebuilt
from opkiln._variants import Library


def build_or_wait(job: Job, force: bool, cached: Callable[[Job], Library | None]) -> Library:
    require_compiling(job)
    if not force and (turned_down := why_not_prebuilt(job)):
        warn_once(
            f"compiling {job.request.name} from its sources, since no shipped library fits: {' | '.join(turned_down)}"
        )
    store = writable_store(job.settings.cache_dir)
    library, current = _elect(job, store, force, cached)
    if not current:  # a file was edited meanwhile
        library, current = _elect(Job(job.request, job.settings, job.dependencies), store, False, cached)
    if not current:
        warn_once(
            f"{job.request.name} is not cached: its files keep changing, or the compiler cannot list their names "
            "(a newline or a backslash in a path). OPKILN_VERBOSE=1 shows which."
        )
    return library


def require_compiling(job: Job) -> None:
    """Raises unless this machine may and can compile the job."""
    from opkiln._build.requirements import require_tools

    name = job.request.name
    if not job.settings.jit:
        raise UnavailableError(
            f"cannot load extension {name!r}: no library fits, and compiling is off.{_indented(why_no_library(job))}\n"
            "Unset OPKILN_JIT (now 0) to compile it here, or fill the cache on a machine that may compile."
        )
    try:
        require_tools(job)
    except UnavailableError as error:
        turned_down = _indented([*why_not_prebuilt(job), *why_not_cached(job)])
        remark = (
            f"\nExtension {name!r} must be compiled, since no library fits:{turned_down}"
            if turned_down
            else ""
        )
        raise UnavailableError(f"{error}{remark}") from None


def _indented(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)


def _elect(
    job: Job, store: Store, force: bool, cached: Callable[[Job], Library | None]
) -> tuple[Library, bool]:
    """The library, and whether it is still what the sources say."""
    while True:
        with _storage_errors(job, store), BuildLock(store, job.key) as lock:
            word = None if lock.acquire() else _wait(job, lock)
            if not force and (found := cached(job)):
                return found, True
            if word is None:
                return _build(job, store, force, lock)
        if "error" in word:
            from opkiln._build.library import state_of_sources

            if word["sources"] == state_of_sources(job):
                raise BuildError(word["error"])


def _build(job: Job, store: Store, force: bool, lock: BuildLock) -> tuple[Library, bool]:
    from opkiln._build.library import build_library, state_of_sources

    sources = state_of_sources(job)
    try:
        built = build_library(job, store, force)
    except BuildError as error:
        if error._repeatable:
            lock.leave_word({"error": str(error), "sources": sources})
        raise
    if not job.request.for_wheel:
        note_build(job, store)
    return built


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
