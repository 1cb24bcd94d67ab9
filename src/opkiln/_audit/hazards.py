"""What lets a library load today, and makes trouble later."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence

from opkiln import _platform
from opkiln._audit.findings import Finding
from opkiln._audit.scope import Module
from opkiln._formats import version_numbers
from opkiln._platform.linux import search

# Runtimes are known by what they define, since wheels rename their copies and some link them statically.
_RUNTIMES = {
    "openmp": ("omp_get_num_threads", "GOMP_barrier"),
    "cuda": ("cudaGetLastError", "__cudaRegisterFatBinary"),
}
_BUILD_FOLDER = re.compile(
    r"_?(sk)?build([-_.].*)?|cmake-build-.*|bazel-.*|pip-(build|req|install|wheel)-.*|conda-bld"
)
_BUILD_FILES = ("CMakeCache.txt", "build.ninja", "config.status")
_INSTALLED = ("/usr/", "/lib/", "/lib64/", "/opt/")


def second_runtimes(modules: Sequence[Module], brought: Sequence[Module]) -> Iterator[Finding]:
    """Yields each OpenMP or CUDA runtime that the library doubles, but no mix that a framework `brought` itself."""
    root = modules[0]
    for kind, marks in _RUNTIMES.items():
        copies = [m for m in dict.fromkeys([*brought, *modules]) if all(map(m.file.exports, marks))]
        if copies and root not in (*copies, *brought) and len(root.file.definitions(marks)) == len(marks):
            copies.append(root)
        added = [module for module in copies if module not in brought]
        if added and len(copies) > 1:
            others = tuple(module.path for module in copies if module is not added[-1])
            yield Finding(
                f"second-runtime.{kind}", os.path.basename(added[-1].path), root.path, added[-1].path, others
            )


def executable_stacks(modules: Sequence[Module]) -> Iterator[Finding]:
    for module in modules:
        if (module is modules[0] or not module.loaded) and module.file.needs_executable_stack():
            yield Finding("executable-stack", os.path.basename(module.path), modules[0].path, module.path)


def refuses_executable_stacks() -> bool:
    is_allowed = re.search(r"glibc\.rtld\.execstack=2", search.variable_at_start("GLIBC_TUNABLES"))
    return version_numbers(_platform.glibc() or "0") >= (2, 41) and not is_allowed


def run_paths(module: Module) -> Iterator[Finding]:
    for entry in dict.fromkeys(module.file.runpath() or module.file.rpath()):
        if entry.startswith(("$ORIGIN", "${ORIGIN}")):
            continue
        if not entry.startswith("/"):
            yield Finding("run-path.relative", entry or ".", module.path)
        elif _is_build_folder(os.path.normpath(entry)):
            yield Finding("run-path", entry, module.path)
        elif not os.path.isdir(entry) and not f"{entry}/".startswith(_INSTALLED):
            yield Finding("run-path.gone", entry, module.path)


def _is_build_folder(folder: str) -> bool:
    if f"{folder}/".startswith((f"{sys.prefix}/", f"{sys.base_prefix}/")) and os.path.isdir(folder):
        return False
    nearby = (f"{each}/{name}" for each in (folder, os.path.dirname(folder)) for name in _BUILD_FILES)
    return any(map(_BUILD_FOLDER.fullmatch, folder.split("/"))) or any(map(os.path.exists, nearby))
