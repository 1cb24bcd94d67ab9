"""Reads opkiln.toml."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import tomllib
from collections.abc import Mapping
from typing import Any

from opkiln._base.errors import DeclarationError, absolute, did_you_mean
from opkiln._spec import fields
from opkiln._spec.outside import read_copies
from opkiln._spec.request import Package, Request

FILE_NAME = "opkiln.toml"
FORMAT = 1
MOST_BYTES = 4 * 2**20
MOST_NESTING = 32
# Strings and comments first, so that the brackets and dots inside them do not count.
_STRUCTURE = re.compile(
    r""""{3}(?:\\.|[^"\\]++|"(?!""))*+"*|"(?:\\.|[^"\\\n]++)*+"?|"""
    r"""'{3}(?:[^']++|'(?!''))*+'*|'[^'\n]*+'?|#[^\n]*+|([\[\]{}.,=\n])""",
    re.S,
)
_TOP_LEVEL = ("extensions", "conflicts", "format")


class Declarations:
    """Every extension of one file, specializations included."""

    def __init__(self, path: str) -> None:
        self.file = absolute(os.path.join(path, FILE_NAME) if os.path.isdir(path) else path)
        self.requests: dict[str, Request] = {}
        self.specializations: dict[str, dict[str, dict[str, Any]]] = {}
        """The fields of each extension's siblings, by suffix."""
        self._tables: dict[str, tuple[str, dict[str, Any]]] = {}
        try:
            self._read()
        except DeclarationError as error:
            raise DeclarationError(f"{self.file}: {error}") from None

    def request(self, name: str) -> Request:
        if not isinstance(name, str) or name not in self.requests:
            hint = did_you_mean(str(name), self.requests) or f" It has: {', '.join(self.requests)}."
            raise DeclarationError(f"{self.file} declares no extension {name!r}.{hint}")
        return self.requests[name]

    def _read(self) -> None:
        document = _parse(self.file)
        if document.get("format", FORMAT) != FORMAT or isinstance(document.get("format"), bool):
            raise DeclarationError(
                f"'format' is {document['format']!r}, but this opkiln reads format {FORMAT}. "
                f"Write `format = {FORMAT}`, or upgrade opkiln."
            )
        for key in document:
            if key not in _TOP_LEVEL:
                hint = (
                    did_you_mean(key, _TOP_LEVEL) or " An extension's keys go in an [extensions.NAME] table."
                )
                raise DeclarationError(f"unknown key {key!r}.{hint}")
        conflicts = document.get("conflicts", [])
        if not isinstance(conflicts, list) or not all(
            isinstance(name, str) and re.fullmatch(r"[\w.-]+", name) for name in conflicts
        ):
            raise DeclarationError(
                f"'conflicts' must be a list of distributions' names with no versions, not {conflicts!r}."
            )
        self._package = Package(self.file, tuple(conflicts), read_copies(os.path.dirname(self.file)))
        for name, value in _table(document.get("extensions", {}), "extensions").items():
            table = _normalised(value, f"extensions.{name}")
            place = f"extensions.{name}.specializations"
            siblings = _table(table.pop("specializations", {}), place)
            self.specializations[name] = {
                key: _normalised(item, f"{place}.{key}") for key, item in siblings.items()
            }
            self._add(name, name, table)
            for suffix, changes in self.specializations[name].items():
                self._add(f"{name}_{suffix}", name, fields.merged(table, changes))
        if not self._tables:
            raise DeclarationError("there is no [extensions.NAME] table. Add one.")
        self.requests = {name: self._declare(name, ()) for name in self._tables}
        for name, siblings in self.specializations.items():
            for changes in (changes for changes in siblings.values() if "depends" in changes):
                changes["depends"] = self._dependencies(changes, (name,))

    def _add(self, name: str, family: str, table: dict[str, Any]) -> None:
        if name in self._tables:
            raise DeclarationError(f"an extension and a specialization are both named {name!r}. Rename one.")
        self._tables[name] = (family, table)

    def _declare(self, name: str, dependants: tuple[str, ...]) -> Request:
        if name in dependants:
            cycle = " -> ".join((*dependants[dependants.index(name) :], name))
            raise DeclarationError(
                f"'depends' forms a cycle: {cycle}. Move what they share into a third extension."
            )
        if len(dependants) > fields.MOST_DEPTH:
            raise DeclarationError(
                f"{dependants[0]!r} starts a chain of more than {fields.MOST_DEPTH} 'depends'. Merge some of them."
            )
        if name not in self.requests:
            family, table = self._tables[name]
            declared = table | {"depends": self._dependencies(table, (*dependants, name))}
            request = fields.declare(
                name, declared, os.path.dirname(self.file), also_known=("specializations",)
            )
            self.requests[name] = request._replace(
                package=self._package, family=family if request.public_headers and family != name else None
            )
        return self.requests[name]

    def _dependencies(self, table: Mapping[str, Any], dependants: tuple[str, ...]) -> list[Request]:
        names = table.get("depends", [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise DeclarationError(
                f"extension {dependants[-1]!r}: 'depends' must be a list of names, not {names!r}."
            )
        for name in names:
            if name not in self._tables:
                raise DeclarationError(
                    f"extension {dependants[-1]!r} depends on {name!r}, which this file does not declare."
                    + did_you_mean(name, self._tables)
                )
        return [self._declare(name, dependants) for name in names]


def file_in_package(package: str) -> str:
    """Returns the path of a package's opkiln.toml. A module inside it will do, so that `__name__` serves anywhere."""
    if not isinstance(package, str):
        raise DeclarationError(f"from_package needs a package's name, such as __name__, not {package!r}.")
    module = sys.modules.get(package)
    folders, origin = getattr(module, "__path__", None), getattr(module, "__file__", None)
    if module is None:
        try:
            spec = importlib.util.find_spec(package)
        except (ImportError, ValueError, AttributeError):
            spec = None
        if spec is None:
            raise DeclarationError(
                f"there is no package {package!r} for {sys.executable}. Install it, or correct the name."
            )
        folders, origin = spec.submodule_search_locations, spec.origin
    paths = [os.path.join(folder, FILE_NAME) for folder in folders or [os.path.dirname(origin or ".")]]
    if found := next(filter(os.path.isfile, paths), None):
        return found
    raise DeclarationError(
        f"package {package!r} has no {FILE_NAME}. Put it at {paths[0]}, and ship it in the wheel."
    )


def _parse(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MOST_BYTES + 1)
        _require_within_limits(text)
        return tomllib.loads(text)
    except OSError as error:
        raise DeclarationError(f"cannot read it ({error.strerror}). Correct the path.") from None
    except UnicodeDecodeError as error:
        raise DeclarationError(f"it is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise DeclarationError(f"it is not valid TOML: {error}. Correct that line.") from None
    except ValueError as error:  # a number too long for Python, or a NUL in the path
        raise DeclarationError(f"cannot read it: {str(error).partition(';')[0]}. Correct that.") from None


def _require_within_limits(text: str) -> None:
    if len(text) > MOST_BYTES:
        raise DeclarationError(
            f"it is larger than {MOST_BYTES >> 20} MiB. Use patterns in 'sources', or split it."
        )
    depth = dots = 0
    for match in _STRUCTURE.finditer(text):
        if mark := match[1]:
            depth += (mark in "[{") - (mark in "]}")
            dots = dots + 1 if mark == "." else 0
            if max(depth, dots) > MOST_NESTING:
                line = text.count("\n", 0, match.start()) + 1
                raise DeclarationError(
                    f"line {line} nests more than {MOST_NESTING} deep. No field needs that."
                )


def _table(value: object, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise DeclarationError(
            f"{place!r} must be a table, under a heading such as [extensions.NAME], not {value!r}."
        )
    return value


def _normalised(value: object, place: str) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, item in _table(value, place).items():
        if (plain := key.replace("-", "_")) in table:
            raise DeclarationError(f"[{place}] has {plain!r} twice, once with '-'. Keep one.")
        table[plain] = (
            _normalised(item, f"{place}.cmake") if plain == "cmake" and isinstance(item, dict) else item
        )
    return table
