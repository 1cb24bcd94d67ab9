"""Why the libraries at hand were turned down."""

from __future__ import annotations

from opkiln._cache.inputs import Checker
from opkiln._cache.location import readable_stores
from opkiln._job import Job
from opkiln._variants import host_for, objections


def why_not_cached(job: Job) -> list[str]:
    reasons = []
    for store in readable_stores(job.settings.cache_dir):
        for result in store.results(job.key):
            record = result["data"]["record"]
            found = [
                *Checker(job.anchors).changes(result["inputs"]),
                *store.damage(result),
                *objections(record, host_for(record, job.framework.facts)),
            ]
            more = f", and {len(found) - 3} more" if len(found) > 3 else ""
            reasons += [f"cache: {'; '.join(found[:3])}{more}"] if found else []
    return reasons or [
        f"cache: no entry for these sources and flags in {job.settings.cache_dir or 'any cache'}"
    ]
