"""Compares the author's formulas with finite differences, along one random direction for each input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opkiln._portable.operators import Operator
from opkiln.testing import _kernels
from opkiln.testing._calls import Call, is_real
from opkiln.testing._compare import Failure
from opkiln.testing._frameworks import Framework, as_function, can_run

# By the bytes of the floats that are differenced. Of several steps, one may miss a kink that another is on.
_STEPS = {4: (3e-3, 1e-2, 1e-3), 8: (1e-6, 1e-7)}
_TOLERANCES = {4: 2e-2, 8: 1e-3}


def check(
    framework: Framework, operator: Operator, twins: dict[str, Operator], calls: Sequence[Call]
) -> None:
    def is_suitable(call: Call) -> bool:
        sizes = [array.itemsize for array in call.arrays if is_real(array.dtype)]
        is_new = call.varied is None and not call.is_example  # an example's round numbers may be at a kink
        return is_new and min(sizes, default=0) >= 4 and can_run(framework, operator, call, "cpu")

    if operator.vjp or operator.jvp:
        for call in filter(is_suitable, calls):
            _Point(framework, operator, twins, call).check()


class _Point:
    def __init__(
        self, framework: Framework, operator: Operator, twins: dict[str, Operator], call: Call
    ) -> None:
        self._framework, self._operator, self._call = framework, operator, call
        self._device, self._random = framework.devices()["cpu"], np.random.default_rng(0)
        self._reals = [index for index, array in enumerate(call.arrays) if is_real(array.dtype)]
        self._constants = self._own(call.arrays)
        wide = call.with_arrays([x.astype(float) if is_real(x.dtype) else x for x in call.arrays])
        choices = ((twin, each) for each in (wide, call) for twin in twins.values() if each.kernels_in(twin))
        self._twin, self._widest = next(choices)
        self._outputs = _real(_kernels.run(self._twin, self._widest))
        self._bytes = min(x.itemsize for x in (*self._outputs, *self._widest.arrays) if is_real(x.dtype))

    def check(self) -> None:
        if not self._outputs or self._bytes < 4:
            return
        arrays, places = self._call.arrays, self._operator.schema.places_in(self._call.arguments)
        point = [arrays[index] for index in self._reals]
        eager = self._framework.all_numpy(self._function(*self._own(point)))
        weights = [self._random.standard_normal(y.shape).astype(y.dtype) for y in eager]
        gradients = self._formula("vjp", self._framework.gradients, point, weights)
        for at, index in enumerate(self._reals):
            direction = self._random.standard_normal(point[at].shape).astype(point[at].dtype)
            along = [direction if other == at else np.zeros_like(x) for other, x in enumerate(point)]
            tangents = self._formula("jvp", self._framework.tangents, point, along)
            name = places[index][0].called(places[index][1])
            if gradients and gradients[at] is not None:
                self._require(f"vjp for {name}", [gradients[at] * direction], index, direction, weights)
            if tangents:
                self._require(
                    f"jvp for {name}", list(map(np.multiply, tangents, weights)), index, direction, weights
                )

    def _formula(self, kind: str, transform: Any, point: Sequence[Any], given: Sequence[Any]) -> Any:
        if not getattr(self._operator, kind):
            return None
        try:
            return self._framework.all_numpy(transform(self._function, self._own(point), self._own(given)))
        except Exception as error:
            raise Failure(self._call, f"its {kind} raises in {self._framework.name}: {error!r}") from error

    def _require(
        self, what: str, terms: Sequence[Any], index: int, direction: Any, weights: Sequence[Any]
    ) -> None:
        found, arrays = sum(float(each.sum()) for each in terms), self._widest.arrays
        scale = sum(float(np.square(each).sum()) for each in terms) ** 0.5
        size = sum(float(np.square(y * w).sum()) for y, w in zip(self._outputs, weights, strict=True)) ** 0.5
        slopes = []
        for step in _STEPS[self._bytes]:
            step *= float(np.abs(arrays[index]).max(initial=0)) or 1  # noqa: PLW2901
            moved = [np.asarray(arrays[index] + by * direction, arrays[index].dtype) for by in (step, -step)]
            ahead, behind = (
                _real(
                    _kernels.run(
                        self._twin, self._widest.with_arrays([*arrays[:index], x, *arrays[index + 1 :]])
                    )
                )
                for x in moved
            )
            if [y.shape for y in ahead] != [y.shape for y in behind]:
                return  # a size depends on the data just here
            slopes.append(
                sum(float(((a - b) * w).sum()) for a, b, w in zip(ahead, behind, weights, strict=True))
                / (2 * step)
            )
            rounding = size * np.finfo(f"f{self._bytes}").eps / step + size * 1e-6
            if (
                abs(slopes[-1] - found)
                <= _TOLERANCES[self._bytes] * max(scale, abs(slopes[-1])) + 4 * rounding
            ):
                return
        raise Failure(
            self._call,
            f"its {what} is wrong in {self._framework.name}: along a random direction it gives the slope "
            f"{found:.6g}, and finite differences give {slopes[0]:.6g}.",
        )

    def _own(self, arrays: Sequence[Any]) -> list[Any]:
        return [self._framework.array(np.asarray(array), self._device) for array in arrays]

    def _function(self, *reals: Any) -> list[Any]:
        given = dict(zip(self._reals, reals, strict=True))
        function = as_function(self._operator, self._call, self._framework, self._device, False)
        return _real(function(*(given.get(index, array) for index, array in enumerate(self._constants))))


def _real(results: Any) -> list[Any]:
    return [
        y for y in (results if isinstance(results, tuple) else [results]) if "float" in str(y.dtype).lower()
    ]
