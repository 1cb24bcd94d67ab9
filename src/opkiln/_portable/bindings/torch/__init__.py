"""Portable operators on torch tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import index
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from opkiln._frameworks.torch import private
from opkiln._portable.bindings.torch.names import name_for
from opkiln._portable.operators import Operator
from opkiln._portable.schema import Parameter, Schema

_SYMBOLS = {bool: (torch.SymBool,), int: (torch.SymInt,), float: (torch.SymInt, torch.SymFloat)}


def bind(operator: Operator) -> Callable[..., Any]:
    """Returns a function that calls the operator on torch tensors. torch.compile traces that function."""
    schema, name = operator.schema, name_for(operator)
    overload, positions = name.overload, tuple(parameter.position for parameter in schema.arrays)
    unsigned = name.unsigned.overload if name.unsigned else None
    ranges: tuple[Any, ...] = tuple((p.position, p.kind, *p.bounds) for p in schema.scalars)
    # torch.compile cannot read a record's fields.
    scalars: list[Any] = [SimpleNamespace(**parameter._asdict()) for parameter in schema.scalars]

    def call(*arguments: Any) -> Any:
        # The dispatcher refuses a missing derivative in any case. This only gets opkiln's words for it.
        for position in positions:
            if getattr(arguments[position], "requires_grad", False) or private.is_in_forward_mode():
                name.expect_gradients()
        for position, kind, low, high in ranges:
            value = arguments[position]
            if type(value) is not kind or is_dynamo_compiling() or not low <= value <= high:
                return call_with_odd_scalars(arguments)
        return overload(*arguments)

    def call_with_odd_scalars(arguments: Sequence[Any]) -> Any:
        """Checks and converts scalars that torch would truncate or cast, and then calls the operator."""
        inputs = list(arguments)
        for parameter in scalars:
            inputs[parameter.position] = _scalar(schema, parameter, inputs[parameter.position])
        arrays = [inputs[position] for position in positions]
        # torch.compile shows a symbol as a plain number, so there the fake kernel checks the range.
        if not is_dynamo_compiling() and all(isinstance(x, torch.Tensor) for x in arrays):
            for kernel in schema.kernels_for([str(x.dtype).removeprefix("torch.") for x in arrays]).values():
                schema.require_fit(kernel, inputs)
        if unsigned is not None and any(_is_huge(inputs[position]) for position in schema.unsigned):
            for parameter in scalars:
                if parameter.kind is int:
                    inputs[parameter.position] = str(index(inputs[parameter.position]))
            return unsigned(*inputs)
        return overload(*inputs)

    def call_in_place(*arguments: Any) -> Any:
        outputs = call(*arguments)
        return schema.returned((*arguments, *((outputs,) if len(schema.outputs) == 1 else outputs or ())))

    return call_in_place if schema.changed else call


def _is_huge(value: Any) -> bool:
    if is_dynamo_compiling():  # a symbol that comes from data cannot be compared
        return bool(torch.fx.experimental.symbolic_shapes.guard_or_false(value >= 2**63))
    return type(value) is int and value >= 2**63


def _scalar(schema: Schema, parameter: Parameter, value: Any) -> Any:
    # torch.compile shows a symbolic size as an int.
    is_size = is_dynamo_compiling() and type(value) is int and parameter.kind is float
    if is_size or isinstance(value, _SYMBOLS[parameter.kind]):
        return value
    if isinstance(value, torch.Tensor) and value.is_floating_point() and _has_derivative(value):
        schema.refuse_derivative(parameter)
    return schema.scalar(parameter, value)


def _has_derivative(tensor: torch.Tensor) -> bool:
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or forward_ad.unpack_dual(tensor).tangent is not None
        # It does not show what an outer transform has attached to it.
        or private.are_transforms_active()
    )
