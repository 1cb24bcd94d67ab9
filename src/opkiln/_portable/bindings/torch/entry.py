"""Sets up the native entry of include/opkiln/detail/torch.h, through torch's stable C interface."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

import torch

from opkiln import _platform
from opkiln._base.errors import OpkilnError, UnavailableError
from opkiln._portable import abi, batches
from opkiln._portable.bindings import overlap
from opkiln._portable.kernels import dtype_name
from opkiln._portable.operators import Operator
from opkiln._portable.parameters import Parameter
from opkiln._portable.shapes import PLAIN
from opkiln._portable.steps import Steps, words_of

# The version of that interface which the entry is written for: 2.10.
_INTERFACE_VERSION = 2 << 56 | 10 << 48
_STREAM, _RELEASE_OPTIONAL = "aoti_torch_get_current_cuda_stream", "torch_delete_stable_ivalue"
_SHIM = (
    "aoti_torch_get_dim", "aoti_torch_get_sizes", "aoti_torch_get_dtype", "aoti_torch_get_layout",
    "aoti_torch_get_device_type", "aoti_torch_get_device_index", "aoti_torch_is_contiguous",
    "torch_get_const_data_ptr", "torch_get_mutable_data_ptr", "aoti_torch_empty_strided", "aoti_torch_copy_",
    "aoti_torch_delete_tensor_object", "torch_parallel_for", _STREAM, "aoti_torch_get_strides", "torch_list_size",
    "torch_list_get_item", "torch_delete_list", "torch_string_c_str", "torch_string_length", "torch_delete_string",
    _RELEASE_OPTIONAL, "aoti_torch_check", "aoti_torch__reinterpret_tensor",
)  # fmt: skip
_FALLBACK = (
    "_ZN5torch8autograd30autogradNotImplementedFallbackEv",
    "_ZNR5torch7Library5_implEPKcONS_11CppFunctionENS_17_RegisterOrVerifyE",
    "_ZN5torch11CppFunctionD1Ev",
)
_DEVICES = ("cpu", "cuda", "meta", "xpu", "mps", "privateuse1")

# A call in another thread may still be using a binding that has been replaced.
_kept: list[object] = []
_in_this_thread = threading.local()
# By thread. A threading.local of one that torch started would end with the callback, before the entry reads these.
_views: dict[int, list[object]] = {}


class _Kind(ctypes.Structure):
    _fields_ = (("dtype", c_int32), ("layout", c_int32), ("device_type", c_int32), ("device_index", c_int32))


_Decide = ctypes.CFUNCTYPE(c_int64, c_void_p, POINTER(_Kind), c_void_p, c_void_p)


class Binding(ctypes.Structure):
    _fields_ = (
        ("shim", POINTER(c_void_p)),
        ("names", POINTER(c_char_p)),
        ("count", c_int64),
        ("kernels", POINTER(c_void_p)),
        ("kinds", POINTER(_Kind)),
        ("steps", POINTER(c_int64)),
        ("decide", _Decide),
        ("call", c_void_p),
        ("item_steps", POINTER(c_int64)),
        ("initial", c_void_p),
        ("chosen_output", c_int64),
        ("takes_device", c_int64),
        ("byte_dtype", c_int32),
        ("count_dtype", c_int32),
        ("interrupt", c_void_p),
    )


def register(namespace: str, name: str, entry: abi.TorchEntry) -> c_void_p:
    """Registers the native entry for every device, so that a wrong one gets opkiln's message."""
    library, version = _library(namespace, "CompositeExplicitAutograd"), ctypes.c_uint64(_INTERFACE_VERSION)
    if _core().torch_library_impl(library, name.encode(), c_void_p(entry.function), version):
        raise UnavailableError(
            f"torch {torch.__version__} refused a kernel for {namespace}::{name}. Upgrade opkiln."
        )
    return library


def refuse_derivatives(namespace: str, name: str) -> c_void_p | None:
    """Registers torch's C++ kernel that raises for any derivative. Returns None if that is not possible.

    Neither Python nor the stable interface offers it. Its maker returns a C++ object, which must not be
    moved, and only on x86-64 can ctypes say where to build one: in a hidden first argument.
    """
    core = _core()
    if _platform.machine() != "x86_64" or not all(hasattr(core, symbol) for symbol in _FALLBACK):
        return None
    make, add, destroy = (core[symbol] for symbol in _FALLBACK)
    function = (c_int64 * 128)()  # many times the size of a torch::CppFunction
    make(function)
    add(library := _library(namespace, "Autograd"), name.encode(), function, 0)
    destroy(function)
    return library


def remove(library: c_void_p) -> None:
    """Takes back what `register` or `refuse_derivatives` did."""
    _core().aoti_torch_delete_library_object(library)


def call_unsigned(call: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Passes integers of 2**63 and more by their bits. Those are out of range, so the entry asks `_decide`."""
    _in_this_thread.unsigned = {at: v for at, v in enumerate(inputs) if type(v) is int and v >= 2**63}
    try:
        return call(*(abi.scalar_bits(value) if type(value) is int else value for value in inputs))
    finally:
        _in_this_thread.unsigned = {}


def binding_for(operator: Operator) -> int:
    """Makes the structure that tells the native entry about an operator, and returns its address."""
    schema, kernels, layout = operator.schema, operator.schema.kernels.all, operator.schema.first.layout
    names = [name.encode() for name in (*(parameter.name for parameter in schema.parameters), schema.name)]
    kinds = [
        _Kind(_dtype_code(dtype), _code("layout_strided"), _device_code(kernel))
        for kernel in kernels
        for dtype in kernel.dtypes
    ]
    initial = (abi.sized(abi.Value, layout.value) * len(schema.parameters))()
    for parameter in schema.bounded:
        initial[parameter.position].flags, initial[parameter.position].scalar = (
            abi.BOUNDED,
            parameter.bounded_axis,
        )
    steps, chosen = Steps(operator.shapes), schema.kernels.chosen_output
    binding = abi.sized(Binding, layout.torch_binding)(
        shim=_shim(),
        names=(c_char_p * len(names))(*names),
        count=len(kernels),
        kernels=(c_void_p * len(kernels))(*(kernel.address for kernel in kernels)),
        kinds=(_Kind * len(kinds))(*kinds),
        steps=words_of(steps.of_call()),
        decide=_Decide(functools.partial(_decide, operator)),
        call=schema.first.torch_call,
        item_steps=words_of(steps.of_item()),
        initial=ctypes.addressof(initial),
        chosen_output=chosen.position if chosen else -1,
        takes_device="device" in schema.options,
        byte_dtype=_dtype_code("uint8"),
        count_dtype=_dtype_code("int64"),
        interrupt=ctypes.cast(ctypes.pythonapi.PyErr_SetInterrupt, c_void_p),
    )
    _kept.append((binding, initial))
    return ctypes.addressof(binding)


def _decide(operator: Operator, values: int, kinds: Any, sizes: int, message: int) -> int:
    schema = operator.schema
    try:
        chosen = _Decision(operator, values, kinds).make(sizes)
    except BaseException as error:  # none can pass through C++, so the entry raises its text
        if isinstance(error, KeyboardInterrupt) and schema.first.layout.version > 1:
            return -1
        chosen, text = -1, str(error)
        if not isinstance(error, OpkilnError):
            blamed = "its @ext.shape function" if operator.shapes.function else "checking its arguments"
            text = f"{schema.name}: {blamed} raised {error!r}"
        data = text.encode(errors="replace")[: abi.ERROR_LENGTH - 1].decode(errors="ignore").encode() + b"\0"
        ctypes.memmove(message, data, len(data))
    if schema.first.layout.version > 1:
        abi.Value.from_address(values + len(schema.parameters) * schema.first.layout.value).scalar = chosen
    return chosen


class _Decision:
    """Checks a call that the native entry could not accept by itself, and tells it how to go on."""

    def __init__(self, operator: Operator, values: int, kinds: Any) -> None:
        self._operator, self._kinds, self._start = operator, kinds, values
        self._type = abi.sized(abi.Value, operator.schema.first.layout.value)
        self._values = ctypes.cast(values, POINTER(self._type))

    def make(self, sizes: int) -> int:
        schema, values, kinds = self._operator.schema, self._values, self._kinds
        kernels = schema.kernels
        unsigned = vars(_in_this_thread).pop("unsigned", {})
        arguments = [unsigned.get(p.position) or self._argument(p) for p in schema.inputs]
        places, indices = schema.places_in(arguments), schema.arrays_in(arguments)
        for (parameter, item), index in zip(places, indices, strict=True):
            if kinds[index].layout != _code("layout_strided"):
                parameter.refuse("is not dense. Pass its to_dense().", item)
        asked = kinds[len(schema.parameters)] if schema.options else _Kind(-1, 0, -1)
        named = _device_of(asked) if asked.device_type >= 0 else None
        device = kernels.one_device(places, [_device_of(kinds[index]) for index in indices], named)
        dtypes = [_dtype_of(kinds[index]) for index in indices]
        kernel = kernels.on(
            device, kernels.fitting(places, dtypes, _dtype_of(asked) if asked.dtype >= 0 else None), places
        )
        kernel.require_vendor(_vendor(), "torch")
        schema.require_fit(kernel, arguments)
        shapes = [tuple(values[index].shape[: values[index].ndim]) for index in indices]
        room, used = (c_int64 * abi.MOST_SIZES).from_address(sizes), 0
        for parameter, shape in zip(
            schema.outputs, self._operator.shapes.outputs(arguments, shapes), strict=True
        ):
            if used + len(shape) > abi.MOST_SIZES:
                parameter.refuse(f"has too many dimensions: {len(shape)}.")
            room[used : used + len(shape)] = list(shape)
            value = values[parameter.position]
            value.shape, value.ndim = ctypes.cast(sizes + 8 * used, POINTER(c_int64)), len(shape)
            used += len(shape)
        if schema.changed and schema.first.layout.version > 1:
            layouts = list(map(_layout, [values[index] for index in indices], shapes, dtypes))
            for shared in overlap.inputs_to_copy(places, layouts):
                values[indices[shared]].flags |= abi.COPY
        targets = batches.broadcast_shapes(places, shapes, PLAIN) if schema.broadcasts else shapes
        _views[threading.get_ident()] = [
            _broadcast(values[index], parameter, shape, target)
            for index, (parameter, _), shape, target in zip(indices, places, shapes, targets, strict=True)
            if target is not shape
        ]
        return kernels.all.index(kernel)

    def _argument(self, parameter: Parameter) -> Any:
        """Returns a scalar's value, and for an array the index of its own."""
        value = self._values[parameter.position]
        if parameter.is_optional and value.flags & abi.ABSENT:
            return None
        if parameter.role != abi.SCALAR:
            first = (value.data - self._start) // ctypes.sizeof(self._type) if parameter.is_list else 0
            return list(range(first, first + value.size)) if parameter.is_list else parameter.position
        if parameter.kind is str:
            return parameter.plain(ctypes.string_at(value.data, value.size).decode())
        if parameter.is_list:
            words = (c_int64 * value.size).from_address(value.data)
            return tuple(abi.scalar_from(word, parameter.kind) for word in words)
        return abi.scalar_from(value.scalar, parameter.kind)


def _broadcast(value: Any, parameter: Parameter, shape: Sequence[int], target: Sequence[int]) -> object:
    """Has the entry view a tensor at a larger shape. Returns the memory that the value points to."""
    strides = (
        value.strides[: len(shape)]
        if value.strides
        else [math.prod(shape[1 + n :]) for n in range(len(shape))]
    )
    sizes, steps = (batches.aligned(parameter, tuple(each), len(target)) for each in (shape, strides))
    words = c_int64 * len(target)
    memory = words(*target), words(*(step * (size != 1) for size, step in zip(sizes, steps, strict=True)))
    (value.shape, value.strides), value.ndim = memory, len(target)
    value.flags |= abi.BROADCAST
    return memory


def _layout(value: Any, shape: Sequence[int], dtype: str) -> overlap.Layout:
    size = getattr(torch, dtype).itemsize
    if not value.strides:
        return overlap.Layout(value.data or 0, [math.prod(shape)], [size], size)
    return overlap.Layout(value.data or 0, shape, [step * size for step in value.strides[: len(shape)]], size)


def _vendor() -> str:
    return "rocm" if torch.version.hip else "cuda"


def _device_code(kernel: abi.Kernel) -> int:
    """Returns a code that no tensor has for another vendor's kernel, so that the entry asks `_decide`."""
    return _code(f"device_type_{kernel.device}") if kernel.platform in ("cpu", _vendor()) else -2


def _dtype_of(kind: _Kind) -> str:
    return _names_by_code("dtype").get(kind.dtype, "of another dtype")


def _device_of(kind: _Kind) -> str:
    device = _names_by_code("device_type").get(kind.device_type, "another device")
    return device if kind.device_index < 0 else f"{device}:{kind.device_index}"


def _library(namespace: str, key: str) -> c_void_p:
    library = c_void_p()
    if _core().aoti_torch_library_init_impl(
        namespace.encode(), key.encode(), b"opkiln", 0, ctypes.byref(library)
    ):
        raise UnavailableError(f"torch {torch.__version__} refused kernels for {namespace}. Upgrade opkiln.")
    return library


def _loaded(name: str) -> ctypes.CDLL:
    return _platform.loader().open_loaded(name, os.path.join(os.path.dirname(torch.__file__), "lib"))


@functools.cache
def _core() -> ctypes.CDLL:
    """Returns torch's loaded core library, since its C interface is not in the global scope of symbols."""
    core = _loaded("torch_cpu")
    if not all(hasattr(core, name) for name in _SHIM if name not in (_STREAM, _RELEASE_OPTIONAL)):
        raise UnavailableError(
            f"torch {torch.__version__} is installed, but opkiln needs 2.10 or later. Upgrade it."
        )
    return core


@functools.cache
def _shim() -> ctypes.Array[c_void_p]:
    core = _core()
    found: dict[str, Any] = {name: getattr(core, name, None) for name in _SHIM}
    if torch.version.cuda or torch.version.hip:
        with contextlib.suppress(OSError, AttributeError):  # the entry then refuses a GPU's tensors
            found[_STREAM] = _loaded("torch_hip" if torch.version.hip else "torch_cuda")[_STREAM]
    # Before 2.13 it was for the kernel to `delete` the word that an optional argument came in.
    found[_RELEASE_OPTIONAL] = found[_RELEASE_OPTIONAL] or getattr(
        core, "_ZdlPv", _platform.loader().c_library().free
    )
    return (c_void_p * len(found))(*(ctypes.cast(function, c_void_p) for function in found.values()))


@functools.cache
def _code(name: str) -> int:
    return int(getattr(_core(), f"aoti_torch_{name}")())


def _dtype_code(dtype: str) -> int:
    return -1 if dtype == "string" else _code(f"dtype_{dtype}")


@functools.cache
def _names_by_code(what: str) -> dict[int, str]:
    dtypes = (dtype_name(value) for value in vars(torch).values() if isinstance(value, torch.dtype))
    names = dtypes if what == "dtype" else _DEVICES
    return {_code(f"{what}_{name}"): name for name in names if hasattr(_core(), f"aoti_torch_{what}_{name}")}
