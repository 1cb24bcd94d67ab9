"""Runs this checkout's opkiln in the Python of another machine."""

import shutil
import zipfile

from tests.installers import build
from tests.support import REPOSITORY, finish, output_of

USE = REPOSITORY / "tests/platforms/use.py"


def wheel_for(project, target):
    """Returns the wheel of this folder's package, and where it is unpacked."""
    root = shutil.copytree(USE.parent / "package", project.folder / target)
    wheel, said = build(project, root=root, OPKILN_TARGET=target)
    assert wheel, said
    site = project.folder / f"site of {target}"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return wheel, site


class Guest:
    def __init__(self, project, machine, *folders):
        self._project = project
        self.argv, variables, frameworks = machine
        path = [REPOSITORY / "src", *folders, *frameworks]
        is_windows = "WINEPREFIX" in variables
        joined = ";".join(f"Z:{folder}" for folder in path) if is_windows else ":".join(map(str, path))
        self._variables = variables | {"PYTHONPATH": joined, "PYTHONDONTWRITEBYTECODE": None}

    def _start(self, arguments, variables):
        return self._project.spawn([*self.argv, *arguments], **self._variables | variables)

    def run(self, *arguments, **variables):
        return output_of(self._start(arguments, variables))

    def attempt(self, *arguments, **variables):
        return finish(self._start(arguments, variables))
