"""Resolves many requests at once, with one pool of compiles between them."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from opkiln._base.errors import OpkilnError
from opkiln._base.graph import walk
from opkiln._base.settings import Settings
from opkiln._builder.runner import SharedSlots, compile_count
from opkiln._resolve import Resolved, resolve
from opkiln._spec.request import GPU_SOURCES, Request
from opkiln._target import adapter_for


def resolve_many(
    requests: Sequence[Request], settings: Settings, force: bool
) -> list[Resolved | OpkilnError]:
    """Returns each request's resolution or its error. One failure does not stop the others."""

    def attempt(request: Request) -> Resolved | OpkilnError:
        try:
            return resolve(request, settings, force)
        except OpkilnError as error:
            return error

    if len(requests) <= 1:
        return list(map(attempt, requests))
    memory = max(adapter_for(request.framework).compile_memory for request in requests)
    jobs = compile_count(settings, memory, any(map(_may_use_cuda, requests)))
    slots = SharedSlots(jobs)
    settings = settings._replace(jobs=jobs, shared_slots=slots)
    # More builds than compiles, since a build also waits: for the remote, a dependency or the linker.
    pool = ThreadPoolExecutor(2 * jobs, "opkiln")
    try:
        return _with_first_origins(list(pool.map(attempt, requests)))
    finally:
        slots.close()
        pool.shutdown(cancel_futures=True)


def and_all_they_need(found: Sequence[Resolved]) -> list[Resolved]:
    """Returns these, and all that they depend on. A library comes once for each time that it was resolved."""
    return walk(found, lambda resolved: resolved.dependencies, needed_first=False)


def _with_first_origins(outcomes: list[Resolved | OpkilnError]) -> list[Resolved | OpkilnError]:
    """Corrects the origin of a library that seemed cached because a dependant's thread just built or fetched it."""
    every = and_all_they_need([outcome for outcome in outcomes if isinstance(outcome, Resolved)])
    new = {each.library.path: each.library for each in every if each.library.origin != "cache"}
    return [
        each._replace(library=new.get(each.library.path, each.library))
        if isinstance(each, Resolved)
        else each
        for each in outcomes
    ]


def _may_use_cuda(request: Request) -> bool:
    return request.cuda != "off" and bool(
        request.cuda or any(name.endswith(GPU_SOURCES) for name in (*request.sources, *dict(request.inline)))
    )
