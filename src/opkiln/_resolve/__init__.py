"""Finds a request's library: in the cache, else by building it."""

from __future__ import annotations

from opkiln._cache.location import readable_stores
from opkiln._cache.store import Store
from opkiln._frameworks.base import Framework
from opkiln._job import Job
from opkiln._log import detail
from opkiln._records import NamedTuple
from opkiln._settings import Settings
from opkiln._spec.request import Request
from opkiln._variants import Library, host_for, objections


class Resolved(NamedTuple):
    library: Library
    framework: Framework
    store: Store | None
    """Where notes on the library may be kept."""


def resolve(request: Request, settings: Settings, force: bool = False) -> Resolved:
    if request.library:
        from opkiln._resolve.foreign import examine

        return Resolved(*examine(request), next(readable_stores(settings.cache_dir), None))
    job = Job(request, settings)
    if not force and (found := look_up(job)):
        detail(f"{request.name}: using {found.library.path}", settings.verbose)
        return found

    from opkiln._resolve.election import build_or_wait

    library, store, current = build_or_wait(job, force, look_up)
    if not current:  # a file was edited meanwhile
        job = Job(request, settings)
        library, store, _ = build_or_wait(job, False, look_up)
    return Resolved(library, job.framework, store)


def look_up(job: Job, use: bool = True) -> Resolved | None:
    """Starts no process. With `use=False` it writes nothing either."""
    for store in readable_stores(job.settings.cache_dir):
        for result in store.matches(job.key, job.anchors, use):
            record = result["data"]["record"]
            digest = result["artifact"].rpartition("/")[2]
            library = Library(store.path(result["artifact"], record["file"]), digest, record, "cache")
            # Where the same compiler would make the same file again, the loader gives the objection.
            can_compile = all(command.program for command in job.commands.values())
            if can_compile or not objections(record, host_for(record, job.framework.facts)):
                return Resolved(library, job.framework, store)
    return None
