"""The hatchling build hook: `[tool.hatch.build.hooks.opkiln]`."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.wheel import WheelBuilder
from hatchling.plugin import hookimpl

from opkiln._base.errors import DeclarationError, OpkilnError
from opkiln._packaging.project import Project, read_options
from opkiln._spec.toml import FILE_NAME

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
        try:
            return self._project.build_requirements() if self.target_name == "wheel" else []
        except OpkilnError as error:
            raise SystemExit(f"opkiln: {error}") from None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.mkdtemp(prefix="opkiln-")
        try:
            project, included = self._project, _files_of(self.build_config.builder)
            if version == "editable":  # it compiles at first use
                return
            if self.target_name == "wheel":
                files, tag = project.wheel(included, Path(self._scratch))
                build_data.update({"pure_python": False, "tag": tag} if tag else {})
            else:
                files = {os.path.relpath(path, self.root): path for path in project.sdist_files(included)}
        except OpkilnError as error:
            self.finalize(version, build_data, "")
            raise SystemExit(f"opkiln: {error}") from None
        forced = build_data["force_include"]
        for number, (place, path) in enumerate(files.items()):
            if included.get(path) != place:
                # hatchling gives a file one place only.
                is_taken = path in included or path in forced
                forced[shutil.copy(path, f"{self._scratch}/{number}") if is_taken else path] = place

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    @functools.cached_property
    def _project(self) -> Project:
        # An sdist also has the tests' and examples' files, which are not this package's concern.
        builder = self.build_config.builder if self.target_name == "wheel" else WheelBuilder(self.root)
        tomls = {path: place for path, place in _files_of(builder).items() if Path(path).name == FILE_NAME}
        if not tomls:
            raise DeclarationError(
                f"the wheel of {self.root} has no {FILE_NAME}. Put it inside the package, beside __init__.py, "
                "and see that neither .gitignore nor hatch's settings leave it out."
            )
        own = {key: value for key, value in self.config.items() if key not in _HATCHLINGS_OPTIONS}
        options = read_options(own, "[tool.hatch.build.hooks.opkiln]")
        return Project(self.root, self.metadata.name, options, tomls, self.app.display_warning)


def _files_of(builder: Any) -> dict[str, str]:
    """Maps each file that a builder includes to its place in the distribution."""
    return {os.path.normpath(file.path): file.distribution_path for file in builder.recurse_included_files()}


@hookimpl
def hatch_register_build_hook() -> type[Hook]:
    return Hook
