"""The files that a distribution must have for an extension to be compiled from it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from opkiln._builder.scan import Scanner
from opkiln._spec.request import Request
from opkiln._target import find_public_headers, find_sources
from opkiln._toolchain import flags


def needed_files(request: Request) -> Iterator[str]:
    """Yields the files that the declaration reaches by relative paths. A full path belongs to the machine."""
    words = [*request.cflags, *request.cxxflags, *request.cudaflags, *request.ldflags]
    declared = [*request.include_dirs, *flags.values_of(words, flags.INCLUDE_OPTIONS)]
    folders = [request.path(folder) for folder in declared if not os.path.isabs(folder)]
    files = Scanner(folders).closure(
        [*find_sources(request, request.cuda != "off"), *find_public_headers(request)]
    )
    files += flags.named_files([word for word in words if not os.path.isabs(word)], request.root)
    if request.cmake:
        files.append(os.path.join(request.path(request.cmake.source_dir), "CMakeLists.txt"))
    if request.library:
        files.append(request.path(request.library))
    for folder in map(request.path, request.library_dirs):
        names = os.listdir(folder) if os.path.isdir(folder) else []
        files += [f"{folder}/{name}" for name in names if _is_among(name, request.libraries)]
    return (
        os.path.normpath(path)
        for path in files
        if path.startswith(request.root + "/") and os.path.isfile(path)
    )


def _is_among(file_name: str, libraries: Sequence[str]) -> bool:
    """Returns whether a file is one of `libraries`, named as for -l, or one of them with a longer version."""
    stems = (name[1:] if name.startswith(":") else f"lib{name}" for name in libraries)
    return any(f"{file_name}.".startswith(f"{stem}.") for stem in stems)
