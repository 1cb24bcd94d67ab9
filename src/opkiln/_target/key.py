"""The cache's key: all that decides a library's bytes, besides the files that its build turns out to read.

Users' caches hold these keys, so what is listed here never changes its name or value. A new field goes in `later`,
and a change to the commands goes in `_revisions`: each then counts only for the builds that it concerns.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from opkiln import _platform
from opkiln._base.errors import DeclarationError
from opkiln._cache import digest
from opkiln._cache.path_map import is_within
from opkiln._spec.request import Request
from opkiln._toolchain import commands, flags

if TYPE_CHECKING:
    from opkiln._target import Target

_FIRST_RECIPE = 2


def digest_of(description: dict[str, object], own_folders: Iterable[str]) -> str:
    """Returns a description's key. A folder that is still spelled out, as in a define, ties it to that folder."""
    text = repr(description)
    return digest.of_value([description, [folder for folder in own_folders if repr(folder)[1:-1] in text]])


def describe_request(target: Target) -> dict[str, object]:
    """Returns the request's part of the key, without architectures: a library for more GPUs serves fewer too."""
    request, style, to_placeholder = target.request, target.request.style, target.paths.to_placeholder
    declared = {name: target.with_placeholders(words) for name, words in target.declared_flags().items()}
    later = {
        "last_ldflags": declared.pop("last_ldflags") or None,
        "framework_cudaflags": style.framework_cudaflags,
        "revisions": _revisions(target) or None,
    }
    # A library is loaded from where it was linked, so the result holds these folders in full.
    has_run_paths = style.opkiln_defaults and not request.audience.wheel
    library_dirs = list(map(request.path, request.library_dirs))
    return {
        "name": request.name,
        "family": request.family,
        "sources": [[to_placeholder(path), _digest_of_source(request, path)] for path in target.sources],
        "inline": [[name, digest.of_value(code)] for name, code in target.inline],
        "include_dirs": list(map(to_placeholder, target.include_dirs)),
        "public_headers": list(map(to_placeholder, target.public_headers)),
        "defines": request.defines,
        "libraries": request.libraries,
        "library_dirs": library_dirs if has_run_paths else list(map(to_placeholder, library_dirs)),
        "library": request.library,
        "depends": [[each.request.name, each.library.digest] for each in target.dependencies],
        "openmp": request.openmp,
        "cuda": "required" if target.gpu else "off",
        "cpu_variants": target.cpu_level,
        "tuned": style.opkiln_defaults,
        "c_as_cxx": style.c_as_cxx,
        "executable": style.executable,
        "links_framework": style.links_framework,
        "for_wheel": request.audience.wheel,
        **declared,
        **{name: target.with_placeholders(words) for name, words in target.flag_variables.items()},
        **{each.variable: target.with_placeholders(each.arguments) for each in target.commands.values()},
        **_describe_cmake(target),
        **({"run path": target.framework.folder} if style.executable else {}),
        **{name: value for name, value in later.items() if value is not None},
    }


def describe_environment(target: Target) -> dict[str, object]:
    """Returns the part of the key that each object shares with the library."""
    framework, to_placeholder, own = target.framework, target.paths.to_placeholder, target.own_folders()
    native: list[str] = []
    if flags.mentions_native_cpu(target.all_flags()):
        from opkiln._platform import cpu

        native = cpu.identity()
    uses_python = framework.uses_python or target.request.cmake
    return {
        "recipe": _FIRST_RECIPE,
        "framework": [framework.name, *framework.identity],
        "machine": [_platform.machine(), *native, *(target.gpu.native_identity() if target.gpu else ())],
        "python": [_platform.python_abi(), sys.hexversion] if uses_python else None,
        "fast headers": target.settings.fast_headers if framework.folder else None,
        "nesting": [
            [inner, outer, own[inner][len(own[outer]) :]]
            for inner in own
            for outer in own
            if inner != outer and is_within(own[inner], own[outer])
        ],
        **{name: list(map(to_placeholder, listed)) for name, listed in target.search_variables.items()},
        **{name: os.environ[name] for name in commands.OTHER_VARIABLES if name in os.environ},
        **_describe_testing(target),
    }


def _describe_testing(target: Target) -> dict[str, object]:
    # Debug information names the sources' real folders.
    folders = [target.paths.folders] * target.has_debug_information
    found = {"OPKILN_DEBUG": target.debugs and folders, "OPKILN_SANITIZE": target.sanitizes and folders}
    described: dict[str, object] = {name: value for name, value in found.items() if value}
    if target.emulates:
        from opkiln import _emulator

        described["OPKILN_EMULATE"] = _emulator.identity()
    return described


def _describe_cmake(target: Target) -> dict[str, object]:
    to_placeholder = target.paths.to_placeholder
    if not (project := target.request.cmake):
        return {"cmake": None}
    steering = (name for name in os.environ if name.startswith(("CMAKE_", "PKG_CONFIG_")))
    return {
        "cmake": [to_placeholder(target.request.path(project.source_dir)), project.target, project.options],
        **{name: to_placeholder(os.environ[name]) for name in steering if "PARALLEL" not in name},
    }


def _revisions(target: Target) -> list[str]:
    """Names each change to the recipe that gives this target other commands than it once had."""
    request, words = target.request, flags.with_responses(target.all_flags(), target.request.root)
    plain = {*request.cflags, *request.cxxflags, *itertools.chain(*target.flag_variables.values())} & {"-MMD"}
    hides_headers = flags.mentions_dependency_output(word for word in words if word not in plain)
    cxx = target.commands.get("c++")
    has_own_openmp = (
        target.framework.threads_source
        and (request.openmp or "-fopenmp" in words)
        and "clang" in os.path.realpath((cxx and cxx.program) or "/")
    )
    return [
        *(["whole list of headers"] if hides_headers else []),
        *(target.gpu.revisions() if target.gpu else []),
        *(["no executable stack"] if target.has_assembly() and request.style.opkiln_defaults else []),
        *(["framework's count of threads"] if has_own_openmp else []),
    ]


def _digest_of_source(request: Request, path: str) -> str:
    try:
        return digest.of_file(path)[0]
    except OSError as error:
        raise DeclarationError(
            f"extension {request.name!r}: cannot read the source file {path} ({error.strerror})."
        ) from None
