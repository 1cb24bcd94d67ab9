"""Runs the kernels on NumPy arrays that lie between guards, in a process that may crash."""

from __future__ import annotations

import faulthandler
import math
import os
import pickle
import signal
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import IO, Any, NoReturn

import numpy as np

from opkiln._base.errors import BuildError, OpkilnError, UnavailableError
from opkiln._base.settings import read_settings
from opkiln._load import registry
from opkiln._portable import abi, bindings
from opkiln._portable.bindings import direct
from opkiln._portable.bindings.numpy import NumpyArrays
from opkiln._portable.operators import Operator
from opkiln._portable.schema import Schema
from opkiln.testing._calls import Call
from opkiln.testing._compare import Comparer, Failure

_GUARD_BYTES = 8192
_SLOW_SECONDS, _HANG_SECONDS = 0.1, 120
# As numbers, these and the next lower ones are NaN or large and negative, and large and positive.
_FILLS = (0xFF, 0x5A)


class _Refused(Exception):
    """The kernel's own OPKILN_CHECK says that a call is not valid."""


def twins_of(operator: Operator) -> dict[str, Operator]:
    """Returns the operator as built for debugging: once with its CPU kernels, and once with its emulated ones."""
    name, settings, built = operator.schema.name, read_settings(), operator
    for emulate in (True, False):
        try:
            loaded, _ = registry.load(operator.request, settings._replace(debug=True, emulate=emulate))
        except (BuildError, UnavailableError) as error:
            lost = "CUDA kernels cannot be emulated" if emulate else "indices are not checked"
            warnings.warn(f"{name}'s {lost}: {error}", stacklevel=3)
        else:
            built = loaded.operator(name)._operator
            break
    twins = {}
    for label, is_emulated in (("CPU kernel", False), ("emulated CUDA kernel", True)):
        found = [
            r
            for r in built.schema.registrations
            if (r.kernels[0].device, r.kernels[0].is_emulated) == ("cpu", is_emulated)
        ]
        if found:
            twins[label] = Operator(Schema(built.schema.rule, found), built.library, bindings)
            twins[label].shapes.function = operator.shapes.function
    if not twins:
        raise UnavailableError(
            f"{name} has no kernel that runs on the CPU, as it is or emulated, so it cannot be checked."
        )
    return twins


def results_of(
    twins: dict[str, Operator], calls: Sequence[Call], comparer: Comparer
) -> Iterator[tuple[Call, Any]]:
    """Yields each call that was made, with its results. Raises Failure."""
    reader, writer = os.pipe()
    with warnings.catch_warnings():  # of threads, which the child does not need
        warnings.simplefilter("ignore")
        child = os.fork()
    if not child:
        _run_all(twins, calls, comparer, open(writer, "wb"))  # noqa: SIM115
    os.close(writer)
    try:
        with open(reader, "rb") as pipe:
            call, label = calls[0], "kernel"
            while pipe.peek(1):
                word, value = pickle.load(pipe)
                if word == "starts":
                    call, label = calls[value[0]], value[1]
                elif word == "gives":
                    yield call, value
                elif word == "fails":
                    raise Failure(call, f"in its {label}, {value}")
                else:
                    return
        number = -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        child, how = 0, signal.strsignal(number) if number > 0 else "it has called exit"
        ending = (
            f"ran for over {_HANG_SECONDS} s" if number == signal.SIGALRM else f"ended the process ({how})"
        )
        raise Failure(call, f"its {label} {ending}.")
    finally:
        if child:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def run(twin: Operator, call: Call, fill: int = 0, as_views: bool = False) -> Any:
    """Returns what the operator does. Raises Failure if it has written where it must not."""
    schema, memory = twin.schema, _Guarded(fill)
    places = schema.places_in(call.arguments)
    arrays = [
        memory.copy(x, as_views and p.is_strided) for (p, _), x in zip(places, call.arrays, strict=True)
    ]
    arguments = schema.with_arrays(call.arguments, arrays)
    try:
        results = direct.run(twin, memory, arguments, False)
    except OpkilnError as error:
        if " (expected " in str(error) and not call.is_example:
            raise _Refused from None
        raise Failure(call, str(error).removeprefix(f"{schema.name}: ")) from None
    for (parameter, item), before, after in zip(places, call.arrays, arrays, strict=True):
        if parameter.role == abi.IN and before.tobytes() != after.tobytes():
            raise Failure(call, f"{parameter.called(item)} is changed, but it is no InOut.")
    named = [*(p.called(item) for p, item in places), *(p.called() for p in schema.results)]
    for name, array in [*zip(named, (*arrays, *results), strict=True), ("an array", None)]:
        if memory.is_overrun(array):
            raise Failure(call, f"memory beside {name} is written to.")
    return schema.returned(arguments, results)


def _run_all(
    twins: dict[str, Operator], calls: Sequence[Call], comparer: Comparer, pipe: IO[bytes]
) -> NoReturn:
    def tell(word: str, value: object = None) -> None:
        pipe.write(pickle.dumps((word, value)))
        pipe.flush()

    slow: set[object] = set()
    try:
        faulthandler.disable()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        for index, call in enumerate(calls):
            if call.varied in slow:
                continue
            started, found = time.process_time(), dict[str, Any]()
            for label, twin in twins.items():
                tell("starts", (index, label))
                signal.alarm(_HANG_SECONDS)
                try:
                    if call.kernels_in(twin):
                        found[label] = _run_every_way(twin, call, comparer)
                except _Refused:
                    continue
                for other in list(found)[:-1]:
                    comparer.require_same(call, found[label], found[other], f"its {other}")
            signal.alarm(0)
            if found:
                tell("gives", next(iter(found.values())))
            if call.varied and call.size > 2**10 and time.process_time() - started > _SLOW_SECONDS:
                slow.add(call.varied)
        tell("ends")
    except Exception as error:
        tell("fails", str(error) if isinstance(error, Failure) else repr(error))
    finally:
        os._exit(0)


def _run_every_way(twin: Operator, call: Call, comparer: Comparer) -> Any:
    first, second = (run(twin, call, fill) for fill in _FILLS)
    source = "the same call again, with other bytes around its arrays,"
    comparer.require_same(call, first, second, source)
    if any(parameter.is_strided for parameter in twin.schema.arrays):
        comparer.require_same(
            call, run(twin, call, as_views=True), first, "a call with dense arrays", " for views"
        )
    _check_batch(twin, call, first, comparer)
    return first


def _check_batch(twin: Operator, call: Call, whole: Any, comparer: Comparer) -> None:
    """Holds a kernel to its `*`, on which vmap and sharding count: each index there is a call of its own."""
    schema = twin.schema
    places = schema.places_in(call.arguments)
    starred = [(p, x) for (p, _), x in zip(places, call.arrays, strict=True) if p.star is not None]
    batches = {x.shape[p.star :][: x.ndim - len(p.sizes or ()) + 1] for p, x in starred}
    if twin.shapes.obstacle_to_splitting() or batches != {(3,)} or twin.shapes.lists:
        return

    def last(parameter: Any, array: Any) -> Any:
        return array if array is None or parameter.star is None else np.take(array, [2], parameter.star)

    alone = run(twin, call.with_arrays([last(p, x) for (p, _), x in zip(places, call.arrays, strict=True)]))
    part = tuple(map(last, schema.public, whole if len(schema.public) > 1 else [whole]))
    source = "the last index of a batch of three, from which a * promises no difference,"
    comparer.require_same(call, alone, part[0] if len(part) == 1 else part, source, " for that index alone")


class _Guarded(NumpyArrays):
    """Gives each array a buffer of its own, whose other bytes are all alike. They differ from buffer to buffer."""

    def __init__(self, fill: int) -> None:
        self._fill = fill
        self._made: list[tuple[Any, Any, int]] = []

    def empty(self, shape: Sequence[int], dtype: str, device: str) -> Any:
        return self._new(shape, np.dtype(dtype), False)

    def dense_copy(self, array: Any) -> Any:
        return self.copy(array, False)

    def copy(self, array: Any, as_view: bool) -> Any:
        (made := self._new(array.shape, array.dtype, as_view and array.ndim > 0))[...] = array
        return made

    def is_overrun(self, wanted: Any) -> bool:
        """Tells whether anything has written beside an array, or with None beside any."""
        for array, buffer, fill in self._made:
            if wanted is None or array is wanted:
                raw = array.view(f"V{array.itemsize}")
                content, raw[...] = raw.copy(), np.void(bytes([fill]) * array.itemsize)
                is_intact, raw[...] = bool((buffer == fill).all()), content
                if not is_intact:
                    return True
        return False

    def _new(self, shape: Sequence[int], dtype: Any, as_view: bool) -> Any:
        size = math.prod(shape) * dtype.itemsize * (1 + as_view)
        fill = (self._fill - len(self._made)) % 256
        buffer = np.full(size + 2 * _GUARD_BYTES + 256, fill, np.uint8)
        start = _GUARD_BYTES + -buffer.ctypes.data % 256  # aligned as a GPU's memory is
        flat = buffer[start : start + size].view(dtype)
        array = flat[::2].reshape(tuple(shape)[::-1]).T if as_view else flat.reshape(shape)
        self._made.append((array, buffer, fill))
        return array
