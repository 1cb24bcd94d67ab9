"""Calls a kernel on arrays whose memory Python can reach: NumPy's and Paddle's."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, Protocol

from opkiln._platform import resources
from opkiln._portable import abi
from opkiln._portable.bindings import overlap
from opkiln._portable.operators import Operator
from opkiln._portable.schema import Parameter, Schema


class Arrays(Protocol):
    """How one framework's arrays are handled."""

    def accept(self, schema: Schema, parameter: Parameter, value: Any) -> Any:
        """Returns the array for an argument. Raises if there is none."""

    def dtype(self, array: Any) -> str: ...

    def device(self, array: Any) -> str: ...

    def address(self, array: Any) -> int: ...

    def strides(self, array: Any) -> Sequence[int]:
        """Returns the strides in bytes."""

    def is_dense(self, array: Any) -> bool: ...

    def dense_copy(self, array: Any) -> Any: ...

    def empty(self, shape: Sequence[int], dtype: str, beside: Any) -> Any: ...

    def changed(self, array: Any, content: Any) -> None:
        """Applies a kernel's change. `content` is the array itself, or the dense copy changed in its place."""

    def stream(self, array: Any) -> int | None: ...


def run(operator: Operator, arrays: Arrays, arguments: Sequence[Any]) -> list[Any]:
    """Checks the arguments, runs the kernel, and returns a value for each parameter."""
    schema = operator.schema
    given = [
        schema.scalar(parameter, value)
        if parameter.role == abi.SCALAR
        else arrays.accept(schema, parameter, value)
        for parameter, value in zip(schema.inputs, arguments, strict=True)
    ]
    inputs = [given[parameter.position] for parameter in schema.arrays]
    devices = list(map(arrays.device, inputs))
    kernel = schema.kernel_for(list(map(arrays.dtype, inputs)), devices)
    schema.require_fit(kernel, given)
    if changed := [given[parameter.position] for parameter in schema.changed]:
        overlap.require_separate(
            schema,
            [overlap.Layout(arrays.address(x), x.shape, arrays.strides(x), x.itemsize) for x in changed],
        )
    shapes = operator.shapes.outputs(
        [
            value if p.role == abi.SCALAR else tuple(value.shape)
            for p, value in zip(schema.inputs, given, strict=True)
        ]
    )
    for parameter, shape in zip(schema.outputs, shapes, strict=True):
        given.append(arrays.empty(shape, kernel.dtypes[parameter.position], inputs[0]))
    passed = list(given)
    for parameter in schema.arrays:
        array = given[parameter.position]
        if not arrays.is_dense(array) or (schema.changed and _overlaps(schema, arrays, passed, parameter)):
            passed[parameter.position] = arrays.dense_copy(array)
    values = [
        abi.Value(scalar=abi.scalar_bits(value))
        if parameter.role == abi.SCALAR
        else abi.array_value(arrays.address(value), value.shape)
        for parameter, value in zip(schema.parameters, passed, strict=True)
    ]
    kernel.run(values, _thread_limit(), int(devices[0].partition(":")[2] or -1), arrays.stream(inputs[0]))
    for parameter in schema.changed:
        arrays.changed(given[parameter.position], passed[parameter.position])
    return given


def _overlaps(schema: Schema, arrays: Arrays, passed: Sequence[Any], parameter: Parameter) -> bool:
    """Tells whether the kernel could change an array through an earlier argument, or that one through it."""

    def span(of: Parameter) -> tuple[int, int]:
        array = passed[of.position]
        return arrays.address(array), arrays.address(array) + math.prod(array.shape) * array.itemsize

    start, end = span(parameter)
    earlier = [
        p for p in schema.arrays if p.position < parameter.position and abi.IN_OUT in (p.role, parameter.role)
    ]
    return any(start < other_end and other_start < end for other_start, other_end in map(span, earlier))


def _thread_limit() -> int:
    """Returns OMP_NUM_THREADS, or else the number of cores. Neither framework has a count of its own."""
    chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(chosen) if chosen.isdecimal() and int(chosen) else _cores()


_cores = functools.cache(resources.cores)
