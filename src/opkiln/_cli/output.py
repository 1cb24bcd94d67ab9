"""Reports: tables for people, JSON for programs."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]

REPORT_FORMAT = 1


def add_report(
    commands: Commands, name: str, summary: str, execute: Callable[[argparse.Namespace], int]
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.add_argument("--json", action="store_true", help="write the report as JSON")
    parser.set_defaults(execute=execute)
    return parser


def report(arguments: argparse.Namespace, data: Mapping[str, object], lines: Iterable[str]) -> None:
    text = json.dumps({"format": REPORT_FORMAT, **data}, indent=2) if arguments.json else "\n".join(lines)
    print(text.encode(errors="backslashreplace").decode())


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def in_units(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"
