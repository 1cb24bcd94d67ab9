"""Applies a shape rule in Python, where sizes may be symbolic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from opkiln._base.errors import OpkilnError
from opkiln._portable import abi
from opkiln._portable.batches import Shape, broadcast_shapes
from opkiln._portable.kernels import Place, name_of
from opkiln._portable.notation import RuleError, Size, items_in, names_in
from opkiln._portable.parameters import Parameter
from opkiln._portable.schema import Schema

Arithmetic = Mapping[str, Callable[..., Any]]
"""Each operation of a rule, "holds", which decides a comparison of sizes, and "is_one" for broadcasting."""

PLAIN: Arithmetic = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv, "min": min, "max": max,
    "holds": bool, "is_one": lambda size: size == 1,
}  # fmt: skip


class ShapeRule:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.function: Callable[..., Any] | None = None
        """From `ext.shape`. It decides the outputs in place of the notation."""
        shaped = [parameter for parameter in schema.inputs if parameter.sizes is not None]
        self.lists = [parameter for parameter in schema.arrays if parameter.is_list]
        self.singles = sorted((p for p in shaped if p not in self.lists), key=lambda p: p.is_optional)
        """The inputs that have one shape. A list of numbers is among them, with its length."""
        self.integers = {
            p.name: p for p in schema.scalars if p.kind is int and not p.is_list and not p.is_optional
        }
        self.sizing = {name for parameter in schema.parameters for name in _names_of(parameter)}
        """The names that some size is made of."""
        self._certain = {
            *self.integers,
            *(n for p in self.singles if not p.is_optional for n in _given_by(p)),
        }
        self._check_names()
        in_lists = {name for parameter in self.lists for name in _given_by(parameter)}
        for parameter in shaped:
            known = self._certain | (in_lists if parameter in self.lists else set(_given_by(parameter)))
            _require_known(parameter, known, "Make it a size of an input, or an integer argument.")

    def require_complete(self) -> None:
        """Raises RuleError if an output's shape has a name that nothing gives."""
        for parameter in () if self.function else self.schema.outputs:
            advice = "Correct it, or leave the brackets out and give the shape with @ext.shape."
            _require_known(parameter, self._certain, advice)

    def obstacle_to_splitting(self) -> str | None:
        """Returns why a call cannot be split along its `*`, nor several be joined there, or None if it can."""
        schema = self.schema
        if not schema.has_star:
            return "its rule has no *"
        for parameter in (*schema.changed, *schema.results):
            if parameter.star is None or parameter.bounded_axis is not None:
                return (
                    f"{parameter.text} has {'no *' if parameter.star is None else 'one count for all of it'}"
                )
        return "it has a shape function" if self.function else None

    def outputs(
        self, arguments: Sequence[Any], shapes: Sequence[Shape], arithmetic: Arithmetic = PLAIN
    ) -> list[Shape]:
        """Checks the shapes of a call's input arrays, and returns those of its outputs."""
        schema = self.schema
        places = schema.places_in(arguments)
        shapes = broadcast_shapes(places, shapes, arithmetic) if schema.broadcasts else shapes
        inputs = schema.with_arrays(arguments, shapes)[: len(schema.inputs)]
        for (parameter, item), shape in zip(places, shapes, strict=True):
            if parameter.is_strided and len(shape) > abi.MOST_STRIDED_AXES:
                problem = (
                    f"has {len(shape)} dimensions, but a strided array may have {abi.MOST_STRIDED_AXES}."
                )
                parameter.refuse(f"{problem} Merge some.", item)
        sizes = Sizes(schema, inputs, arithmetic)
        sizes.known.update((name, (inputs[p.position], None)) for name, p in self.integers.items())
        sizes.match(self.singles, None)
        self._match_items(inputs, sizes)
        found = self._given(inputs) if self.function else list(map(sizes.shape, schema.outputs))
        for parameter, shape in zip(schema.outputs, found, strict=True):
            if not all(arithmetic["holds"](n >= 0) and (not isinstance(n, int) or n < 2**63) for n in shape):
                origins = "" if self.function else sizes.origins(parameter)
                parameter.refuse(f"cannot have the shape {shape}{origins}.")
            if parameter.bounded_axis is not None and not -len(shape) <= parameter.bounded_axis < len(shape):
                parameter.refuse(f"is {parameter.text}, but @ext.shape gave it the shape {shape}.")
        return found

    def _match_items(self, inputs: Sequence[Any], sizes: Sizes) -> None:
        if not self.lists:
            return
        first, shared = self.lists[0], sizes.known
        length = len(inputs[first.position])
        for parameter in self.lists:
            if (other := len(inputs[parameter.position])) != length:
                parameter.refuse(
                    f"has {other} item(s), but {first.name!r} has {length}. Make them equally long."
                )
        for item in range(length):
            sizes.known = dict(shared)
            sizes.match([parameter for parameter in self.lists if parameter.sizes is not None], item)
        sizes.known = shared

    def _given(self, inputs: Sequence[Any]) -> list[Shape]:
        assert self.function
        shapes, count = self.function(*inputs), len(self.schema.outputs)
        if not (
            isinstance(shapes, tuple | list)
            and len(shapes) == count
            and all(isinstance(shape, tuple | list) and all(map(_is_size, shape)) for shape in shapes)
        ):
            raise OpkilnError(
                f"{self.schema.name}: its @ext.shape function returned {shapes!r}. "
                f"Return a tuple of {count} shape(s) of integers, such as {((2, 3),) * count}."
            )
        return [tuple(int(size) if hasattr(size, "dtype") else size for size in shape) for shape in shapes]

    def _check_names(self) -> None:
        by_name = {parameter.name: parameter for parameter in self.schema.parameters}
        for parameter in by_name.values():
            for name in _names_of(parameter):
                if name in by_name and name not in self.integers:
                    what = "may be None" if by_name[name].is_optional else "is no integer"
                    raise RuleError(f"{name!r} {what}, so it cannot be a size. Rename one.", parameter.column)
            for name, index in (item for size in parameter.sizes or () for item in items_in(size)):
                listed = by_name.get(name)
                if listed not in self.schema.scalars or not listed.is_list or listed.kind is not int:
                    raise RuleError(
                        f"{name}[{index}] needs {name!r} to be a List<int64_t>.", parameter.column
                    )
                if listed.is_optional:
                    raise RuleError(f"{name!r} may be None, so it cannot give a size.", parameter.column)
                if listed.sizes and isinstance(listed.sizes[0], int) and index >= listed.sizes[0]:
                    raise RuleError(f"{listed.text} has no item {index}. The first is 0.", parameter.column)


class Sizes:
    """What the names of a rule stand for in one call."""

    def __init__(self, schema: Schema, inputs: Sequence[Any], arithmetic: Arithmetic) -> None:
        self._schema, self._inputs, self._arithmetic = schema, inputs, arithmetic
        self.known: dict[str, tuple[Any, Place | None]] = {}
        """Each name's value, and the array that gave it."""

    def learn(self, parameters: Sequence[Parameter], item: int | None) -> list[tuple[Parameter, Shape]]:
        """Learns the names that the parameters give. Returns the shape of each that is not None."""
        given = [
            (p, self._shape_in_call(p, item)) for p in parameters if self._inputs[p.position] is not None
        ]
        for parameter, shape in given:
            sizes = parameter.sizes or ()
            if len(shape) != len(sizes) and not (... in sizes and len(shape) >= len(sizes) - 1):
                wanted = f"at least {len(sizes) - 1}" if ... in sizes else len(sizes)
                _refuse(parameter, item, shape, f"needs {wanted} dimension(s)")
            start = 0
            for size in sizes:
                end = start + 1 + (len(shape) - len(sizes) if size is ... else 0)
                if size is ...:
                    self.known.setdefault(parameter.rest, (shape[start:end], (parameter, item)))
                elif isinstance(size, str):
                    self.known.setdefault(size, (shape[start], (parameter, item)))
                start = end
        return given

    def match(self, parameters: Sequence[Parameter], item: int | None) -> None:
        """Learns the names that the parameters give, and checks their shapes."""
        holds = self._arithmetic["holds"]
        for parameter, shape in self.learn(parameters, item):
            due = self.shape(parameter)
            if len(shape) != len(due) or not all(
                a is b or holds(a == b) for a, b in zip(shape, due, strict=True)
            ):
                need = f"must have {due[0]}" if parameter.role == abi.SCALAR else f"must be {due}"
                _refuse(parameter, item, shape, need + self.origins(parameter))

    def shape(self, parameter: Parameter) -> Shape:
        if parameter.sizes is None:
            parameter.refuse(
                f"has no shape in the rule. Give it one there, or with @ext.shape({parameter.operator!r})."
            )
        shape: list[Any] = []
        try:
            for size in parameter.sizes:
                shape += self.known[parameter.rest][0] if size is ... else [self._value(size)]
        except ZeroDivisionError:
            parameter.refuse(f"is {parameter.text}, which divides by 0{self.origins(parameter)}.")
        return tuple(shape)

    def origins(self, parameter: Parameter) -> str:
        origins = {}
        for name in _names_of(parameter):
            value, place = self.known[name]
            origins[name] = f"{name} = {value}" + (f" in {name_of(place)}" if place else "")
        for name, _ in (item for size in parameter.sizes or () for item in items_in(size)):
            origins[name] = f"{name} = {tuple(self._list(name)[1])}"
        return f", where {' and '.join(origins.values())}" if origins else ""

    def _shape_in_call(self, parameter: Parameter, item: int | None) -> Shape:
        value = self._inputs[parameter.position]
        return (
            (len(value),) if parameter.role == abi.SCALAR else tuple(value if item is None else value[item])
        )

    def _list(self, name: Size) -> tuple[Parameter, Sequence[Any]]:
        parameter = next(parameter for parameter in self._schema.scalars if parameter.name == name)
        return parameter, self._inputs[parameter.position]

    def _value(self, size: Size) -> Any:
        if not isinstance(size, tuple):
            return self.known[size][0] if isinstance(size, str) else size
        operation, left, right = size
        if operation != "item":
            return self._arithmetic[operation](self._value(left), self._value(right))
        (parameter, numbers), index = self._list(left), self._value(right)
        if index >= len(numbers):
            parameter.refuse(f"has {len(numbers)} item(s), but the rule reads {left}[{index}].")
        return numbers[index]


def _refuse(parameter: Parameter, item: int | None, shape: Shape, need: str) -> NoReturn:
    has = f"{shape[0]} item(s)" if parameter.role == abi.SCALAR else f"the shape {shape}"
    parameter.refuse(f"has {has}, but {parameter.text.partition('=')[0].strip()} {need}.", item)


def _names_of(parameter: Parameter) -> Iterator[str]:
    for size in parameter.sizes or ():
        yield from [parameter.rest] if size is ... else names_in(size)


def _given_by(parameter: Parameter) -> list[str]:
    """Returns the names that stand alone in a shape, and so can be read from it."""
    return [
        parameter.rest if size is ... else size
        for size in parameter.sizes or ()
        if size is ... or isinstance(size, str)
    ]


def _require_known(parameter: Parameter, known: set[str], advice: str) -> None:
    for name in _names_of(parameter):
        if name not in known:
            raise RuleError(
                f"no input gives the {name!r} of {parameter.text} in every call, as an optional input or a list does "
                f"not. {advice}",
                parameter.column,
            )


def _is_size(size: object) -> bool:
    """Tells whether a value is an integer, or a framework's symbol for one."""
    return hasattr(size, "__floordiv__") and not isinstance(size, bool) and not hasattr(size, "hex")
