"""Records a call for torch's autograd, at one level of its transforms."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from opkiln._base.errors import OpkilnError
from opkiln._frameworks.torch import private
from opkiln._portable.gradients import gradients
from opkiln._portable.operators import Operator


def is_wanted(arguments: Sequence[Any]) -> bool:
    return bool(torch.is_grad_enabled() and private.any_requires_grad(*arguments))


def record(operator: Operator, padded: bool, arguments: Sequence[Any], found: Any) -> Any:
    """Gives what the dispatcher returned its history at the current level alone, as torch's own operators do."""
    schema, results = operator.schema, (found,) if isinstance(found, torch.Tensor) else tuple(found or ())
    call = (operator, padded, schema.with_arrays(arguments, itertools.repeat(...)), results)
    was_allowed = private.are_single_level_functions_allowed()
    private.allow_single_level_functions(True)
    try:
        results = PortableOperator.apply(call, *schema.arrays_in(arguments))
    finally:
        private.allow_single_level_functions(was_allowed)
    return results[0] if len(results) == 1 else results


class PortableOperator(private.SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: tuple[Operator, bool, Sequence[Any], tuple[Any, ...]], *arrays: Any) -> Any:
        ctx.operator, ctx.padded, ctx.arguments, results = call
        ctx.set_materialize_grads(False)  # a Saved<T> must be seen to get none
        ctx.save_for_backward(*arrays, *results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        schema, saved = ctx.operator.schema, ctx.saved_tensors
        arguments, results = schema.with_arrays(ctx.arguments, saved), saved[-len(grads) :]
        return (None, *gradients(schema, ctx.operator.vjp, torch, arguments, results, grads, ctx.padded))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise OpkilnError(f"{ctx.operator.schema.name} has no forward-mode derivative. Use reverse mode.")

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> tuple[int]:
        return (ctx._autograd_function_id,)
