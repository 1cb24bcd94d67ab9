"""A command's TARGET: an opkiln.toml, its folder, or an installed package."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from opkiln._base.errors import DeclarationError, did_you_mean
from opkiln._resolve import recording
from opkiln._spec.request import Request
from opkiln._spec.toml import FILE_NAME, Declarations, file_in_package
from opkiln._target.cpu import for_each_level

HELP = "an opkiln.toml, its folder, the root of its project, or an installed package"
HELP_WITH_RECORDING = f"{HELP}; or the file of `opkiln run --record`"


def requests_in(target: str, names: Sequence[str] = ()) -> list[Request]:
    if os.path.isfile(target) and recording.is_recording(target):
        recorded = recording.read(target)
        if not recorded:
            raise DeclarationError(
                f"the run that {target} records has used no extension. Record one that calls them."
            )
        for name in set(names) - (known := {request.name for request in recorded}):
            raise DeclarationError(f"{target} has no extension {name!r}.{did_you_mean(name, known)}")
        return [request for request in recorded if not names or request.name in names]
    declared = Declarations(file_of(target))
    return [declared.request(name) for name in names or declared.requests]


def at_each_cpu_level(requests: Sequence[Request]) -> list[Request]:
    """Returns each request once for every CPU level that it, or what it depends on, has for this kind of machine."""
    return [
        each
        for request in requests
        for each in ([request] if request.audience.recorded else for_each_level(request))
    ]


def title_of(request: Request) -> str:
    return f"{request.name} ({request.audience.cpu_level})" if request.audience.cpu_level else request.name


def file_of(target: str) -> str:
    if target.endswith((".jsonl", ".toml")) and not os.path.exists(target):
        raise DeclarationError(f"the file {target} does not exist. Correct its path.")
    if os.path.isfile(target) or os.path.isfile(os.path.join(target, FILE_NAME)):
        return target
    # A project's root stands for its one package.
    below = [
        path for pattern in ("*", "*/*", "src/*/*") for path in Path(target).glob(f"{pattern}/{FILE_NAME}")
    ]
    if len(below) == 1:
        return str(below[0])
    if not below and all(part.isidentifier() for part in target.split(".")):
        return file_in_package(target)
    found = f" Name one of: {', '.join(map(str, below))}." if below else ""
    raise DeclarationError(f"found {len(below) or 'no'} {FILE_NAME} at {target}.{found or f' Name {HELP}.'}")
