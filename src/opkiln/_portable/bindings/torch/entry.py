"""Sets up the native entry of include/opkiln/detail/torch.h, through torch's stable C interface."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import threading
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

import torch

from opkiln._base.errors import OpkilnError, UnavailableError
from opkiln._portable import abi
from opkiln._portable.operators import Operator

# The version of that interface which the entry is written for: 2.10.
_INTERFACE_VERSION = 2 << 56 | 10 << 48
_SHIM = (
    "aoti_torch_get_dim", "aoti_torch_get_sizes", "aoti_torch_get_dtype", "aoti_torch_get_layout",
    "aoti_torch_get_device_type", "aoti_torch_get_device_index", "aoti_torch_is_contiguous",
    "torch_get_const_data_ptr", "torch_get_mutable_data_ptr", "aoti_torch_empty_strided", "aoti_torch_copy_",
    "aoti_torch_delete_tensor_object", "torch_parallel_for",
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


class _Kind(ctypes.Structure):
    _fields_ = (("dtype", c_int32), ("layout", c_int32), ("device_type", c_int32), ("device_index", c_int32))


_Decide = ctypes.CFUNCTYPE(c_int64, POINTER(abi.Value), POINTER(_Kind), POINTER(c_int64), c_void_p)


class _Binding(ctypes.Structure):
    _fields_ = (
        ("shim", POINTER(c_void_p)),
        ("names", POINTER(c_char_p)),
        ("count", c_int64),
        ("kernels", POINTER(c_void_p)),
        ("kinds", POINTER(_Kind)),
        ("steps", POINTER(c_int64)),
        ("decide", _Decide),
    )


def register(namespace: str, name: str, entry: abi.TorchEntry) -> None:
    """Registers the native entry for every device, so that a wrong one gets opkiln's message."""
    library, version = _library(namespace, "CompositeExplicitAutograd"), ctypes.c_uint64(_INTERFACE_VERSION)
    if _core().torch_library_impl(library, name.encode(), c_void_p(entry.function), version):
        raise UnavailableError(
            f"torch {torch.__version__} refused a kernel for {namespace}::{name}. Upgrade opkiln."
        )


def refuse_derivatives(namespace: str, name: str) -> bool:
    """Registers torch's C++ kernel that raises for any derivative. Returns whether that was possible.

    Neither Python nor the stable interface offers it. Its maker returns a C++ object, which must not be
    moved, and only on x86-64 can ctypes say where to build one: in a hidden first argument.
    """
    core = _core()
    if platform.machine() != "x86_64" or not all(hasattr(core, symbol) for symbol in _FALLBACK):
        return False
    make, add, destroy = (core[symbol] for symbol in _FALLBACK)
    function = (c_int64 * 128)()  # many times the size of a torch::CppFunction
    make(function)
    add(_library(namespace, "Autograd"), name.encode(), function, 0)
    destroy(function)
    return True


def as_numbers(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Reads the integers that have come through the dispatcher as text."""
    return tuple([int(value) if isinstance(value, str) else value for value in inputs])


def call_unsigned(call: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Passes integers of 2**63 and more by their bits. Those are out of range, so the entry asks `_decide`."""
    inputs = as_numbers(inputs)
    _in_this_thread.unsigned = {at: v for at, v in enumerate(inputs) if type(v) is int and v >= 2**63}
    try:
        return call(*(abi.scalar_bits(value) if type(value) is int else value for value in inputs))
    finally:
        _in_this_thread.unsigned = {}


def _library(namespace: str, key: str) -> c_void_p:
    library = c_void_p()
    if _core().aoti_torch_library_init_impl(
        namespace.encode(), key.encode(), b"opkiln", 0, ctypes.byref(library)
    ):
        raise UnavailableError(f"torch {torch.__version__} refused kernels for {namespace}. Upgrade opkiln.")
    return library


def binding_for(operator: Operator) -> int:
    """Makes the structure that tells the native entry about an operator, and returns its address."""
    schema, kernels = operator.schema, operator.schema.kernels
    names = [name.encode() for name in (*(parameter.name for parameter in schema.parameters), schema.name)]
    kinds = [
        _Kind(_code(f"dtype_{dtype}"), _code("layout_strided"), _code(f"device_type_{kernel.device}"))
        for kernel in kernels
        for dtype in kernel.dtypes
    ]
    steps = [word for code, *operands in operator.shapes.steps() for word in (ord(str(code)), *operands)]
    binding = _Binding(
        _shim(),
        (c_char_p * len(names))(*names),
        len(kernels),
        (c_void_p * len(kernels))(*(kernel.address for kernel in kernels)),
        (_Kind * len(kinds))(*kinds),
        (c_int64 * len(steps))(*steps),
        _Decide(functools.partial(_decide, operator)),
    )
    _kept.append(binding)
    return ctypes.addressof(binding)


def _decide(operator: Operator, values: Any, kinds: Any, sizes: Any, message: int) -> int:
    try:
        return _choose_and_shape(operator, values, kinds, sizes)
    except BaseException as error:  # none can pass through C++, so the entry raises its text
        text = str(error)
        if not isinstance(error, OpkilnError):
            text = f"{operator.schema.name}: its @ext.shape function raised {error!r}"
        data = text.encode(errors="replace")[: abi.ERROR_LENGTH - 1].decode(errors="ignore").encode() + b"\0"
        ctypes.memmove(message, data, len(data))
        return -1


def _choose_and_shape(operator: Operator, values: Any, kinds: Any, sizes: Any) -> int:
    schema, dtypes, devices = operator.schema, [], []
    for parameter in schema.arrays:
        kind = kinds[parameter.position]
        if kind.layout != _code("layout_strided"):
            schema.refuse(parameter, "is not dense. Pass its to_dense().")
        dtypes.append(_names_by_code("dtype").get(kind.dtype, "of another dtype"))
        device = _names_by_code("device_type").get(kind.device_type, "another device")
        devices.append(device if kind.device_index < 0 else f"{device}:{kind.device_index}")
    kernel = schema.kernel_for(dtypes, devices)
    unsigned = vars(_in_this_thread).pop("unsigned", {})
    inputs = [
        unsigned.get(parameter.position, abi.scalar_from(value.scalar, parameter.kind))
        if parameter.role == abi.SCALAR
        else tuple(value.shape[: value.ndim])
        for parameter, value in zip(schema.inputs, values, strict=False)
    ]
    schema.require_fit(kernel, inputs)
    used = 0
    for parameter, shape in zip(schema.outputs, operator.shapes.outputs(inputs), strict=True):
        if used + len(shape) > abi.MOST_SIZES:
            schema.refuse(parameter, f"has too many dimensions: {len(shape)}.")
        start = ctypes.cast(
            ctypes.addressof(sizes.contents) + used * ctypes.sizeof(c_int64), POINTER(c_int64)
        )
        for axis, size in enumerate(shape):
            start[axis] = size
        values[parameter.position].shape, values[parameter.position].ndim = start, len(shape)
        used += len(shape)
    return schema.kernels.index(kernel)


@functools.cache
def _core() -> ctypes.CDLL:
    """Returns torch's loaded core library, since its C interface is not in the global scope of symbols."""
    core = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
    if not all(hasattr(core, name) for name in _SHIM):
        raise UnavailableError(
            f"torch {torch.__version__} is installed, but opkiln needs 2.10 or later. Upgrade it."
        )
    return core


@functools.cache
def _shim() -> ctypes.Array[c_void_p]:
    functions = [getattr(_core(), name) for name in _SHIM]
    if torch.version.cuda:
        functions.append(ctypes.CDLL("libtorch_cuda.so", os.RTLD_NOLOAD).aoti_torch_get_current_cuda_stream)
    return (c_void_p * (len(_SHIM) + 1))(*(ctypes.cast(function, c_void_p) for function in functions))


@functools.cache
def _code(name: str) -> int:
    return int(getattr(_core(), f"aoti_torch_{name}")())


@functools.cache
def _names_by_code(what: str) -> dict[int, str]:
    dtypes = (
        str(value).removeprefix("torch.") for value in vars(torch).values() if isinstance(value, torch.dtype)
    )
    names = dtypes if what == "dtype" else _DEVICES
    return {_code(f"{what}_{name}"): name for name in names if hasattr(_core(), f"aoti_torch_{what}_{name}")}
