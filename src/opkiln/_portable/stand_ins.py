"""What a vjp gets in place of an array that it may not compute with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from opkiln._base.errors import OpkilnError
from opkiln._portable.parameters import Parameter

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "pow", "matmul", "mod")
_OTHERS = ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "getitem", "bool", "float", "array", "jax_array")


class UnsavedError(OpkilnError, AttributeError):
    """It is an AttributeError too, since frameworks ask what they are given for attributes that it may lack."""


class Unsaved:
    """An array that `saves=` does not list."""

    def __init__(self, parameter: Parameter, shape: Sequence[Any], dtype: Any) -> None:
        self._parameter, self.shape, self.dtype = parameter, shape, dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def refuse(self, *ignored: object, **named: object) -> NoReturn:
        name = self._parameter.name
        raise UnsavedError(
            f"{self._parameter.operator}: its @ext.vjp function uses {name!r}, of which only shape and dtype were "
            f"kept. Add {name!r} to saves=."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or "_parameter" not in vars(self):
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> NoReturn:
        values = [*arguments, *(named or {}).values()]
        flat = [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]
        next(each for each in flat if isinstance(each, Unsaved)).refuse()

    def __repr__(self) -> str:
        return f"<{self._parameter.name!r}, which saves= does not list>"


for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(Unsaved, f"__{_name}__", Unsaved.refuse)


class Probe:
    """Something that no framework computes with, and so shows whether a formula tries to."""
