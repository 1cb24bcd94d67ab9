"""The hatchling build hook: `[tool.hatch.build.hooks.opkiln]`."""

from __future__ import annotations

import functools
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.plugin import hookimpl

from opkiln import _host
from opkiln._errors import DeclarationError, OpkilnError, did_you_mean
from opkiln._frameworks import adapter_for
from opkiln._packaging.contents import needed_files
from opkiln._packaging.prebuild import prebuild, still_fitting
from opkiln._packaging.selection import Selection
from opkiln._resolve import prebuilt
from opkiln._settings import read_settings
from opkiln._spec.request import Request
from opkiln._spec.toml import FILE_NAME, Declarations
from opkiln._variants import Record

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
        """Only an isolated build asks for these."""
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
            requirements += [tool for tool in ("cmake", "ninja") if not _host.find_program(tool)]
        return requirements

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for key in self.config:
            if key not in (*_OPTIONS, *_HATCHLINGS_OPTIONS):
                raise DeclarationError(
                    f"[tool.hatch.build.hooks.opkiln] has the unknown key {key!r}.{did_you_mean(key, _OPTIONS)}"
                )
        if not self._requests or version == "editable":  # an editable install compiles at first use
            return
        additions = self._missing_files()
        build_data["force_include"].update(additions)
        if self.target_name == "wheel":
            self._scratch = tempfile.mkdtemp(prefix="opkiln-")
            try:
                self._add_libraries(build_data, {*self._included, *additions}, Path(self._scratch))
            except BaseException:
                self.finalize(version, build_data, "")
                raise

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    @functools.cached_property
    def _included(self) -> dict[str, str]:
        """Each file's place in the distribution."""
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

    def _missing_files(self) -> dict[str, str]:
        """What an ignore file or a narrow list would leave out, and its place in the distribution."""
        additions = {}
        for request in self._requests:
            assert request.package
            home = os.path.dirname(request.package.file)
            is_wheel = self.target_name == "wheel"
            place = (
                os.path.dirname(self._included[request.package.file])
                if is_wheel
                else os.path.relpath(home, self.root)
            )
            for path in (request.package.file, *needed_files(request)):
                target = os.path.normpath(os.path.join(place, os.path.relpath(path, home)))
                leaves = target.startswith("..") or (is_wheel and target.split("/")[0] != place.split("/")[0])
                if self._included.get(path) != target and leaves:
                    raise DeclarationError(
                        f"extension {request.name!r} needs {path}, which is outside its package, so an installed "
                        f"copy could not be compiled. Move it below {home}, or link to it from there."
                    )
                if self._included.get(path) != target:
                    additions[path] = target
        return additions

    def _add_libraries(self, build_data: dict[str, Any], shipped: set[str], scratch: Path) -> None:
        selection, settings = Selection(self._requests), read_settings()._replace(jit=True)
        top = Path(self.root, self.config["gather"]) if self.config.get("gather") else scratch
        records = []
        for request in self._requests:
            assert request.package
            place = Path(self._included[request.package.file]).with_name(prebuilt.FOLDER) / request.name
            if selection.wants(request) and not request.library:
                try:
                    prebuild(request, settings, shipped, top / place)
                except OpkilnError as error:
                    if selection.insists():
                        raise
                    self.app.display_warning(f"opkiln: {request.name} is shipped as sources only: {error}")
            for folder, label in still_fitting(request, top / place):
                build_data["force_include"].update(
                    {str(file): str(place / folder.name / file.name) for file in folder.iterdir()}
                )
                records.append(label["record"])
        if records or any(request.library for request in self._requests):
            build_data["pure_python"] = False
            build_data["tag"] = _tag(records)


def _tag(records: Sequence[Record]) -> str:
    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    if {record["python"] for record in records} - {None} != {_host.python_abi()}:
        return f"py3-none-{platform}"
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    return f"{python}-{python}{sys.abiflags}-{platform}"


@hookimpl
def hatch_register_build_hook() -> type[Hook]:
    return Hook
