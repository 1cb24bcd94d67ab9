"""Compares results, and says which call has failed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opkiln._portable.schema import Schema
from opkiln.testing._calls import Call

_MANTISSA_BITS = {
    "float64": 52, "complex128": 52, "float32": 23, "complex64": 23, "float16": 10, "bfloat16": 7,
    "float8_e4m3fn": 3, "float8_e5m2": 2,
}  # fmt: skip
_MOST_SHOWN = 12


class Failure(Exception):
    def __init__(self, call: Call, problem: str) -> None:
        super().__init__(problem)
        self.call = call

    def text(self, schema: Schema) -> str:
        lines = [f"  {p.name} = {_shown(self.call.arguments[p.position])}" for p in schema.inputs]
        advice = "The error's `arguments` has these." + " If they are not valid, say so with valid=." * (
            not self.call.is_example
        )
        return "\n".join([f"{schema.name}: {self}", "The smallest call that fails has", *lines, advice])


class Comparer:
    def __init__(self, schema: Schema, tolerance: float | None) -> None:
        self._names, self._tolerance = [parameter.name for parameter in schema.public], tolerance

    def require_same(self, call: Call, found: Any, expected: Any, source: str, when: str = "") -> None:
        """Both are as the operator returns them. `source` names what has given `expected`."""
        ours, theirs = (self._flat(results) for results in (found, expected))
        if len(ours) != len(theirs):
            raise Failure(call, f"it returns {len(ours)} array(s){when}, and {source} {len(theirs)}.")
        for (name, one), (_, other) in zip(ours, theirs, strict=True):
            if one.shape != other.shape:
                raise Failure(
                    call, f"{name!r} has the shape {one.shape}{when}, and {other.shape} by {source}."
                )
            if len(wrong := np.argwhere(~self._are_close(one, other, call))):
                index = tuple(wrong[0].tolist())
                raise Failure(
                    call,
                    f"{name}{list(index)} is {one[index]!s}{when}, but {source} gives {other[index]!s} "
                    f"({len(wrong)} of {one.size} differ).",
                )

    def _are_close(self, one: Any, other: Any, call: Call) -> Any:
        if one.dtype.name not in _MANTISSA_BITS:
            return np.asarray(one == other)
        # Sums in another order differ in more than their last bits, and by a share of the largest term.
        bits = min(_MANTISSA_BITS.get(array.dtype.name, 52) for array in (one, *call.arrays))
        tolerance = 2 ** (-0.6 * bits) if self._tolerance is None else self._tolerance
        one, other = one.astype(complex), other.astype(complex)
        largest = np.abs(other[np.isfinite(other)]).max(initial=0)
        inputs = [np.abs(x.astype(complex)) for x in call.arrays if x.dtype.name in _MANTISSA_BITS]
        # What is left when terms cancel.
        terms = max(
            (x[np.isfinite(x)].max(initial=0) * (x.size / max(one.size, 1)) ** 0.5 for x in inputs), default=0
        )
        noise = min(terms * 2.0 ** (1 - bits), terms * 1e-4) * (one.size < call.size)
        return np.asarray(np.isclose(one, other, tolerance, max(tolerance * largest, noise), equal_nan=True))

    def _flat(self, results: Any) -> list[tuple[str, Any]]:
        several = results if len(self._names) > 1 and isinstance(results, tuple | list) else [results]
        flat = []
        for name, value in zip([*self._names, *["result"] * len(several)], several, strict=False):
            items = enumerate(value) if isinstance(value, tuple | list) else [(None, value)]
            flat += [
                (name if at is None else f"{name}[{at}]", np.asarray(x)) for at, x in items if x is not None
            ]
        return flat


def _shown(value: Any) -> str:
    if isinstance(value, list) and any(isinstance(item, np.ndarray) for item in value):
        items: Sequence[str] = [*map(_shown, value[:3]), *["..."] * (len(value) > 3)]
        return f"[{', '.join(items)}]"
    if not isinstance(value, np.ndarray):
        return repr(value)
    numbers = f" {np.array2string(value, precision=4, separator=', ')}" * (0 < value.size <= _MOST_SHOWN)
    return " ".join(f"{value.dtype.name}{list(value.shape)}{numbers}".split())
