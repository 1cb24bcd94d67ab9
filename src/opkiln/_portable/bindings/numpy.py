"""Portable operators on NumPy arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkiln._portable import abi
from opkiln._portable.bindings import direct
from opkiln._portable.operators import Operator
from opkiln._portable.schema import Parameter, Schema


def bind(operator: Operator) -> Callable[..., Any]:
    arrays = _Arrays()
    return lambda *arguments: operator.schema.returned(direct.run(operator, arrays, arguments))


class _Arrays:
    def accept(self, schema: Schema, parameter: Parameter, value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            schema.refuse(parameter, f"must be a NumPy array like the others, not {type(value).__name__}.")
        if hasattr(value, "filled"):
            schema.refuse(parameter, "has a mask, which a kernel would not see. Pass its filled().")
        if parameter.role == abi.IN_OUT and (isinstance(value, np.generic) or not value.flags.writeable):
            schema.refuse(parameter, "is read-only, but the operator changes it. Pass a copy.")
        return np.asanyarray(value)

    def dtype(self, array: Any) -> str:
        return _name_of(array.dtype)

    def device(self, array: Any) -> str:
        return "cpu"

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def strides(self, array: Any) -> Sequence[int]:
        return tuple(array.strides)

    def is_dense(self, array: Any) -> bool:
        return bool(array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative)

    def dense_copy(self, array: Any) -> Any:
        return np.array(array, array.dtype.newbyteorder("="), order="C")

    def empty(self, shape: Sequence[int], dtype: str, beside: Any) -> Any:
        if dtype == "bfloat16":
            import ml_dtypes  # noqa: F401  # it teaches NumPy that name
        return np.empty(shape, dtype)

    def changed(self, array: Any, content: Any) -> None:
        if content is not array:
            array[...] = content

    def stream(self, array: Any) -> None:
        return None


@functools.cache
def _name_of(dtype: Any) -> str:
    """Returns a dtype's name. It is cached, since NumPy takes microseconds to work it out."""
    return str(dtype.name)
