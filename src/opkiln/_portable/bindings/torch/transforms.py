"""What an operator does under `torch.vmap` and under autocast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from opkiln._base.errors import OpkilnError
from opkiln._frameworks.torch import private
from opkiln._portable import abi, batches
from opkiln._portable.bindings.torch.fake import FUNCTIONS, as_results, as_returned
from opkiln._portable.kernels import dtype_name
from opkiln._portable.operators import Operator

# As in torch's own operators, a double keeps its precision.
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)
_BATCHED = torch.DispatchKeySet(torch.DispatchKey.FuncTorchBatched)


def mapped(operator: Operator, overload: Any, padded: bool, given: Sequence[Any]) -> Any:
    """Calls an operator at the current level of `vmap`. torch's own helper for this costs 100 microseconds."""
    schema, arguments, level = operator.schema, operator.schema.filled(given), private.current_level()
    unwrapped = [private.unwrap_batched(x, level) for x in schema.arrays_in(arguments)]
    arrays, axes = [x for x, _ in unwrapped], [axis for _, axis in unwrapped]
    with private.without_keys(_BATCHED):
        if axes.count(None) == len(axes):
            return overload(*given)
        results, result_axes = _over_axes(operator, overload, padded, arguments, arrays, axes)
    return as_returned(
        [private.add_batch_axis(*pair, level) for pair in zip(results, result_axes, strict=True)]
    )


def _over_axes(
    operator: Operator,
    overload: Any,
    padded: bool,
    arguments: Sequence[Any],
    arrays: Sequence[Any],
    axes: Sequence[Any],
) -> tuple[Sequence[Any], Sequence[Any]]:
    """Returns the results of a call for each index of the arrays' mapped axes, and the mapped axis of each result."""
    schema, places, is_starred = operator.schema, operator.schema.places_in(arguments), True
    for (parameter, item), axis in zip(places, axes, strict=True):
        if parameter.role == abi.IN_OUT and axis is None:
            parameter.refuse("is changed in place, but vmap maps only other arguments. Map it too.", item)
        is_starred &= axis is None or parameter.star is not None
    if is_starred and not operator.shapes.obstacle_to_splitting():
        joined = batches.mapped_in_one_call(FUNCTIONS, places, arrays, axes)
        return as_results(overload(*schema.with_arrays(arguments, joined))), [p.star for p in schema.results]
    if schema.bounded and not padded:
        schema.bounded[0].refuse(
            f"has a length that depends on the data, which vmap cannot stack. Call {schema.name}.padded(...)."
        )
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    if not size:
        raise OpkilnError(
            f"{schema.name}: vmap would call it for each index, but there is none. Leave the call out."
        )
    calls = []
    for index in range(size):
        row = [x if axis is None else x.select(axis, index) for x, axis in zip(arrays, axes, strict=True)]
        calls.append(as_results(overload(*schema.with_arrays(arguments, row))))
    stacked = list(map(torch.stack, zip(*calls, strict=True)))
    return stacked, [0] * len(stacked)


def autocast(operator: Operator, overload: Any, device: str, key: Any, given: Sequence[Any]) -> Any:
    """Calls an operator. If no kernel takes the types, its floating inputs get the autocast type, or else float32."""
    schema, arguments = operator.schema, operator.schema.filled(given)
    places, arrays = schema.places_in(arguments), schema.arrays_in(arguments)
    kernels = [kernel for kernel in schema.kernels.all if kernel.device == device]
    castable = [p.role == abi.IN and x.dtype in _CASTABLE for (p, _), x in zip(places, arrays, strict=True)]
    with private.without_keys(torch.DispatchKeySet(key)):
        for target in (None, torch.get_autocast_dtype(device), torch.float32):
            dtypes = [target if target and may else x.dtype for x, may in zip(arrays, castable, strict=True)]
            wanted = {(p.position, dtype_name(dtype)) for (p, _), dtype in zip(places, dtypes, strict=True)}
            if any(all(kernel.dtypes[at] == dtype for at, dtype in wanted) for kernel in kernels):
                arrays = [
                    x if x.dtype == dtype else x.to(dtype) for x, dtype in zip(arrays, dtypes, strict=True)
                ]
                break
        return overload(*schema.with_arrays(arguments, arrays))
