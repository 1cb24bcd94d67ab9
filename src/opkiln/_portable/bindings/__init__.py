"""One binding for each framework: a module whose `bind` makes an operator take that framework's arrays."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opkiln._portable.operators import Operator
from opkiln._spec.request import Request

# Each has a module of its name here. NumPy is last, since JAX takes its arrays among its own.
_ARRAY_TYPES = {"torch": "Tensor", "jax": "Array", "paddle": "Tensor", "numpy": "ndarray"}


def framework_of(arrays: Sequence[Any]) -> str | None:
    for name, type_name in _ARRAY_TYPES.items():
        kind = getattr(sys.modules.get(name), type_name, ())
        if any(isinstance(array, kind) for array in arrays):
            return name
    return "numpy" if "numpy" in sys.modules and hasattr(arrays[0], "__array_interface__") else None


def bind(operator: Operator, framework: str) -> Callable[..., Any]:
    function: Callable[..., Any] = importlib.import_module(f"{__name__}.{framework}").bind(operator)
    return function


def publish(request: Request, operators: Iterable[Operator]) -> None:
    """Gives the operators their names in the frameworks that look operators up by name."""
    if "torch" in sys.modules:
        from opkiln._portable.bindings.torch import names

        names.publish(request, operators)
