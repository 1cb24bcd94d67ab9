"""Finds the line that matters in a compiler's output, and makes the BuildError."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shlex
import signal
from collections.abc import Callable
from typing import NamedTuple

from opkiln import _gpu
from opkiln._base.errors import BuildError, repeatable_error
from opkiln._builder.runner import Outcome
from opkiln._cache import digest
from opkiln._cache.publish import add_to_tally
from opkiln._cache.store import Store
from opkiln._platform.processes import PROCESS_LIMIT

# gcc and clang write `file:1:2:`, the assembler `file:1:`, GPU compilers `file(1):`.
_PLACE = r"(?P<file>\S.*?)(?::(?P<line>\d+)(?::\d+)?|\((?P<paren_line>\d+)\))"
_ERROR = re.compile(rf"{_PLACE}: (?:fatal |catastrophic )?[eE]rror(?: #[\w-]+)?: (?P<message>.*)")
_CONTEXT = re.compile(rf"(?:In file included from | +from )?{_PLACE}[:,](?: +(?P<message>.*))?$")
_OTHER_ERROR = re.compile(
    r"undefined reference|multiple definition|cannot find|unable to find|duplicate symbol|relocation|[eE]rror|fatal"
)
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_EXCERPT_LINES = 4


class FirstError(NamedTuple):
    file: str
    line: int
    message: str
    text: str
    """As it is shown, led by the user's own file and line."""


def first_error(output: str, is_own: Callable[[str], bool]) -> FirstError | None:
    lines = re.sub(r"\x1b\[[\d;]*[mK]", "", output).split("\n")
    errors = [(index, match) for index, line in enumerate(lines) if (match := _ERROR.match(line))]
    if not errors:
        return None
    index, error = errors[0]
    place, shown = error, _with_excerpt(lines, index)
    if not is_own(error["file"]):
        # The user's line is in the chain of macros or templates: gcc tells it before, clang after.
        end = errors[1][0] if len(errors) > 1 else len(lines)
        chain = [
            (number, match)
            for number in (*range(index + 1, end), *range(index - 1, -1, -1))
            if (match := _CONTEXT.match(lines[number])) and is_own(match["file"])
        ]
        chain.sort(key=lambda link: _relevance(link[1]["message"], after=link[0] > index))
        if chain:
            number, place = chain[0]
            lead = f"{place['file']}:{_line_of(place)}: error: {error['message']}"
            excerpt = _with_excerpt(lines, number)[1:] if place["message"] else []
            shown = [lead, *excerpt, f"  (raised at {error['file']}:{_line_of(error)})"]
    return FirstError(place["file"], _line_of(place), error["message"], "\n".join(shown))


def build_error(
    name: str,
    step: str,
    outcome: Outcome,
    store: Store,
    is_own: Callable[[str], bool],
    verdicts: str = "",
    vendor: str | None = None,
) -> BuildError:
    """Stores a failed step's log and returns its error. `step` completes "Extension 'x' failed while ..."."""
    if _DISK_FULL.search(outcome.output):
        return _disk_full_error(name, store)
    repeatable = False
    if outcome.out_of_memory:
        lead = (
            "the compiler ran out of memory or was killed, also when run alone. "
            "Give the job more memory, split the source, or lower the optimisation level."
        )
    elif outcome.lacked_processes:
        lead = PROCESS_LIMIT
    elif outcome.status < 0:
        lead = f"the compiler was stopped by signal {-outcome.status} ({signal.strsignal(-outcome.status)})."
    elif error := first_error(outcome.output, is_own):
        from opkiln._portable.mistakes import unknown_parameter

        encoding = _wrong_encoding(os.path.join(outcome.cwd, error.file))
        text = unknown_parameter(f"{error.file}:{error.line}", error.message, outcome.output) or error.text
        lead, repeatable = encoding or text + _remedy(error.message, vendor), True
    elif block := re.search(r"^CMake Error.*\n(?:(?: .*)?\n){0,30}", outcome.output, re.M):
        lead = block[0].strip()
    else:
        lines = outcome.output.strip().splitlines()
        telling = [line for line in lines if _OTHER_ERROR.search(line) and "exit" not in line]
        lead = "\n".join(telling[:5] or lines[-10:]) or f"exit status {outcome.status}, and no message"
        lead += _remedy(lead, vendor)
    command = f"cd {shlex.quote(outcome.cwd)} && {shlex.join(outcome.argv)}"
    message = f"{lead}{verdicts}\nExtension {name!r} failed while {step}.\n  command: {command}"
    with contextlib.suppress(OSError):
        log = os.fsencode(f"{command}\n{outcome.output}")
        message += f"\n  full log: {store.write_file('logs', digest.of_bytes(log) + '.log', log)}"
        add_to_tally(store, len(log))
    return repeatable_error(message) if repeatable else BuildError(message)


def storage_error(name: str, store: Store, error: OSError) -> BuildError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return _disk_full_error(name, store)
    return BuildError(
        f"cannot build extension {name!r}: {error}. "
        f"Check that file, and that the cache {store.folder} is yours to write."
    )


def _disk_full_error(name: str, store: Store) -> BuildError:
    return BuildError(
        f"no space left on the disk of the cache {store.folder} while building extension {name!r}. "
        "Free some (`opkiln cache prune --size 1G`), or set OPKILN_CACHE_DIR to another disk, and load again."
    )


def _wrong_encoding(path: str) -> str | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start = file.read(16)
        if start.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")) or start.count(0) >= 7:
            return f"{path} is UTF-16 or UTF-32 text, which the compiler cannot read. Save it as UTF-8."
    return None


def _remedy(message: str, vendor: str | None) -> str:
    if advice := _gpu.vendor(vendor or "cuda").remedy(message, bool(vendor)):
        return f"\n{advice}"
    if absent := re.search(
        r"""(?:^|error: )(\S+): No such file|'(\S+)' file not found|source file "(\S+)["]""", message
    ):
        name = next(filter(None, absent.groups()))
        if name.endswith("_export.h"):
            extension = name.removesuffix("_export.h")
            return f"\nIf {extension!r} is an extension, give it 'public_headers', and list it in 'depends'."
        return "\nInstall the package that has this file, or add its folder to 'include_dirs'."
    if re.search(r"cannot find (-l|lib)|unable to find library|library not found", message):
        return "\nInstall that library's development package, or add its folder to 'library_dirs'."
    return ""


def _relevance(message: str | None, after: bool) -> int:
    if message is None:
        return 2  # only says who included the file
    if after:
        return 0 if re.match(r"note: (in |while |expanded |required )", message) else 3
    return 1 if "required from" in message or "expansion of" in message else 3


def _line_of(match: re.Match[str]) -> int:
    return int(match["line"] or match["paren_line"])


def _with_excerpt(lines: list[str], index: int) -> list[str]:
    shown = [lines[index]]
    for line in lines[index + 1 : index + 1 + _EXCERPT_LINES]:
        if not line.startswith((" ", "\t")):
            break
        shown.append(line)
    return shown
