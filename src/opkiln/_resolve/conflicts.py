"""Distributions that must not be installed beside a package."""

from __future__ import annotations

import shlex
import sys
from importlib import metadata

from opkiln._base.errors import LoadError
from opkiln._spec.request import Package


def installed_conflicts(package: Package) -> list[str]:
    """Returns a sentence for each conflicting distribution that is installed, with the command that removes it."""
    python, found = shlex.quote(sys.executable), []
    for name in package.conflicts:
        for distribution in metadata.distributions(name=name):
            command = {
                "uv": f"uv pip uninstall --python {python}",
                "conda": "conda remove",
            }.get((distribution.read_text("INSTALLER") or "").strip(), f"{python} -m pip uninstall")
            found.append(
                f"{name} {distribution.version} is installed. Remove it: {command} {shlex.quote(name)}"
            )
    return list(dict.fromkeys(found))


def require_no_conflicts(name: str, package: Package) -> None:
    if found := installed_conflicts(package):
        raise LoadError(
            f"cannot load extension {name!r}: its package conflicts with another distribution.\n  "
            + "\n  ".join(found)
            + "\nThen reinstall this package, since the two may share files."
        )
