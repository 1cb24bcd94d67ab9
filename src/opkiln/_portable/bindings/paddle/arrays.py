"""How a kernel reaches Paddle's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from opkiln._portable.derivatives import Library
from opkiln._portable.parameters import Parameter
from opkiln._portable.shapes import PLAIN


class _Arrays:
    module = paddle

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


ARRAYS = _Arrays()
LIBRARY = Library(paddle, lambda shape, dtype, beside: paddle.zeros(shape, dtype, device=beside.place), PLAIN)
