"""Patterns of files, and the errors for files that are not there. A plain warm load needs neither."""

from __future__ import annotations

import glob
import os
from collections.abc import Callable

from opkiln._base.errors import DeclarationError, did_you_mean
from opkiln._base.log import warn_once
from opkiln._cache.store import is_of_a_cache
from opkiln._spec.request import ASSEMBLY, HIP, LANGUAGES, Request

# A person would expect these to be compiled.
_OTHER_SOURCES = (
    ".asm",
    ".f",
    ".f90",
    ".m",
    ".mm",
    ".sycl",
    ".cppm",
    *map(str.lower, LANGUAGES),
)


def expand(request: Request, declared: str, what: str, wanted: Callable[[str], bool]) -> list[str]:
    """Returns the files that a pattern matches, or raises if there is none. `what` is such as "source file"."""
    start, pattern = request.start_of(declared)
    root = start.rstrip("/") + "/"
    pattern = pattern.removeprefix(root).removeprefix("./")
    if request.style.opkiln_defaults and any(mark in pattern for mark in "*?["):
        names = (name.replace(os.sep, "/") for name in glob.glob(pattern, root_dir=root, recursive=True))
        matches = (os.path.join(start, name) for name in sorted(names))
        found = [
            path for path in matches if os.path.isfile(path) and not is_of_a_cache(path.removeprefix(root))
        ]
        # Assembly and HIP are for one kind of machine, so only a pattern for their suffix takes them.
        paths = [
            path
            for path in found
            if wanted(path)
            and all(
                pattern.endswith((*kind, "]")) or not path.endswith((*kind,)) for kind in (ASSEMBLY, [HIP])
            )
        ]
        for path in (path for path in sorted({*found} - {*paths}) if path.lower().endswith(_OTHER_SOURCES)):
            warn_once(f"extension {request.name!r}: {declared!r} matches {path}, which is not compiled.")
        if paths:
            return paths
        raise DeclarationError(
            f"extension {request.name!r}: the pattern {declared!r} matches no {what} in {start}. "
            "Correct it, or set 'root' to the folder that it starts from."
        )
    folder, name = os.path.split(path := os.path.join(start, pattern))
    if os.path.isdir(path):
        raise DeclarationError(
            f"extension {request.name!r}: {declared} is a folder, not a {what}. Name its files, or a pattern."
        )
    is_listable = os.path.isdir(folder) and os.access(folder, os.R_OK)
    hint = did_you_mean(name, os.listdir(folder) if is_listable else ())
    is_relative = start == request.root and not os.path.isabs(declared)
    remedy = f"Relative paths start at {start}; 'root' changes that." if is_relative else "Correct the path."
    raise DeclarationError(
        f"extension {request.name!r}: the {what} {folder}/{name} does not exist.{hint} {remedy}"
    )
