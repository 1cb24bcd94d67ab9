"""What must be installed before a job can be built. Nothing here starts a process."""

from __future__ import annotations

import os
import sysconfig
from pathlib import Path

from opkiln._errors import UnavailableError
from opkiln._host import find_program, python
from opkiln._job import Job


def cmake_tool(name: str) -> str:
    if found := find_program(name) or find_program(os.path.join(sysconfig.get_path("scripts"), name)):
        return found
    raise UnavailableError(
        f"a CMake project needs {name}, which is not on the PATH. Install it, or opkiln's `cmake` extra."
    )


def require_tools(job: Job) -> None:
    for command in job.commands.values():
        command.require()
    for folder in map(job.request.path, job.request.library_dirs if job.request.tuned else ()):
        if ":" in folder and any(Path(folder).glob("lib*.so*")):
            raise UnavailableError(
                f"the dynamic linker cannot search {folder}, since it splits at ':'. Rename that folder."
            )
    if job.request.cmake:
        cmake_tool("cmake"), cmake_tool("ninja")
    if job.framework.uses_python and not os.path.isfile(header := f"{python.include_dirs()[0]}/Python.h"):
        raise UnavailableError(
            f"{header} does not exist: this Python came without its C headers. "
            "Install them (apt install python3-dev, dnf install python3-devel), for this very version."
        )
