"""What opkiln reads in a library or an object file, on any platform."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol, Self


class BinaryError(ValueError):
    """Completes the sentence "FILE ..."."""


class BrokenBinaryError(BinaryError):
    """The file is of the right kind, but truncated or damaged."""


class Symbol(NamedTuple):
    name: str
    defined: bool
    local: bool
    weak: bool
    hidden: bool
    function: bool


class LibraryFile(Protocol):
    """As much as a record needs."""

    machine: str

    def __enter__(self) -> Self: ...
    def __exit__(self, *error: object) -> None: ...
    def dynamic_symbols(self) -> list[Symbol]: ...
    def static_symbols(self) -> list[Symbol]: ...
    def soname(self) -> str | None: ...
    def needed(self) -> list[str]: ...
    def versioned_imports(self) -> Iterator[tuple[str, str, str]]: ...


class BinaryFile(LibraryFile, Protocol):
    def exports(self, name: str) -> bool: ...
    def variables(self, part: str) -> list[tuple[str, int]]:
        """Returns the name of each variable that has this part in it, and its distance from the library's base."""

    def run_path(self) -> list[str]: ...
    def rename(self, names: Mapping[str, str]) -> None:
        """Changes, in the file, its own name and those that it needs. Each keeps its length."""
