"""A call as a primitive of JAX, with its rules for derivatives and for `vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from opkiln._portable import abi, batches, derivatives
from opkiln._portable.bindings.jax import sharding
from opkiln._portable.bindings.jax.ffi import ARITHMETIC, Call, ffi_call, require_kernel
from opkiln._portable.bindings.jax.linear import Linear, apply_linear
from opkiln._portable.stand_ins import Unsaved

_LIBRARY = derivatives.Library(jnp, lambda shape, dtype, beside: _zeros(shape, dtype, beside), ARITHMETIC)

_call_p = Primitive("opkiln_call")
_call_p.multiple_results = True


def apply(call: Call, *operands: Any) -> list[Any]:
    """Takes a call's arrays and then its traced scalars. Returns the changed arrays, and then the padded results."""
    return sharding.with_explicit_axes(call, functools.partial(_broadcast_and_bind, call), operands)


def _broadcast_and_bind(call: Call, *operands: Any) -> list[Any]:
    values, shapes = list(operands), [tuple(array.shape) for array in operands[: len(call.places)]]
    for index, target in enumerate(batches.broadcast_shapes(call.places, shapes, ARITHMETIC)):
        if target is not shapes[index]:
            values[index] = batches.expanded(jnp, call.places[index][0], values[index], target)
    axes = frozenset().union(*map(sharding.varying_axes, values))
    values = [sharding.varying_over(axes, value) for value in values]

    def run(*inputs: Any) -> list[Any]:
        return [sharding.varying_over(axes, result) for result in ffi_call(call, inputs)]

    whole = jax.make_jaxpr(run)(*values)
    split = sharding.partitioned(call, run, whole)
    return list(_call_p.bind(*values, call=call, whole=whole, split=split and jax.make_jaxpr(split)(*values)))


def _lower(context: Any, *values: Any, call: Call, whole: Any, split: Any) -> Any:
    for platform in context.platforms or context.module_context.platforms:
        require_kernel(call, context.avals_in, platform)
    chosen = split if split and sharding.may_call_back(call, context) else whole
    return mlir.lower_fun(jaxpr_as_fun(chosen), multiple_results=True)(context, *values)


def _map(operands: Sequence[Any], axes: Sequence[int | None], *, call: Call, **jaxprs: Any) -> Any:
    operator, count = call.operator, len(call.places)
    mapped = [index for index, axis in enumerate(axes) if axis is not None]
    size = operands[mapped[0]].shape[axes[mapped[0]]]
    if operator.shapes.obstacle_to_splitting() or any(
        i >= count or call.places[i][0].star is None for i in mapped
    ):

        def one(rows: Sequence[Any]) -> list[Any]:
            given = dict(zip(mapped, rows, strict=True))
            return apply(call, *(given.get(index, operand) for index, operand in enumerate(operands)))

        results = jax.lax.map(one, [jnp.moveaxis(operands[index], axes[index], 0) for index in mapped])
        return results, [0] * len(results)
    arrays, axes = list(operands[:count]), list(axes[:count])
    for index, (parameter, _) in enumerate(call.places):
        if parameter.role == abi.IN_OUT and axes[index] is None:
            arrays[index], axes[index] = jnp.broadcast_to(arrays[index], (size, *arrays[index].shape)), 0
    results = apply(call, *batches.mapped_in_one_call(jnp, call.places, arrays, axes), *operands[count:])
    return results, [parameter.star for parameter in call.owners_of_results()]


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call, **jaxprs: Any) -> Any:
    given = [None if type(tangent) is ad.Zero else tangent for tangent in tangents]
    results, found = with_tangents(call, True, apply, primals, given)
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [zero if tangent is None else tangent for tangent, zero in zip(found, zeros, strict=True)]


def with_tangents(
    call: Call, padded: bool, compute: Callable[..., list[Any]], primals: Sequence[Any], given: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Returns a call's results, and a tangent or None for each, given one or None for each operand.

    The tangents come from one linear step, which the jvp computes and the vjp transposes.
    """
    operator, schema, count = call.operator, call.operator.schema, len(call.places)
    moving = [
        index for index, tangent in enumerate(given) if tangent is not None and _is_real(primals[index])
    ]
    for index in (index for index in moving if index >= count):
        schema.inputs[call.traced[index - count]].refuse_derivative()
    owners = derivatives.owners(schema, call.arguments, padded)
    # Which of the two formulas will run is not known yet. Under `jit`, XLA drops what that one does not read.
    are_kept = [True] * len(owners) if operator.jvp else derivatives.are_kept(operator, owners)
    uses_saved = any(
        owner in schema.saved and is_kept for owner, is_kept in zip(owners, are_kept, strict=True)
    )
    results = compute(call.replace(is_nested=call.is_nested or (uses_saved and bool(moving))), *primals)
    real = [index for index, result in enumerate(results) if _is_real(result)]
    if not moving or not real:
        return results, [None] * len(results)
    values = [*primals[:count], *results[len(results) - len(owners) + count :]]
    described = [(x.shape, x.dtype) for x in values]
    residuals = [*(x for x, is_kept in zip(values, are_kept, strict=True) if is_kept), *primals[count:]]

    def unpack(residuals: Sequence[Any], for_vjp: bool) -> tuple[list[Any], list[Any]]:
        rest, shown = iter(residuals), derivatives.are_kept(operator, owners) if for_vjp else are_kept
        kept = [next(rest) if is_kept else None for is_kept in are_kept]
        found = [
            x if is_shown or not owner else Unsaved(owner, *shape_and_dtype)
            for x, is_shown, owner, shape_and_dtype in zip(kept, shown, owners, described, strict=True)
        ]
        return call.filled([*found[:count], *rest]), found[count:]

    def forward(residuals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        arguments, outputs = unpack(residuals, False)
        each = [dict(zip(moving, tangents, strict=True)).get(index) for index in range(count)]
        found = derivatives.tangents(operator, _LIBRARY, arguments, outputs, each, padded)
        if call.is_nested and (lacking := derivatives.lacking_tangent(schema, outputs, found, padded)):
            derivatives.refuse_saved_tangent(lacking)
        return [_like(found[index], outputs[index], tangents[0]) for index in real]

    def backward(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        arguments, outputs = unpack(residuals, True)
        grads = [dict(zip(real, cotangents, strict=True)).get(index) for index in range(len(outputs))]
        found = derivatives.gradients(operator, _LIBRARY, arguments, outputs, grads, padded)
        return [None if found[at] is None else jnp.asarray(found[at], described[at][1]) for at in moving]

    avals = [jax.typeof(results[index]).to_tangent_aval() for index in real]
    found = apply_linear(Linear(forward, backward, avals), residuals, [given[index] for index in moving])
    return results, [dict(zip(real, found, strict=True)).get(index) for index in range(len(results))]


def _is_real(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _zeros(shape: Sequence[Any], dtype: Any, beside: Any) -> Any:
    return sharding.varying_over(sharding.varying_axes(beside), jnp.zeros(shape, dtype))


def _like(tangent: Any, output: Any, beside: Any) -> Any:
    if tangent is None:
        return _zeros(output.shape, output.dtype, beside)
    return sharding.varying_over(sharding.varying_axes(output), jnp.asarray(tangent, output.dtype))


_call_p.def_impl(lambda *values, call, whole, split: jaxpr_as_fun(whole)(*values))
_call_p.def_effectful_abstract_eval(lambda *avals, call, whole, split: (whole.out_avals, whole.effects))
mlir.register_lowering(_call_p, _lower)
batching.primitive_batchers[_call_p] = _map
ad.primitive_jvps[_call_p] = _differentiate
