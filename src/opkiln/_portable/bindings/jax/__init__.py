"""Portable operators on JAX arrays."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from opkiln._portable import abi
from opkiln._portable.bindings import counts
from opkiln._portable.bindings.jax import primitives
from opkiln._portable.bindings.jax.ffi import Call
from opkiln._portable.kernels import dtype_name
from opkiln._portable.operators import Bound, Operator
from opkiln._portable.parameters import Parameter


def bind(operator: Operator) -> Bound:
    schema = operator.schema
    takes_operands = schema.first.layout.version > 1 and not operator.shapes.function
    floats = [p.position for p in schema.scalars if p.kind is float and not p.is_list and takes_operands]
    first_floats: dict[int, str] = {}

    def traced(call: Call, *operands: Any) -> list[Any]:
        return primitives.apply(call, *operands)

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
        static = Call(operator, [*arguments[: len(schema.inputs)], *map(options.get, schema.options)])
        compute = jitted if padded or not schema.bounded else _trimming(jitted)
        with contextlib.nullcontext() if arrays or device is None else jax.default_device(device):
            found = compute(static, *arrays, *map(scalars.get, static.traced))
        if not arrays and device is not None:
            found = [result if _is_traced(result) else jax.device_put(result, device) for result in found]
        new = iter(found)
        arrays = [next(new) if p.role == abi.IN_OUT else x for (p, _), x in zip(places, arrays, strict=True)]
        return schema.returned(schema.with_arrays(given, arrays), list(new), padded)

    return call


def _trimming(padded: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """Returns a function that cuts each output with a `<=` to its count. Its formulas see those lengths too."""

    def trim(call: Call, *operands: Any) -> list[Any]:
        schema, found = call.operator.schema, padded(call, *operands)
        if any(map(_is_traced, found)):
            schema.bounded[0].refuse(
                "has a length that depends on the data, which JAX cannot trace. "
                f"Call {schema.name}.padded(...), which gives it at full length, and its count."
            )
        changed = sum(parameter.role == abi.IN_OUT for parameter, _ in call.places)
        return [*found[:changed], *counts.trimmed(schema, found[changed:], jnp.asarray)]

    def differentiate(call: Call, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        given = [None if isinstance(tangent, SymbolicZero) else tangent for tangent in tangents]
        results, found = primitives.with_tangents(call, False, trimming, primals, given)
        zeros = (SymbolicZero(jax.typeof(result).to_tangent_aval()) for result in results)
        return results, [
            zero if tangent is None else tangent for tangent, zero in zip(found, zeros, strict=True)
        ]

    trimming: Any = jax.custom_jvp(trim, nondiff_argnums=(0,))
    trimming.defjvp(differentiate, symbolic_zeros=True)
    return trimming  # type: ignore[no-any-return]


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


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
