"""Whether a request could be loaded, answered without building or loading."""

from __future__ import annotations

import os
from dataclasses import dataclass

from opkiln._errors import OpkilnError, UnavailableError
from opkiln._job import Job
from opkiln._resolve import Resolved, locate, resolve
from opkiln._settings import Settings, read_settings
from opkiln._spec.request import Request
from opkiln._variants import host_for, objections


@dataclass(frozen=True)
class Status:
    """True when the extension is available."""

    available: bool
    reasons: tuple[str, ...] = ()
    origin: str | None = None

    def __bool__(self) -> bool:
        return self.available


def status_of(request: Request) -> Status:
    try:
        found = survey(request, read_settings())[1]
    except OpkilnError as error:
        return Status(False, (str(error),))
    return Status(True, (), found.library.origin if found else "build")


def survey(request: Request, settings: Settings) -> tuple[Job | None, Resolved | None]:
    """The job, and the library that would load; None if it would be built. Raises if it would fail."""
    job, found = peek(request, settings)
    if request.package and request.package.conflicts:
        from opkiln._resolve.conflicts import require_no_conflicts

        require_no_conflicts(request.name, request.package)
    for dependency in request.depends:
        survey(dependency, settings)
    if found:
        record = found.library.record
        if reasons := objections(record, host_for(record, found.framework.facts)):
            raise UnavailableError(f"the library of extension {request.name!r} {'; '.join(reasons)}.")
    elif job:
        from opkiln._resolve.election import require_compiling

        require_compiling(job)
        if job.cuda and job.cuda.listed:
            from opkiln._toolchain.nvcc import offer_of

            job.cuda.codes_to_build(*offer_of(job.cuda.command, "/", os.environ))
    return job, found


def peek(request: Request, settings: Settings) -> tuple[Job | None, Resolved | None]:
    """There is no job for a library that is built elsewhere."""
    if request.library:
        return None, resolve(request, settings)
    dependencies = [found for dependency in request.depends if (found := peek(dependency, settings)[1])]
    job, library = locate(request, settings, dependencies, use=False)
    is_ready = library and len(dependencies) == len(request.depends)
    return job, Resolved(request, library, job.framework, dependencies) if library and is_ready else None
