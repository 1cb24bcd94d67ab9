"""An operator's kernel at torch's Autograd key, which every transform passes once for each of its levels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from opkiln._base.errors import OpkilnError
from opkiln._frameworks.torch import private
from opkiln._portable.bindings.torch.entry import as_numbers
from opkiln._portable.operators import Operator


def differentiate(operator: Operator, overload: Any, native: Any, keys: Any, arguments: Sequence[Any]) -> Any:
    """Calls the operator, and records the call for autograd.

    `native` is torch's own kernel for an operator without derivatives, or None.
    """
    schema = operator.schema
    is_wanted = torch.is_grad_enabled() and private.any_requires_grad(*arguments)
    if schema.changed:
        if is_wanted:
            operator.refuse_gradient()
        # These may be a transform's wrappers, which count their versions apart from what they wrap.
        private.increment_version([arguments[parameter.position] for parameter in schema.changed])
    # It refuses a tangent too, even at a level that Python does not know of, but names no remedy.
    if native and not is_wanted and not private.is_in_forward_mode():
        return native.call_boxed(keys, *arguments)
    arguments = schema.bind(arguments, {})
    if schema.changed:
        _record(operator, arguments, ())  # it refuses a tangent before anything is changed
    # Not in the Function's `forward`, where gradients are off: outer transforms would see a constant.
    with private.below_autograd():
        found = overload.redispatch(keys & private.after_autograd_keys, *arguments)
    if schema.changed:
        return found
    outputs = _record(operator, arguments, (found,) if len(schema.outputs) == 1 else tuple(found))
    return outputs[0] if len(outputs) == 1 else outputs


def _record(operator: Operator, arguments: Sequence[Any], outputs: tuple[Any, ...]) -> Any:
    """Gives the outputs their history at the current level alone, as torch's own operators do."""
    arrays = [arguments[parameter.position] for parameter in operator.schema.arrays]
    scalars = as_numbers([arguments[parameter.position] for parameter in operator.schema.scalars])
    was_allowed = private.are_single_level_functions_allowed()
    private.allow_single_level_functions(True)
    try:
        return PortableOperator.apply((operator, scalars, outputs), *arrays)
    finally:
        private.allow_single_level_functions(was_allowed)


class PortableOperator(private.SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: tuple[Operator, Sequence[Any], tuple[Any, ...]], *arrays: Any) -> Any:
        ctx.operator, ctx.scalars, outputs = call
        ctx.save_for_backward(*arrays, *outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        schema, saved = ctx.operator.schema, ctx.saved_tensors
        arrays, outputs = saved[: len(schema.arrays)], saved[len(schema.arrays) :]
        return (None, *ctx.operator.gradients(grads, outputs, schema.in_order(arrays, ctx.scalars)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise OpkilnError(f"{ctx.operator.schema.name} has no forward-mode derivative. Use reverse mode.")

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> tuple[int]:
        return (ctx._autograd_function_id,)
