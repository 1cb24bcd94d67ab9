"""The setuptools plugin: `[tool.opkiln.setuptools]`.

setuptools calls it for every project that it builds beside opkiln, so it does nothing unless that table is there.
"""

from __future__ import annotations

import functools
import os
import tomllib
from typing import Any


def extend(distribution: Any) -> None:
    try:
        with open(os.path.join(distribution.src_root or os.curdir, "pyproject.toml"), "rb") as file:
            table = tomllib.load(file)["tool"]["opkiln"]
    except (OSError, ValueError, KeyError, TypeError):
        return
    if (
        not isinstance(table, dict)
        or list(table) != ["setuptools"]
        or not isinstance(table["setuptools"], dict)
    ):
        raise SystemExit("opkiln: [tool.opkiln] in pyproject.toml takes one table, [tool.opkiln.setuptools].")
    from opkiln._packaging.setuptools.commands import extended_command

    # The project's own `cmdclass` is read after this, and would replace any class that is put there.
    find = distribution.get_command_class
    distribution.get_command_class = functools.cache(
        lambda name: extended_command(name, find, table["setuptools"])
    )
