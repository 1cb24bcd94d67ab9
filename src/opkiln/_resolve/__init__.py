"""Finds a request's library: prebuilt in its package, else in the cache, else by building it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opkiln._cache.location import readable_stores
from opkiln._frameworks.base import Framework
from opkiln._job import Dependency, Job
from opkiln._log import detail
from opkiln._records import NamedTuple
from opkiln._settings import Settings
from opkiln._spec.request import Request
from opkiln._variants import Library, Record, host_for, merit, objections


class Resolved(NamedTuple):
    request: Request
    library: Library
    framework: Framework
    dependencies: Sequence[Resolved] = ()


def resolve(request: Request, settings: Settings, force: bool = False) -> Resolved:
    if request.library:
        from opkiln._resolve.foreign import examine

        return Resolved(request, *examine(request))
    dependencies = [resolve(dependency, settings) for dependency in request.depends]
    job, library = locate(request, settings, dependencies)
    if library and not force:
        detail(f"{request.name}: using {library.path}", settings.verbose)
    else:
        from opkiln._resolve.election import build_or_wait

        library = build_or_wait(job, force, cached)
    return Resolved(request, library, job.framework, dependencies)


def locate(
    request: Request, settings: Settings, dependencies: Sequence[Resolved], use: bool = True
) -> tuple[Job, Library | None]:
    """The job, and its library if there is one. Starts no process, and with `use=False` writes nothing."""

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

    return choose(attempt, settings)


def all_of(dependencies: Sequence[Resolved]) -> list[Dependency]:
    """With the indirect ones, each once."""
    found = []
    for resolved in dependencies:
        found += [Dependency(resolved.request, resolved.library), *all_of(resolved.dependencies)]
    return list({dependency.library.digest: dependency for dependency in found}.values())


def cached(job: Job, use: bool = True) -> Library | None:
    found = []
    for store in readable_stores(job.settings.cache_dir):
        for result in store.matches(job.key, job.anchors, use):
            record = result["data"]["record"]
            if not misfits(job, record):
                digest = result["artifact"].rpartition("/")[2]
                found.append(Library(store.path(result["artifact"], record["file"]), digest, record, "cache"))
                if not job.cuda:  # only GPU architectures make one result better than another
                    return found[0]
    return best(job, found)


def misfits(job: Job, record: Record) -> list[str]:
    """Why a cached library does not serve, although it was built from these very inputs."""
    if job.cuda and record["cuda"]:
        codes = record["cuda"]["codes"]
        if missing := [code for code in job.cuda.listed if codes and code not in codes]:
            return [f"has code for {', '.join(codes)}, but {', '.join(missing)} is asked for"]
        if job.request.for_wheel:
            return [] if record["cuda"]["asked"] == list(job.cuda.listed) else ["was built for other GPUs"]
        if not job.cuda.listed and not job.cuda.chosen_by_flags:
            return objections(record, host_for(record, job.framework.facts), every_gpu=True)
    # Where the compiler would only make the same file again, the objection is left to the loader.
    return [] if job.can_compile() else objections(record, host_for(record, job.framework.facts))


def best(job: Job, libraries: Iterable[Library]) -> Library | None:
    facts = job.framework.facts
    return max(libraries, key=lambda found: merit(found.record, host_for(found.record, facts)), default=None)
