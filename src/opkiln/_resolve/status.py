"""Whether a request could be loaded, answered without building or loading."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import NamedTuple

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


class Forecast(NamedTuple):
    request: Request
    job: Job | None
    """None for a library that is built elsewhere."""
    found: Resolved | None
    """None if it would be built."""


def status_of(request: Request) -> Status:
    try:
        forecasts = forecast(request, read_settings())
        for each in forecasts:
            _require_available(each)
    except OpkilnError as error:
        return Status(False, (str(error),))
    found = forecasts[-1].found
    return Status(True, (), found.library.origin if found else "build")


def forecast(request: Request, settings: Settings) -> list[Forecast]:
    """Returns what a load would find for each dependency, and last for the request itself."""
    if request.library:
        return [Forecast(request, None, resolve(request, settings))]
    known: dict[int, Forecast] = {}
    for each in request.with_dependencies():
        dependencies = [found for other in each.depends if (found := known[id(other)].found)]
        job, library = locate(each, settings, dependencies, use=False)
        is_ready = len(dependencies) == len(each.depends)
        found = Resolved(each, library, job.framework, dependencies) if library and is_ready else None
        known[id(each)] = Forecast(each, job, found)
    return list(known.values())


def _require_available(expected: Forecast) -> None:
    request, job, found = expected
    if request.package and request.package.conflicts:
        from opkiln._resolve.conflicts import require_no_conflicts

        require_no_conflicts(request.name, request.package)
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
