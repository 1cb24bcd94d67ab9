"""Portable operators on Paddle tensors, in dynamic mode."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import paddle

from opkiln._base.errors import OpkilnError
from opkiln._portable.bindings import direct
from opkiln._portable.gradients import gradients, refuse_gradient
from opkiln._portable.operators import Bound, Operator
from opkiln._portable.parameters import Parameter


class _Differentiable(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, call: _Call, *arrays: Any) -> Any:
        arguments = call.operator.schema.with_arrays(call.arguments, arrays)
        results = direct.run(call.operator, _ARRAYS, arguments, call.padded)
        context.set_materialize_grads(False)
        context.save_for_backward(*arrays, *results)
        context.call, context.wanted = call, [not array.stop_gradient for array in arrays]
        context.versions = [tensor.inplace_version for tensor in (*arrays, *results)]
        return tuple(results)

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        call, saved = context.call, context.saved_tensor()
        schema, count = call.operator.schema, len(context.wanted)
        call.is_spent = not paddle.is_grad_enabled()
        outputs = [
            (p, None)
            for p, _, is_counted in schema.result_indices(call.padded)
            for _ in range(1 + is_counted)
        ]
        # Paddle checks this only for its own operators.
        for (parameter, item), tensor, version in zip(
            (*schema.places_in(call.arguments), *outputs), saved, context.versions, strict=True
        ):
            if tensor.inplace_version != version:
                parameter.refuse(
                    "was changed by an inplace operation, and the gradient needs it. Change a clone.", item
                )
        arguments = schema.with_arrays(call.arguments, saved)
        found = gradients(schema, call.operator.vjp, paddle, arguments, saved[count:], grads, call.padded)
        # Paddle insists on a gradient exactly where it wants one.
        return tuple(
            (paddle.zeros_like(array) if gradient is None else gradient) if wanted else None
            for array, gradient, wanted in zip(saved[:count], found, context.wanted, strict=True)
        )


class _Call:
    """What the backward pass needs of a call, besides its arrays."""

    def __init__(self, operator: Operator, arguments: Sequence[Any], padded: bool) -> None:
        schema = operator.schema
        self.operator, self.padded, self.is_spent = operator, padded, False
        self.arguments = schema.with_arrays(schema.with_plain_scalars(arguments), itertools.repeat(...))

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
        if is_wanted and (schema.results or schema.changed):
            return schema.returned(arguments, _run_with_gradient(operator, arguments, padded), padded)
        return schema.returned(arguments, direct.run(operator, _ARRAYS, arguments, padded), padded)

    return call


def _wants_gradient(value: Any) -> bool:
    return not getattr(value, "stop_gradient", True)


def _run_with_gradient(operator: Operator, arguments: Sequence[Any], padded: bool) -> Any:
    if operator.schema.changed:
        refuse_gradient(operator.schema)
    call = _Call(operator, arguments, padded)
    found = _Differentiable.apply(call, *operator.schema.arrays_in(arguments))
    results = found if isinstance(found, tuple | list) else (found,)
    for result in filter(_wants_gradient, results):
        result.register_hook(call.refuse_second_pass)
    return results


class _Arrays:
    def accept(self, parameter: Parameter, item: int | None, value: Any) -> Any:
        if not isinstance(value, paddle.Tensor):
            parameter.refuse(f"must be a Paddle tensor like the others, not {type(value).__name__}.", item)
        if not value.is_dense() or not (value._is_initialized() or 0 in value.shape):
            parameter.refuse("is sparse, distributed or without memory. Pass a plain, dense tensor.", item)
        return value

    def dtype(self, array: Any) -> str:
        return str(array.dtype).removeprefix("paddle.")

    def can_hold(self, dtype: str) -> bool:
        return hasattr(paddle, dtype)

    def device(self, array: Any) -> str:
        return self.device_name(array.place)

    def device_name(self, device: Any) -> str:
        """Reads a place or a device, which Paddle prints as "Place(gpu:0)" or "cuda:0"."""
        return str(device).removeprefix("Place(").removesuffix(")").replace("gpu:", "cuda:")

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def strides(self, array: Any) -> Sequence[int]:
        return [step * array.itemsize for step in array.get_strides()]

    def is_usable(self, array: Any, strided: bool) -> bool:
        return bool(strided or array.is_contiguous()) and array.data_ptr() % array.itemsize == 0

    def dense_copy(self, array: Any) -> Any:
        return array.detach().clone().contiguous()

    def empty(self, shape: Sequence[int], dtype: str, device: str) -> Any:
        return paddle.empty(shape, getattr(paddle, dtype), device=device.replace("cuda", "gpu"))

    def changed(self, array: Any, content: Any) -> None:
        with paddle.no_grad():
            # Paddle assigns only to 1 to 6 dimensions.
            if content is not array and array.is_contiguous():
                flat = array.view([-1]) if array.ndim else array.unsqueeze(0)
                flat[...] = content.flatten()
            elif content is not array:
                array[...] = content
            array._bump_inplace_version()

    def stream(self, device: str) -> int | None:
        if not device.startswith("cuda"):
            return None
        return int(paddle.device.current_stream(device.replace("cuda", "gpu")).stream_base.cuda_stream)


_ARRAYS = _Arrays()
