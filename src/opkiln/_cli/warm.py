"""`opkiln warm`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from opkiln._base.settings import read_settings
from opkiln._cache.location import writable_store
from opkiln._cli.output import add_report, report, table
from opkiln._fast_headers.warm import warm

if TYPE_CHECKING:
    from opkiln._cli.output import Commands


def add_to(commands: Commands) -> None:
    summary = "precompile the installed frameworks' headers, for default flags and for those of recent builds"
    parser = add_report(commands, "warm", summary, _execute)
    parser.add_argument("--recent", action="store_true", help="only for the flags of recent builds")


def _execute(arguments: argparse.Namespace) -> int:
    settings = read_settings()
    results = warm(writable_store(settings.cache_dir), settings, defaults=not arguments.recent)
    headers = [
        {"headers": spec.umbrella_headers, "flags": spec.chosen_flags(), "made": made}
        for spec, made in results
    ]
    rows = [
        ("made" if made else "up to date", ", ".join(spec.umbrella_headers), " ".join(spec.chosen_flags()))
        for spec, made in results
    ]
    nothing = "nothing to precompile" if settings.fast_headers else "OPKILN_FAST_HEADERS is 0: nothing to do"
    report(arguments, {"precompiled": headers}, table(rows) or [nothing])
    return 0
