"""The functions that a set of headers declares and leaves to a library, according to libclang."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from opkiln._audit.findings import AuditError
from opkiln._base.errors import UnavailableError
from opkiln._toolchain.commands import command_for
from opkiln._toolchain.compiler import probe
from opkiln._toolchain.flags import as_system

_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".h++")
_FUNCTIONS = ("FUNCTION_DECL", "CXX_METHOD", "CONSTRUCTOR", "DESTRUCTOR", "CONVERSION_FUNCTION")
_CONTAINERS = (
    "NAMESPACE",
    "LINKAGE_SPEC",
    "UNEXPOSED_DECL",
    "CLASS_DECL",
    "STRUCT_DECL",
    "UNION_DECL",
    "FRIEND_DECL",
)
_DEFAULT_STANDARDS = {"c": "gnu17", "c++": "gnu++20"}
_PROTECTED_VISIBILITY, _DEFAULT_VISIBILITY = 2, 3
_ERROR, _FATAL = 3, 4


class Options(NamedTuple):
    include_dirs: Sequence[str] = ()
    defines: Sequence[str] = ()
    standard: str | None = None


class Declaration(NamedTuple):
    symbol: str
    place: str
    marked: bool
    """Whether it, or what encloses it, is given default or protected visibility."""


class Parsed(NamedTuple):
    declarations: list[Declaration]
    failures: dict[str, str]
    """The first error of each header that does not compile."""


def parse(paths: Sequence[str], options: Options, maybe_c: bool) -> Parsed:
    """Returns the functions that the headers declare and do not define, and the headers that do not compile.

    A folder stands for all its headers; a file for itself and what it includes from its own folder down.
    """
    headers = [header for path in paths for header in _headers_in(path)]
    folders = [os.path.realpath(path if os.path.isdir(path) else os.path.dirname(path)) for path in paths]
    if options.standard:
        languages = ["c++" if "++" in options.standard else "c"]
    else:
        languages = ["c", "c++"] if maybe_c and all(header.endswith(".h") for header in headers) else ["c++"]
    for language in languages:
        parser = _Parser(language, folders, options)
        if not (error := parser.read(headers)):
            return Parsed(parser.declarations(), {})
    # Headers that cannot be included together may still each be sound.
    errors = {header: parser.read([header]) if len(headers) > 1 else error for header in headers}
    failures = {header: error for header, error in errors.items() if error}
    if len(failures) == len(errors):
        raise AuditError(
            f"cannot parse {headers[0]}: {failures[headers[0]]}. Give the -I, -D and --std that it needs."
        )
    return Parsed(parser.declarations(), failures)


def _headers_in(path: str) -> list[str]:
    found = [path] if os.path.isfile(path) else []
    found += [
        f"{folder}/{name}" for folder, _, files in os.walk(path) for name in files if name.endswith(_SUFFIXES)
    ]
    if not found:
        raise AuditError(
            f"there is no header at {path}. Name a header, or a folder of {', '.join(_SUFFIXES)} files."
        )
    return sorted(map(os.path.abspath, found))


class _Parser:
    def __init__(self, language: str, folders: Sequence[str], options: Options) -> None:
        try:
            from clang import cindex

            self._cindex, self._index = cindex, cindex.Index.create()
        except Exception as error:  # ImportError, or cindex's own error for a missing library
            raise UnavailableError(
                f"reading headers takes libclang ({error}). Run `pip install '.[audit]'` in opkiln's clone."
            ) from None
        # libclang comes without system headers, so it gets those of the compiler.
        system = probe(
            command_for(language), language, [], os.getcwd(), os.environ | {"LC_ALL": "C"}
        ).include_dirs
        self._arguments = [
            *("-x", language, f"-std={options.standard or _DEFAULT_STANDARDS[language]}"),
            *("-w", "-ferror-limit=0", "-nostdinc"),
            "-fvisibility=hidden",  # so that only what is marked comes out as default
            *(f"-D{define}" for define in options.defines),
            *(f"-I{folder}" for folder in options.include_dirs),
            *as_system(system),
        ]
        # Last, or a header named like a system one would take its place. The parents serve <project/api.h>.
        for folder in dict.fromkeys([*folders, *map(os.path.dirname, folders)]):
            self._arguments += ["-idirafter", folder]
        self._system = tuple(f"{os.path.realpath(folder)}/" for folder in system)
        self._folders = tuple(f"{folder}/" for folder in folders)
        self._real_path = functools.cache(os.path.realpath)
        self._declared: dict[str, Declaration] = {}
        self._defined: set[str] = set()
        self._visibility = self._query("clang_getCursorVisibility")
        self._is_inline = self._query("clang_Cursor_isFunctionInlined")

    def read(self, headers: Sequence[str]) -> str:
        """Parses the headers together and notes their declarations, or returns the first error."""
        text = "".join(f'#include "{header}"\n' for header in headers)
        try:
            unit = self._index.parse("headers", self._arguments, [("headers", text)])
        except self._cindex.TranslationUnitLoadError:
            return "libclang refuses these options"
        for diagnostic in unit.diagnostics:
            path = self._path_of(diagnostic)
            # gcc's own headers use built-in functions that clang lacks, which changes no declaration.
            excused = path.startswith(self._system) and not path.startswith(self._folders)
            if diagnostic.severity >= (_FATAL if excused else _ERROR):
                return f"{path}:{diagnostic.location.line}: {diagnostic.spelling}"
        for cursor in self._functions(unit.cursor):
            self._note(cursor)
        return ""

    def declarations(self) -> list[Declaration]:
        return [each for symbol, each in self._declared.items() if symbol not in self._defined]

    def _functions(self, parent: Any) -> Iterator[Any]:
        for cursor in parent.get_children():
            try:
                kind = cursor.kind.name
            except ValueError:  # newer than the Python bindings, and so none of ours
                continue
            if kind in (*_FUNCTIONS, *_CONTAINERS) and self._path_of(cursor).startswith(self._folders):
                yield from [cursor] if kind in _FUNCTIONS else self._functions(cursor)

    def _note(self, cursor: Any) -> None:
        parent = cursor.semantic_parent
        while parent is not None and not parent.kind.is_translation_unit():
            if "TEMPLATE" in parent.kind.name:  # a template's member, defined outside the class
                return
            parent = parent.semantic_parent
        if cursor.linkage.name != "EXTERNAL" or cursor.availability.name == "NOT_AVAILABLE":
            return
        # Before `= delete`, a class forbade copies by declaring them private and never defining them.
        forbids_copy = cursor.access_specifier.name == "PRIVATE" and (
            cursor.is_copy_constructor() or cursor.spelling == "operator="
        )
        is_abstract = cursor.is_pure_virtual_method() and cursor.kind.name != "DESTRUCTOR"
        if forbids_copy or is_abstract or cursor.is_default_method():
            return
        symbol = cursor.mangled_name
        if self._is_inline(cursor) or cursor.get_definition() is not None:
            self._defined.add(symbol)
            return
        marked = self._visibility(cursor) in (_PROTECTED_VISIBILITY, _DEFAULT_VISIBILITY)
        if symbol not in self._declared or marked > self._declared[symbol].marked:
            self._declared[symbol] = Declaration(
                symbol, f"{self._path_of(cursor)}:{cursor.location.line}", marked
            )

    def _path_of(self, item: Any) -> str:
        file = item.location.file
        return str(self._real_path(file.name)) if file else ""

    def _query(self, name: str) -> Callable[[Any], int]:
        """Returns a function of libclang that its Python bindings leave out."""
        return ctypes.CFUNCTYPE(ctypes.c_int, self._cindex.Cursor)((name, self._cindex.conf.lib))
