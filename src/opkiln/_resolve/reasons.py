"""Why the libraries at hand were turned down, and what changed since the last build."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from opkiln._cache import digest
from opkiln._cache.inputs import Checker
from opkiln._cache.location import readable_stores
from opkiln._cache.store import Store
from opkiln._job import Job
from opkiln._resolve import prebuilt
from opkiln._resolve.lookup import misfits

_SHOWN = 3
_FOR_SEVERAL_CPUS = "To serve several, use 'cpu_variants' in place of -march=native"


def why_not_prebuilt(job: Job) -> list[str]:
    lines = []
    for library, reasons in (
        prebuilt.candidates(job) if job.request.package and not job.request.for_wheel else ()
    ):
        place = f" {library.path.split('/')[-2]}" if library else ""
        lines += [f"prebuilt{place}: {listed(reasons)}"] if reasons else []
    return lines


def why_not_cached(job: Job) -> list[str]:
    lines = []
    for store in readable_stores(job.settings.cache_dir):
        for result in store.results(job.key):
            reasons = [*Checker(job.anchors).changes(result["inputs"]), *store.damage(result)]
            reasons += misfits(job, result["data"]["record"])
            lines += [f"cache: {listed(reasons)}"] if reasons else []
    return lines


def why_no_library(job: Job) -> list[str]:
    nothing = f"cache: no entry for these sources and flags in {job.settings.cache_dir or 'any cache'}"
    return [*why_not_prebuilt(job), *(why_not_cached(job) or [nothing, *why_other_key(job)])]


def why_other_key(job: Job) -> Iterator[str]:
    """Says why a build that the cache may have has another key."""
    if changes := changes_since_last_build(job):
        yield f"since the last build: {listed(changes)}"
    elif job.is_for_this_cpu_only():
        yield f"with -march=native, a library that was built on another CPU does not serve. {_FOR_SEVERAL_CPUS}"


def note_build(job: Job, store: Store) -> None:
    store.write_note(_last_build_key(job), {"key": job.key, "request": job.description})


def changes_since_last_build(job: Job) -> list[str] | None:
    """None if this cache has not seen a build of this extension from this folder."""
    for store in readable_stores(job.settings.cache_dir):
        if last := store.read_note(_last_build_key(job)):
            changes = list(_differences(job, last["request"], json.loads(json.dumps(job.description))))
            if result := next(store.results(last["key"]), None):
                changes += Checker(job.anchors).changes(result["inputs"])
            return list(dict.fromkeys(changes))
    return None


def _differences(job: Job, then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for name in sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
        if name in ("sources", "depends"):
            old, new = dict(then.get(name, ())), dict(now[name])
            for item in sorted(item for item in {*old, *new} if old.get(item) != new.get(item)):
                shown = job.anchors.concrete(item) if name == "sources" else f"the dependency {item}"
                yield f"{shown} {'was added' if item not in old else 'changed' if item in new else 'was removed'}"
        elif name == "machine":
            yield f"it was built on another CPU or GPU. {_FOR_SEVERAL_CPUS}"
        else:
            yield f"{name} changed from {json.dumps(then.get(name))} to {json.dumps(now.get(name))}"


def _last_build_key(job: Job) -> str:
    return digest.of_value(["last build", job.request.name, job.request.root])


def listed(reasons: list[str]) -> str:
    more = f", and {len(reasons) - _SHOWN} more" if len(reasons) > _SHOWN else ""
    return "; ".join(reasons[:_SHOWN]) + more
