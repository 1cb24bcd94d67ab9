"""Checks the fields of a declaration, without touching the disk, and makes a request of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opkiln._base.errors import DeclarationError, absolute, did_you_mean
from opkiln._base.graph import walk
from opkiln._base.namedtuple import NamedTuple
from opkiln._spec.request import FRAMEWORKS, LANGUAGES, CMakeProject, Request

MOST_DEPTH = 100
"""Of a chain of `depends`."""
_SHOWN_WHOLE = ("str", "int", "float", "bool", "NoneType", "PosixPath")


class Field(NamedTuple):
    """A row of the table, from which `make docs` writes the reference and the schema of opkiln.toml."""

    convert: Callable[[object], Any]
    json_schema: Mapping[str, object]
    meaning: str


class FieldError(ValueError):
    """Completes the sentence "field 'x' ..."."""


def declare(
    name: str,
    fields: Mapping[str, Any],
    root: str | None,
    inline: Mapping[str, str] = {},
    also_known: tuple[str, ...] = (),
) -> Request:
    """Checks the fields and returns their request. `root` is the folder of the declaring file."""
    if not is_identifier(name):
        raise DeclarationError(
            f"{name!r} cannot name an extension: the name becomes part of C symbols. "
            "Use ASCII letters, digits and '_', and no digit first."
        )
    problems = []
    for key in (key for key in fields if key not in FIELDS):
        hint = did_you_mean(key, (*FIELDS, *also_known)) or f" The fields are {', '.join(FIELDS)}."
        hint = " It belongs at the top of opkiln.toml." if key in ("conflicts", "format") else hint
        problems.append(f"unknown field {key!r}.{hint}")
    values: dict[str, Any] = {}
    for key, field in FIELDS.items():
        if fields.get(key) is not None:
            try:
                values[key] = field.convert(fields[key])
            except FieldError as error:
                problems.append(f"field {key!r} {error}")
            except (TypeError, ValueError, RecursionError):  # such as a number too long to write out
                problems.append(
                    f"field {key!r} has a value that cannot be used. Give it plain strings and numbers."
                )
    if fields.get("framework") is None:
        problems.append(f"field 'framework' is missing. Set it to one of {', '.join(FRAMEWORKS)}.")
    problems = problems or _contradictions(values, bool(inline))
    if problems:
        raise DeclarationError(f"extension {name!r}: " + "\n  ".join(problems))
    values["root"] = absolute(os.path.join(root or "", values.get("root", "")) or ".")
    for file, code in inline.items():
        if not _is_encodable(code):
            raise DeclarationError(f"extension {name!r}: the code of {file} has a lone surrogate. Remove it.")
    return Request(name, inline=tuple(inline.items()), **values)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` with `changes` applied. Mappings are merged at every depth; other values are replaced."""
    result = dict(base)
    for key, value in changes.items():
        both_mappings = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_mappings else value
    return result


def fields_of(request: Request) -> dict[str, Any]:
    """Returns the fields that declare `request` again."""
    fields = {key: getattr(request, key) for key in FIELDS} | {"defines": dict(request.defines)}
    if request.cmake:
        fields["cmake"] = request.cmake._asdict() | {"options": dict(request.cmake.options)}
    return fields


def is_shown_whole(value: object) -> bool:
    """Tells whether a value's repr sets it apart from all others. That of a generator or an Extension does not."""
    if type(value) is dict:
        return all(map(is_shown_whole, value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(is_shown_whole, value))
    return type(value).__name__ in _SHOWN_WHOLE


def _is_encodable(text: str) -> bool:
    try:
        text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return False
    return True


def is_identifier(name: object) -> bool:
    return isinstance(name, str) and name.isascii() and name.isidentifier()


def _contradictions(values: Mapping[str, Any], inline: bool) -> list[str]:
    given = [key for key in ("sources", "cmake", "library") if values.get(key)]
    if not given and not inline:
        return ["there is nothing to build. Give 'sources', 'cmake' or 'library'."]
    if len(given) > 1 or (inline and given not in ([], ["sources"])):
        return ["'sources', 'cmake' and 'library' exclude each other. Keep one."]
    if "cmake" in given and values.get("public_headers"):
        return ["'public_headers' needs 'sources': a CMake project decides its own exports."]
    if "library" in given:
        return [
            f"field {key!r} has no effect on a library that is already built. Remove it."
            for key, value in values.items()
            if value and key not in ("library", "framework", "root")
        ]
    return []


def _wrong(value: object, expected: str) -> FieldError:
    return FieldError(f"must be {expected}, not {value!r}.")


def _text(value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text:
        raise _wrong(value, "a non-empty string")
    if "\0" in text or not _is_encodable(text):
        raise _wrong(value, "free of NUL characters and lone surrogates")
    return str.__str__(text)


def _path(value: object) -> str:
    return os.path.expanduser(_text(value))


def _library(value: object) -> str:
    if (name := _text(value)).startswith("-l"):
        raise _wrong(value, f"a bare name such as {name[2:]!r}")
    return name


def _flag(value: object) -> str:
    first, space, rest = _text(value).partition(" -")
    if (
        space
        and first.startswith("-")
        and not first.startswith(("-D", "-I", "-i"))
        and not set(first) & {"/", " "}
    ):
        raise FieldError(f"is several arguments in one: write {first!r}, {'-' + rest!r}.")
    return _text(value)


def _list_of(convert: Callable[[object], str]) -> Callable[[object], tuple[str, ...]]:
    def convert_all(value: Any) -> tuple[str, ...]:
        if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__"):
            example = f" such as {value.split()!r}" if isinstance(value, str) else ""
            raise _wrong(value, f"a list{example}")
        try:
            items = tuple(map(convert, value))
        except FieldError as error:
            raise FieldError(f"has an item that {error}") from None
        return tuple(sorted(items)) if isinstance(value, set | frozenset) else items

    return convert_all


def _source(value: object) -> str:
    path = _path(value)
    suffix = os.path.splitext(path)[1]
    if suffix not in LANGUAGES and not any(mark in (suffix or path) for mark in "*?["):
        raise _wrong(
            value,
            f"a source file ({', '.join(LANGUAGES)}; headers are found without a list, and objects go in 'ldflags')",
        )
    return path


def _sources(value: object) -> tuple[str, ...]:
    return _list_of(_source)([value] if isinstance(value, str | os.PathLike) else value)


def _one_of(*choices: str) -> Callable[[object], str]:
    def choose(value: object) -> str:
        if not isinstance(value, str) or value not in choices:
            meant = "portable" if str(value).lower() == "numpy" else str(value).lower()
            hint = did_you_mean(meant, choices)
            raise FieldError(f"must be one of {', '.join(choices)}, not {value!r}.{hint}")
        return _text(value)

    return choose


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise _wrong(value, "true or false")
    return value


def _scalar(name: str, value: object, yes: str, no: str) -> str:
    if isinstance(value, bool):
        return yes if value else no
    if not isinstance(value, str | int | float | os.PathLike) or set(str(value)) & {"\n", "\0"}:
        raise FieldError(f"must give {name} a number, a boolean or one line of text, not {value!r}.")
    return str(value) and _text(str(value))


def _defines(value: object) -> tuple[tuple[str, str | None], ...]:
    if not isinstance(value, Mapping):
        raise _wrong(value, "a mapping of names to values")
    for name in value:
        if not isinstance(name, str) or not is_identifier(_text(name).partition("(")[0]):
            raise FieldError(f"has the key {name!r}, which is not a macro's name.")
    return tuple(
        (name, None if value[name] is None else _scalar(name, value[name], "1", "0"))
        for name in sorted(value)
    )


def _cuda_archs(value: object) -> tuple[str, ...]:
    items = (
        list(value)
        if isinstance(value, Iterable) and not isinstance(value, str)
        else [value]
        if value
        else []
    )
    if not items:
        return ()
    from opkiln._spec.architectures import gpu_codes

    try:
        return gpu_codes(map(str, items))
    except ValueError as error:
        raise FieldError(f"has {error}") from None


def _cpu_variants(value: object) -> tuple[str, ...]:
    if isinstance(value, str | list | tuple) and not value:
        return ()
    from opkiln._spec.architectures import CPU_LEVELS

    return _list_of(_one_of(*CPU_LEVELS))(value)


def _depends(value: object) -> tuple[Request, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, Request) for item in value):
        raise _wrong(value, "a list of Extension objects")
    for request in value:
        if request.cmake or request.library:
            raise FieldError(
                f"has {request.name!r}, but only an extension built from 'sources' can be depended on."
            )
    depths: dict[int, int] = {}
    for request in walk(value, lambda request: request.depends):
        depths[id(request)] = 1 + max((depths[id(other)] for other in request.depends), default=0)
    if max(depths.values(), default=0) > MOST_DEPTH:
        raise FieldError(f"starts a chain of more than {MOST_DEPTH} extensions. Merge some of them.")
    return tuple(value)


def _cmake(value: object) -> CMakeProject:
    if not isinstance(value, Mapping):
        raise _wrong(value, "a mapping with 'source_dir', 'target' and 'options'")
    table = {str(key).replace("-", "_"): item for key, item in value.items()}
    for key in table:
        if key not in CMakeProject._fields:
            raise FieldError(f"has the unknown key {key!r}.{did_you_mean(key, CMakeProject._fields)}")
    if not isinstance(table.get("target"), str):
        raise FieldError("needs 'target', the name of the CMake target that makes the library.")
    options = table.get("options", {})
    if not isinstance(options, Mapping):
        raise FieldError(f"must have a mapping as 'options', not {options!r}.")
    return CMakeProject(
        _path(table.get("source_dir", ".")),
        _text(table["target"]),
        tuple(sorted((_text(key), _scalar(key, item, "ON", "OFF")) for key, item in options.items())),
    )


_CUDA_MODES = ("required", "optional", "off")
_STRING = {"type": "string"}
_STRINGS = {"type": "array", "items": _STRING}
_SCALARS = {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean"]}}
FIELDS = {
    "framework": Field(
        _one_of(*FRAMEWORKS),
        {"enum": FRAMEWORKS},
        'Required: `"torch"`, `"jax"`, `"paddle"`, [`"portable"`](portable.md), `"ctypes"` or '
        '[`"python"`](frameworks.md#a-python-module).',
    ),
    "sources": Field(
        _sources,
        {"anyOf": [_STRING, _STRINGS]},
        "Paths or globs (`**` too) of C (`.c`), C++ (`.cc`, `.cpp`, `.cxx`, `.c++`, `.cp`, `.C`, `.CC`, "
        "`.CPP`, `.CXX`), CUDA (`.cu`), HIP (`.hip`) and assembly (`.S`, `.sx`, `.s`) files. A glob takes HIP "
        "and assembly only if it ends in that suffix, and warns of a source that it leaves out. "
        "One that matches nothing is an error.",
    ),
    "root": Field(
        _path,
        _STRING,
        "Where relative paths start, in flags too. The default is the folder of the declaring file, or "
        "the working directory where there is none.",
    ),
    "include_dirs": Field(
        _list_of(_path),
        _STRINGS,
        "Folders of headers. Here and in `sources`, `installed:pybind11/include` is a path into "
        "[an installed package](packaging.md#other-peoples-headers).",
    ),
    "defines": Field(
        _defines,
        _SCALARS,
        "A mapping. `True` is 1, `False` is 0, `None` is a bare `-DNAME`, and a string is the macro's "
        'text: `{"LABEL": \'"a b"\'}`.',
    ),
    "cflags": Field(
        _list_of(_flag), _STRINGS, "For C and C++. They follow the default `-O3`, so they win over it."
    ),
    "cxxflags": Field(
        _list_of(_flag),
        _STRINGS,
        "For C++ alone. The default standard is C++20 for torch 2.12+, C++17 for the other frameworks, "
        "and the compiler's own for ctypes.",
    ),
    "cudaflags": Field(_list_of(_text), _STRINGS, "For the compiler of GPU sources."),
    "ldflags": Field(_list_of(_text), _STRINGS, "For the linker, as the compiler takes them."),
    "libraries": Field(_list_of(_library), _STRINGS, "Names as for `-l`."),
    "library_dirs": Field(_list_of(_path), _STRINGS, "Searched when linking, and when loading."),
    "openmp": Field(
        _switch,
        {"type": "boolean"},
        "`True` compiles and links with `-fopenmp`. Without it `at::parallel_for` is serial.",
    ),
    "cuda": Field(
        _one_of(*_CUDA_MODES),
        {"enum": _CUDA_MODES},
        '`"required"` (the default with `.cu` or `.hip` sources), `"optional"` or `"off"`. See [GPUs](cuda.md).',
    ),
    "cuda_archs": Field(
        _cuda_archs,
        {"type": ["string", "number", "array"], "items": {"type": ["string", "number"]}},
        "[GPU architectures](cuda.md#architectures).",
    ),
    "cpu_variants": Field(_cpu_variants, _STRINGS, "[CPU levels](platforms.md#cpu-levels)."),
    "cmake": Field(
        _cmake,
        {
            "type": "object",
            "properties": {
                "source_dir": _STRING,
                "source-dir": _STRING,
                "target": _STRING,
                "options": _SCALARS,
            },
            "additionalProperties": False,
        },
        'In place of `sources`: `{"source_dir": ..., "target": ..., "options": {...}}`. See '
        "[CMake](cmake.md).",
    ),
    "library": Field(
        _path,
        _STRING,
        "In place of `sources`: the path of a [library built "
        "elsewhere](frameworks.md#a-library-built-elsewhere).",
    ),
    "depends": Field(_depends, _STRINGS, "Extensions (in toml, names) that this one [links to](depends.md)."),
    "public_headers": Field(
        _list_of(_path), _STRINGS, "Paths or globs of the headers that it offers to others."
    ),
}
