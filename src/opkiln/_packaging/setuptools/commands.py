"""The commands that prebuild in a setuptools project."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from setuptools import Command

from opkiln._base.errors import DeclarationError, OpkilnError
from opkiln._packaging.contents import HEADERS
from opkiln._packaging.project import Project, read_options
from opkiln._spec.request import LANGUAGES
from opkiln._spec.toml import FILE_NAME

_NAME = "build_opkiln"
_CODE = (*LANGUAGES, *HEADERS)


def extended_command(name: str, find: Callable[[str], Any], options: Mapping[str, Any]) -> Any:
    """Returns the class of a command: setuptools' or the project's own, with opkiln's part added."""
    if name == _NAME:
        return type(name, (BuildOpkiln,), {"options": options})
    base = find(name)
    if name == "build":
        return type(name, (base,), {"sub_commands": [*base.sub_commands, (_NAME, None)]})
    mixin = {"bdist_wheel": _Tagging, "egg_info": _Requiring}.get(name)
    return type(name, (mixin, base), {}) if mixin else base


class BuildOpkiln(Command):
    """A subcommand of `build`. setuptools takes its source files into the sdist."""

    description = "prebuild the extensions of opkiln.toml"
    options: Mapping[str, Any]
    editable_mode = False

    def initialize_options(self) -> None:
        self.build_lib = self.build_base = None
        self.tag: str | None = None
        self._written: list[str] = []

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_lib", "build_lib"), ("build_base", "build_base"))
        self._root = os.path.abspath(self.distribution.src_root or os.curdir)
        self._build_py: Any = self.get_finalized_command("build_py")
        packages = self.distribution.packages or ()
        homes = {
            os.path.abspath(self._build_py.get_package_dir(name)): name.replace(".", "/") for name in packages
        }
        self._homes = {home: place for home, place in homes.items() if os.path.isfile(f"{home}/{FILE_NAME}")}
        with _as_exit():
            if not self._homes:
                raise DeclarationError(
                    f"no package of {self._root} has an {FILE_NAME}. Put it inside the package, beside "
                    "__init__.py, and see that setuptools' `packages` has that package."
                )
            self.project = Project(
                self._root,
                self.distribution.get_name(),
                read_options(self.options, "[tool.opkiln.setuptools]"),
                {f"{home}/{FILE_NAME}": f"{place}/{FILE_NAME}" for home, place in self._homes.items()},
                lambda text: print(text, file=sys.stderr),
            )

    def run(self) -> None:
        if self.editable_mode:  # it compiles at first use
            return
        own, anyway = self._code_in_packages(), self._build_py.get_output_mapping()
        with tempfile.TemporaryDirectory(prefix="opkiln-") as scratch, _as_exit():
            included = {*own.values(), *map(os.path.abspath, anyway.values())}
            files, self.tag = self.project.wheel(included, Path(scratch))
            wanted = {f"{self.build_lib}/{place}": path for place, path in (own | files).items()}
            self._remove_earlier(keep={*wanted, *anyway}, now=list(wanted))
            for target, path in wanted.items():
                os.makedirs(os.path.dirname(target), exist_ok=True)
                Path(target).unlink(missing_ok=True)  # it may be read-only
                shutil.copy(path, target)
            self._written = list(wanted)

    def get_source_files(self) -> list[str]:
        with _as_exit():
            files = [*self._code_in_packages().values(), *self.project.sdist_files()]
        return [os.path.relpath(path, self._root) for path in files]

    def get_output_mapping(self) -> dict[str, str]:
        files = self._code_in_packages().items()
        return {f"{self.build_lib}/{place}": os.path.relpath(path, self._root) for place, path in files}

    def get_outputs(self) -> list[str]:
        return self._written or list(self.get_output_mapping())

    def _code_in_packages(self) -> dict[str, str]:
        """Returns, by its place, each file of C, C++ or a CMake project. setuptools itself ships only Python."""
        requests = self.project.requests
        trees = tuple(os.path.abspath(r.path(r.cmake.source_dir)) + "/" for r in requests if r.cmake)
        files = {}
        for home, place in self._homes.items():
            for folder, below, names in os.walk(home):
                if "CMakeCache.txt" in names or os.path.basename(folder).startswith((".", "__pycache__")):
                    below.clear()
                    continue
                for path in (f"{folder}/{name}" for name in names):
                    if path.endswith((*_CODE, f"/{FILE_NAME}")) or path.startswith(trees):
                        files[place + path.removeprefix(home)] = path
        return files

    def _remove_earlier(self, keep: set[str], now: list[str]) -> None:
        """setuptools never empties its build folder, so a deleted source would be shipped, and compiled."""
        listing = Path(f"{self.build_base}/opkiln-files.json")
        with contextlib.suppress(OSError, ValueError):
            for path in set(json.loads(listing.read_bytes())) - keep:
                Path(path).unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    os.removedirs(os.path.dirname(path))
        listing.parent.mkdir(parents=True, exist_ok=True)
        listing.write_text(json.dumps(now), "utf-8")


class _Tagging:
    """For `bdist_wheel`, which decides that a wheel is pure before anything is built."""

    distribution: Any

    def get_tag(self) -> tuple[str, ...]:
        theirs: tuple[str, ...] = super().get_tag()  # type: ignore[misc]
        ours = self.distribution.get_command_obj(_NAME).tag
        # The project's own modules may tie it to one Python, where opkiln's libraries do not.
        is_enough = not ours or (theirs[2] != "any" and ours.startswith("py3-"))
        return theirs if is_enough else tuple(ours.split("-"))

    def write_wheelfile(self, *arguments: Any, **named: Any) -> None:
        if self.distribution.get_command_obj(_NAME).tag:
            self.root_is_pure = False
        super().write_wheelfile(*arguments, **named)  # type: ignore[misc]


class _Requiring:
    """For `egg_info`, which setuptools runs on a stand-in distribution to learn what an isolated build needs."""

    distribution: Any

    def run(self) -> None:
        if type(self.distribution).__module__ == "setuptools.build_meta":
            with _as_exit():
                requirements = self.get_finalized_command(_NAME).project.build_requirements()  # type: ignore[attr-defined]
            if requirements:
                self.distribution.fetch_build_eggs(requirements)
        super().run()  # type: ignore[misc]


@contextlib.contextmanager
def _as_exit() -> Iterator[None]:
    try:
        yield
    except OpkilnError as error:
        raise SystemExit(f"opkiln: {error}") from None
