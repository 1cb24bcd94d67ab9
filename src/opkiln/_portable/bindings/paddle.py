"""Portable operators on Paddle tensors, in dynamic mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from opkiln._base.errors import OpkilnError
from opkiln._portable.bindings import direct
from opkiln._portable.operators import Operator
from opkiln._portable.schema import Parameter, Schema


class _Differentiable(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, operator: Operator, spent: list[bool], *arguments: Any) -> Any:
        schema, values = operator.schema, direct.run(operator, _Arrays(), arguments)
        saved = [values[p.position] for p in (*schema.arrays, *schema.outputs)]
        context.save_for_backward(*saved)
        context.operator, context.spent = operator, spent
        context.scalars = [values[p.position] for p in schema.scalars]
        context.versions = [tensor.inplace_version for tensor in saved]
        context.wanted = [not values[p.position].stop_gradient for p in schema.arrays]
        return schema.returned(values)

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        schema, saved = context.operator.schema, context.saved_tensor()
        context.spent.append(not paddle.is_grad_enabled())
        # Paddle checks this only for its own operators.
        for p, tensor, version in zip(
            (*schema.arrays, *schema.outputs), saved, context.versions, strict=True
        ):
            if tensor.inplace_version != version:
                schema.refuse(
                    p, "was changed by an inplace operation, and the gradient needs it. Change a clone."
                )
        arrays, outputs = saved[: len(schema.arrays)], saved[len(schema.arrays) :]
        filled = [paddle.zeros_like(y) if g is None else g for g, y in zip(grads, outputs, strict=True)]
        found = context.operator.gradients(filled, outputs, schema.in_order(arrays, context.scalars))
        # Paddle insists on a gradient exactly where it wants one.
        return tuple(
            (paddle.zeros_like(array) if gradient is None else gradient) if wanted else None
            for array, gradient, wanted in zip(arrays, found, context.wanted, strict=True)
        )


def bind(operator: Operator) -> Callable[..., Any]:
    schema = operator.schema

    def call(*arguments: Any) -> Any:
        for parameter in schema.scalars:
            if not getattr(arguments[parameter.position], "stop_gradient", True) and paddle.is_grad_enabled():
                schema.refuse_derivative(parameter)
        is_wanted = any(not getattr(arguments[p.position], "stop_gradient", True) for p in schema.arrays)
        if is_wanted and paddle.is_grad_enabled() and (schema.outputs or schema.changed):
            return _call_with_gradient(operator, arguments)
        return schema.returned(direct.run(operator, _Arrays(), arguments))

    return call


def _call_with_gradient(operator: Operator, arguments: Sequence[Any]) -> Any:
    schema, spent = operator.schema, list[bool]()
    if schema.changed:
        operator.refuse_gradient()

    def refuse_second_pass(gradient: Any) -> None:
        """Raises at a second backward pass.

        Paddle frees a layer after one pass, even with retain_graph, and would crash in the next.
        """
        if any(spent):
            raise OpkilnError(
                f"{schema.name}: Paddle can go backward through it only once. Pass create_graph=True."
            )

    # Paddle would count a tensor that is given for a scalar among the layer's inputs.
    scalars = [schema.scalar(p, arguments[p.position]) for p in schema.scalars]
    inputs = schema.in_order([arguments[p.position] for p in schema.arrays], scalars)
    results = _Differentiable.apply(operator, spent, *inputs)
    for result in results if isinstance(results, tuple) else (results,):
        if not result.stop_gradient:
            result.register_hook(refuse_second_pass)
    return results


class _Arrays:
    def accept(self, schema: Schema, parameter: Parameter, value: Any) -> Any:
        if not isinstance(value, paddle.Tensor):
            schema.refuse(parameter, f"must be a Paddle tensor like the others, not {type(value).__name__}.")
        if not value.is_dense() or not (value._is_initialized() or 0 in value.shape):
            schema.refuse(parameter, "is sparse, distributed or without memory. Pass a plain, dense tensor.")
        return value

    def dtype(self, array: Any) -> str:
        return str(array.dtype).removeprefix("paddle.")

    def device(self, array: Any) -> str:
        if array.place.is_gpu_place():
            return f"cuda:{array.place.gpu_device_id()}"
        return "cpu" if array.place.is_cpu_place() else str(array.place)

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def strides(self, array: Any) -> Sequence[int]:
        return [step * array.itemsize for step in array.get_strides()]

    def is_dense(self, array: Any) -> bool:
        return bool(array.is_contiguous()) and array.data_ptr() % array.itemsize == 0

    def dense_copy(self, array: Any) -> Any:
        return array.detach().clone().contiguous()

    def empty(self, shape: Sequence[int], dtype: str, beside: Any) -> Any:
        return paddle.empty(shape, dtype, device=beside.place)

    def changed(self, array: Any, content: Any) -> None:
        with paddle.no_grad():
            # Paddle assigns only to 1 to 6 dimensions.
            if content is not array and array.is_contiguous():
                flat = array.view([-1]) if array.ndim else array.unsqueeze(0)
                flat[...] = content.flatten()
            elif content is not array:
                array[...] = content
            array._bump_inplace_version()

    def stream(self, array: Any) -> int | None:
        if not array.place.is_gpu_place():
            return None
        return int(paddle.device.current_stream(f"gpu:{array.place.gpu_device_id()}").stream_base.cuda_stream)
