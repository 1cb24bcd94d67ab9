"""The setuptools plugin: `[tool.opkiln.setuptools]`.

setuptools calls it for every project that it builds beside opkiln, so it does nothing unless that table is there.
"""

from __future__ import annotations

import functools
import glob
import os
import sys
import tomllib
from typing import Any


@functools.cache
def _mention_the_table(root: str) -> None:
    for path in (*glob.glob("*/opkiln.toml", root_dir=root), *glob.glob("src/*/opkiln.toml", root_dir=root)):
        print(
            f"opkiln: {path} is not prebuilt, since pyproject.toml lacks [tool.opkiln.setuptools].",
            file=sys.stderr,
        )


def extend(distribution: Any) -> None:
    try:
        with open(os.path.join(distribution.src_root or os.curdir, "pyproject.toml"), "rb") as file:
            pyproject = tomllib.load(file)
        if "opkiln" not in pyproject.get("tool", {}) and "opkiln" in str(
            pyproject["build-system"]["requires"]
        ):
            _mention_the_table(distribution.src_root or os.curdir)
        table = pyproject["tool"]["opkiln"]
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
