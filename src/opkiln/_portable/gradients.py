"""Calls an operator's `ext.vjp` function, for any framework, and checks what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from opkiln._base.errors import OpkilnError
from opkiln._portable import abi
from opkiln._portable.parameters import Parameter
from opkiln._portable.schema import Schema


def refuse_gradient(schema: Schema) -> NoReturn:
    if schema.changed:
        schema.changed[0].refuse("is changed in place, so there is no gradient. Detach the arguments.")
    raise OpkilnError(
        f"{schema.name} has no gradient. Give it one with @ext.vjp({schema.name!r}), or detach its arguments."
    )


def gradients(
    schema: Schema,
    vjp: Callable[..., Any] | None,
    library: Any,
    arguments: Sequence[Any],
    results: Sequence[Any],
    grads: Sequence[Any],
    padded: bool,
) -> list[Any]:
    """Returns a gradient or None for each input array, given one or None for each result.

    `library` is the framework's module of array functions.
    """
    if not vjp:
        refuse_gradient(schema)
    outputs, given = [], []
    for parameter, index, is_counted in schema.result_indices(padded):
        output, grad = results[index], grads[index]
        outputs.append(output)
        if parameter.role == abi.SAVED:
            if grad is not None:
                parameter.refuse(
                    "is a Saved<T>, which has no derivative, but a higher derivative needs one. Make it an Out<T>."
                )
        elif grad is None:
            given.append(library.zeros_like(output))
        elif is_counted:  # the padding depends on no input
            count = results[index + 1]
            place = library.cumsum(library.ones_like(grad, dtype=count.dtype), parameter.bounded_axis)
            given.append(library.where(place <= count, grad, library.zeros_like(grad)))
        else:
            given.append(grad)
    found = vjp(tuple(given), tuple(outputs), *arguments[: len(schema.inputs)])
    if not isinstance(found, tuple | list) or len(found) != len(schema.arrays):
        raise OpkilnError(
            f"{schema.name}: its @ext.vjp function returned {_described(found)}. Return a tuple with a gradient, "
            f"or None, for each of {', '.join(parameter.name for parameter in schema.arrays)}."
        )
    pairs = zip(schema.arrays, found, strict=True)
    return [each for p, gradient in pairs for each in _checked(p, arguments[p.position], gradient)]


def _checked(parameter: Parameter, value: Any, gradient: Any) -> Sequence[Any]:
    """Returns a gradient or None for each array of one argument."""
    if not parameter.is_list:
        arrays, found = ([], []) if value is None else ([value], [gradient])
    else:
        arrays, found = value, [None] * len(value) if gradient is None else gradient
        if not isinstance(found, tuple | list) or len(found) != len(arrays):
            parameter.refuse(
                f"has {len(arrays)} item(s), but @ext.vjp gave it {_described(found)} as gradients."
            )
    for item, (array, each) in enumerate(zip(arrays, found, strict=True)):
        shape, wanted = tuple(getattr(each, "shape", ())), tuple(array.shape)
        if each is not None and shape != wanted:
            problem = f"has the shape {wanted}, but @ext.vjp gave it a gradient of {shape}."
            parameter.refuse(problem, item if parameter.is_list else None)
    return found


def _described(value: object) -> str:
    return f"{len(value)} value(s)" if isinstance(value, tuple | list) else f"a {type(value).__name__}"
