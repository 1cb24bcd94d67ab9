"""One process fetches or builds, and the others that want the same library wait for it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from opkiln._cache.location import writable_store
from opkiln._cache.locks import BuildLock
from opkiln._cache.store import LOST_RACE, Store
from opkiln._errors import BuildError, UnavailableError, is_repeatable
from opkiln._job import Job
from opkiln._log import warn_once
from opkiln._resolve.lookup import cached
from opkiln._resolve.reasons import (
    note_build,
    why_no_library,
    why_not_cached,
    why_not_prebuilt,
    why_other_key,
)
from opkiln._variants import Library

if TYPE_CHECKING:
    from opkiln._build.library import Built

_MOST_BUILDS = 3
_Produced = tuple[Library | None, bool, str | None]
"""The library, whether it is still what the sources say, and a file of which it may have two versions."""


def fetch_or_build(job: Job, force: bool) -> Library:
    if force or not job.settings.remote:
        require_compiling(job)
    library, current, torn_by = _elect(job, force, _fetch_or_build)
    for _ in range(_MOST_BUILDS - 1):
        if not current:  # a file was edited meanwhile
            job = Job(job.request, job.settings, job.dependencies)
            library, current, torn_by = _elect(job, False, _fetch_or_build)
    if torn_by:
        raise BuildError(
            f"{job.anchors.concrete(torn_by)} changed during each of {_MOST_BUILDS} builds of extension "
            f"{job.request.name!r}, so its objects would not agree. Load again once that file holds still."
        )
    if not current:
        warn_once(
            f"{job.request.name} is not cached: its files keep changing, or the compiler cannot list their names "
            "(a newline or a backslash in a path). OPKILN_VERBOSE=1 shows which."
        )
    assert library
    return library


def fetch(job: Job) -> Library | None:
    """From the remote cache, if it is there now."""

    def produce(job: Job, store: Store, force: bool, lock: BuildLock) -> _Produced:
        from opkiln._resolve.fleet import Fleet

        return Fleet(job, store).fetch(), True, None

    return _elect(job, False, produce)[0] if job.settings.remote else None


def require_compiling(job: Job, from_remote: Iterable[str] | None = None) -> None:
    """Raises unless this machine may and can compile the job. `from_remote` is why the remote gave nothing."""
    from opkiln._build.requirements import require_tools

    name = job.request.name
    unasked = ["it is asked only by a load"] if job.settings.remote else []
    remote = [f"remote: {reason}" for reason in (unasked if from_remote is None else from_remote)]
    if not job.settings.jit:
        raise UnavailableError(
            f"cannot load extension {name!r}: no library fits, and compiling is off."
            f"{_indented([*why_no_library(job), *remote])}\n"
            "Unset OPKILN_JIT (now 0) to compile it here, or fill the cache on a machine that may compile."
        )
    try:
        require_tools(job)
    except UnavailableError as error:
        turned_down = _indented(
            [*why_not_prebuilt(job), *(why_not_cached(job) or why_other_key(job)), *remote]
        )
        remark = f"\nExtension {name!r} must be compiled, since no library fits:{turned_down}"
        raise UnavailableError(f"{error}{remark if turned_down else ''}") from None


def _indented(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)


def _elect(job: Job, force: bool, produce: Callable[[Job, Store, bool, BuildLock], _Produced]) -> _Produced:
    lost_races = 0
    while True:
        store = writable_store(job.settings.cache_dir)
        try:
            with BuildLock(store, job.key) as lock:
                word = None if lock.acquire() else _wait(job, lock)
                if not force and (found := cached(job)):
                    return found, True, None
                if word is None:
                    return produce(job, store, force, lock)
        except OSError as error:
            lost_races += 1
            if error.errno in LOST_RACE and lost_races < _MOST_BUILDS:  # as when the cache is deleted
                continue
            from opkiln._build.diagnostics import storage_error

            raise storage_error(job.request.name, store, error) from error
        if "error" in word:
            from opkiln._build.library import state_of_sources

            if word["sources"] == state_of_sources(job):
                raise BuildError(word["error"])


def _fetch_or_build(job: Job, store: Store, force: bool, lock: BuildLock) -> _Produced:
    if not job.settings.remote:
        return _build(job, store, force, lock)
    from opkiln._resolve.fleet import Fleet

    fleet = Fleet(job, store)
    if not force and (library := fleet.fetch()):
        return library, True, None
    with contextlib.nullcontext() if force or lock.is_nested else fleet.turn(job.can_compile()) as library:
        if library:
            return library, True, None
        require_compiling(job, fleet.reasons)
        built = _build(job, store, force, lock)
        if built.current:
            fleet.push(built.library)
        return built


def _build(job: Job, store: Store, force: bool, lock: BuildLock) -> Built:
    from opkiln._build.library import build_library, state_of_sources

    if not force and (turned_down := why_not_prebuilt(job)):
        warn_once(
            f"compiling {job.request.name} from its sources, since no shipped library fits: {' | '.join(turned_down)}"
        )
    sources = state_of_sources(job)
    try:
        built = build_library(job, store, force)
    except BuildError as error:
        if is_repeatable(error):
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
