"""Portable operators on JAX arrays."""

from __future__ import annotations

import contextlib
import itertools
import marshal
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opkiln._portable import abi
from opkiln._portable.bindings import counts
from opkiln._portable.bindings.jax.ffi import ffi_call
from opkiln._portable.gradients import gradients
from opkiln._portable.kernels import dtype_name
from opkiln._portable.operators import Bound, Operator
from opkiln._portable.parameters import Parameter

_Compute = Callable[[list[Any], dict[int, Any]], Any]
"""Takes the input arrays and the traced scalars by position. Gives the changed arrays, then the results."""


class _Static:
    """A call's arguments with `...` in place of each array and traced scalar: what JAX compiles for."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        # Their bytes tell -0.0 from 0.0, and take NaN for itself. This version writes equal values alike.
        self.arguments, self._bytes = arguments, marshal.dumps(arguments, 2)

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._bytes == other._bytes


def bind(operator: Operator) -> Bound:
    schema = operator.schema
    takes_operands = schema.first.layout.version > 1 and not operator.shapes.function
    floats = [p.position for p in schema.scalars if p.kind is float and not p.is_list and takes_operands]
    first_floats: dict[int, str] = {}

    def traced(static: _Static, arrays: list[Any], scalars: dict[int, Any]) -> Any:
        axes = frozenset().union(*map(_varying_axes, (*arrays, *scalars.values())))

        def compute(arrays: list[Any], scalars: dict[int, Any]) -> Any:
            return [_varying_over(axes, y) for y in ffi_call(operator, static.arguments, arrays, scalars)]

        operands = jax.tree.map(lambda operand: _varying_over(axes, operand), (arrays, scalars))
        return _differentiable(operator, static.arguments, True, compute)(*operands)

    traced.__name__ = traced.__qualname__ = schema.name
    jitted = jax.jit(traced, static_argnums=0, inline=True)

    def call(given: Sequence[Any], padded: bool) -> Any:
        places = schema.places_in(given)
        arrays = [_array(*place, value) for place, value in zip(places, schema.arrays_in(given), strict=True)]
        arguments, scalars = schema.with_arrays(given, itertools.repeat(...)), {}
        for parameter in schema.scalars:
            value = arguments[parameter.position] = _scalar(operator, parameter, given[parameter.position])
            if _is_traced(value):
                arguments[parameter.position], scalars[parameter.position] = ..., value
        is_eager = not any(map(_is_traced, (*arrays, *scalars.values())))
        # An eager call is compiled too. So a float that has once changed becomes an operand, with all its bits.
        for position in floats if is_eager else ():
            value = arguments[position]
            if value is not None and first_floats.setdefault(position, repr(value)) != repr(value):
                first_floats[position], bound = "", schema.inputs[position].bounds[1]
                if abs(value) <= bound:
                    arguments[position], scalars[position] = ..., np.array([value]).view(np.uint32)
        out_dtype, device = schema.option("out_dtype", given), schema.option("device", given)
        options = {
            "out_dtype": None if out_dtype is None else dtype_name(out_dtype),
            "device": device and "named",
        }
        static = _Static([*arguments[: len(schema.inputs)], *map(options.get, schema.options)])
        changed = sum(parameter.role == abi.IN_OUT for parameter, _ in places)

        def trim(arrays: list[Any], scalars: dict[int, Any]) -> Any:
            found = jitted(static, arrays, scalars)
            if any(map(_is_traced, found)):
                schema.bounded[0].refuse(
                    "has a length that depends on the data, which JAX cannot trace. "
                    f"Call {schema.name}.padded(...), which gives it at full length, and its count."
                )
            return [*found[:changed], *counts.trimmed(schema, found[changed:], jnp.asarray)]

        with contextlib.nullcontext() if arrays or device is None else jax.default_device(device):
            if padded or not schema.bounded:
                found = jitted(static, arrays, scalars)
            else:
                found = (trim if is_eager else _differentiable(operator, static.arguments, False, trim))(
                    arrays, scalars
                )
        if not arrays and device is not None:
            found = [result if _is_traced(result) else jax.device_put(result, device) for result in found]
        new = iter(found)
        arrays = [next(new) if p.role == abi.IN_OUT else x for (p, _), x in zip(places, arrays, strict=True)]
        return schema.returned(schema.with_arrays(given, arrays), list(new), padded)

    return call


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _varying_axes(array: Any) -> frozenset[Any]:
    """Returns the shard_map axes along which an array differs. An FFI call's results would count as replicated."""
    described = jax.typeof(array)
    return frozenset(described.mat.varying if hasattr(described, "mat") else described.vma)


def _varying_over(axes: frozenset[Any], array: Any) -> Any:
    missing = tuple(axes - _varying_axes(array))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def _array(parameter: Parameter, item: int | None, value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        parameter.refuse(f"must be a JAX array like the others, not {type(value).__name__}.", item)
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    return value


def _scalar(operator: Operator, parameter: Parameter, value: Any) -> Any:
    """Returns a plain scalar, or a traced one that can be an operand."""
    advice = "Mark it static (static_argnames)"
    if parameter.is_list and isinstance(value, list | tuple):
        for item in (item for item, number in enumerate(value) if _is_traced(number)):
            parameter.refuse(f"is traced, but a list must be known when JAX compiles. {advice}.", item)
    if not _is_traced(value) or parameter.is_list:
        return parameter.plain(value)
    if operator.schema.first.layout.version == 1:
        parameter.refuse(f"is traced, but an earlier opkiln built this library. {advice}, or rebuild it.")
    if parameter.name in operator.shapes.sizing:
        parameter.refuse(f"is traced, but it is a size, which must be known when JAX compiles. {advice}.")
    if value.shape:
        parameter.refuse(f"must be a scalar, not an array of the shape {value.shape}.")
    # A number of its dtype is refused as this would be.
    parameter.plain(1.0 if jnp.issubdtype(value.dtype, jnp.floating) else np.ones((), value.dtype))
    return value


def _differentiable(operator: Operator, static: Sequence[Any], padded: bool, compute: _Compute) -> Any:
    schema = operator.schema
    function = jax.custom_vjp(compute)

    def forward(marked: list[Any], marked_scalars: dict[int, Any]) -> Any:
        for position, scalar in marked_scalars.items():
            if scalar.perturbed and jnp.issubdtype(scalar.value.dtype, jnp.floating):
                schema.inputs[position].refuse_derivative()
        arrays, scalars = [array.value for array in marked], {at: s.value for at, s in marked_scalars.items()}
        results = function(arrays, scalars)
        return results, (arrays, scalars, results)

    def backward(saved: Any, cotangents: Sequence[Any]) -> Any:
        arrays, scalars, results = saved
        arguments = [scalars.get(position, value) for position, value in enumerate(static)]
        # An integer's gradient has a dtype of JAX's own, which no kernel takes.
        grads = [
            None if isinstance(g, jax.custom_derivatives.SymbolicZero) or g.dtype == jax.dtypes.float0 else g
            for g in cotangents
        ]
        found = gradients(
            schema, operator.vjp, jnp, schema.with_arrays(arguments, arrays), results, grads, padded
        )
        return found, dict.fromkeys(scalars)

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function
