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


def mapped(
    operator: Operator, overload: Any, padded: bool, size: int, dims: Sequence[Any], given: Sequence[Any]
) -> Any:
    """Returns what a call returns under `vmap`, and the mapped axis of each result."""
    schema, arguments = operator.schema, operator.schema.filled(given)
    places, arrays = schema.places_in(arguments), schema.arrays_in(arguments)
    dims = [*dims, *[None] * (len(arguments) - len(dims))]
    axes = [dims[p.position] if item is None else dims[p.position][item] for p, item in places]
    for (parameter, item), axis in zip(places, axes, strict=True):
        if parameter.role == abi.IN_OUT and axis is None:
            parameter.refuse("is changed in place, but vmap maps only other arguments. Map it too.", item)
    if schema.bounded and not padded:
        schema.bounded[0].refuse(
            f"has a length that depends on the data, which vmap cannot stack. Call {schema.name}.padded(...)."
        )
    scalars = [p.position for p in schema.scalars if isinstance(dims[p.position], int)]
    is_starred = all(axis is None or p.star is not None for (p, _), axis in zip(places, axes, strict=True))
    if is_starred and not scalars and not operator.shapes.obstacle_to_splitting():
        joined = batches.mapped_in_one_call(FUNCTIONS, places, arrays, axes)
        found = overload(*schema.with_arrays(arguments, joined))
        return found, as_returned([parameter.star for parameter in schema.results])
    if not size:
        raise OpkilnError(
            f"{schema.name}: vmap would call it for each index, but there is none. Leave the call out."
        )
    rows = [
        [x] * size if axis is None else [x.select(axis, i) for i in range(size)]
        for x, axis in zip(arrays, axes, strict=True)
    ]
    calls = []
    for index in range(size):
        inputs = schema.with_arrays(arguments, [row[index] for row in rows])
        calls.append(as_results(overload(*(x[index] if at in scalars else x for at, x in enumerate(inputs)))))
    stacked = list(map(torch.stack, zip(*calls, strict=True)))
    return as_returned(stacked), as_returned([0] * len(stacked))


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
