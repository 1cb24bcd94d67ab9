"""The hatchling build hook: `[tool.hatch.build.hooks.opkiln]`."""

from __future__ import annotations

import functools
import os
import re
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.plugin import hookimpl

from opkiln import _platform
from opkiln._base.errors import DeclarationError, OpkilnError, did_you_mean
from opkiln._base.settings import read_settings
from opkiln._formats import Record
from opkiln._packaging.contents import needed_files
from opkiln._packaging.prebuild import prebuild, still_fitting
from opkiln._packaging.selection import Selection
from opkiln._resolve import prebuilt
from opkiln._spec.request import Request
from opkiln._spec.toml import FILE_NAME, Declarations
from opkiln._target import adapter_for

_OPTIONS = ("gather",)
_HATCHLINGS_OPTIONS = (
    "dependencies",
    "require-runtime-dependencies",
    "require-runtime-features",
    "enable-by-default",
)


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    PLUGIN_NAME = "opkiln"
    _scratch: str | None = None

    def dependencies(self) -> list[str]:
        """Returns the frameworks and tools that the wheel's build needs. Only an isolated build asks for them."""
        if self.target_name != "wheel":
            return []
        selection = Selection(self._requests)
        wanted = [request for request in self._requests if selection.wants(request)]
        requirements = []
        for name, version in (selection.frameworks or {}).items():
            distribution = adapter_for(name).distribution
            if distribution and any(request.framework == name for request in wanted):
                requirements.append(distribution + version)
                if not any(map(str.isdigit, version.rpartition("]")[2])):
                    self.app.display_warning(
                        f"opkiln: OPKILN_FRAMEWORKS gives no version of {name}, and an isolated build cannot see "
                        f"the installed one, so it builds for the newest. Write {name}==VERSION."
                    )
        if any(request.cmake for request in wanted):
            requirements += [tool for tool in ("cmake", "ninja") if not _platform.find_program(tool)]
        return requirements

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.mkdtemp(prefix="opkiln-")
        try:
            self._check_configuration()
            if version != "editable":  # an editable install compiles at first use
                for request in self._requests:
                    self._ship(request, needed_files(request), build_data)
            if version != "editable" and self.target_name == "wheel":
                self._add_libraries(build_data, Path(self._scratch))
        except OpkilnError as error:
            self.finalize(version, build_data, "")
            raise SystemExit(f"opkiln: {error}") from None

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    @functools.cached_property
    def _included(self) -> dict[str, str]:
        """Maps each included file to its place in the distribution."""
        files = self.build_config.builder.recurse_included_files()
        return {os.path.normpath(file.path): file.distribution_path for file in files}

    @functools.cached_property
    def _requests(self) -> list[Request]:
        files = [path for path in self._included if os.path.basename(path) == FILE_NAME]
        if self.target_name != "wheel":
            # An sdist also has the tests' and examples' files, which are not this package's concern.
            from hatchling.builders.wheel import WheelBuilder

            in_wheel = WheelBuilder(self.root).recurse_included_files()
            files = [file.path for file in in_wheel if os.path.basename(file.path) == FILE_NAME]
        if not files:
            raise DeclarationError(
                f"the wheel of {self.root} has no {FILE_NAME}. Put it inside the package, beside __init__.py, "
                "and see that neither .gitignore nor hatch's settings leave it out."
            )
        return [request for file in files for request in Declarations(file).requests.values()]

    def _check_configuration(self) -> None:
        table, gather = "[tool.hatch.build.hooks.opkiln]", self.config.get("gather", "")
        for key in self.config:
            if key not in (*_OPTIONS, *_HATCHLINGS_OPTIONS):
                raise DeclarationError(f"{table} has the unknown key {key!r}.{did_you_mean(key, _OPTIONS)}")
        if not isinstance(gather, str):
            raise DeclarationError(
                f'{table}: gather must be a folder such as "build/prebuilt", not {gather!r}.'
            )
        if gather and any(Path(path).is_relative_to(Path(self.root, gather)) for path in self._included):
            raise DeclarationError(f"the folder {gather} would itself be shipped. Add it to .gitignore.")
        for package in {request.package for request in self._requests if request.package}:
            if self.metadata.name in (re.sub(r"[-_.]+", "-", name).lower() for name in package.conflicts):
                raise DeclarationError(
                    f"{package.file}: 'conflicts' has this distribution itself. Take it out."
                )

    def _ship(self, request: Request, files: Iterable[str], build_data: dict[str, Any]) -> None:
        """Adds to the distribution those of `files` that an ignore file or a narrow list would leave out."""
        assert request.package
        home, is_wheel = os.path.dirname(request.package.file), self.target_name == "wheel"
        place = (
            os.path.dirname(self._included[request.package.file])
            if is_wheel
            else os.path.relpath(home, self.root)
        )
        for path in (request.package.file, *map(os.path.normpath, files)):
            target = os.path.normpath(os.path.join(place, os.path.relpath(path, home)))
            if is_wheel and re.search(r"\.(a|so(\.[\d.]+)?)$", path):
                build_data.update(pure_python=False, tag=build_data.get("tag") or _tag([]))
            if self._included.get(path) == target:
                continue
            if target.startswith("..") or (is_wheel and target.split("/")[0] != place.split("/")[0]):
                raise DeclarationError(
                    f"extension {request.name!r} needs {path}, which is outside its package, so an installed "
                    f"copy could not be compiled. Move it below {home}, or link to it from there."
                )
            build_data["force_include"][path] = target

    def _add_libraries(self, build_data: dict[str, Any], scratch: Path) -> None:
        selection, settings = Selection(self._requests), read_settings()._replace(jit=True)
        gathers = self.config.get("gather") and not selection.nothing
        top = Path(self.root, self.config["gather"]) if gathers else scratch
        shipped, records = {*self._included, *build_data["force_include"]}, []
        for request in self._requests:
            assert request.package
            place = Path(self._included[request.package.file]).with_name(prebuilt.FOLDER) / request.name
            if selection.wants(request) and not request.library:
                try:
                    prebuild(request, settings, shipped, top / place)
                except OpkilnError as error:
                    if selection.insists():
                        raise
                    self.app.display_warning(
                        f"opkiln: {request.name} may have to be compiled where it is used: {error}"
                    )
            for folder, label in still_fitting(request, top / place):
                files = {str(file): str(place / folder.name / file.name) for file in folder.iterdir()}
                build_data["force_include"].update(files)
                read = label["inputs"]["project"]["files"]
                self._ship(request, (name.replace("<root>", request.root, 1) for name in read), build_data)
                records.append(label["record"])
        for name, wanted in (selection.frameworks or {}).items():
            built = {record["facts"][name] for record in records if name in record["facts"]}
            if (
                built
                and re.fullmatch(r"==[\d.]+", wanted)
                and not any(f"{v}.".startswith(f"{wanted[2:]}.") for v in built)
            ):
                self.app.display_warning(
                    f"opkiln: built for the installed {name} {', '.join(sorted(built))}, not {wanted[2:]}."
                )
        if records:
            build_data.update(pure_python=False, tag=_tag(records))


def _tag(records: Sequence[Record]) -> str:
    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    if {record["python"] for record in records} - {None} != {_platform.python_abi()}:
        return f"py3-none-{platform}"
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    return f"{python}-{python}{sys.abiflags}-{platform}"


@hookimpl
def hatch_register_build_hook() -> type[Hook]:
    return Hook
