"""Calls an operator's `ext.vjp` and `ext.jvp` functions, for any framework, and checks what they return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from opkiln._base.errors import OpkilnError
from opkiln._base.namedtuple import NamedTuple
from opkiln._portable import abi, batches
from opkiln._portable.operators import Operator
from opkiln._portable.parameters import Parameter
from opkiln._portable.schema import Schema
from opkiln._portable.shapes import Arithmetic
from opkiln._portable.stand_ins import Probe, Unsaved


class Library(NamedTuple):
    """One framework's array functions."""

    module: Any
    zeros: Callable[[Sequence[Any], Any, Any], Any]
    """Takes a shape, a dtype, and an array to be beside."""
    arithmetic: Arithmetic


def refuse_gradient(schema: Schema) -> NoReturn:
    if schema.changed:
        schema.changed[0].refuse("is changed in place, so there is no gradient. Detach the arguments.")
    raise OpkilnError(
        f"{schema.name} has no gradient. Give it one with @ext.vjp({schema.name!r}), or detach its arguments."
    )


def refuse_tangent(schema: Schema) -> NoReturn:
    remedy = f"Give it one with @ext.jvp({schema.name!r}), or use reverse mode"
    remedy = "Detach its arguments" if schema.changed else remedy
    raise OpkilnError(f"{schema.name} has no forward-mode derivative. {remedy}.")


def refuse_saved_tangent(parameter: Parameter) -> NoReturn:
    parameter.refuse(
        "is a Saved<T>, and a higher derivative passes through it. Return its tangent from @ext.jvp too."
    )


def owners(schema: Schema, arguments: Sequence[Any], padded: bool) -> list[Parameter | None]:
    """Returns the parameter of each input array of a call and of each result, or None for a count."""
    inputs = [parameter for parameter, _ in schema.places_in(arguments)]
    return [
        *inputs,
        *(each for p, _, more in schema.result_indices(padded) for each in (p, None)[: 1 + more]),
    ]


def are_kept(operator: Operator, parameters: Sequence[Parameter | None]) -> list[bool]:
    """Tells for each of `owners` whether the backward pass needs its array."""
    saves = operator.saves if operator.vjp else ()
    return [saves is None or parameter is None or parameter.name in saves for parameter in parameters]


def keeps_saved_output(operator: Operator) -> bool:
    return any(are_kept(operator, operator.schema.saved))


def gradients(
    operator: Operator,
    library: Library,
    arguments: Sequence[Any],
    results: Sequence[Any],
    grads: Sequence[Any],
    padded: bool,
) -> list[Any]:
    """Returns a gradient or None for each input array, given one or None for each result.

    An array that was not kept is an `Unsaved`.
    """
    schema, vjp = operator.schema, operator.vjp
    if not vjp:
        refuse_gradient(schema)
    arrays = schema.arrays_in(arguments)
    if all(grad is None for grad in grads):
        return [None] * len(arrays)
    seen = _broadcast(schema, library, arguments, arrays) if schema.broadcasts else arrays
    inputs = (arguments if seen is arrays else schema.with_arrays(arguments, seen))[: len(schema.inputs)]
    grads, results = _for_each_output(operator, library, inputs, results, grads, padded)
    flat = checked_gradients(schema, vjp(tuple(grads), tuple(results), *inputs), inputs)
    for index, (parameter, _) in enumerate(() if seen is arrays else schema.places_in(arguments)):
        if flat[index] is not None and seen[index] is not arrays[index]:
            shape = tuple(arrays[index].shape)
            flat[index] = batches.summed_back(parameter, flat[index], shape, library.arithmetic["is_one"])
    return flat


def checked_gradients(schema: Schema, found: Any, inputs: Sequence[Any]) -> list[Any]:
    """Returns a gradient or None for each input array, given what a vjp has returned. Raises if that is wrong."""
    if not isinstance(found, (tuple, list)) or len(found) != len(schema.arrays):
        raise OpkilnError(
            f"{schema.name}: its @ext.vjp function returned {_described(found)}. Return a tuple with a gradient, "
            f"or None, for each of {', '.join(parameter.name for parameter in schema.arrays)}."
        )
    flat = list(found) if len(schema.certain) == len(found) else _flattened(schema, inputs, found)
    for index, array in enumerate(schema.arrays_in(inputs)):
        if flat[index] is not None and (shape := tuple(getattr(flat[index], "shape", ()))) != tuple(
            array.shape
        ):
            parameter, item = schema.places_in(inputs)[index]
            parameter.refuse(
                f"has the shape {tuple(array.shape)}, but @ext.vjp gave it a gradient of {shape}.", item
            )
    return flat


def _for_each_output(
    operator: Operator,
    library: Library,
    inputs: Sequence[Any],
    results: Sequence[Any],
    grads: Sequence[Any],
    padded: bool,
) -> tuple[list[Any], list[Any]]:
    """Returns the vjp's `grads` and `outputs`."""
    indices = operator.schema.result_indices(padded)
    beside, outputs = (
        next(grad for grad in grads if grad is not None),
        [results[index] for _, index, _ in indices],
    )
    given = []
    for parameter, index, is_counted in indices:
        output, grad = results[index], grads[index]
        if grad is None and parameter.role == abi.SAVED:  # it may be large, and few formulas read this
            grad = library.module.broadcast_to(library.zeros((), output.dtype, beside), output.shape)
        elif grad is None:
            grad = library.zeros(output.shape, output.dtype, beside)
        elif is_counted:
            grad = _zero_past_count(library, parameter, grad, results[index + 1])
        given.append(grad)
    for at, (parameter, index, _) in enumerate(indices):
        if parameter.role == abi.SAVED and grads[index] is not None:
            _require_reader(
                parameter, operator.vjp, (*given[:at], Probe(), *given[at + 1 :]), tuple(outputs), inputs
            )
    return given, outputs


def tangents(
    operator: Operator,
    library: Library,
    arguments: Sequence[Any],
    results: Sequence[Any],
    given: Sequence[Any],
    padded: bool,
) -> list[Any]:
    """Returns a tangent or None for each result, given one or None for each input array."""
    schema = operator.schema
    if not operator.jvp:
        refuse_tangent(schema)
    arrays = schema.arrays_in(arguments)
    filled = [
        library.zeros(x.shape, x.dtype, x) if t is None else t for x, t in zip(arrays, given, strict=True)
    ]
    inputs, directions = (
        schema.with_arrays(arguments, _broadcast(schema, library, arguments, each))
        for each in (arrays, filled)
    )
    indices = schema.result_indices(padded)
    found = operator.jvp(
        tuple(directions[parameter.position] for parameter in schema.arrays),
        tuple(results[index] for _, index, _ in indices),
        *inputs[: len(schema.inputs)],
    )
    if isinstance(found, (tuple, list)) and len(found) == len(indices) - len(schema.saved):
        indices = [each for each in indices if each[0].role != abi.SAVED]
    if not isinstance(found, (tuple, list)) or len(found) != len(indices):
        raise OpkilnError(
            f"{schema.name}: its @ext.jvp function returned {_described(found)}. Return a tuple with a tangent, "
            f"or None, for each of {', '.join(parameter.name for parameter in schema.results)}."
        )
    flat: list[Any] = [None] * len(results)
    for (parameter, index, is_counted), tangent in zip(indices, found, strict=True):
        shape, wanted = tuple(getattr(tangent, "shape", ())), tuple(results[index].shape)
        if tangent is not None and (shape != wanted or not hasattr(tangent, "dtype")):
            parameter.refuse(f"has the shape {wanted}, but @ext.jvp gave it a tangent of {shape}.")
        flat[index] = tangent
        if tangent is not None and is_counted:
            flat[index] = _zero_past_count(library, parameter, tangent, results[index + 1])
    return flat


def lacking_tangent(
    schema: Schema, results: Sequence[Any], found: Sequence[Any], padded: bool
) -> Parameter | None:
    """Returns a Saved<T> of floats to which `tangents` has given none."""
    saved = [
        (parameter, index)
        for parameter, index, _ in schema.result_indices(padded)
        if parameter.role == abi.SAVED
    ]
    floating = [
        (p, index)
        for p, index in saved
        if any(word in str(results[index].dtype) for word in ("float", "complex"))
    ]
    return next((parameter for parameter, index in floating if found[index] is None), None)


def _broadcast(schema: Schema, library: Library, arguments: Sequence[Any], arrays: list[Any]) -> list[Any]:
    """Returns the arrays as the kernel saw them: the same list, if it saw them as they are."""
    if not schema.broadcasts:
        return arrays
    places, shapes = schema.places_in(arguments), [tuple(array.shape) for array in arrays]
    found = arrays
    for index, target in enumerate(batches.broadcast_shapes(places, shapes, library.arithmetic)):
        if target is not shapes[index]:
            found, parameter, array = list(found), places[index][0], arrays[index]
            found[index] = (
                Unsaved(parameter, target, array.dtype)
                if isinstance(array, Unsaved)
                else batches.expanded(library.module, parameter, array, target)
            )
    return found


def _zero_past_count(library: Library, parameter: Parameter, array: Any, count: Any) -> Any:
    """The padding of an output with a `<=` depends on no input."""
    module = library.module
    place = module.cumsum(module.ones_like(array, dtype=count.dtype), parameter.bounded_axis)
    return module.where(place <= count, array, module.zeros_like(array))


def _require_reader(parameter: Parameter, vjp: Any, grads: Any, outputs: Any, inputs: Sequence[Any]) -> None:
    """Raises if a vjp ignores the gradient of a Saved<T>, as one that was written for first derivatives may."""
    try:
        vjp(grads, outputs, *inputs)
    except Exception:  # it has tried to compute with the probe
        return
    parameter.refuse(
        "is a Saved<T>, and a higher derivative passes through it. Use its item of `grads` in @ext.vjp too. "
        "If you want only a first one, detach the arguments of the compiled function."
    )


def _flattened(schema: Schema, inputs: Sequence[Any], found: Sequence[Any]) -> list[Any]:
    """Returns a gradient or None for each input array, given one for each array argument."""
    flat: list[Any] = []
    for parameter, gradient in zip(schema.arrays, found, strict=True):
        value = inputs[parameter.position]
        if not parameter.is_list:
            flat += [gradient] * (value is not None)
        elif gradient is None or (isinstance(gradient, (tuple, list)) and len(gradient) == len(value)):
            flat += gradient or [None] * len(value)
        else:
            parameter.refuse(
                f"has {len(value)} item(s), but @ext.vjp gave it {_described(gradient)} as gradients."
            )
    return flat


def _described(value: object) -> str:
    return f"{len(value)} value(s)" if isinstance(value, (tuple, list)) else f"a {type(value).__name__}"
