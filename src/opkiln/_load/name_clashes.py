"""The dynamic linker knows a needed library by its name alone, and so may hand out another of that name."""

from __future__ import annotations

import os
import sys

from opkiln import _platform
from opkiln._base.errors import LoadError
from opkiln._base.log import warn_once
from opkiln._cache import digest
from opkiln._cache.path_map import is_within_any
from opkiln._formats import Library
from opkiln._frameworks import Framework
from opkiln._platform.binary import BinaryError
from opkiln._spec.request import Request
from opkiln._toolchain import flags


def require_own_libraries(request: Request, library: Library, framework: Framework) -> None:
    """Raises LoadError if a library from its own folders would be replaced by one that is loaded already."""
    linked_from = [*request.library_dirs, *flags.values_of(request.ldflags, ["-L"])]
    pending, seen = [library.path], {*library.record["companions"]}  # those are renamed instead
    for user in pending:
        try:
            with _platform.open_binary(user) as file:
                needed, run_path = file.needed(), file.run_path()
        except BinaryError:  # the dynamic linker reports it
            continue
        folders = [
            *(_platform.search().expand(entry, user) for entry in run_path),
            *map(request.path, linked_from),
        ]
        for name in (name for name in needed if name not in seen):
            seen.add(name)
            own = next(filter(os.path.isfile, (os.path.join(folder, name) for folder in folders)), None)
            if not own or _is_shared(own, framework) or _is_of_the_system(own):
                continue
            pending.append(own)
            if loaded := _platform.link_map().loaded_as(name):
                _require_same(own, loaded, framework)


def _require_same(own: str, loaded: str, framework: Framework) -> None:
    if _platform.link_map().is_replaced(loaded):
        if os.path.realpath(loaded) == os.path.realpath(own):
            raise LoadError(f"{own} has changed since this process loaded it. Restart the process.")
    elif (
        _is_shared(loaded, framework)
        or _platform.search().is_chosen_by_the_user(loaded)
        or _are_equal(own, loaded)
    ):
        return
    problem = f"{own} would not be used, since this process has loaded {loaded}, which has the same name."
    remedy = "Give one of the two another name and soname, or link it statically."
    if not _is_of_the_system(loaded):
        raise LoadError(f"{problem} {remedy}")
    warn_once(f"{problem} {remedy}")


def _are_equal(first: str, second: str) -> bool:
    return os.path.samefile(first, second) or digest.of_file(first)[0] == digest.of_file(second)[0]


def _is_shared(path: str, framework: Framework) -> bool:
    """The framework's libraries and its CUDA runtime are meant to serve every extension."""
    return is_within_any(path, filter(None, [framework.folder])) or "/nvidia/" in os.path.realpath(path)


def _is_of_the_system(path: str) -> bool:
    folders = [*_platform.search().default_folders(), f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"]
    # Other frameworks bring their own copies of common runtimes.
    is_runtime = os.path.basename(path).startswith(("libgomp.", "libiomp5.", "libstdc++.", "libgcc_s."))
    return is_runtime or os.path.realpath(os.path.dirname(path)) in map(os.path.realpath, folders)
