"""A linear step with one formula for each direction. JAX's own custom rules give a function only one of the two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_Formula = Callable[[Sequence[Any], Sequence[Any]], list[Any]]
"""Takes the residuals, and then the tangents, or a cotangent or None for each result."""

_linear_p = Primitive("opkiln_linear")
_linear_p.multiple_results = True


class Linear:
    def __init__(self, forward: _Formula, backward: _Formula, avals: Sequence[Any]) -> None:
        self.forward, self.backward, self.avals = forward, backward, avals


def apply_linear(linear: Linear, residuals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    """Neither formula runs until JAX computes or transposes the step, so reverse mode needs no `forward`."""
    return list(_linear_p.bind(*residuals, *tangents, linear=linear, count=len(residuals)))


def _compute(*values: Any, linear: Linear, count: int) -> list[Any]:
    return linear.forward(values[:count], values[count:])


def _transpose(cotangents: Sequence[Any], *values: Any, linear: Linear, count: int) -> list[Any]:
    found = linear.backward(values[:count], [None if type(each) is ad.Zero else each for each in cotangents])
    pairs = zip(values[count:], found, strict=True)
    return [*[None] * count, *(each if ad.is_undefined_primal(value) else None for value, each in pairs)]


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, linear: Linear, count: int) -> Any:
    moving = [index for index, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def of_moving(*values: Any) -> list[Any]:
        given = dict(zip(moving, values, strict=True))
        return _compute(*(given.get(index, x) for index, x in enumerate(primals)), linear=linear, count=count)

    return jax.jvp(of_moving, [primals[index] for index in moving], [tangents[index] for index in moving])


def _map(values: Sequence[Any], axes: Sequence[int | None], *, linear: Linear, count: int) -> Any:
    size = next(value.shape[axis] for value, axis in zip(values, axes, strict=True) if axis is not None)
    tangents = [
        jnp.broadcast_to(value, (size, *value.shape)) if axis is None else jnp.moveaxis(value, axis, 0)
        for value, axis in zip(values[count:], axes[count:], strict=True)
    ]

    def mapped(formula: _Formula) -> _Formula:
        return lambda residuals, others: jax.vmap(formula, (list(axes[:count]), 0), axis_size=size)(
            list(residuals), list(others)
        )

    # Only JAX knows the type, with its sharding, that an array has once the mapped axis is its first.
    stacked = jax.vmap(lambda _: [ad.zeros_like_aval(aval) for aval in linear.avals])
    avals = jax.make_jaxpr(stacked)(tangents[0]).out_avals
    results = apply_linear(
        Linear(mapped(linear.forward), mapped(linear.backward), avals), values[:count], tangents
    )
    return results, [0] * len(results)


_linear_p.def_impl(_compute)
_linear_p.def_abstract_eval(lambda *avals, linear, count: linear.avals)
mlir.register_lowering(_linear_p, mlir.lower_fun(_compute, multiple_results=True))
ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = _differentiate
batching.primitive_batchers[_linear_p] = _map
