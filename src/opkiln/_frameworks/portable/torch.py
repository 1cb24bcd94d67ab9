"""Portable operators on torch tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.autograd import forward_ad

from opkiln._errors import OpkilnError
from opkiln._frameworks.portable.operators import Operator
from opkiln._frameworks.portable.torch_names import name_for


def bind(operator: Operator) -> Callable[..., Any]:
    """torch.compile traces the function that this gives."""
    schema, name = operator.schema, name_for(operator)
    overload, positions = name.overload, tuple(parameter.position for parameter in schema.arrays)

    def refuse_tangents(arguments: tuple[Any, ...]) -> None:
        """torch would take the operator for a constant."""
        if any(forward_ad.unpack_dual(arguments[position]).tangent is not None for position in positions):
            raise OpkilnError(f"{schema.name} has no forward-mode derivative. Use reverse mode.")

    def call(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            refuse_tangents(arguments)
        for position in positions:
            if getattr(arguments[position], "requires_grad", False):
                name.expect_gradients()
        return overload(*arguments)

    def call_in_place(*arguments: Any) -> Any:
        outputs = call(*arguments)
        return schema.returned((*arguments, *((outputs,) if len(schema.outputs) == 1 else outputs or ())))

    return call_in_place if schema.changed else call
