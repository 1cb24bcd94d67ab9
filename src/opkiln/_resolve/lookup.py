"""Looks in the local cache, and judges whether a library serves a job."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from opkiln._cache.location import readable_stores
from opkiln._cache.pins import Pin
from opkiln._cache.store import Result, Store
from opkiln._job import Job
from opkiln._variants import Library, Record, host_for, merit, objections


def cached(job: Job, use: bool = True) -> Library | None:
    found = []
    for store in readable_stores(job.settings.cache_dir):
        for result in store.matches(job.key, job.anchors, use):
            if not misfits(job, result["data"]["record"]):
                with contextlib.suppress(FileNotFoundError):  # it has just been pruned
                    found.append(library_of(store, result, "cache"))
                if found and not job.cuda:  # only GPU architectures make one result better than another
                    return found[0]
    return best(job, found)


def library_of(store: Store, result: Result, origin: str) -> Library:
    record, artifact = result["data"]["record"], result["artifact"]
    path = store.path(artifact, record["file"])
    return Library(path, artifact.rpartition("/")[2], record, origin, Pin(path))


def misfits(job: Job, record: Record, from_elsewhere: bool = False) -> list[str]:
    """Why a library does not serve, although it was built from these very inputs."""
    every_gpu = False
    if job.cuda and record["cuda"]:
        codes = record["cuda"]["codes"]
        if missing := [code for code in job.cuda.listed if codes and code not in codes]:
            return [f"has code for {', '.join(codes)}, but {', '.join(missing)} is asked for"]
        if job.request.for_wheel:
            return [] if record["cuda"]["asked"] == list(job.cuda.listed) else ["was built for other GPUs"]
        every_gpu = not job.cuda.listed and not job.cuda.chosen_by_flags
        is_shipped = every_gpu and codes and not job.request.links_framework  # by setuptools
        if is_shipped and not any(code.startswith("compute_") for code in codes):
            return ["has no PTX for later GPUs"]
    # Where the compiler would only make the same file again, the objection is left to the loader.
    return (
        against_machine(job, record, every_gpu)
        if from_elsewhere or every_gpu or not job.can_compile()
        else []
    )


def against_machine(job: Job, record: Record, every_gpu: bool) -> list[str]:
    host = host_for(record, job.framework.facts)
    if job.request.as_for_cpu:  # it is not going to be loaded here
        host = host._replace(cpu=frozenset(record["cpu"]))
    reasons = objections(record, host, every_gpu)
    if not reasons and record["libstdcxx"]:
        from opkiln._host.linker import lacks_version

        if lacks_version("libstdc++.so.6", *record["libstdcxx"]):
            return [f"needs {record['libstdcxx'][0]}, which this machine's libstdc++ lacks"]
    return reasons


def best(job: Job, libraries: Iterable[Library]) -> Library | None:
    facts = job.framework.facts
    return max(libraries, key=lambda found: merit(found.record, host_for(found.record, facts)), default=None)
