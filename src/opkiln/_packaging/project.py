"""What opkiln adds to a project's sdist and wheel. Each build backend only carries the result over."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opkiln import _platform
from opkiln._base.errors import BuildError, DeclarationError, OpkilnError, did_you_mean
from opkiln._base.settings import read_settings
from opkiln._formats import Record, version_numbers
from opkiln._packaging.contents import needed_files, within_project
from opkiln._packaging.layout import Layout
from opkiln._packaging.prebuild import prebuild, still_fitting, variants_of
from opkiln._packaging.selection import Selection
from opkiln._platform import cross
from opkiln._resolve import prebuilt
from opkiln._spec.outside import COPIES_FORMAT, COPIES_INDEX
from opkiln._spec.request import Request
from opkiln._spec.toml import Declarations
from opkiln._target import adapter_for

_OPTIONS = {"gather": (str, 'a folder such as "build/prebuilt"'), "strict": (bool, "true or false")}


class Options(NamedTuple):
    gather: str = ""
    strict: bool = False


class Wheel(NamedTuple):
    files: dict[str, str]
    """By its path in the wheel, each file that must be there."""
    tag: str | None
    """None if the wheel may stay pure."""


def read_options(table: Mapping[str, Any], title: str) -> Options:
    for key, value in table.items():
        if key not in _OPTIONS:
            raise DeclarationError(f"{title} has the unknown key {key!r}.{did_you_mean(key, _OPTIONS)}")
        if not isinstance(value, _OPTIONS[key][0]):
            raise DeclarationError(f"{title}: {key} must be {_OPTIONS[key][1]}, not {value!r}.")
    return Options(**table)


class Project:
    def __init__(
        self, root: str, name: str, options: Options, tomls: Mapping[str, str], warn: Callable[[str], object]
    ) -> None:
        """`tomls` maps the full path of each opkiln.toml to its path in the wheel."""
        self._root, self._options, self._tomls, self._warn = root, options, tomls, warn
        self._declared = {file: list(Declarations(file).requests.values()) for file in tomls}
        self.requests = [request for requests in self._declared.values() for request in requests]
        for package in {request.package for request in self.requests if request.package}:
            if _canonical(name) in map(_canonical, package.conflicts):
                raise DeclarationError(
                    f"{package.file}: 'conflicts' has this distribution itself. Take it out."
                )

    def build_requirements(self) -> list[str]:
        """Returns the frameworks and tools that the wheel's build needs. Only an isolated build asks for them."""
        selection = Selection(self.requests)
        wanted = [request for request in self.requests if selection.wants(request)]
        requirements = []
        for name, version in (selection.frameworks or {}).items():
            distribution = adapter_for(name).distribution
            if distribution and any(request.framework == name for request in wanted):
                requirements.append(distribution + version)
                if not any(map(str.isdigit, version.rpartition("]")[2])):
                    self._warn(
                        f"opkiln: OPKILN_FRAMEWORKS gives no version of {name}, and an isolated build cannot see "
                        f"the installed one, so it builds for the newest. Write {name}==VERSION."
                    )
        if any(request.cmake for request in wanted):
            requirements += [tool for tool in ("cmake", "ninja") if not _platform.find_program(tool)]
        if selection.platform and not cross.find_zig():
            requirements.append(cross.DISTRIBUTION)
        return requirements

    def sdist_files(self, included: Collection[str] = ()) -> list[str]:
        """Returns the project's files that a wheel's build will read."""
        self._require_gather_left_out(included)
        files = []
        for toml, requests in self._declared.items():
            layout = self._layout(toml)
            needed = [path for request in requests for path in needed_files(request, layout)]
            needed = [path for path in needed if not layout.is_installed(path)]
            files += [toml, *needed, *(path for path, _ in layout.licences(needed))]
        return list(dict.fromkeys(files))

    def wheel(self, included: Collection[str], scratch: Path) -> Wheel:
        """Prebuilds into `scratch`. `included` are the files that the backend ships anyway."""
        self._require_gather_left_out(included)
        selection = Selection(self.requests)
        top = (
            Path(self._root, self._options.gather)
            if self._options.gather and not selection.nothing
            else scratch
        )
        files: dict[str, str] = {}
        records: list[Record] = []
        platform = cross.PLATFORMS.get(selection.platform or "")
        machine = platform.machine if platform else _platform.machine()
        for toml, requests in self._declared.items():
            layout, place = self._layout(toml), os.path.dirname(self._tomls[toml])
            needed = {
                toml,
                *(path for request in requests for path in needed_files(request, layout, is_compiled=True)),
            }
            for request in requests:
                libraries = Path(place, prebuilt.FOLDER, request.name)
                if selection.wants(request) and not request.library:
                    self._prebuild(request, layout, {*included, *needed}, top / libraries, selection)
                elif platform and not request.library:
                    self._warn(
                        f"opkiln: {request.name} is not prebuilt for {platform.tag}, so only Linux can use it."
                    )
                gathered = still_fitting(request, layout, top / libraries)
                fitting = [found for found in gathered if found[1]["record"]["machine"] == machine]
                needed.update(() if fitting else needed_files(request, layout))
                for folder, label, read in fitting:
                    files |= {
                        str(libraries / folder.name / file.name): str(file) for file in folder.iterdir()
                    }
                    needed.update(within_project(request, layout, read))
                    records.append(label["record"])
            placed = {path: layout.place_of(path) for path in needed} | dict(layout.licences(needed))
            files |= {
                os.path.normpath(os.path.join(place, os.path.relpath(to, layout.home))): path
                for path, to in placed.items()
            }
            if copies := layout.copies():
                index = scratch / place / COPIES_INDEX
                index.parent.mkdir(parents=True, exist_ok=True)
                index.write_text(json.dumps({"format": COPIES_FORMAT, "copies": copies}, indent=1), "utf-8")
                files[str(index.relative_to(scratch))] = str(index)
        self._warn_of_other_versions(selection, records)
        if platform and records:
            return Wheel(dict(sorted(files.items())), f"py3-none-{_cross_tag(platform, files, records)}")
        has_binaries = records or any(re.search(r"\.(a|so(\.[\d.]+)?)$", path) for path in files)
        return Wheel(dict(sorted(files.items())), _tag(records) if has_binaries else None)

    def _require_gather_left_out(self, included: Collection[str]) -> None:
        gather = self._options.gather
        if gather and any(Path(path).is_relative_to(Path(self._root, gather)) for path in included):
            raise DeclarationError(f"the folder {gather} would itself be shipped. Add it to .gitignore.")

    def _layout(self, toml: str) -> Layout:
        return Layout(
            self._declared[toml], os.path.dirname(toml), os.path.dirname(self._tomls[toml]), self._root
        )

    def _prebuild(
        self, request: Request, layout: Layout, shipped: set[str], into: Path, selection: Selection
    ) -> None:
        settings = read_settings()._replace(jit=True)
        with self._going_on(request, selection):
            for variant in variants_of(request, selection.platform):
                # One vendor's failure loses no other's library. The CPU's would be that of them all.
                with (
                    self._going_on(request, selection)
                    if variant.audience.vendor
                    else contextlib.nullcontext()
                ):
                    if undefined := prebuild(variant, settings, layout, shipped, into):
                        message = f"the library of {request.name} would not load:{undefined}"
                        if self._options.strict:
                            raise BuildError(message)
                        self._warn(f"opkiln: {message}")

    @contextlib.contextmanager
    def _going_on(self, request: Request, selection: Selection) -> Iterator[None]:
        """Turns an error into a warning, unless it is to fail the wheel."""
        try:
            yield
        except OpkilnError as error:
            # A framework or toolkit that this machine lacks is no fault of the sources.
            if selection.insists() or (
                self._options.strict and isinstance(error, BuildError | DeclarationError)
            ):
                raise
            self._warn(f"opkiln: {request.name} may have to be compiled where it is used: {error}")

    def _warn_of_other_versions(self, selection: Selection, records: Sequence[Record]) -> None:
        for name, wanted in (selection.frameworks or {}).items():
            built = {record["facts"][name] for record in records if name in record["facts"]}
            is_served = any(v.startswith(">=") or f"{v}.".startswith(f"{wanted[2:]}.") for v in built)
            if built and re.fullmatch(r"==[\d.]+", wanted) and not is_served:
                self._warn(
                    f"opkiln: built for the installed {name} {', '.join(sorted(built))}, not {wanted[2:]}."
                )


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _cross_tag(platform: cross.Platform, files: Mapping[str, str], records: Sequence[Record]) -> str:
    """Reads what the wheel's libraries need besides each other."""
    needed = []
    for path in (path for place, path in files.items() if prebuilt.FOLDER in place and place.endswith(".so")):
        with _platform.read_library(path) as library:
            needed += library.needed()
    own = {record["soname"] for record in records}
    glibc = max(version_numbers(record["glibc"] or "0") for record in records)
    return platform.wheel_tag([name for name in needed if name not in own], glibc)


def _tag(records: Sequence[Record]) -> str:
    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    if {record["python"] for record in records} - {None} != {_platform.python_abi()}:
        return f"py3-none-{platform}"
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    return f"{python}-{python}{sys.abiflags}-{platform}"
