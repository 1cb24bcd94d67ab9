"""What must be installed before a job can be built. Nothing here starts a process."""

from __future__ import annotations

import os

from opkiln._build import plan
from opkiln._errors import UnavailableError
from opkiln._job import Job


def require_tools(job: Job) -> None:
    for command in job.commands.values():
        command.require()
    if job.framework.uses_python and not os.path.isfile(header := f"{plan.python_include_dirs()[0]}/Python.h"):
        raise UnavailableError(
            f"{header} does not exist: this Python came without its C headers. "
            "Install them (apt install python3-dev, dnf install python3-devel), for this very version."
        )
