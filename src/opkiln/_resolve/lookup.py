"""Looks in the local cache."""

from __future__ import annotations

import contextlib

from opkiln._cache.location import readable_stores
from opkiln._cache.pins import Pin
from opkiln._cache.store import Store
from opkiln._formats import Library, Result
from opkiln._resolve.verdict import best, judge, need_of
from opkiln._target import Target


def cached(target: Target, use: bool = True) -> Library | None:
    """Returns the best library of the local cache that fits the target, or None."""
    found, need = [], need_of(target, "cache")
    for store in readable_stores(target.settings.cache_dir):
        for result in store.matches(target.key, target.paths, use):
            is_wanted = target.settings.fast_headers or not result["data"].get("sliced")
            if is_wanted and not judge(result["data"]["record"], need, target.framework.facts):
                with contextlib.suppress(FileNotFoundError):  # it has just been pruned
                    found.append(library_of(store, result, "cache"))
                if found and not target.gpu:  # only GPU architectures make one result better than another
                    return found[0]
    return best(found)


def library_of(store: Store, result: Result, origin: str) -> Library:
    record, artifact = result["data"]["record"], result["artifact"]
    path = store.path(artifact, record["file"])
    return Library(path, artifact.rpartition("/")[2], record, origin, Pin(path))
