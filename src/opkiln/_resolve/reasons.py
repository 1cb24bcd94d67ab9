"""Why the libraries at hand were turned down, and what changed since the last build."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from opkiln._cache import digest
from opkiln._cache.inputs import Checker
from opkiln._cache.location import readable_stores
from opkiln._cache.store import Store
from opkiln._resolve import prebuilt
from opkiln._resolve.verdict import judge, need_of
from opkiln._target import Target

_SHOWN = 3
_FOR_SEVERAL_CPUS = "To serve several, use 'cpu_variants' in place of -march=native"


def why_not_prebuilt(target: Target) -> list[str]:
    lines = []
    for library, reasons in prebuilt.candidates(target):
        place = f" {library.path.split('/')[-2]}" if library else ""
        lines += [f"prebuilt{place}: {listed(reasons)}"] if reasons else []
    return lines


def why_not_cached(target: Target) -> list[str]:
    lines = []
    for store in readable_stores(target.settings.cache_dir):
        for result in store.results(target.key):
            reasons = [*Checker(target.paths).changes(result["inputs"]), *store.damage(result)]
            reasons += judge(result["data"]["record"], need_of(target, "cache"), target.framework.facts)
            lines += [f"cache: {listed(reasons)}"] if reasons else []
    return lines


def why_no_library(target: Target) -> list[str]:
    nothing = f"cache: no entry for these sources and flags in {target.settings.cache_dir or 'any cache'}"
    return [*why_not_prebuilt(target), *(why_not_cached(target) or [nothing, *why_other_key(target)])]


def why_other_key(target: Target) -> Iterator[str]:
    """Says why a build that the cache may have has another key."""
    if changes := changes_since_last_build(target):
        yield f"since the last build: {listed(changes)}"
    elif target.is_for_this_cpu_only():
        yield f"with -march=native, a library that was built on another CPU does not serve. {_FOR_SEVERAL_CPUS}"


def note_build(target: Target, store: Store) -> None:
    store.write_note(_last_build_key(target), {"key": target.key, "request": target.description})


def changes_since_last_build(target: Target) -> list[str] | None:
    """Returns what changed since this extension's last build from this folder, or None if the cache saw none."""
    for store in readable_stores(target.settings.cache_dir):
        if last := store.read_note(_last_build_key(target)):
            changes = list(_differences(target, last["request"], json.loads(json.dumps(target.description))))
            if result := next(store.results(last["key"]), None):
                changes += Checker(target.paths).changes(result["inputs"])
            return list(dict.fromkeys(changes))
    return None


def _differences(target: Target, then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for name in sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
        if name in ("sources", "depends"):
            old, new = dict(then.get(name, ())), dict(now[name])
            for item in sorted(item for item in {*old, *new} if old.get(item) != new.get(item)):
                shown = target.paths.to_path(item) if name == "sources" else f"the dependency {item}"
                yield f"{shown} {'was added' if item not in old else 'changed' if item in new else 'was removed'}"
        elif name == "machine":
            yield f"it was built on another CPU or GPU. {_FOR_SEVERAL_CPUS}"
        else:
            yield f"{name} changed from {json.dumps(then.get(name))} to {json.dumps(now.get(name))}"


def _last_build_key(target: Target) -> str:
    return digest.of_value(["last build", target.request.name, target.request.root])


def listed(reasons: list[str]) -> str:
    more = f", and {len(reasons) - _SHOWN} more" if len(reasons) > _SHOWN else ""
    return "; ".join(reasons[:_SHOWN]) + more
