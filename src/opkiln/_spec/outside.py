"""Paths that lead out of a package: into an installed one, or to the copy that a wheel carries of either kind."""

from __future__ import annotations

import os
import sys

from opkiln._base.errors import DeclarationError, UnavailableError

INSTALLED = "installed:"
# The dot keeps it out of import's way.
COPIES = "opkiln.included"
COPIES_INDEX = f"{COPIES}/index.json"
COPIES_FORMAT = 1


def split_installed(declared: str) -> tuple[str, str]:
    """Returns the folder that `installed:FOLDER/REST` starts in, and the rest. It imports nothing."""
    import importlib.util

    top, _, rest = declared.removeprefix(INSTALLED).partition("/")
    try:
        spec = importlib.util.find_spec(top) if top.isidentifier() else None
    except ValueError:  # a module without a spec, such as __main__
        spec = None
    # Some distributions put their headers in a folder that cannot be imported.
    listed = [*((spec and spec.submodule_search_locations) or ()), *(f"{e}/{top}" for e in sys.path if e)]
    folders = [os.path.abspath(folder) for folder in listed if top.strip(".") and os.path.isdir(folder)]
    if not folders:
        raise UnavailableError(
            f"{declared!r} starts in the folder {top!r}, which no package of {sys.executable} has. "
            "Install the package that has it. To build a wheel, list that in [build-system] requires too."
        )
    return next((folder for folder in folders if os.path.exists(f"{folder}/{rest}")), folders[0]), rest or "."


def index_key(declared: str, root: str, home: str) -> str:
    """Returns what the index of copies calls a declared path. `home` is the folder of opkiln.toml."""
    if declared.startswith(INSTALLED) or os.path.isabs(declared):
        return declared
    return os.path.relpath(os.path.join(root, declared), home).replace(os.sep, "/")


def read_copies(home: str) -> tuple[tuple[str, str], ...]:
    """Returns each path of which the wheel has a copy, and that copy's path from `home`."""
    try:
        with open(os.path.join(home, COPIES_INDEX), "rb") as file:
            import json

            index = json.load(file)
        if index["format"] != COPIES_FORMAT:
            raise ValueError(f"it has format {index['format']}, which needs a newer opkiln")
        return tuple(index["copies"].items())
    except FileNotFoundError:
        return ()
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DeclarationError(f"cannot read {COPIES_INDEX} ({error}). Install the package again.") from None
