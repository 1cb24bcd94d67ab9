"""`opkiln warm`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from opkiln._cli.output import add_report, report, table

if TYPE_CHECKING:
    from opkiln._cli.output import Commands


def add_to(commands: Commands) -> None:
    summary = "precompile the installed frameworks' headers, for default flags and for those of recent builds"
    parser = add_report(commands, "warm", summary, _execute)
    parser.add_argument("--recent", action="store_true", help="only for the flags of recent builds")


def _execute(arguments: argparse.Namespace) -> int:
    from opkiln._build.headers.warm import warm
    from opkiln._cache.location import writable_store
    from opkiln._settings import read_settings

    settings = read_settings()
    results = warm(writable_store(settings.cache_dir), settings, defaults=not arguments.recent)
    headers = [
        {"headers": order.doors, "flags": order.chosen_flags(), "made": made} for order, made in results
    ]
    rows = [
        ("made" if made else "up to date", ", ".join(order.doors), " ".join(order.chosen_flags()))
        for order, made in results
    ]
    nothing = "nothing to precompile" if settings.fast_headers else "OPKILN_FAST_HEADERS is 0: nothing to do"
    report(arguments, {"precompiled": headers}, table(rows) or [nothing])
    return 0
