"""This Python: its headers, and how to start another like it."""

from __future__ import annotations

import os
import sys
import sysconfig


def include_dirs() -> list[str]:
    paths = sysconfig.get_paths("posix_prefix")
    return list(dict.fromkeys((paths["include"], paths["platinclude"])))


def module_command(module: str) -> tuple[list[str], dict[str, str]]:
    """Returns the command that runs one of opkiln's modules, and the variable by which it finds this very opkiln."""
    package_parent = os.path.abspath(os.path.join(__file__, *[os.pardir] * 3))
    search_path = os.pathsep.join(filter(None, [package_parent, os.environ.get("PYTHONPATH")]))
    return [sys.executable, "-P", "-m", module], {"PYTHONPATH": search_path}
