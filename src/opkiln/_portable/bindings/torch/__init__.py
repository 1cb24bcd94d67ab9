"""Portable operators on torch tensors."""

from __future__ import annotations

from collections.abc import Sequence
from operator import index
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from opkiln._base.errors import OpkilnError
from opkiln._frameworks.torch import private
from opkiln._portable.bindings.torch import eager
from opkiln._portable.bindings.torch.definitions import AS_SYMBOLS, AS_TENSORS, AS_TEXT
from opkiln._portable.bindings.torch.fake import as_results
from opkiln._portable.bindings.torch.names import name_for
from opkiln._portable.kernels import dtype_name
from opkiln._portable.operators import Bound, Operator
from opkiln._portable.parameters import Parameter
from opkiln._portable.schema import Schema
from opkiln._portable.stand_ins import Unsaved

_SYMBOLS = {bool: (torch.SymBool,), int: (torch.SymInt,), float: (torch.SymInt, torch.SymFloat), str: ()}


def bind(operator: Operator) -> Bound:
    """Returns a function that calls the operator on torch tensors. torch.compile traces that function."""
    schema, name = operator.schema, name_for(operator)
    floats = tuple(p.position for p in schema.scalars if p.kind is float and not p.is_list)
    # A shape function could not read a float that is in a tensor.
    floats = () if operator.shapes.function else floats
    # Each of these has an overload for the plain call, and one for the padded.
    overloads = name.overloads("")
    with_text = name.overloads(AS_TEXT) if schema.unsigned else None
    with_symbols = name.overloads(AS_SYMBOLS) if floats else None
    with_tensors = name.overloads(AS_TENSORS) if floats else None
    numbers = [p for p in schema.scalars if p.kind is not str and not p.is_list]
    picks = schema.public != schema.results

    def dispatch(overload: Any, arguments: Sequence[Any], padded: bool) -> Any:
        """Calls a definition that knows every transform."""
        arrays = schema.arrays_in(arguments)
        # The dispatcher refuses a missing derivative in any case. This only gets opkiln's words for it.
        if (
            any(isinstance(x, torch.Tensor) and x.requires_grad for x in arrays)
            or private.is_in_forward_mode()
        ):
            name.expect_gradients()
        name.expect_dtensors()
        if not is_dynamo_compiling():
            _require_tensors(schema, arguments, arrays)
        found = overload(*arguments)
        return schema.returned(arguments, as_results(found), padded) if picks else found

    call_with_plain_scalars = eager.caller(
        name, [], lambda inputs, padded: dispatch(overloads[padded], inputs, padded)
    )

    def call_with_odd_scalars(arguments: Sequence[Any], padded: bool) -> Any:
        """Checks and converts scalars that torch would truncate or cast, and then calls the operator."""
        inputs = list(arguments)
        for parameter in schema.scalars:
            inputs[parameter.position] = _scalar(
                parameter, inputs[parameter.position], parameter.position in floats
            )
        if "out_dtype" in schema.options:
            inputs[len(schema.inputs)] = _dtype(schema, inputs[len(schema.inputs)])
        # torch.compile shows a symbol as a plain number, so there the fake kernel checks the range.
        if not is_dynamo_compiling():
            _require_fit(schema, inputs)
        if with_text is not None and any(_is_huge(inputs[position]) for position in schema.unsigned):
            for parameter in numbers:
                if parameter.kind is int and inputs[parameter.position] is not None:
                    inputs[parameter.position] = str(index(inputs[parameter.position]))
            return dispatch(with_text[padded], inputs, padded)
        if with_tensors is not None and any(
            isinstance(inputs[position], torch.Tensor) for position in floats
        ):
            for position in floats:
                if inputs[position] is not None and not isinstance(inputs[position], torch.Tensor):
                    inputs[position] = torch.ones((), dtype=torch.float64, device="cpu") * inputs[position]
            return dispatch(with_tensors[padded], inputs, padded)
        if with_symbols is not None and any(_may_change(inputs[position]) for position in floats):
            return dispatch(with_symbols[padded], inputs, padded)
        return call_with_plain_scalars(inputs, padded)

    has_only_numbers = len(numbers) == len(schema.scalars) and "out_dtype" not in schema.options
    return eager.caller(name, numbers, call_with_odd_scalars) if has_only_numbers else call_with_odd_scalars


def _require_tensors(schema: Schema, arguments: Sequence[Any], arrays: Sequence[Any]) -> None:
    """Raises in opkiln's words, since torch's own name no item of a list."""
    for at, value in enumerate(arrays):
        if isinstance(value, Unsaved):
            value.refuse()
        if not isinstance(value, torch.Tensor) and not hasattr(value, "__torch_function__"):
            parameter, item = schema.places_in(arguments)[at]
            parameter.refuse(f"must be a torch tensor like the others, not {type(value).__name__}.", item)


def _require_fit(schema: Schema, inputs: Sequence[Any]) -> None:
    """Checks the numbers that some kernel cannot hold against the one that will run."""
    for parameter in schema.scalars:
        value, (low, high) = inputs[parameter.position], parameter.bounds
        for number in (value or ()) if parameter.is_list else [value]:
            if type(number) in (int, float) and not low <= number <= high:
                dtypes = [dtype_name(getattr(x, "dtype", None)) for x in schema.arrays_in(inputs)]
                fitting = schema.kernels.fitting(
                    schema.places_in(inputs), dtypes, schema.option("out_dtype", inputs)
                )
                return schema.require_fit(fitting[0], inputs)


def _dtype(schema: Schema, value: Any) -> Any:
    if value is None or isinstance(value, torch.dtype):
        return value
    dtype = getattr(torch, dtype_name(value), None)
    if not isinstance(dtype, torch.dtype) or dtype_name(dtype) != dtype_name(value):
        raise OpkilnError(f"{schema.name}: argument 'out_dtype' must be a dtype or its name, not {value!r}.")
    return dtype


def _is_huge(value: Any) -> bool:
    if value is not None and is_dynamo_compiling():  # a symbol that comes from data cannot be compared
        return bool(torch.fx.experimental.symbolic_shapes.guard_or_false(value >= 2**63))
    return type(value) is int and value >= 2**63


def _may_change(value: Any) -> bool:
    """Tells whether compiled code takes a float as an input. A plain call would make it a constant again."""
    if not is_dynamo_compiling():
        return isinstance(value, (torch.SymFloat, torch.SymInt))
    return value is not None and not torch.fx.experimental.symbolic_shapes.has_static_value(value)


def _scalar(parameter: Parameter, value: Any, may_stay_a_tensor: bool) -> Any:
    if value is None and parameter.is_optional:
        return None
    if parameter.is_list:
        return [_number(parameter, each, item, False) for item, each in enumerate(parameter.items(value))]
    return _number(parameter, value, None, may_stay_a_tensor)


def _number(parameter: Parameter, value: Any, item: int | None, may_stay_a_tensor: bool) -> Any:
    if type(value) is parameter.kind and parameter.kind is not str:
        return value
    # torch.compile shows a symbolic size as an int.
    is_size = is_dynamo_compiling() and type(value) is int and parameter.kind is float
    if is_size or isinstance(value, _SYMBOLS[parameter.kind]):
        return value
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        if _has_derivative(value):
            parameter.refuse_derivative(item)
        if may_stay_a_tensor and value.ndim == 0 and torch.compiler.is_compiling():
            return value
    return parameter.plain_item(value, item)


def _has_derivative(tensor: torch.Tensor) -> bool:
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or forward_ad.unpack_dual(tensor).tangent is not None
        # It does not show what an outer transform has attached to it.
        or private.are_transforms_active()
    )
