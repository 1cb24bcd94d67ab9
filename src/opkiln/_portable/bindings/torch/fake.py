"""What an operator gives for tensors without data, while torch traces a program."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from opkiln._frameworks.torch import private
from opkiln._portable.kernels import dtype_name
from opkiln._portable.operators import Operator
from opkiln._portable.shapes import PLAIN


def fake_results(operator: Operator, arguments: Sequence[Any], padded: bool) -> list[Any]:
    schema, kernels = operator.schema, operator.schema.kernels
    places, tensors, named = (
        schema.places_in(arguments),
        schema.arrays_in(arguments),
        schema.option("device", arguments),
    )
    device = kernels.one_device(places, [str(tensor.device) for tensor in tensors], named and str(named))
    fitting = kernels.fitting(
        places, [dtype_name(x.dtype) for x in tensors], schema.option("out_dtype", arguments)
    )
    kernel = fitting[0] if device == "meta" else kernels.on(device, fitting, places)
    schema.require_fit(kernel, arguments)
    shapes = operator.shapes.outputs(arguments, [tuple(tensor.shape) for tensor in tensors], ARITHMETIC)

    def empty(shape: Sequence[Any], name: str) -> Any:
        dtype = getattr(torch, name)
        return (
            tensors[0].new_empty(shape, dtype=dtype)
            if tensors
            else torch.empty(shape, dtype=dtype, device=device)
        )

    results = []
    for parameter, _, is_counted in schema.result_indices(padded):
        shape, axis = list(shapes[schema.outputs.index(parameter)]), parameter.bounded_axis
        if axis is not None and not padded:
            room = shape[axis] if isinstance(shape[axis], int) else None
            shape[axis] = 0 if room == 0 else torch.library.get_ctx().new_dynamic_size(max=room)
        results.append(empty(shape, kernel.dtypes[parameter.position]))
        if is_counted:
            results.append(empty((), "int64"))
    return results


def as_returned(results: Sequence[Any]) -> Any:
    """Returns a call's results as the dispatcher has them."""
    return results[0] if len(results) == 1 else tuple(results) or None


def as_results(returned: Any) -> Sequence[Any]:
    return returned if isinstance(returned, (tuple, list)) else () if returned is None else (returned,)


def _is_one(size: Any) -> bool:
    """A size that depends on data is taken not to broadcast."""
    return (
        size == 1
        if type(size) is int
        else bool(torch.fx.experimental.symbolic_shapes.guard_or_false(size == 1))
    )


def _holds(condition: Any) -> bool:
    """Decides a condition on sizes. One that depends on data is assumed, and checked when the code runs."""
    if isinstance(condition, bool):
        return condition
    try:
        private.check(condition)
    except RuntimeError:
        return False
    return True


ARITHMETIC = {**PLAIN, "min": torch.sym_min, "max": torch.sym_max, "holds": _holds, "is_one": _is_one}
# By the names that the frameworks share. Two of those are aliases in torch, for which its vmap has no rules.
FUNCTIONS = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("cumsum", "ones_like", "where", "zeros_like")},
    broadcast_to=torch.Tensor.expand,
    moveaxis=torch.movedim,
)
