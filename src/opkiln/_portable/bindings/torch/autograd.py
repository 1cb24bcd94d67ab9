"""Records a call for torch's autograd, at one level of its transforms."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from opkiln._frameworks.torch import private
from opkiln._portable import derivatives
from opkiln._portable.bindings.torch.fake import ARITHMETIC, FUNCTIONS, as_results
from opkiln._portable.operators import Operator
from opkiln._portable.stand_ins import Unsaved

LIBRARY = derivatives.Library(
    FUNCTIONS, lambda shape, dtype, beside: beside.new_zeros(shape, dtype=dtype), ARITHMETIC
)


class _Levels(threading.local):
    inner_reads_saved = False
    """Whether a formula will read the Saved<T> of this call, at a level within the current one."""


_levels = _Levels()


def is_wanted(arguments: Sequence[Any]) -> bool:
    return bool(torch.is_grad_enabled() and private.any_requires_grad(*arguments))


@contextlib.contextmanager
def at_outer_levels(operator: Operator, arguments: Sequence[Any]) -> Iterator[None]:
    """Surrounds the call that the current level passes on."""
    before = _levels.inner_reads_saved
    if operator.schema.saved:
        has_tangent = any(_unpack(x).tangent is not None for x in operator.schema.arrays_in(arguments))
        _levels.inner_reads_saved |= has_tangent or (
            is_wanted(arguments) and derivatives.keeps_saved_output(operator)
        )
    try:
        with private.below_autograd():
            yield
    finally:
        _levels.inner_reads_saved = before


def record(operator: Operator, padded: bool, arguments: Sequence[Any], found: Any) -> Any:
    """Gives what the dispatcher returned its history at the current level alone, as torch's own operators do."""
    was_allowed = private.are_single_level_functions_allowed()
    private.allow_single_level_functions(True)
    try:
        return compute_and_record(operator, padded, arguments, lambda *_: found)
    finally:
        private.allow_single_level_functions(was_allowed)


def compute_and_record(
    operator: Operator,
    padded: bool,
    arguments: Sequence[Any],
    compute: Callable[..., Any],
) -> Any:
    results = PortableOperator.apply(
        (operator, padded, arguments, compute), *operator.schema.arrays_in(arguments)
    )
    return results[0] if len(results) == 1 else results


class Function(private.SingleLevelFunction):  # type: ignore[misc]
    """What autograd.Function is without its step for transforms, which would pass every level at once."""

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> tuple[int]:
        return (ctx._autograd_function_id,)


class PortableOperator(Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Operator, bool, Sequence[Any], Callable[..., Any]], *arrays: Any
    ) -> Any:
        operator, padded, arguments, compute = call
        results = tuple(as_results(compute(*arguments)))
        values, stand_ins = (*arrays, *results), None
        if operator.jvp:
            ctx.save_for_forward(*values)
        if operator.saves is not None or not operator.vjp:
            owners = derivatives.owners(operator.schema, arguments, padded)
            stand_ins = [
                None if is_kept or not owner else Unsaved(owner, x.shape, x.dtype)
                for x, owner, is_kept in zip(
                    values, owners, derivatives.are_kept(operator, owners), strict=True
                )
            ]
            values = tuple([x for x, stand_in in zip(values, stand_ins, strict=True) if stand_in is None])
        ctx.call = operator, padded, operator.schema.with_arrays(arguments, itertools.repeat(...)), stand_ins
        ctx.set_materialize_grads(False)  # a Saved<T> must be seen to get none
        ctx.save_for_backward(*values)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        (operator, padded, arguments, stand_ins), values = ctx.call, ctx.saved_tensors
        if stand_ins:
            kept = iter(values)
            values = [next(kept) if stand_in is None else stand_in for stand_in in stand_ins]
        if (
            private.is_in_forward_mode()
            and getattr(ctx, "lacking", None)
            and derivatives.keeps_saved_output(operator)
        ):
            derivatives.refuse_saved_tangent(ctx.lacking)
        arguments, results = operator.schema.with_arrays(arguments, values), values[-len(grads) :]
        return (None, *derivatives.gradients(operator, LIBRARY, arguments, results, grads, padded))

    @staticmethod
    def jvp(ctx: Any, _: None, *given: Any) -> tuple[Any, ...]:
        operator, padded, arguments, _ = ctx.call
        if not operator.jvp:
            derivatives.refuse_tangent(operator.schema)
        # torch turns forward mode off here, which would hide the formula from an outer level.
        with private.set_forward_mode(True):
            values = [_unpack(x).primal for x in ctx.saved_tensors]
            arguments, results = operator.schema.with_arrays(arguments, values), values[len(given) :]
            found = derivatives.tangents(operator, LIBRARY, arguments, results, given, padded)
            ctx.lacking = derivatives.lacking_tangent(operator.schema, results, found, padded)
            if ctx.lacking and _levels.inner_reads_saved:
                derivatives.refuse_saved_tangent(ctx.lacking)
            return tuple(map(_as_tangent_of, results, found))


def _unpack(tensor: Any) -> Any:
    return forward_ad.unpack_dual(tensor, level=0)


def _as_tangent_of(result: Any, tangent: Any) -> Any:
    if not result.is_floating_point() and not result.is_complex():
        return None
    # A formula may return what it was given, and a later change of the result in place changes its tangent too.
    return torch.zeros_like(result) if tangent is None else tangent.to(result.dtype, copy=True)
