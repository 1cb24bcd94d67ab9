"""The files that a distribution must have for an extension to be compiled from it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from opkiln._base.errors import DeclarationError
from opkiln._builder.scan import Scanner, header_name
from opkiln._packaging.layout import Layout
from opkiln._spec.request import Request
from opkiln._target import find_public_headers, find_sources
from opkiln._toolchain import flags

HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".ipp", ".tpp")


def needed_files(request: Request, layout: Layout, is_compiled: bool = False) -> list[str]:
    """Returns the files that the declaration reaches, but for those of a full path, which belong to the machine.

    Only a compiler can follow an #include of a macro. Unless one will, all headers that it might reach count.
    """
    words = [*request.cflags, *request.cxxflags, *request.cudaflags, *request.ldflags]
    declared = [*request.include_dirs, *flags.values_of(words, flags.INCLUDE_OPTIONS)]
    scanner = Scanner([request.path(folder) for folder in declared if not os.path.isabs(folder)])
    starts = [*find_sources(request, request.cuda != "off"), *find_public_headers(request)]
    scanned = [path for path in scanner.closure(starts) if is_declared(path, request, layout)]
    _require_includes_survive(request, layout, scanner, scanned)
    if not is_compiled and any(not header_name(text) for path in scanned for text in scanner.includes(path)):
        folders = [request.path(folder) for folder in request.include_dirs if not os.path.isabs(folder)]
        scanned += [
            str(path) for folder in folders for path in Path(folder).rglob("*") if path.suffix in HEADERS
        ]
    others = flags.named_files([word for word in words if not os.path.isabs(word)], request.root)
    if request.cmake:
        others.append(os.path.join(request.path(request.cmake.source_dir), "CMakeLists.txt"))
    if request.library:
        others.append(request.path(request.library))
    for folder in map(request.path, request.library_dirs):
        names = os.listdir(folder) if os.path.isdir(folder) else []
        others += [f"{folder}/{name}" for name in names if _is_among(name, request.libraries)]
    others = [path for path in others if path.startswith(f"{request.root}/") and os.path.isfile(path)]
    for path in (path for path in others if layout.place_of(path) != path):
        raise _outside(
            request, path, "its package", f"Move it below {layout.home}, or link to it from there."
        )
    return within_project(request, layout, [*scanned, *others])


def within_project(request: Request, layout: Layout, files: Sequence[str]) -> list[str]:
    """Returns the files' plain paths. Raises for one that an sdist could not hold."""
    for path in (path for path in files if not layout.source_folder(path)):
        raise _outside(request, path, "its project", "Move it into the project, or link to it from there.")
    return list(map(os.path.normpath, files))


def is_declared(path: str, request: Request, layout: Layout) -> bool:
    """Tells whether a file was reached by a relative path or by `installed:`."""
    return path.startswith(f"{request.root}/") or layout.is_installed(path)


def _require_includes_survive(
    request: Request, layout: Layout, scanner: Scanner, files: Sequence[str]
) -> None:
    """Raises unless each #include would find its file in the wheel, where some folders have moved."""
    if all(layout.place_of(path) == path for path in files):
        return
    in_flags = flags.values_of(
        [*request.cflags, *request.cxxflags, *request.cudaflags], flags.INCLUDE_OPTIONS
    )
    folders = [
        *(layout.place_of(request.path(f)) for f in request.include_dirs),
        *map(request.path, in_flags),
    ]
    for includer in files:
        for text in scanner.includes(includer):
            if (found := scanner.find(includer, text)) and layout.source_folder(found):
                searched = [os.path.dirname(layout.place_of(includer)), *folders]
                reached = (os.path.normpath(f"{folder}/{header_name(text)}") for folder in searched)
                if os.path.normpath(layout.place_of(found)) not in reached:
                    remedy = f"Put its folder in 'include_dirs', and have {includer} include it from there."
                    raise _outside(request, found, "the folders that a wheel keeps together", remedy)


def _outside(request: Request, path: str, what: str, remedy: str) -> DeclarationError:
    return DeclarationError(
        f"extension {request.name!r} needs {os.path.normpath(path)}, which is outside {what}, so an installed "
        f"copy could not be compiled. {remedy}"
    )


def _is_among(file_name: str, libraries: Sequence[str]) -> bool:
    """Returns whether a file is one of `libraries`, named as for -l, or one of them with a longer version."""
    stems = (name[1:] if name.startswith(":") else f"lib{name}" for name in libraries)
    return any(f"{file_name}.".startswith(f"{stem}.") for stem in stems)
