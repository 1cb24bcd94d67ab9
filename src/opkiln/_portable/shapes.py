"""Applies a shape rule: in Python, where sizes may be symbolic, and as steps for the native entry."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opkiln._base.errors import OpkilnError
from opkiln._portable.abi import scalar_bits
from opkiln._portable.notation import RuleError, Size, names_in
from opkiln._portable.schema import Parameter, Schema

Shape = tuple[Any, ...]
Step = tuple[str, int, int, int]
"""As in include/opkiln/detail/shapes.h."""
Holds = Callable[[Any], bool]
"""Decides a comparison of sizes."""

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_BATCH = "..."


class ShapeRule:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self.function: Callable[..., Any] | None = None
        """From `ext.shape`. It decides the outputs in place of the notation."""
        self._sources: dict[str, Step] = {p.name: ("s", p.position, 0, 0) for p in schema.scalars}
        """Where each name, and the batch, is first given: a scalar, or a slice of an input's shape."""
        for parameter in schema.arrays:
            sizes = parameter.sizes or ()
            for axis, size in enumerate(sizes):
                start = axis - len(sizes) - 1 if ... in sizes[:axis] else axis
                if isinstance(size, str):
                    self._sources.setdefault(size, (":", parameter.position, start, start + 1))
                elif size is ...:
                    self._sources.setdefault(_BATCH, (":", parameter.position, start, axis - len(sizes)))
        self._require_sources(schema.arrays, "Make it a size of an input, or an integer argument.")

    def require_complete(self) -> None:
        """Raises RuleError if an output's shape has a name that nothing gives."""
        if not self.function:
            advice = "Correct it, or leave the brackets out and give the shape with @ext.shape."
            self._require_sources(self._schema.outputs, advice)

    def outputs(self, inputs: Sequence[Any], holds: Holds = bool) -> list[Shape]:
        """Checks the inputs, which have shapes in place of arrays, and returns the outputs' shapes."""
        schema = self._schema
        shaped = [parameter for parameter in schema.arrays if parameter.sizes is not None]
        for parameter in shaped:
            sizes, rank = parameter.sizes or (), len(inputs[parameter.position])
            if rank != len(sizes) and not (... in sizes and rank >= len(sizes) - 1):
                wanted = f"at least {len(sizes) - 1}" if ... in sizes else len(sizes)
                self._refuse(parameter, inputs, f"needs {wanted} dimension(s)")
        known = {
            name: inputs[position] if code == "s" else _slice(inputs[position], start, end, name == _BATCH)
            for name, (code, position, start, end) in self._sources.items()
        }
        for parameter in shaped:
            shape, wanted_shape = inputs[parameter.position], self._shape(parameter, known)
            pairs = zip(shape, wanted_shape, strict=False)
            if len(shape) != len(wanted_shape) or not all(a is b or holds(a == b) for a, b in pairs):
                self._refuse(parameter, inputs, f"must be {wanted_shape}{self._origins(parameter, known)}")
        shapes = self._given(inputs) if self.function else [self._shape(p, known) for p in schema.outputs]
        for parameter, shape in zip(schema.outputs, shapes, strict=True):
            if not all(holds(size >= 0) and (not isinstance(size, int) or size < 2**63) for size in shape):
                origins = "" if self.function else self._origins(parameter, known)
                schema.refuse(parameter, f"cannot have the shape {shape}{origins}.")
        return shapes

    def steps(self) -> list[Step]:
        schema = self._schema
        if self.function or any(parameter.sizes is None for parameter in schema.outputs):
            return [("?", 0, 0, 0)]
        # A step compares bits as integers, so for a float it can bound only the positive side.
        steps = [
            ("<", p.position, int(p.bounds[0]) if p.kind is int else -(2**63), scalar_bits(p.bounds[1]))
            for p in schema.scalars
            if p.kind is not bool and p.bounds[1] < math.inf
        ]
        for parameter in (p for p in (*schema.arrays, *schema.outputs) if p.sizes is not None):
            for size in parameter.sizes or ():
                steps += self._steps_of(_BATCH if size is ... else size)
            steps.append((">" if parameter in schema.outputs else "=", parameter.position, 0, 0))
        return [*steps, (".", 0, 0, 0)]

    def _steps_of(self, size: Size) -> Iterator[Step]:
        if isinstance(size, tuple):
            yield from (*self._steps_of(size[1]), *self._steps_of(size[2]), (size[0], 0, 0, 0))
        else:
            yield self._sources[size] if isinstance(size, str) else ("#", 0, size, 0)

    def _shape(self, parameter: Parameter, known: dict[str, Any]) -> Shape:
        if parameter.sizes is None:
            self._schema.refuse(
                parameter,
                f"has no shape in the rule. Give it one there, or with @ext.shape({self._schema.name!r}).",
            )
        shape: list[Any] = []
        try:
            for size in parameter.sizes:
                shape += known[_BATCH] if size is ... else [_value(size, known)]
        except ZeroDivisionError:
            self._schema.refuse(
                parameter, f"is {parameter.text}, which divides by 0{self._origins(parameter, known)}."
            )
        return tuple(shape)

    def _given(self, inputs: Sequence[Any]) -> list[Shape]:
        assert self.function
        shapes, count = self.function(*inputs), len(self._schema.outputs)
        if not (
            isinstance(shapes, tuple | list)
            and len(shapes) == count
            and all(isinstance(shape, tuple | list) and all(map(_is_size, shape)) for shape in shapes)
        ):
            raise OpkilnError(
                f"{self._schema.name}: its @ext.shape function returned {shapes!r}. "
                f"Return a tuple of {count} shape(s) of integers, such as {((2, 3),) * count}."
            )
        return [tuple(int(size) if hasattr(size, "dtype") else size for size in shape) for shape in shapes]

    def _refuse(self, parameter: Parameter, inputs: Sequence[Any], need: str) -> None:
        self._schema.refuse(
            parameter, f"has the shape {inputs[parameter.position]}, but {parameter.text} {need}."
        )

    def _origins(self, parameter: Parameter, known: dict[str, Any]) -> str:
        origins = {
            f"{name} = {known[name]}" + (f" in {source.name!r}" if source.name != name else ""): None
            for name in _names_of(parameter)
            if (source := self._schema.parameters[self._sources[name][1]])
        }
        return f", where {' and '.join(origins)}" if origins else ""

    def _require_sources(self, parameters: Sequence[Parameter], advice: str) -> None:
        for parameter in parameters:
            for name in _names_of(parameter):
                if name not in self._sources:
                    raise RuleError(
                        f"no input gives the {name!r} of {parameter.text}. {advice}", parameter.column
                    )


def _names_of(parameter: Parameter) -> Iterator[str]:
    for size in parameter.sizes or ():
        yield from [_BATCH] if size is ... else names_in(size)


def _slice(shape: Shape, start: int, end: int, whole: bool) -> Any:
    """Returns a slice of a shape if `whole`, else the size at `start`. A negative bound counts from past the end."""
    start, end = (bound + len(shape) + 1 if bound < 0 else bound for bound in (start, end))
    return shape[start:end] if whole else shape[start]


def _value(size: Size, known: dict[str, Any]) -> Any:
    if isinstance(size, tuple):
        return _ARITHMETIC[size[0]](_value(size[1], known), _value(size[2], known))
    return known[size] if isinstance(size, str) else size


def _is_size(size: object) -> bool:
    """Tells whether a value is an integer, or a framework's symbol for one."""
    return hasattr(size, "__floordiv__") and not isinstance(size, bool) and not hasattr(size, "hex")
