"""Real installers and environments, fed from a local folder of wheels."""

import sys
import tomllib

from tests import corpus
from tests.support import REPOSITORY, finish, output_of

PYPROJECT = """
    [build-system]
    requires = ["hatchling", "opkiln"]
    build-backend = "hatchling.build"
    [project]
    name = "mypkg"
    version = "1.0"
    requires-python = ">=3.11"
    dependencies = ["opkiln"]
    [tool.hatch.build.hooks.opkiln]
"""
SETUPTOOLS = """
    [build-system]
    requires = ["setuptools", "opkiln"]
    build-backend = "setuptools.build_meta"
    [project]
    name = "mypkg"
    version = "1.0"
    dependencies = ["opkiln"]
    [tool.opkiln.setuptools]
"""
BACKENDS = {"hatchling": PYPROJECT, "setuptools": SETUPTOOLS}
UV = [sys.executable, "-m", "uv", "--quiet"]


def make_wheelhouse(project):
    def download(scratch):
        corpus.pip("download", "--dest", scratch / "wheels", "hatchling", "editables", "psutil", "setuptools")
        return scratch / "wheels"

    folder = project.folder / "wheels"
    folder.mkdir()
    for wheel in corpus.once("build-backends", download).iterdir():
        (folder / wheel.name).symlink_to(wheel)
    output_of(
        project.spawn(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=REPOSITORY
        )
    )
    return folder


def build(project, target="wheel", root=None, **environment):
    """Without isolation, in this environment. Gives the distribution and what the build said."""
    pyproject = tomllib.loads(((root or project.root) / "pyproject.toml").read_text())
    code = f"import {pyproject['build-system']['build-backend']} as backend; backend.build_{target}('dist')"
    done = finish(project.spawn([sys.executable, "-c", code], cwd=root, **environment))
    made = (
        []
        if done.returncode
        else ((root or project.root) / "dist").glob("*.whl" if target == "wheel" else "*.gz")
    )
    return max(made, key=lambda path: path.stat().st_mtime_ns, default=None), done.stderr


class Environment:
    """A virtual environment that has no pip."""

    def __init__(self, project, wheelhouse, python=sys.executable):
        self._project, self._wheelhouse = project, wheelhouse
        self.folder = project.folder / "venv"
        self.python = self.folder / "bin/python"
        self._variables = {"UV_CACHE_DIR": project.folder / "uv", "UV_NO_CONFIG": 1, "PYTHONPATH": None}
        output_of(project.spawn([*UV, "venv", "--clear", "--python", python, self.folder], **self._variables))

    def install(self, installer, *arguments, **variables):
        start = [*UV, "pip", "install", "--python", self.python]
        if installer == "pip":
            start = [
                sys.executable,
                "-m",
                "pip",
                "--python",
                self.python,
                "install",
                "--no-cache-dir",
                "--no-compile",
            ]
        argv = [*start, "--no-index", "--find-links", self._wheelhouse, *arguments]
        return finish(self._project.spawn(argv, **(self._variables | variables)))

    def build_in_isolation(self, root):
        argv = [
            *UV,
            "build",
            "--wheel",
            "--python",
            self.python,
            "--no-index",
            "--find-links",
            self._wheelhouse,
            root,
        ]
        output_of(self._project.spawn(argv, **self._variables))
        return next((root / "dist").glob("*.whl"))

    def add_numpy(self):
        version = self.run("import sys; print('{}.{}'.format(*sys.version_info))")

        def download(scratch):
            corpus.pip(
                "download",
                "--dest",
                scratch / "wheels",
                "--only-binary=:all:",
                "--python-version",
                version,
                "numpy",
            )
            return scratch / "wheels"

        done = self.install("uv", *corpus.once(f"numpy-for-{version}", download).iterdir())
        assert done.returncode == 0, done.stderr

    def start(self, code, prefix=(), **variables):
        argv = [*prefix, self.python, "-c", code]
        return self._project.spawn(argv, cwd=self._project.folder, **(self._variables | variables))

    def run(self, code, **options):
        return output_of(self.start(code, **options))
