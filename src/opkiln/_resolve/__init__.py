"""Finds a request's library: prebuilt in its package, else in the cache, else in the remote one, else built."""

from __future__ import annotations

from collections.abc import Sequence

from opkiln._frameworks.base import Framework
from opkiln._graph import walk
from opkiln._job import Dependency, Job
from opkiln._log import detail
from opkiln._records import NamedTuple
from opkiln._resolve.lookup import best, cached
from opkiln._settings import Settings
from opkiln._spec.request import Request
from opkiln._variants import Library


class Resolved(NamedTuple):
    request: Request
    library: Library
    framework: Framework
    dependencies: Sequence[Resolved] = ()


Known = dict[int, Resolved]
"""What one load has resolved so far, by the identity of each request."""


def resolve(
    request: Request, settings: Settings, force: bool = False, known: Known | None = None
) -> Resolved:
    known = {} if known is None else known
    for each in request.with_dependencies():
        if id(each) not in known:
            dependencies = [known[id(other)] for other in each.depends]
            known[id(each)] = _resolve_one(each, settings, dependencies, force and each is request)
    return known[id(request)]


def _resolve_one(
    request: Request, settings: Settings, dependencies: Sequence[Resolved], force: bool
) -> Resolved:
    if request.library:
        from opkiln._resolve.foreign import examine

        return Resolved(request, *examine(request))
    job, library = locate(request, settings, dependencies)
    if library and not force:
        detail(f"{request.name}: using {library.path}", settings.verbose)
    else:
        from opkiln._resolve.election import fetch_or_build

        library = fetch_or_build(job, force)
    return Resolved(request, library, job.framework, dependencies)


def locate(
    request: Request, settings: Settings, dependencies: Sequence[Resolved], use: bool = True
) -> tuple[Job, Library | None]:
    """The job, and its library if there is one. Starts no process, and with `use=False` neither writes nor fetches."""

    def attempt(cuda: str | None) -> tuple[Job, Library | None]:
        job = Job(request._replace(cuda=cuda), settings, all_of(dependencies))
        if request.package and not request.for_wheel:
            from opkiln._resolve.prebuilt import candidates

            if library := best(job, (found for found, reasons in candidates(job) if found and not reasons)):
                return job, library
        return job, cached(job, use)

    if request.cuda != "optional":
        return attempt(request.cuda)
    from opkiln._resolve.optional_cuda import choose

    return choose(attempt, settings, may_fetch=use)


def all_of(dependencies: Sequence[Resolved]) -> list[Dependency]:
    """With the indirect ones, each once."""
    every = walk(dependencies, lambda resolved: resolved.dependencies, needed_first=False)
    found = (Dependency(resolved.request, resolved.library) for resolved in every)
    return list({dependency.library.digest: dependency for dependency in found}.values())
