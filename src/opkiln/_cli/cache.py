"""`opkiln cache list | prune | clear | verify`, and the place of `push | pull`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opkiln._base.settings import parse_size, read_settings
from opkiln._cache import pruning
from opkiln._cache.location import readable_stores
from opkiln._cache.store import Store
from opkiln._cli import transfer
from opkiln._cli.output import add_report, in_units, report, table
from opkiln._platform import require_linux

if TYPE_CHECKING:
    from opkiln._cli.output import Commands


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("cache", help="look at the cache, make room in it, or share it")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    add_report(actions, "list", "show the libraries and precompiled headers, and the space in use", _list)
    prune = add_report(
        actions, "prune", "remove what was used least recently, down to the size limit", _prune
    )
    prune.add_argument("--size", type=size, help="such as 500M, in place of OPKILN_CACHE_SIZE")
    add_report(actions, "clear", "remove all that no process is using", _prune).set_defaults(size=0)
    add_report(actions, "verify", "check every file's digest, and remove the damaged ones", _verify)
    transfer.add_to(actions)


def size(text: str) -> int:
    """Parses a size. argparse puts this function's name in its message."""
    return parse_size(text)


def _stores() -> list[Store]:
    require_linux("the cache")
    return list(readable_stores(read_settings().cache_dir))


def _described(entries: Sequence[pruning.Entry]) -> list[dict[str, object]]:
    return [
        {"kind": e.kind, "name": e.label, "path": e.path, "bytes": e.size, "used": e.used} for e in entries
    ]


def _list(arguments: argparse.Namespace) -> int:
    settings, stores = read_settings(), _stores()
    entries = sorted((entry for store in stores for entry in pruning.entries(store)), key=lambda e: -e.used)
    total = sum(entry.size for entry in entries)
    rows = [
        (entry.label, entry.kind, in_units(entry.size), time.strftime("%F %R", time.localtime(entry.used)))
        for entry in entries
        if entry.kind in ("libraries", "headers")
    ]
    objects = [entry for entry in entries if entry.kind == "objects"]
    folders = [store.folder for store in stores] or [str(settings.cache_dir)]
    lines = [
        *(table([("NAME", "KIND", "SIZE", "LAST USED"), *rows]) if rows else []),
        f"{in_units(total)} of {in_units(settings.cache_size)} in {', '.join(folders)}, with {len(objects)} object(s)",
    ]
    data = {"folders": folders, "bytes": total, "limit": settings.cache_size, "entries": _described(entries)}
    report(arguments, data, lines)
    return 0


def _prune(arguments: argparse.Namespace) -> int:
    limit = read_settings().cache_size if arguments.size is None else arguments.size
    removed, left = [], 0
    for store in _stores():
        pruning.sweep(store)
        removed += pruning.prune(store, limit)
        left += sum(entry.size for entry in pruning.entries(store))
    line = f"freed {in_units(sum(entry.size for entry in removed))}; {in_units(left)} left"
    line += ", which is in use or not yours to remove" if left > limit else ""
    report(arguments, {"removed": _described(removed), "bytes": left}, [line])
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    damaged, lines = [], []
    for store in _stores():
        for entry in pruning.damaged(store):
            damaged.append(entry)
            outcome = "removed" if pruning.remove(store, entry) else "not removable"
            lines.append(f"damaged, {outcome}: {entry.path} {entry.label}")
    report(arguments, {"damaged": _described(damaged)}, lines or ["every entry is whole"])
    return 1 if damaged else 0
