"""`opkiln build`."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from opkiln._cli import targets
from opkiln._cli.output import add_report, report, table
from opkiln._errors import DeclarationError, OpkilnError
from opkiln._resolve import locate, resolve
from opkiln._settings import Settings, read_settings
from opkiln._spec.request import Request

if TYPE_CHECKING:
    from opkiln._cli.output import Commands


def add_to(commands: Commands) -> None:
    parser = add_report(commands, "build", "build a package's extensions into the cache", _execute)
    parser.add_argument("target", metavar="TARGET", help=targets.HELP)
    parser.add_argument("names", metavar="NAME", nargs="*", help="only these extensions")
    parser.add_argument("--force", action="store_true", help="compile even what the cache has")
    parser.add_argument(
        "--compile-commands", metavar="FILE", type=Path, help="also write the editor's database"
    )


def _execute(arguments: argparse.Namespace) -> int:
    settings, results = read_settings(), []
    database: list[dict[str, object]] = []
    for request in targets.requests_in(arguments.target, arguments.names):
        try:
            # First, since an editor is needed most when the build fails.
            database += _compile_commands(request, settings) if arguments.compile_commands else []
            library = resolve(request, settings, arguments.force).library
            results.append({"name": request.name, "origin": library.origin, "path": library.path})
        except OpkilnError as error:
            print(f"opkiln: {error}", file=sys.stderr)
            results.append({"name": request.name, "error": str(error)})
    if arguments.compile_commands:
        try:
            arguments.compile_commands.parent.mkdir(parents=True, exist_ok=True)
            arguments.compile_commands.write_text(json.dumps(database, indent=2) + "\n", encoding="utf-8")
        except OSError as error:
            raise DeclarationError(f"cannot write {arguments.compile_commands} ({error.strerror}).") from None
    rows = [(result["name"], result.get("origin", "failed"), result.get("path", "")) for result in results]
    report(arguments, {"extensions": results}, table(rows))
    return int(any("error" in result for result in results))


def _compile_commands(request: Request, settings: Settings) -> list[dict[str, object]]:
    from opkiln._build.database import compile_commands

    if request.library:
        return []
    dependencies = [resolve(dependency, settings) for dependency in request.depends]
    return compile_commands(locate(request, settings, dependencies, use=False)[0])
