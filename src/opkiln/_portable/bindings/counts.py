"""Cuts an output with a `<=` to the length that its kernel has used."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opkiln._portable.schema import Schema


def trimmed(schema: Schema, results: Sequence[Any], copy: Callable[[Any], Any]) -> list[Any]:
    """Turns a padded call's results into a plain call's. `copy` lets go of the room that was not used."""
    found = []
    for parameter, index, is_counted in schema.result_indices(True):
        array = results[index]
        if is_counted:
            axis, count = (parameter.bounded_axis or 0) % len(array.shape), int(results[index + 1])
            if not 0 <= count <= array.shape[axis]:
                parameter.refuse(f"has room for {array.shape[axis]}, but the kernel's count is {count}.")
            array = (
                array if count == array.shape[axis] else copy(array[(*[slice(None)] * axis, slice(count))])
            )
        found.append(array)
    return found
