"""`opkiln build`."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opkiln._base.errors import DeclarationError, OpkilnError
from opkiln._base.settings import Settings, read_settings
from opkiln._builder.database import compile_commands
from opkiln._cli import targets
from opkiln._cli.output import add_report, report, table
from opkiln._resolve import locate, resolve
from opkiln._resolve.many import resolve_many
from opkiln._spec.request import Request

if TYPE_CHECKING:
    from opkiln._cli.output import Commands


def add_to(commands: Commands) -> None:
    parser = add_report(
        commands, "build", "build the extensions of a package, or of a recorded run, into the cache", _execute
    )
    parser.add_argument("target", metavar="TARGET", help=targets.HELP_WITH_RECORDING)
    parser.add_argument("names", metavar="NAME", nargs="*", help="only these extensions")
    parser.add_argument("--force", action="store_true", help="compile even what the cache has")
    parser.add_argument(
        "--compile-commands", metavar="FILE", type=Path, help="also write compile_commands.json for clangd"
    )


def _execute(arguments: argparse.Namespace) -> int:
    settings = read_settings()._replace(record=None)
    declared = targets.requests_in(arguments.target, arguments.names)
    # First, since an editor is needed most when the build fails.
    if arguments.compile_commands:
        _write_database(arguments.compile_commands, declared, settings)
    requests, results, rows = targets.at_each_cpu_level(declared), [], []
    for request, outcome in zip(requests, resolve_many(requests, settings, arguments.force), strict=True):
        result = {
            "name": request.name,
            **({"cpu_level": request.audience.cpu_level} if request.audience.cpu_level else {}),
        }
        if isinstance(outcome, OpkilnError):
            print(f"opkiln: {outcome}", file=sys.stderr)
            result["error"] = str(outcome)
        else:
            result |= {"origin": outcome.library.origin, "path": outcome.library.path}
        results.append(result)
        rows.append((targets.title_of(request), result.get("origin", "failed"), result.get("path", "")))
    report(arguments, {"extensions": results}, table(rows))
    return int(any("error" in result for result in results))


def _write_database(path: Path, requests: Sequence[Request], settings: Settings) -> None:
    database: list[dict[str, object]] = []
    for request in (request for request in requests if not request.library):
        with contextlib.suppress(OpkilnError):  # the build meets the same error, and reports it
            dependencies = [resolve(dependency, settings) for dependency in request.depends]
            database += compile_commands(locate(request, settings, dependencies, use=False)[0])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(database, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise DeclarationError(f"cannot write {path} ({error.strerror}).") from None
