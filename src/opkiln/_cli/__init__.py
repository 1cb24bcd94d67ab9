"""The `opkiln` command. Exit status: 0 fine, 1 a finding or failure, 2 wrong usage."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from opkiln import __version__
from opkiln._base.errors import OpkilnError
from opkiln._cli import run

# Each is a module here, with an `add_to`.
_COMMANDS = ("run", "build", "warm", "explain", "doctor", "audit", "cache", "init", "stubs")


def make_parser(chosen: str = "") -> argparse.ArgumentParser:
    """Returns the parser, importing only the chosen command, or all of them if `chosen` names none."""
    parser = argparse.ArgumentParser(prog="opkiln", description="Build, cache and load native operators.")
    parser.add_argument("--version", action="version", version=f"opkiln {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name in [chosen] if chosen in _COMMANDS else _COMMANDS:
        importlib.import_module(f"{__name__}.{name}").add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that `argv` names, and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        # All that follows `run` is Python's and the program's, and argparse would take options from it.
        if words[:1] == ["run"] and words[1:2] not in ([], ["-h"], ["--help"]):
            return run.run(words[1:])
        arguments = make_parser("".join(words[:1])).parse_args(words)
        return int(arguments.execute(arguments))
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OpkilnError, OSError) as error:
        print(f"opkiln: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
