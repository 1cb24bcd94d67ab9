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
    summary = "build the slicer, and precompile the headers of recently compiled sources"
    parser = add_report(commands, "warm", summary, _execute)
    parser.add_argument("--recent", action="store_true", help="only the latter")


def _execute(arguments: argparse.Namespace) -> int:
    settings = read_settings()
    results = warm(writable_store(settings.cache_dir), settings, defaults=not arguments.recent)
    headers = [{"headers": [each.source], "flags": each.flags, "made": each.made} for each in results]
    rows = [("made" if each.made else "up to date", each.source, " ".join(each.flags)) for each in results]
    nothing = "nothing to precompile" if settings.fast_headers else "OPKILN_FAST_HEADERS is 0: nothing to do"
    report(arguments, {"precompiled": headers}, table(rows) or [nothing])
    return 0
