"""What an adapter is shown of a library, to make its record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opkiln._platform.binary import Symbol


class Stability(NamedTuple):
    """How a library's imports bind it to its framework."""

    oldest: str | None
    """The first version that it runs on, like all later ones. None if it is tied to one."""
    symbols: list[str]
    """Those that tie it, or those that keep it from an older version."""


class Binary(NamedTuple):
    name: str
    """The extension's."""
    dynamic: Sequence[Symbol]
    static: Sequence[Symbol]
    """With those of the objects, which stripping does not touch."""
    macros: Mapping[str, str | None] | None
    """Those that the project defines, with their values where certain. None if another tool compiled it."""

    def c_functions(self) -> list[str]:
        names = {s.name for s in self.dynamic if s.defined and s.function and not s.local}
        return sorted(name for name in names - {"_init", "_fini"} if not name.startswith("_Z"))

    def module_name(self) -> str | None:
        """Returns the library's name for its Python module, which may differ from the declared one."""
        names = [
            s.name.removeprefix("PyInit_") for s in self.dynamic if s.defined and s.name.startswith("PyInit_")
        ]
        return self.name if self.name in names else next(iter(names), None)
