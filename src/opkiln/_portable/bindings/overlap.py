"""Decides exactly whether elements of strided arrays share memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opkiln._base.namedtuple import NamedTuple
from opkiln._portable import abi
from opkiln._portable.kernels import Place, name_of

_Term = tuple[int, int]
"""A step in bytes, and the most times that it may be taken."""


class Layout(NamedTuple):
    """Where an array's elements are. All but the shape is in bytes."""

    address: int
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int


def inputs_to_copy(places: Sequence[Place], layouts: Sequence[Layout]) -> set[int]:
    """Returns the indices of the In arrays that a kernel would change through an InOut.

    Raises if elements of the InOut arrays share memory: one write would replace another.
    """
    is_changed = [parameter.role == abi.IN_OUT for parameter, _ in places]
    starts = sorted((_lowest(layout), index) for index, layout in enumerate(layouts) if 0 not in layout.shape)
    shared: set[int] = set()
    # The end and the index of each array that starts before this one, and may reach it.
    changed: list[tuple[int, int]] = []
    read: list[tuple[int, int]] = []
    for start, index in starts:
        layout, (parameter, item) = layouts[index], places[index]
        changed = [each for each in changed if each[0] > start]
        met = [other for _, other in changed if overlap(layouts[other], layout)]
        if is_changed[index]:
            if overlaps_itself(layout):
                parameter.refuse(
                    "has elements that share memory, but the operator changes it. Pass a copy.", item
                )
            if met:
                first, (parameter, item) = (places[at] for at in sorted((met[0], index)))
                parameter.refuse(
                    f"shares memory with {name_of(first)}, but the operator changes both. Pass a copy.", item
                )
            read = [each for each in read if each[0] > start and each[1] not in shared]
            shared.update(other for _, other in read if overlap(layouts[other], layout))
        elif met:
            shared.add(index)
        (changed if is_changed[index] else read).append(
            (start + _span(_terms(layout)) + layout.itemsize, index)
        )
    return shared


def overlaps_itself(layout: Layout) -> bool:
    """Tells whether two elements of an array that is not empty share a byte."""
    terms, slack = sorted(_terms(layout), reverse=True), layout.itemsize - 1
    while terms:
        # Two indices first differ on this axis, by one or more, and on the later axes in either direction.
        step, most = terms.pop(0)
        span = _span(terms)
        if step - span <= slack and _reaches(
            [(step, most - 1), *terms, *terms], span - step - slack, span - step + slack
        ):
            return True
    return False


def overlap(one: Layout, other: Layout) -> bool:
    """Tells whether two arrays that are not empty share a byte."""
    # One is walked up from its lowest element and the other down from its highest, until they meet.
    distance = _lowest(other) + _span(_terms(other)) - _lowest(one)
    return _reaches(_terms(one) + _terms(other), distance - one.itemsize + 1, distance + other.itemsize - 1)


def _terms(layout: Layout) -> list[_Term]:
    return [(abs(step), n - 1) for n, step in zip(layout.shape, layout.strides, strict=True) if n > 1]


def _span(terms: Sequence[_Term]) -> int:
    return sum(step * most for step, most in terms)


def _lowest(layout: Layout) -> int:
    return layout.address + sum(
        min(0, step * (n - 1)) for n, step in zip(layout.shape, layout.strides, strict=True)
    )


def _reaches(terms: Sequence[_Term], low: int, high: int) -> bool:
    """Tells whether some steps add up to a number from `low` to `high`."""
    steps: dict[int, int] = {}
    for step, most in terms:
        if step and most:
            steps[step] = steps.get(step, 0) + most
    if not steps:
        return low <= 0 <= high
    if high - high % math.gcd(*steps) < low:
        return False
    # With the longest step first, views of one array leave only a few counts to try.
    (step, most), *rest = sorted(steps.items(), reverse=True)
    counts = range(max(0, -((_span(rest) - low) // step)), min(most, high // step) + 1)
    return any(_reaches(rest, low - count * step, high - count * step) for count in counts)
