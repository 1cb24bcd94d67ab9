"""One binding for each framework: a module whose `bind` makes an operator take that framework's arrays."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any

from opkiln._base.errors import OpkilnError, UnavailableError
from opkiln._portable.bindings import latest
from opkiln._portable.operators import Bound, Operator
from opkiln._portable.schema import Schema
from opkiln._portable.stand_ins import Unsaved
from opkiln._spec.request import Request

# Each has a module of its name here. NumPy is last, since JAX takes its arrays among its own.
_ARRAY_TYPES = {"torch": "Tensor", "jax": "Array", "paddle": "Tensor", "numpy": "ndarray"}
_OLDEST_JAX = (0, 6, 2)
_DEVICE_PACKAGES = {"torch": "torch", "jax": "jax", "jaxlib": "jax", "paddle": "paddle"}


def framework_of(schema: Schema, arguments: Sequence[Any]) -> str:
    """Returns the framework of a call's arrays, or else of its device."""
    if not (arrays := schema.arrays_in(arguments)):
        return (
            "jax"
            if _has_tracer(arguments)
            else _framework_of_device(schema, schema.option("device", arguments))
        )
    for stand_in in (array for array in arrays if isinstance(array, Unsaved)):
        stand_in.refuse()
    for name, type_name in _ARRAY_TYPES.items():
        kind = getattr(sys.modules.get(name), type_name, ())
        if any(isinstance(array, kind) for array in arrays) or (name == "jax" and _has_tracer(arguments)):
            return name
    if any(type(array).__module__.endswith("libpaddle.pir") for array in arrays):  # under to_static
        return "paddle"
    if "numpy" in sys.modules and hasattr(arrays[0], "__array_interface__"):
        return "numpy"
    (parameter, item), found = schema.places_in(arguments)[0], type(arrays[0]).__name__
    parameter.refuse(f"must be an array of torch, JAX, Paddle or NumPy, not {found}.", item)


def bind(operator: Operator, framework: str) -> Bound:
    if framework == "jax" and (jax := sys.modules["jax"]).__version_info__ < _OLDEST_JAX:
        raise UnavailableError(
            f"jax {jax.__version__} is installed, but portable operators need 0.6.2 or later. Upgrade it."
        )
    function: Bound = importlib.import_module(f"{__name__}.{framework}").bind(operator)
    return function


def publish(request: Request, operators: Sequence[Operator]) -> None:
    """Gives the operators their names in the frameworks that look operators up by name."""
    if "torch" in sys.modules:
        from opkiln._portable.bindings.torch import names

        names.publish(request, operators)
    latest.note(request, operators)


def _has_tracer(arguments: Sequence[Any]) -> bool:
    """Tells whether JAX traces a scalar of the call, whose arrays may still be NumPy's."""
    tracer = getattr(sys.modules.get("jax.core"), "Tracer", ())
    return any(isinstance(value, tracer) for value in arguments)


def _framework_of_device(schema: Schema, device: Any) -> str:
    if framework := _DEVICE_PACKAGES.get(type(device).__module__.partition(".")[0]):
        return framework
    if device is None or device == "cpu":
        return "numpy"
    raise OpkilnError(
        f"{schema.name}: argument 'device' is {device!r}, which names no framework. Pass a torch.device, one of "
        'jax.devices(), a place of Paddle, or "cpu" for NumPy.'
    )
