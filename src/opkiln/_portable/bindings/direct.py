"""Calls a kernel on arrays whose memory Python can reach: NumPy's and Paddle's."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Hashable, Sequence
from ctypes import c_int64
from typing import Any, Protocol

from opkiln._platform import resources
from opkiln._portable import abi, batches
from opkiln._portable.bindings import counts, overlap
from opkiln._portable.kernels import Place
from opkiln._portable.operators import Operator
from opkiln._portable.parameters import Parameter
from opkiln._portable.schema import Schema
from opkiln._portable.shapes import PLAIN


class Arrays(Hashable, Protocol):
    """How one framework's arrays are handled."""

    module: Any
    """The framework's array functions."""

    def accept(self, parameter: Parameter, item: int | None, value: Any) -> Any:
        """Returns the array for an argument. Raises if there is none."""

    def dtype(self, array: Any) -> str: ...

    def can_hold(self, dtype: str) -> bool: ...

    def device(self, array: Any) -> str: ...

    def device_name(self, device: Any) -> str:
        """Returns such a name as "cpu" or "cuda:0" for the value of `device=`."""

    def address(self, array: Any) -> int: ...

    def strides(self, array: Any) -> Sequence[int]:
        """Returns the strides in bytes."""

    def is_usable(self, array: Any, strided: bool) -> bool:
        """Tells whether a kernel can take the array as it is."""

    def dense_copy(self, array: Any) -> Any: ...

    def empty(self, shape: Sequence[int], dtype: str, device: str) -> Any: ...

    def changed(self, array: Any, content: Any) -> None:
        """Applies a kernel's change. `content` is the array itself, or the dense copy changed in its place."""

    def stream(self, device: str) -> int | None: ...


def run(operator: Operator, library: Arrays, given: Sequence[Any], padded: bool) -> list[Any]:
    """Checks the arguments, runs the kernel, and returns its results."""
    schema, kernels = operator.schema, operator.schema.kernels
    arguments, places = schema.with_plain_scalars(given), schema.places_in(given)
    arrays = [library.accept(*place, x) for place, x in zip(places, schema.arrays_in(given), strict=True)]
    named = schema.option("device", given)
    device = kernels.one_device(
        places, list(map(library.device, arrays)), None if named is None else library.device_name(named)
    )
    dtypes, out_dtype = list(map(library.dtype, arrays)), schema.option("out_dtype", given)
    kernel = kernels.on(device, kernels.fitting(places, dtypes, out_dtype, library.can_hold), places)
    if kernel.device != "cpu":  # only Paddle comes here with those
        kernel.require_vendor("rocm" if library.module.is_compiled_with_rocm() else "cuda", "Paddle")
    schema.require_fit(kernel, arguments)
    shapes = operator.shapes.outputs(arguments, [tuple(array.shape) for array in arrays])
    passed = _as_the_kernel_takes_them(schema, kernel, library, places, arrays)
    outputs = {}
    for parameter, shape in zip(schema.outputs, shapes, strict=True):
        if not library.can_hold(dtype := kernel.dtypes[parameter.position]):
            hint = "Install ml_dtypes" if "float" in dtype else "Use another type"
            parameter.refuse(f"is {dtype}, which this framework does not have. {hint}.")
        outputs[parameter] = [library.empty(shape, dtype, device)]
        if parameter.bounded_axis is not None:
            outputs[parameter].append(library.empty((), "int64", device))
    values = _Values(schema, kernel, library)
    values.fill(schema.with_arrays(arguments, passed), outputs)
    kernel.run(
        values.all,
        stream=library.stream(device),
        device_index=int(device.partition(":")[2] or -1),
        thread_limit=thread_limit(),
        allocator=_allocator(library, device),
    )
    for (parameter, _), array, content in zip(places, arrays, passed, strict=True):
        if parameter.role == abi.IN_OUT:
            library.changed(array, content)
    results = [array for parameter in schema.results for array in outputs[parameter]]
    return results if padded or not schema.bounded else counts.trimmed(schema, results, library.dense_copy)


def _as_the_kernel_takes_them(
    schema: Schema, kernel: abi.Kernel, library: Arrays, places: Sequence[Place], arrays: Sequence[Any]
) -> list[Any]:
    """Returns each input array, or a dense copy of it."""
    shared = set()
    shapes = [tuple(array.shape) for array in arrays]
    targets = batches.broadcast_shapes(places, shapes, PLAIN) if schema.broadcasts else shapes
    arrays = [
        array if target is shape else batches.expanded(library.module, parameter, array, target)
        for (parameter, _), array, shape, target in zip(places, arrays, shapes, targets, strict=True)
    ]
    if schema.changed:
        layouts = [
            overlap.Layout(library.address(x), x.shape, library.strides(x), x.itemsize) for x in arrays
        ]
        shared = overlap.inputs_to_copy(places, layouts)
    return [
        array
        if index not in shared
        and library.is_usable(array, bool(kernel.flags[parameter.position] & abi.STRIDED))
        else library.dense_copy(array)
        for index, ((parameter, _), array) in enumerate(zip(places, arrays, strict=True))
    ]


class _Values:
    """The C structures of one call, and the memory that they point to."""

    def __init__(self, schema: Schema, kernel: abi.Kernel, library: Arrays) -> None:
        self._schema, self._kernel, self._library = schema, kernel, library
        self._type = abi.sized(abi.Value, schema.first.layout.value)
        self._kept: list[object] = []
        self.all = (self._type * len(schema.parameters))()

    def fill(self, arguments: Sequence[Any], outputs: dict[Parameter, list[Any]]) -> None:
        for parameter, value, given in zip(self._schema.inputs, self.all, arguments, strict=False):
            if given is None:
                value.flags = abi.ABSENT
            elif parameter.role != abi.SCALAR and not parameter.is_list:
                self._describe(value, parameter, given)
            elif parameter.role != abi.SCALAR:
                items = (self._type * len(given))()
                for item, array in zip(items, given, strict=True):
                    self._describe(item, parameter, array)
                self._point(value, items, len(given))
            elif parameter.is_list or parameter.kind is str:
                self._point(value, _words(abi.words_of(given)), len(given))
            else:
                value.scalar = abi.scalar_bits(given)
        for parameter, (array, *counted) in outputs.items():
            self._describe(value := self.all[parameter.position], parameter, array)
            for count in counted:
                value.count, value.scalar = self._library.address(count), parameter.bounded_axis

    def _describe(self, value: Any, parameter: Parameter, array: Any) -> None:
        value.data, value.shape, value.ndim = (
            self._library.address(array),
            _words(array.shape),
            len(array.shape),
        )
        if self._kernel.flags[parameter.position] & abi.STRIDED:
            value.strides = _words([step // array.itemsize for step in self._library.strides(array)])

    def _point(self, value: Any, memory: Any, size: int) -> None:
        self._kept.append(memory)
        value.data, value.size = ctypes.addressof(memory), size


def _words(numbers: Sequence[int]) -> Any:
    return (c_int64 * len(numbers))(*numbers)


@functools.cache
def _allocator(library: Arrays, device: str) -> abi.Allocator:
    """Returns what gives workspaces on a GPU. Each is an array of the framework's, kept until it is released."""
    kept = {}

    def allocate(context: object, block: Any) -> bool:
        try:
            array = library.empty([block[0].bytes], "uint8", device)
        except Exception:  # none can pass through C++, and each framework has its own for too little memory
            return False
        block[0].data, block[0].owner, kept[id(array)] = library.address(array), id(array), array
        return True

    return abi.Allocator(
        abi.Allocate(allocate), abi.Release(lambda _, block: kept.__delitem__(block[0].owner))
    )


def thread_limit() -> int:
    """Returns OMP_NUM_THREADS, or else the number of cores. Neither framework has a count of its own."""
    chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(chosen) if chosen.isdecimal() and int(chosen) else cores()


cores = functools.cache(resources.cores)
