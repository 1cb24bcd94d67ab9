"""One call of a kernel through XLA's foreign function interface. include/opkiln/detail/xla.h has the other side."""

from __future__ import annotations

import ctypes
import marshal
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opkiln._base.forks import registering
from opkiln._portable import abi
from opkiln._portable.operators import Operator
from opkiln._portable.parameters import Parameter, holds_all_of
from opkiln._portable.schema import Schema
from opkiln._portable.shapes import PLAIN

_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA", "rocm": "ROCM"}
ARITHMETIC = {**PLAIN, "min": jax.core.min_dim, "max": jax.core.max_dim}
_registered: set[str] = set()

_Source = tuple[str, int, int, int]


class Call:
    """What JAX compiles for: a call's arguments, with `...` in place of each array and each traced scalar.

    Its *operands* are those arrays, and then those scalars.
    """

    def __init__(self, operator: Operator, arguments: Sequence[Any], is_nested: bool = False) -> None:
        self.operator, self.arguments, self.places = operator, arguments, operator.schema.places_in(arguments)
        self.traced = [p.position for p in operator.schema.scalars if arguments[p.position] is ...]
        self.is_nested = is_nested
        """Whether a formula will read its Saved<T>, whose own derivative then counts."""
        # The bytes tell -0.0 from 0.0, and take NaN for itself. This version writes equal values alike.
        self._key = (operator, operator.callbacks(), marshal.dumps(list(arguments), 2), is_nested)

    def __hash__(self) -> int:
        return hash(self._key[2])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._key == other._key

    def __repr__(self) -> str:
        return self.operator.schema.name

    def replace(self, *, is_nested: bool) -> Call:
        return Call(self.operator, self.arguments, is_nested)

    def filled(self, operands: Sequence[Any]) -> list[Any]:
        """Returns the arguments with the operands in their places."""
        arguments = self.operator.schema.with_arrays(self.arguments, operands)
        for position, scalar in zip(self.traced, operands[len(self.places) :], strict=True):
            arguments[position] = scalar
        return arguments

    def owners_of_results(self) -> list[Parameter]:
        """Returns the parameter of each changed array and of each padded result."""
        outputs = [
            p for p, _, is_counted in self.operator.schema.result_indices(True) for _ in range(1 + is_counted)
        ]
        return [*(parameter for parameter, _ in self.places if parameter.role == abi.IN_OUT), *outputs]


def require_kernel(call: Call, operands: Sequence[Any], platform: str) -> None:
    """Raises if no kernel is for the device, which is known only when JAX lowers a program."""
    device = "cuda" if platform == "rocm" else platform
    kernel = call.operator.schema.kernels.on(device, _kernels(call, operands), call.places)
    kernel.require_vendor(platform, "JAX")


def ffi_call(call: Call, operands: Sequence[Any]) -> list[Any]:
    """Returns the changed arrays, and then the results of a padded call."""
    operator, schema, arrays = call.operator, call.operator.schema, operands[: len(call.places)]
    kernels, arguments = _kernels(call, operands), call.filled(operands)
    for kernel in kernels:
        schema.require_fit(kernel, arguments)
    shapes = operator.shapes.outputs(arguments, [tuple(array.shape) for array in arrays], ARITHMETIC)
    plan = _Plan(schema, kernels, arrays)
    for parameter in schema.inputs:
        value = arguments[parameter.position]
        plan.add_input(parameter, value, value if parameter.position in call.traced else None)
    for parameter, shape in zip(schema.outputs, shapes, strict=True):
        plan.add_output(parameter, shape)
    function = jax.ffi.ffi_call(
        _target(operator, kernels),
        plan.results,
        has_side_effect=not plan.returned,
        input_output_aliases=plan.aliases,
    )
    attributes = (
        {"plan": plan.words()} if schema.first.layout.version > 1 else _first_attributes(schema, arguments)
    )
    results = function(*plan.operands, **attributes)
    return [_count(results[index]) if index in plan.counts else results[index] for index in plan.returned]


def _kernels(call: Call, operands: Sequence[Any]) -> list[abi.Kernel]:
    """Returns the kernel for each device that has one, the preferred first."""
    schema, places = call.operator.schema, call.places
    if not places:
        schema.kernels.one_device([], [], schema.option("device", call.arguments))
    dtypes = [array.dtype.name for array in operands[: len(places)]]
    fitting = schema.kernels.fitting(places, dtypes, schema.option("out_dtype", call.arguments), _can_hold)
    by_device: dict[str, abi.Kernel] = {}
    for kernel in (kernel for kernel in fitting if schema.kernels.alike(kernel, fitting[0])):
        by_device.setdefault(kernel.device, kernel)
    return list(by_device.values())


class _Plan:
    """The operands and results of a call, and where the handler finds each of the kernel's values."""

    def __init__(self, schema: Schema, kernels: Sequence[abi.Kernel], arrays: Sequence[Any]) -> None:
        self._kernels, self._arrays = kernels, iter(enumerate(arrays))
        self.operands, self.results = list(arrays), list[Any]()
        self.aliases: dict[int, int] = {}
        self.returned: list[int] = []
        self.counts: list[int] = []
        self._sources: list[_Source] = [("n", 0, 0, 0)] * len(schema.parameters)
        self._memory: list[int] = []

    def add_input(self, parameter: Parameter, value: Any, traced: Any) -> None:
        source: _Source
        if value is None:
            return
        if traced is not None:
            source = ("t", len(self.operands), 0, 0)
            self.operands.append(self._operand(parameter, traced))
        elif parameter.role != abi.SCALAR and parameter.is_list:
            source = ("l", len(self._sources), len(value), 0)
            self._sources += [self._next_array(parameter) for _ in value]
        elif parameter.role != abi.SCALAR:
            source = self._next_array(parameter)
        elif parameter.is_list or parameter.kind is str:
            source = ("p", len(self._memory), len(value), 0)
            self._memory += abi.words_of(value)
        else:
            source = ("w", 0, 0, abi.scalar_bits(value))
        self._sources[parameter.position] = source

    def add_output(self, parameter: Parameter, shape: Sequence[Any]) -> None:
        dtypes = [jnp.dtype(kernel.dtypes[parameter.position]) for kernel in self._kernels]
        if parameter.role == abi.SCRATCH:  # as bytes, so that it may be of any type
            index = self._result((*shape, max(dtype.itemsize for dtype in dtypes)), np.uint8, returned=False)
        elif _can_hold(dtypes[0].name):
            index = self._result(shape, dtypes[0])
        else:
            parameter.refuse(
                f"is {dtypes[0]}, which JAX has only with jax_enable_x64. Set that, or add a kernel for 32 bits."
            )
        if parameter.bounded_axis is not None:
            self.counts.append(
                self._result((), np.int64) if _can_hold("int64") else self._result((2,), np.int32)
            )
        kind = "r" if parameter.bounded_axis is None else "b"
        self._sources[parameter.position] = (kind, index, len(shape), parameter.bounded_axis or 0)

    def words(self) -> Any:
        start = 1 + 4 * len(self._sources)
        sources = [(ord(kind), index + start * (kind == "p"), *rest) for kind, index, *rest in self._sources]
        return np.array(
            [len(sources), *(word for source in sources for word in source), *self._memory], np.int64
        )

    def _next_array(self, parameter: Parameter) -> _Source:
        index, array = next(self._arrays)
        if parameter.role == abi.IN:
            return "a", index, array.ndim, 0
        self.aliases[index] = self._result(array.shape, array.dtype)
        return "r", self.aliases[index], array.ndim, 0

    def _result(self, shape: Sequence[Any], dtype: Any, returned: bool = True) -> int:
        self.returned += [len(self.results)] * returned
        self.results.append(jax.ShapeDtypeStruct(shape, dtype))
        return len(self.results) - 1

    def _operand(self, parameter: Parameter, scalar: Any) -> Any:
        """Returns a traced scalar as the handler reads it: a float32, an int32, or else 8 bytes as they are."""
        if scalar.shape:
            return scalar
        if parameter.kind is float:
            return (
                scalar if scalar.dtype == np.float32 else scalar.astype(jax.dtypes.canonicalize_dtype(float))
            )
        for kernel in self._kernels if scalar.dtype != bool else ():
            if not holds_all_of(dtype := kernel.dtypes[parameter.position], scalar.dtype.name):
                parameter.refuse(
                    f"is a traced {scalar.dtype}, but its C++ type is {dtype}, which may not hold it. "
                    "Convert it, or mark it static (static_argnames)."
                )
        if scalar.dtype == np.uint32:
            return jnp.stack([scalar, jnp.zeros_like(scalar)])
        return scalar if scalar.dtype.itemsize == 8 else scalar.astype(np.int32)


def _count(result: Any) -> Any:
    """Returns a count, of which JAX may hold only the lower half."""
    return result[0] if result.shape else result


def _can_hold(dtype: str) -> bool:
    return bool(jax.dtypes.canonicalize_dtype(dtype) == jnp.dtype(dtype))


def _target(operator: Operator, kernels: Sequence[abi.Kernel]) -> str:
    """Registers the kernels of one choice of dtypes, and returns their name. Each build has its own."""
    schema = operator.schema
    choosing = [*schema.arrays, *filter(None, [schema.kernels.chosen_output])]
    # The devices' kernels may differ in the dtype of an array that is None.
    dtypes = dict.fromkeys(tuple(kernel.dtypes[p.position] for p in choosing) for kernel in kernels)
    names = [operator.request.name, schema.name, *(dtype for each in dtypes for dtype in each)]
    target = ".".join([*names, operator.library.digest[:16]])
    with registering():
        for kernel in (kernel for kernel in kernels if f"{target} {kernel.device}" not in _registered):
            handler = jax.ffi.pycapsule(ctypes.cast(kernel.xla_handler, ctypes.CFUNCTYPE(None)))
            jax.ffi.register_ffi_target(target, handler, platform=_PLATFORMS[kernel.platform])
            _registered.add(f"{target} {kernel.device}")
    return target


def _first_attributes(schema: Schema, arguments: Sequence[Any]) -> dict[str, Any]:
    """Returns the scalars for a handler of the first ABI, which gets them in the order of their names."""
    values = {f"s{p.position:02}_{p.name}": arguments[p.position] for p in schema.scalars}
    return {
        name: np.float64(v) if type(v) is float else np.int64(abi.scalar_bits(v))
        for name, v in values.items()
    }
