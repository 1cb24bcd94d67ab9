"""What follows from a `*` in a rule: broadcasting, and which axes `vmap` and sharding may use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from opkiln._base.log import warn_once
from opkiln._portable import abi
from opkiln._portable.kernels import Place, name_of
from opkiln._portable.parameters import Parameter

Shape = tuple[Any, ...]

_gathering: set[str] = set()


def axes_of(parameter: Parameter, ndim: int) -> range:
    """Returns the axes that an array's `*` stands for."""
    if parameter.star is None:
        return range(0)
    return range(parameter.star, parameter.star + ndim - len(parameter.sizes or ()) + 1)


def groups(places: Sequence[Place]) -> list[list[int]]:
    """Returns the indices of the arrays that share a `*`: all of them, or else the items of each index in the lists."""
    starred = {index: item for index, (parameter, item) in enumerate(places) if parameter.star is not None}
    if None in starred.values():
        return [list(starred)]
    by_item: dict[int | None, list[int]] = {}
    for index, item in starred.items():
        by_item.setdefault(item, []).append(index)
    return list(by_item.values())


def broadcast_shapes(
    places: Sequence[Place], shapes: Sequence[Shape], arithmetic: Mapping[str, Callable[..., Any]]
) -> list[Shape]:
    """Returns the shapes that the kernel sees. One that stays as it is, is the same object."""
    found, is_one = list(shapes), arithmetic["is_one"]
    for group in groups(places):
        spans = {index: axes_of(places[index][0], len(shapes[index])) for index in group}
        if any(axes.stop < axes.start for axes in spans.values()):
            continue  # the rule's own check names the array that has too few axes
        batches = {index: shapes[index][axes.start : axes.stop] for index, axes in spans.items()}
        first = batches[group[0]]
        if all(type(size) is int for batch in batches.values() for size in batch) and {*batches.values()} == {
            first
        }:
            continue
        whole: list[Any] = [1] * max(map(len, batches.values()))
        sources = [group[0]] * len(whole)
        for index, batch in batches.items():
            for axis, size in enumerate(batch, len(whole) - len(batch)):
                if is_one(whole[axis]):
                    whole[axis], sources[axis] = size, index
                elif (
                    size is not whole[axis]
                    and not is_one(size)
                    and not arithmetic["holds"](size == whole[axis])
                ):
                    (parameter, item), other = places[index], sources[axis]
                    parameter.refuse(
                        f"has the shape {shapes[index]}, and its * is {batch}, which does not broadcast with the "
                        f"{batches[other]} of {name_of(places[other])}.",
                        item,
                    )
        for index, batch in batches.items():
            if len(batch) < len(whole) or any(
                is_one(a) and not is_one(b) for a, b in zip(batch, whole, strict=True)
            ):
                (parameter, item), shape, axes = places[index], shapes[index], spans[index]
                found[index] = (*shape[: axes.start], *whole, *shape[axes.stop :])
                if parameter.role == abi.IN_OUT:
                    parameter.refuse(
                        f"has the shape {shape}, but is changed in place, so it cannot be broadcast to {found[index]}.",
                        item,
                    )
    return found


def aligned(parameter: Parameter, shape: Shape, ndim: int) -> Shape:
    """Returns a shape with ones at the start of its `*`, so that it has `ndim` axes."""
    start = parameter.star or 0
    return (*shape[:start], *[1] * (ndim - len(shape)), *shape[start:])


def expanded(library: Any, parameter: Parameter, array: Any, target: Shape) -> Any:
    """Broadcasts an array. `library` is its framework's module of array functions."""
    return library.broadcast_to(array.reshape(aligned(parameter, tuple(array.shape), len(target))), target)


def summed_back(parameter: Parameter, gradient: Any, shape: Shape, is_one: Callable[[Any], bool]) -> Any:
    """Returns the gradient of an array of this shape, given that of its broadcast."""
    axes = [axis for axis, size in enumerate(aligned(parameter, shape, gradient.ndim)) if is_one(size)]
    return gradient.sum(tuple(axes)).reshape(shape)


def mapped_in_one_call(
    library: Any, places: Sequence[Place], arrays: Sequence[Any], mapped_axes: Sequence[int | None]
) -> list[Any]:
    """Returns the arrays of a call under `vmap` with the mapped axis first in each `*`. All mapped ones have a `*`."""
    found = list(arrays)
    for group in groups(places):
        ranks = {i: len(axes_of(places[i][0], arrays[i].ndim - (mapped_axes[i] is not None))) for i in group}
        for index in (index for index in group if mapped_axes[index] is not None):
            star, ones = places[index][0].star or 0, max(ranks.values()) - ranks[index]
            array = arrays[index]
            array = array if mapped_axes[index] == star else library.moveaxis(array, mapped_axes[index], star)
            found[index] = array[(*[slice(None)] * (star + 1), *[None] * ones)] if ones else array
    return found


def say_if_gathered(
    parameter: Parameter, ndim: int, sharded_axes: Iterable[int], obstacle: str | None
) -> None:
    """Tells, once for each operator, that a sharded array has to be gathered, and why."""
    free = range(0) if obstacle else axes_of(parameter, ndim)
    if parameter.operator not in _gathering and any(axis not in free for axis in sharded_axes):
        _gathering.add(parameter.operator)
        why = obstacle or f"{parameter.text} is sharded along an axis that is not its *"
        warn_once(
            f"{parameter.operator}: argument {parameter.name!r} is sharded, but {why}. So every device gathers it "
            "and repeats the work. Shard only axes that a * in the rule stands for."
        )
