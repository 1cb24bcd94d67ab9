"""Makes the calls to try: other sizes and dtypes, with numbers like the example's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opkiln._base.errors import DeclarationError, OpkilnError
from opkiln._portable.bindings.numpy import ARRAYS
from opkiln._portable.operators import Operator
from opkiln._portable.schema import Schema
from opkiln._portable.shapes import PLAIN, Sizes

# Each is just past the width of a vector, a warp, a block or a usual grain.
_SIZES = (0, 1, 2, 3, 7, 33, 257, 1031, 8209, 66_001)
_MOST_ELEMENTS = 2**19


class Call(NamedTuple):
    schema: Schema
    arguments: Sequence[Any]
    varied: object = None
    """The size that differs from the example's. Its calls stop growing when they get slow."""
    is_example: bool = False

    @property
    def arrays(self) -> list[Any]:
        return self.schema.arrays_in(self.arguments)

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays)

    def with_arrays(self, arrays: Sequence[Any]) -> Call:
        return self._replace(arguments=self.schema.with_arrays(self.arguments, arrays))

    def kernels_in(self, operator: Operator) -> list[Any]:
        """Returns the operator's kernels that take these dtypes."""
        places, dtypes = self.schema.places_in(self.arguments), [array.dtype.name for array in self.arrays]
        try:
            return operator.schema.kernels.fitting(
                places, dtypes, self.schema.option("out_dtype", self.arguments)
            )
        except OpkilnError:
            return []


def is_real(dtype: Any) -> bool:
    return "float" in dtype.name


class Calls:
    def __init__(
        self, twins: dict[str, Operator], example: Sequence[Any], valid: Callable[..., Any] | None
    ) -> None:
        self._twins, self._valid, self._random = twins, valid, np.random.default_rng(0)
        self._rule = next(iter(twins.values())).shapes
        self._schema = self._rule.schema
        self._example = Call(self._schema, example, is_example=True)
        self._places = self._schema.places_in(example)
        # A call that the rule refuses is the author's mistake, and no finding.
        self._rule.outputs(example, [array.shape for array in self._example.arrays])

    def all(self) -> list[Call]:
        """Returns the calls that the author allows, the smallest first."""
        calls = [self._example]
        for varied, sizes in self._variations():
            call = self._with_sizes(sizes)
            calls += (
                filter(None, map(self._allowed, self._in_each_dtype(call._replace(varied=varied))))
                if call
                else []
            )
        # A maximum that starts from zero is wrong only if all numbers are negative.
        for share in ((0, 0.2), (0.8, 1)):
            call = self._with_sizes({}, share)
            calls += (
                filter(None, map(self._allowed, self._in_each_dtype(call._replace(varied=share))))
                if call
                else []
            )
        return sorted(calls, key=lambda call: call.size)

    def _variations(self) -> Iterator[tuple[object, dict[str, Any]]]:
        names = [name for name in self._rule.integers if name in self._rule.sizing]
        names += [size for p, _ in self._places for size in p.sizes or () if isinstance(size, str)]
        rests = sorted({p.rest for p, _ in self._places if ... in (p.sizes or ())})
        yield None, {}
        for size in (1, 3):
            yield None, {**dict.fromkeys(names, size), **dict.fromkeys(rests, (size,))}
        for name in dict.fromkeys(names):
            yield from ((name, {name: size}) for size in _SIZES)
        for rest in rests:
            yield from ((rest, {rest: shape}) for shape in [(), (2, 3), (3, 1, 2), *((n,) for n in _SIZES)])

    def _with_sizes(self, chosen: dict[str, Any], share: tuple[float, float] = (0, 1)) -> Call | None:
        """Returns a call with new numbers, or None if the rule does not allow these sizes."""
        schema, example = self._schema, self._example
        arguments = list(example.arguments)
        for name, parameter in self._rule.integers.items():
            arguments[parameter.position] = chosen.get(name, arguments[parameter.position])
        try:
            shapes = [
                self._shape(*place, array, arguments, chosen)
                for place, array in zip(self._places, example.arrays, strict=True)
            ]
            outputs = self._rule.outputs(arguments, shapes)
        except OpkilnError:
            return None
        is_large = sum(map(math.prod, (*shapes, *outputs))) > max(_MOST_ELEMENTS, example.size) and chosen
        if is_large or any(size < 0 for shape in shapes for size in shape):
            return None
        return Call(schema, arguments).with_arrays(
            [self._like(*pair, share) for pair in zip(example.arrays, shapes, strict=True)]
        )

    def _shape(
        self, parameter: Any, item: int | None, array: Any, arguments: Sequence[Any], chosen: dict[str, Any]
    ) -> tuple[int, ...]:
        if parameter.sizes is None:
            return tuple(array.shape)
        example = self._example
        shapes = self._schema.with_arrays(example.arguments, [each.shape for each in example.arrays])
        sizes = Sizes(self._schema, shapes, PLAIN)
        sizes.learn([parameter], item)
        sizes.learn(self._rule.singles, None)
        sizes.learn([p for p in self._rule.lists if p.sizes is not None and item is not None], item)
        integers = {name: arguments[p.position] for name, p in self._rule.integers.items()}
        sizes.known.update((name, (value, None)) for name, value in (integers | chosen).items())
        return sizes.shape(parameter)

    def _like(self, example: Any, shape: Sequence[int], share: tuple[float, float]) -> Any:
        """Returns doubles from a share of the range of the example's, and of any other kind the example's own."""
        values = example.ravel() if example.size else np.zeros(1, example.dtype)
        if is_real(example.dtype) and np.isfinite(wide := values.astype(float)).all():
            low, high = sorted(
                (wide.min(), wide.max()) if wide.min() < wide.max() else (wide[0] / 2, wide[0])
            )
            return np.asarray(low + (high - low) * self._random.uniform(*share, shape))
        return np.asarray(values[self._random.integers(len(values), size=shape)])

    def _in_each_dtype(self, call: Call) -> Iterator[Call]:
        kernels = [kernel for twin in self._twins.values() for kernel in twin.schema.kernels.all]
        for dtypes in dict.fromkeys(tuple(k.dtypes[p.position] for p, _ in self._places) for k in kernels):
            if all(map(ARRAYS.can_hold, dtypes)):
                yield call.with_arrays(
                    [x.astype(dtype) for x, dtype in zip(call.arrays, dtypes, strict=True)]
                )

    def _allowed(self, call: Call) -> Call | None:
        count = len(self._schema.inputs)
        verdict = self._valid(*call.arguments[:count]) if self._valid else True
        if verdict is None or (isinstance(verdict, tuple) and len(verdict) != count):
            raise DeclarationError(f"'valid' must return True, False or a tuple of all {count} input(s).")
        if not isinstance(verdict, tuple):
            return call if verdict else None
        corrected = call._replace(arguments=[*verdict, *call.arguments[count:]])
        dtypes = [array.dtype for array in call.arrays]
        return corrected.with_arrays(list(map(np.asarray, corrected.arrays, dtypes)))
