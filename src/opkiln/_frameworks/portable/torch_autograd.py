"""An operator's kernel at torch's Autograd key, which every transform passes once for each of its levels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import _C
from torch.autograd import forward_ad

from opkiln._errors import OpkilnError
from opkiln._frameworks.portable.operators import Operator
from opkiln._frameworks.portable.torch_entry import as_numbers


def differentiate(operator: Operator, overload: Any, native: Any, keys: Any, arguments: Sequence[Any]) -> Any:
    """`native` is torch's own kernel for an operator without derivatives, or None."""
    schema = operator.schema
    is_wanted = _C.is_grad_enabled() and _C._any_requires_grad(*arguments)
    if schema.changed:
        if is_wanted:
            operator.refuse_gradient()
        # These may be a transform's wrappers, which count their versions apart from what they wrap.
        _C._increment_version([arguments[parameter.position] for parameter in schema.changed])
    # It refuses a tangent too, even at a level that Python does not know of, but names no remedy.
    if native and not is_wanted and forward_ad._current_level < 0:
        return native.call_boxed(keys, *arguments)
    arguments = schema.bind(arguments, {})
    if schema.changed:
        _record(operator, arguments, ())  # it refuses a tangent before anything is changed
    # Not in the Function's `forward`, where gradients are off: outer transforms would see a constant.
    with _C._AutoDispatchBelowAutograd():
        found = overload.redispatch(keys & _C._after_autograd_keyset, *arguments)
    if schema.changed:
        return found
    outputs = _record(operator, arguments, (found,) if len(schema.outputs) == 1 else tuple(found))
    return outputs[0] if len(outputs) == 1 else outputs


def _record(operator: Operator, arguments: Sequence[Any], outputs: tuple[Any, ...]) -> Any:
    """Gives the outputs their history at the current level alone, as torch's own operators do."""
    arrays = [arguments[parameter.position] for parameter in operator.schema.arrays]
    scalars = as_numbers([arguments[parameter.position] for parameter in operator.schema.scalars])
    was_allowed = _C._functorch.get_single_level_autograd_function_allowed()
    _C._functorch.set_single_level_autograd_function_allowed(True)
    try:
        return PortableOperator.apply((operator, scalars, outputs), *arrays)
    finally:
        _C._functorch.set_single_level_autograd_function_allowed(was_allowed)


class PortableOperator(torch.autograd.function._SingleLevelFunction):  # type: ignore[misc]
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
