"""`opkiln cache push | pull`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from opkiln._base.errors import OpkilnError, UnavailableError
from opkiln._base.settings import Settings, read_settings
from opkiln._cache import pruning
from opkiln._cache.location import readable_stores, writable_store
from opkiln._cache.store import Store
from opkiln._cli import targets
from opkiln._cli.output import add_report, report, table
from opkiln._formats import Result
from opkiln._remote.cache import RemoteCache
from opkiln._resolve.many import and_all_they_need, resolve_many

if TYPE_CHECKING:
    from opkiln._cli.output import Commands
    from opkiln._resolve import Resolved


def add_to(actions: Commands) -> None:
    for name, summary, execute in (
        ("push", "copy the libraries that were built here to OPKILN_REMOTE", _push),
        ("pull", "copy libraries from OPKILN_REMOTE into the cache", _pull),
    ):
        parser = add_report(actions, name, summary, execute)
        parser.add_argument(
            "target", metavar="TARGET", nargs="?", help=f"{targets.HELP}; by default, every library"
        )
        parser.add_argument("names", metavar="NAME", nargs="*", help="only these extensions")


def _push(arguments: argparse.Namespace) -> int:
    settings, problems = read_settings(), list[str]()
    remote = RemoteCache(settings, writes=True, complain=problems.append)
    remote.require_writing()
    chosen, found = None, []
    if arguments.target:
        found = _resolved(arguments, settings._replace(remote=None), problems, "Run `opkiln build` first")
        chosen = {resolved.library.digest for resolved in found}
    rows = []
    for store in readable_stores(settings.cache_dir):
        for key, result in _built_here(store):
            if chosen is None or os.path.basename(result["artifact"]) in chosen:
                remote.push(key, result, store)
                rows.append(_row(store, result, "pushed"))
    pushed = {path for _, _, path in rows}
    rows += [
        (each.request.name, "not built here", each.library.path)
        for each in found
        if each.library.path not in pushed
    ]
    return _report(arguments, rows, problems, "the cache has no library that was built here")


def _pull(arguments: argparse.Namespace) -> int:
    settings, problems = read_settings()._replace(remote_push=False), list[str]()
    remote = RemoteCache(settings, writes=False, complain=problems.append)
    store = writable_store(settings.cache_dir)
    if store.folder != settings.cache_dir:
        raise UnavailableError(
            "nothing is pulled, since it would not last. Set OPKILN_CACHE_DIR to a writable folder."
        )
    if arguments.target:
        found = _resolved(arguments, settings, problems, "Push it from a machine like this one")
        rows = [(each.request.name, each.library.origin, each.library.path) for each in found]
    else:
        rows = [
            _row(store, result, "remote")
            for key in remote.every_key()
            for result in remote.pull_all(key, store)
        ]
    return _report(arguments, rows, problems, f"{remote.title} has no library")


def _resolved(
    arguments: argparse.Namespace, settings: Settings, problems: list[str], remedy: str
) -> list[Resolved]:
    """Returns the libraries of the command's TARGET and their dependencies, without compiling."""
    found = []
    requests = targets.at_each_cpu_level(targets.requests_in(arguments.target, arguments.names))
    for request, outcome in zip(
        requests, resolve_many(requests, settings._replace(jit=False), False), strict=True
    ):
        if not isinstance(outcome, OpkilnError):
            found.append(outcome)
        elif isinstance(outcome, UnavailableError) and (reasons := str(outcome).splitlines()[1:-1]):
            problems.append(
                "\n".join([f"no library of {targets.title_of(request)} fits. {remedy}.", *reasons])
            )
        else:
            problems.append(str(outcome))
    return list(
        {resolved.library.path: resolved for resolved in reversed(and_all_they_need(found))}.values()
    )[::-1]


def _built_here(store: Store) -> Iterator[tuple[str, Result]]:
    """Yields each key's libraries, oldest first, without pulled ones: this machine signs only its own work."""
    for manifest in pruning.entries(store, ["manifests"]):
        key = os.path.basename(manifest.path)
        for result in reversed(list(store.results(key))):
            is_own_library = result["artifact"].startswith("libraries/") and not result["data"].get("pulled")
            if is_own_library and not any(store.damage(result)):
                yield key, result


def _row(store: Store, result: Result, origin: str) -> tuple[str, str, str]:
    record = result["data"]["record"]
    return record["name"], origin, store.path(result["artifact"], record["file"])


def _report(
    arguments: argparse.Namespace, rows: list[tuple[str, str, str]], problems: list[str], empty: str
) -> int:
    rows = list(dict.fromkeys(rows))  # several keys may lead to one library
    for problem in problems:
        print(f"opkiln: {problem}", file=sys.stderr)
    libraries = [{"name": name, "origin": origin, "path": path} for name, origin, path in rows]
    report(
        arguments,
        {"libraries": libraries, "problems": problems},
        table(rows) or ([] if problems else [empty]),
    )
    return int(bool(problems))
