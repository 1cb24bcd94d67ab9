"""Portable operators on NumPy arrays."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opkiln._portable import abi
from opkiln._portable.bindings import direct
from opkiln._portable.bindings.numpy.entry import native_function
from opkiln._portable.operators import Bound, Operator
from opkiln._portable.parameters import Parameter


def bind(operator: Operator) -> Bound:
    def in_python(arguments: Sequence[Any], padded: bool) -> Any:
        return operator.schema.returned(arguments, direct.run(operator, ARRAYS, arguments, padded), padded)

    # The native entry hands back what it does not take, which may be another framework's call.
    if native := native_function(operator, ARRAYS, operator.on_other):
        operator.on_numpy, operator.ndarray = native, np.ndarray
    return in_python


class NumpyArrays:
    module = np

    def accept(self, parameter: Parameter, item: int | None, value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            parameter.refuse(f"must be a NumPy array like the others, not {type(value).__name__}.", item)
        if hasattr(value, "filled"):
            parameter.refuse("has a mask, which a kernel would not see. Pass its filled().", item)
        if parameter.role == abi.IN_OUT and (isinstance(value, np.generic) or not value.flags.writeable):
            parameter.refuse("is read-only, but the operator changes it. Pass a copy.", item)
        return np.asanyarray(value)

    def dtype(self, array: Any) -> str:
        return _name_of(array.dtype)

    def can_hold(self, dtype: str) -> bool:
        if dtype not in np.sctypeDict:
            with contextlib.suppress(ImportError):
                import ml_dtypes  # noqa: F401  # it teaches NumPy bfloat16 and the floats of 8 bits
        return dtype in np.sctypeDict

    def device(self, array: Any) -> str:
        return "cpu"

    def device_name(self, device: Any) -> str:
        return str(device)

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def strides(self, array: Any) -> Sequence[int]:
        return tuple(array.strides)

    def is_usable(self, array: Any, strided: bool) -> bool:
        is_regular = array.flags.c_contiguous or (
            strided and not any(n % array.itemsize for n in array.strides)
        )
        return bool(is_regular and array.flags.aligned and array.dtype.isnative)

    def dense_copy(self, array: Any) -> Any:
        return np.array(array, array.dtype.newbyteorder("="), order="C")

    def empty(self, shape: Sequence[int], dtype: str, device: str) -> Any:
        return np.empty(shape, dtype)

    def changed(self, array: Any, content: Any) -> None:
        if content is not array:
            array[...] = content

    def stream(self, device: str) -> None:
        return None


ARRAYS = NumpyArrays()


@functools.cache
def _name_of(dtype: Any) -> str:
    """Returns a dtype's name. It is cached, since NumPy takes microseconds to work it out."""
    return str(dtype.name)
