"""What must be installed before a target can be built. Nothing here starts a process."""

from __future__ import annotations

import os
import sysconfig
from pathlib import Path

from opkiln._base.errors import UnavailableError
from opkiln._platform import find_program, python
from opkiln._target import Target


def cmake_tool(name: str) -> str:
    if found := find_program(name) or find_program(os.path.join(sysconfig.get_path("scripts"), name)):
        return found
    raise UnavailableError(
        f"a CMake project needs {name}, which is not on the PATH. Install it, or opkiln's `cmake` extra."
    )


def require_tools(target: Target) -> None:
    for command in target.commands.values():
        command.require()
    for folder in map(
        target.request.path, target.request.library_dirs if target.request.style.opkiln_defaults else ()
    ):
        if ":" in folder and any(Path(folder).glob("lib*.so*")):
            raise UnavailableError(
                f"the dynamic linker cannot search {folder}, since it splits at ':'. Rename that folder."
            )
    if target.request.cmake:
        cmake_tool("cmake"), cmake_tool("ninja")
    if target.framework.uses_python and not os.path.isfile(header := f"{python.include_dirs()[0]}/Python.h"):
        raise UnavailableError(
            f"{header} does not exist: this Python came without its C headers. "
            "Install them (apt install python3-dev, dnf install python3-devel), for this very version."
        )
