"""Portable operators on Paddle tensors."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import Any

import paddle

from opkiln._base.errors import OpkilnError
from opkiln._portable import derivatives
from opkiln._portable.bindings import direct
from opkiln._portable.bindings.paddle.arrays import ARRAYS, LIBRARY
from opkiln._portable.bindings.paddle.static import add_to_program
from opkiln._portable.operators import Bound, Function, Operator
from opkiln._portable.stand_ins import Unsaved

# to_static's default mode would follow opkiln's own code, step by step. So it ends its graph at a call, and runs that.
paddle.framework.core.eval_frame_skip_file_prefix((os.path.dirname(derivatives.__file__) + os.sep,))
paddle.jit.marker.force_dynamic(Function.__call__)


class _Differentiable(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, call: _Call, *arrays: Any) -> Any:
        arguments = call.operator.schema.with_arrays(call.arguments, arrays)
        results = direct.run(call.operator, ARRAYS, arguments, call.padded)
        owners = derivatives.owners(call.operator.schema, arguments, call.padded)
        values = list(
            zip(owners, (*arrays, *results), derivatives.are_kept(call.operator, owners), strict=True)
        )
        context.set_materialize_grads(False)
        context.save_for_backward(*(x for _, x, is_kept in values if is_kept))
        # A version for each array that is kept, and a stand-in for each other.
        context.notes = [
            (p, x.inplace_version if is_kept or not p else Unsaved(p, x.shape, x.dtype))
            for p, x, is_kept in values
        ]
        context.call, context.wanted = call, [not array.stop_gradient for array in arrays]
        return tuple(results)

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        call, count = context.call, len(context.wanted)
        call.is_spent = not paddle.is_grad_enabled()
        kept, values = iter(context.saved_tensor() or ()), list[Any]()
        for parameter, note in context.notes:
            values.append(note if isinstance(note, Unsaved) else next(kept))
            # Paddle checks this only for its own operators.
            if parameter and not isinstance(note, Unsaved) and values[-1].inplace_version != note:
                parameter.refuse(
                    "was changed by an inplace operation, and the gradient needs it. Change a clone."
                )
        arguments = call.operator.schema.with_arrays(call.arguments, values)
        found = derivatives.gradients(call.operator, LIBRARY, arguments, values[count:], grads, call.padded)
        # Paddle insists on a gradient exactly where it wants one.
        return tuple(
            (paddle.zeros(x.shape, x.dtype, device=call.place) if gradient is None else gradient)
            if wanted
            else None
            for x, gradient, wanted in zip(values[:count], found, context.wanted, strict=True)
        )


class _Call:
    """What the backward pass needs of a call, besides its arrays."""

    def __init__(self, operator: Operator, arguments: Sequence[Any], padded: bool) -> None:
        schema = operator.schema
        self.operator, self.padded, self.is_spent = operator, padded, False
        self.arguments = schema.with_arrays(schema.with_plain_scalars(arguments), itertools.repeat(...))
        self.place = next(filter(_wants_gradient, schema.arrays_in(arguments))).place

    def refuse_second_pass(self, gradient: Any) -> None:
        """Raises at a second backward pass.

        Paddle frees a layer after one pass, even with retain_graph, and would crash in the next.
        """
        if self.is_spent:
            raise OpkilnError(
                f"{self.operator.schema.name}: Paddle can go backward through it only once. Pass create_graph=True."
            )


def bind(operator: Operator) -> Bound:
    schema = operator.schema

    def call(arguments: Sequence[Any], padded: bool) -> Any:
        is_wanted = False
        if paddle.is_grad_enabled():
            for parameter in schema.scalars:
                value = arguments[parameter.position]
                for item, number in enumerate(value) if isinstance(value, list | tuple) else [(None, value)]:
                    if _wants_gradient(number):
                        parameter.refuse_derivative(item)
            is_wanted = any(map(_wants_gradient, schema.arrays_in(arguments)))
        if is_wanted and schema.changed:
            derivatives.refuse_gradient(schema)
        if not paddle.in_dynamic_mode():
            results = add_to_program(operator, arguments, padded, is_wanted)
        elif is_wanted and schema.results:
            results = _run_with_gradient(operator, arguments, padded)
        else:
            results = direct.run(operator, ARRAYS, arguments, padded)
        return schema.returned(arguments, results, padded)

    return call


def _wants_gradient(value: Any) -> bool:
    return not getattr(value, "stop_gradient", True)


def _run_with_gradient(operator: Operator, arguments: Sequence[Any], padded: bool) -> Any:
    call = _Call(operator, arguments, padded)
    found = _Differentiable.apply(call, *operator.schema.arrays_in(arguments))
    results = found if isinstance(found, tuple | list) else (found,)
    for result in filter(_wants_gradient, results):
        result.register_hook(call.refuse_second_pass)
    return results
