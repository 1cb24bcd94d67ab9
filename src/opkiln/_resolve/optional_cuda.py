"""Decides whether an extension with `cuda="optional"` gets its CUDA sources."""

from __future__ import annotations

from collections.abc import Callable

from opkiln._errors import UnavailableError
from opkiln._host import gpu
from opkiln._job import Job
from opkiln._log import detail, warn_once
from opkiln._settings import Settings
from opkiln._variants import Library

Attempt = tuple[Job, Library | None]


def choose(attempt: Callable[[str], Attempt], settings: Settings, may_fetch: bool) -> Attempt:
    try:
        job, library = attempt("required")
    except UnavailableError as error:
        detail(f"leaving CUDA out: {error}", settings.verbose)
        return attempt("off")
    if library:
        return job, library
    if not job.can_compile():
        plain = _at_hand_without_cuda(attempt) if may_fetch and settings.remote else None
        if may_fetch and settings.remote and not plain:
            from opkiln._resolve.election import fetch

            if library := fetch(job):
                return job, library
        if gpu.visible():
            reason = (
                job.commands["cuda"].obstacle or "No library has code for this GPU, and none can be built."
            )
            warn_once(f"{job.request.name} is loaded without its CUDA part. {reason[0].upper()}{reason[1:]}")
        return plain or attempt("off")
    # With no GPU to use it on, the CUDA part is not worth a compile that a shipped library would spare.
    if job.request.package and job.sources and not gpu.visible():
        plain = _at_hand_without_cuda(attempt)
        if plain and plain[1].origin == "prebuilt":
            return plain
    return job, None


def _at_hand_without_cuda(attempt: Callable[[str], Attempt]) -> tuple[Job, Library] | None:
    try:
        job, library = attempt("off")
    except UnavailableError:
        return None
    return (job, library) if library else None
