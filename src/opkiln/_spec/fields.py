"""Checks the fields of a declaration, without touching the disk, and makes a request of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opkiln._errors import DeclarationError, absolute, did_you_mean
from opkiln._graph import walk
from opkiln._spec.request import FRAMEWORKS, LANGUAGES, CMakeProject, Request

MOST_DEPTH = 100
"""Of a chain of `depends`."""
_SHOWN_WHOLE = ("str", "int", "float", "bool", "NoneType", "PosixPath")


class FieldError(ValueError):
    """Completes the sentence "field 'x' ..."."""


def declare(
    name: str,
    fields: Mapping[str, Any],
    root: str | None,
    inline: Mapping[str, str] = {},
    also_known: tuple[str, ...] = (),
) -> Request:
    """`root` is the folder of the declaring file."""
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
    for key, convert in FIELDS.items():
        if fields.get(key) is not None:
            try:
                values[key] = convert(fields[key])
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
    """Mappings are merged at every depth; other values are replaced."""
    result = dict(base)
    for key, value in changes.items():
        both_mappings = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_mappings else value
    return result


def fields_of(request: Request) -> dict[str, Any]:
    """The fields that declare `request` again."""
    fields = {key: getattr(request, key) for key in FIELDS} | {"defines": dict(request.defines)}
    if request.cmake:
        fields["cmake"] = request.cmake._asdict() | {"options": dict(request.cmake.options)}
    return fields


def is_shown_whole(value: object) -> bool:
    """Whether its repr tells it from every other value. That of a generator or of an Extension does not."""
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
    from opkiln._spec.targets import gpu_codes

    try:
        return gpu_codes(map(str, items))
    except ValueError as error:
        raise FieldError(f"has {error}") from None


def _cpu_variants(value: object) -> tuple[str, ...]:
    if isinstance(value, str | list | tuple) and not value:
        return ()
    from opkiln._spec.targets import CPU_LEVELS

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


FIELDS: dict[str, Callable[[object], Any]] = {
    "sources": _sources,
    "framework": _one_of(*FRAMEWORKS),
    "root": _path,
    "include_dirs": _list_of(_path),
    "defines": _defines,
    "cflags": _list_of(_flag),
    "cxxflags": _list_of(_flag),
    "cudaflags": _list_of(_text),
    "ldflags": _list_of(_text),
    "libraries": _list_of(_library),
    "library_dirs": _list_of(_path),
    "openmp": _switch,
    "cuda": _one_of("required", "optional", "off"),
    "cuda_archs": _cuda_archs,
    "cpu_variants": _cpu_variants,
    "cmake": _cmake,
    "library": _path,
    "depends": _depends,
    "public_headers": _list_of(_path),
}
