"""Whether a build can take the place of an earlier one that has registered with a framework."""

from __future__ import annotations

import re
import shutil
import tempfile
from pathlib import Path

from opkiln._formats import Library
from opkiln._frameworks import Opened
from opkiln._spec.request import Request
from opkiln._target import find_sources

_copies: list[object] = []


def refusal(earlier: Request, opened: Opened, claim: str, request: Request) -> str | None:
    """Returns why the earlier build cannot give up a claim, or None if it can."""
    since = ""
    if opened.registration:
        obstacle = (
            "it is a `library`" if request.library or earlier.library else opened.registration.obstacle()
        )
        if not obstacle:
            return None
        since = f", since {obstacle}"
    return (
        f"it has changed, but its earlier build has registered {claim} in this process, "
        f"and {request.framework} cannot take that back{since}. Restart the process to use the new code."
    )


def refusal_of_sources(earlier: Request, opened: Opened, request: Request) -> str | None:
    """Returns that for a claim which the sources still make: they give its name to a macro."""
    if request.library or not refusal(earlier, opened, "", request):
        return None
    texts = [Path(path).read_text(encoding="utf-8", errors="replace") for path in find_sources(request, True)]
    given = set(re.findall(r"[A-Z]\(\s*(\w+)", " ".join([*texts, *dict(request.inline).values()])))
    given |= {request.name} if "TORCH_EXTENSION_NAME" in given else set()
    claims = (claim for claim in opened.claims if claim.partition("'")[2][:-1] in given)
    return next((refusal(earlier, opened, claim, request) for claim in claims), None)


def copy_of(library: Library) -> Library:
    """A library registers only when it is first loaded, so one that comes back, as after an undone edit, is copied."""
    _copies.append(folder := tempfile.TemporaryDirectory(prefix="opkiln-"))
    return library._replace(
        path=shutil.copy(library.path, folder.name), digest=f"{library.digest}_{len(_copies)}"
    )
