"""`opkiln explain`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from opkiln._base.errors import OpkilnError
from opkiln._base.settings import read_settings
from opkiln._cli import targets
from opkiln._cli.output import add_report, report
from opkiln._resolve import reasons
from opkiln._resolve.status import forecast, status_of
from opkiln._spec.request import Request

if TYPE_CHECKING:
    from opkiln._cli.output import Commands


def add_to(commands: Commands) -> None:
    summary = (
        "say which library would load, why each other is turned down, and what changed since the last build"
    )
    parser = add_report(commands, "explain", summary, _execute)
    parser.add_argument("target", metavar="TARGET", help=targets.HELP_WITH_RECORDING)
    parser.add_argument("names", metavar="NAME", nargs="*", help="only these extensions")


def _execute(arguments: argparse.Namespace) -> int:
    explained = [_explain(request) for request in targets.requests_in(arguments.target, arguments.names)]
    report(arguments, {"extensions": explained}, (line for entry in explained for line in _lines(entry)))
    return int(not all(entry["available"] for entry in explained))


def _explain(request: Request) -> dict[str, Any]:
    status = status_of(request)
    entry = {
        "name": request.name,
        "available": status.available,
        "origin": status.origin,
        "reasons": status.reasons,
    }
    try:
        _, target, found = forecast(request, read_settings())[-1]
    except OpkilnError:
        target = found = None
    unbuilt = [
        other.name for other in request.depends if status_of(other).origin not in ("cache", "prebuilt")
    ]
    if unbuilt:  # its own key is not known until they are built
        changes = [f"the dependency {name} must be compiled" for name in unbuilt]
        return entry | {"library": None, "record": None, "turned_down": [], "changes": changes}
    return entry | {
        "library": found and found.library.path,
        "record": found and {key: value for key, value in found.library.record.items() if key != "contents"},
        "turned_down": [*reasons.why_not_prebuilt(target), *reasons.why_not_cached(target)] if target else [],
        "changes": reasons.changes_since_last_build(target) if target and not found else [],
    }


def _lines(entry: dict[str, Any]) -> Iterator[str]:
    if not entry["available"]:
        yield f"{entry['name']}: cannot be loaded"
    elif entry["library"]:
        yield f"{entry['name']}: would load from {'the cache' if entry['origin'] == 'cache' else 'its package'}"
        yield f"  {entry['library']}"
    else:
        yield f"{entry['name']}: would be compiled"
    yield from (f"  {line}" for reason in entry["reasons"] for line in reason.splitlines())
    for title, key in (("turned down", "turned_down"), ("since the last build", "changes")):
        if entry[key]:
            yield f"  {title}:"
            yield from (f"    {line}" for line in entry[key])
    if entry["changes"] is None:
        yield "  this cache has seen no build of it from this folder"
