"""Turns a shape rule into the steps that include/opkiln/detail/shapes.h follows without Python."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from ctypes import c_int64
from typing import Any

from opkiln._portable.abi import scalar_bits
from opkiln._portable.notation import Size
from opkiln._portable.parameters import Parameter
from opkiln._portable.shapes import ShapeRule

Step = tuple[str, int, int, int]

_END, _ASK_PYTHON = (".", 0, 0, 0), ("?", 0, 0, 0)
_CODES = {"min": "m", "max": "M"}


def words_of(steps: Sequence[Step]) -> Any:
    return (c_int64 * (4 * len(steps)))(
        *(word for code, *operands in steps for word in (ord(code), *operands))
    )


class Steps:
    def __init__(self, rule: ShapeRule) -> None:
        self._rule = rule
        self._positions = {parameter.name: parameter.position for parameter in rule.schema.scalars}
        self._sources: dict[str, Step] = {name: ("s", p.position, 0, 0) for name, p in rule.integers.items()}
        """Where each name, and the batch, is first given: a scalar, or a slice of an input's shape."""
        for parameter in (*rule.singles, *rule.lists):
            sizes = parameter.sizes or ()
            for axis, size in enumerate(sizes):
                start = axis - len(sizes) - 1 if ... in sizes[:axis] else axis
                if isinstance(size, str):
                    self._sources.setdefault(size, (":", parameter.position, start, start + 1))
                elif size is ...:
                    self._sources.setdefault(
                        parameter.rest, (":", parameter.position, start, axis - len(sizes))
                    )

    def of_call(self) -> list[Step]:
        """Returns the steps that check all but the lists of arrays, and give the outputs their shapes."""
        schema = self._rule.schema
        if self._rule.function or any(parameter.sizes is None for parameter in schema.outputs):
            return [_ASK_PYTHON]
        ranges = [
            ("<", p.position, int(p.bounds[0]) if p.kind is int else -(2**63), scalar_bits(p.bounds[1]))
            for p in schema.scalars
            if p.bounds[1] < math.inf and not p.is_list
        ]
        return [
            *ranges,
            *self._of_shapes(self._rule.singles, "="),
            *self._of_shapes(schema.outputs, ">"),
            _END,
        ]

    def of_item(self) -> list[Step]:
        """Returns the steps that check one item of each list of arrays."""
        return [*self._of_shapes([p for p in self._rule.lists if p.sizes is not None], "="), _END]

    def _of_shapes(self, parameters: Sequence[Parameter], last: str) -> Iterator[Step]:
        for parameter in parameters:
            steps = [
                s
                for size in parameter.sizes or ()
                for s in self._of_size(parameter.rest if size is ... else size)
            ]
            if parameter.is_optional:
                yield "j", parameter.position, len(steps) + 1, 0
            yield from (*steps, (last, parameter.position, 0, 0))

    def _of_size(self, size: Size) -> Iterator[Step]:
        if not isinstance(size, tuple):
            yield self._sources[size] if isinstance(size, str) else ("#", 0, size, 0)
        elif size[0] == "item":
            assert isinstance(size[1], str) and isinstance(size[2], int)
            yield "i", self._positions[size[1]], size[2], 0
        else:
            yield from (
                *self._of_size(size[1]),
                *self._of_size(size[2]),
                (_CODES.get(size[0], size[0]), 0, 0, 0),
            )
