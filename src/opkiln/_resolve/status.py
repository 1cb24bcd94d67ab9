"""Whether a request could be loaded, answered without building or loading."""

from __future__ import annotations

from dataclasses import dataclass

from opkiln._errors import OpkilnError
from opkiln._job import Job
from opkiln._resolve import look_up, resolve
from opkiln._resolve.election import compiling_is_off
from opkiln._settings import read_settings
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
        settings = read_settings()
        job = None if request.library else Job(request, settings)
        found = look_up(job, use=False) if job else resolve(request, settings)
        if found:
            record = found.library.record
            reasons = objections(record, host_for(record, found.framework.facts))
            return Status(False, tuple(reasons)) if reasons else Status(True, (), found.library.origin)
        assert job
        if not settings.jit:
            raise compiling_is_off(job)
        from opkiln._build.requirements import require_tools

        require_tools(job)
    except OpkilnError as error:
        return Status(False, (str(error),))
    return Status(True, (), "build")
