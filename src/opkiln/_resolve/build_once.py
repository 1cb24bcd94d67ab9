"""One process fetches or builds, and the others that want the same library wait for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from opkiln._base.errors import BuildError, OpkilnError
from opkiln._base.log import warn_once
from opkiln._cache.location import writable_store
from opkiln._cache.locks import BuildLock
from opkiln._cache.store import LOST_RACE, Store
from opkiln._formats import Built, Library
from opkiln._platform import IS_LINUX
from opkiln._resolve.building import require_compiling
from opkiln._resolve.lookup import cached
from opkiln._target import Target

_MOST_BUILDS = 3
_Produced = TypeVar("_Produced", bound=Built | None)


def build_once(
    target: Target, force: bool, produce: Callable[[Target, Store, bool, BuildLock], Built]
) -> Library:
    """Runs `produce` in one process, and again while the sources change under it."""
    if force or not target.settings.remote or not IS_LINUX:
        require_compiling(target)
    library, current, torn_by = _in_one_process(target, force, produce)
    for _ in range(_MOST_BUILDS - 1):
        if not current:  # a file was edited meanwhile
            target = Target(target.request, target.settings, target.dependencies, target.with_gpu)
            library, current, torn_by = _in_one_process(target, False, produce)
    if torn_by:
        raise BuildError(
            f"{target.paths.to_path(torn_by)} changed during each of {_MOST_BUILDS} builds of extension "
            f"{target.request.name!r}, so its objects would not agree. Load again once that file holds still."
        )
    if not current:
        warn_once(
            f"{target.request.name} is not cached: its files keep changing, or the compiler cannot list their names "
            "(a newline or a backslash in a path). OPKILN_VERBOSE=1 shows which."
        )
    return library


def fetch(target: Target) -> Library | None:
    """Returns the remote cache's library, if it is there now."""

    def produce(target: Target, store: Store, force: bool, lock: BuildLock) -> Built | None:
        from opkiln._resolve.remote import Remote

        library = Remote(target, store).fetch()
        return Built(library, current=True) if library else None

    built = _in_one_process(target, False, produce) if target.settings.remote and IS_LINUX else None
    return built.library if built else None


def _in_one_process(
    target: Target, force: bool, produce: Callable[[Target, Store, bool, BuildLock], _Produced]
) -> Built | _Produced:
    lost_races = 0
    while True:
        store = writable_store(target.settings.cache_dir)
        try:
            with BuildLock(store, target.key) as lock:
                result = None if lock.acquire() else _wait(target, lock)
                if not force and (found := cached(target)):
                    return Built(found, current=True)
                if result is None:
                    return produce(target, store, force, lock)
        except (OSError, OpkilnError) as error:
            # One without a number is not the system's but the program's, such as a signal handler's TimeoutError.
            cause = error if isinstance(error, OSError) else error.__context__
            if isinstance(cause, TimeoutError) and cause.errno is None:
                raise cause from None
            if not isinstance(error, OSError):
                raise
            lost_races += 1
            if error.errno in LOST_RACE and lost_races < _MOST_BUILDS:  # as when the cache is deleted
                continue
            from opkiln._builder.diagnostics import storage_error

            raise storage_error(target.request.name, store, error) from error
        if "error" in result:
            from opkiln._builder.library import state_of_sources

            if result["sources"] == state_of_sources(target):
                raise BuildError(result["error"])


def _wait(target: Target, lock: BuildLock) -> dict[str, Any] | None:
    from opkiln._builder.progress import Progress

    name = target.request.name
    with Progress(f"waiting for another process, which is building {name}") as progress:

        def waiting_for(holder: str) -> None:
            progress.activity = f"waiting for {holder}, which is building {name}"

        result = lock.wait(waiting_for)
    if result is None:
        warn_once(f"the process that was building {name} has stopped responding; building it here")
    return result
