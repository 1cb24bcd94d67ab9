"""The structures of include/opkiln/detail/abi.h. The first ABI had the leading fields of each."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from collections.abc import Iterator, Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char, c_char_p, c_int64, c_uint8, c_uint64, c_void_p
from typing import Any

from opkiln._base.errors import LoadError, OpkilnError
from opkiln._base.namedtuple import NamedTuple
from opkiln._gpu import VENDORS

MOST_SIZES = 512
MOST_STRIDED_AXES = 8
ERROR_LENGTH = 1024
IN, IN_OUT, SCALAR, OUT, SAVED, SCRATCH = "imsokw"
STRIDED, OPTIONAL, LIST = 1, 2, 4
ABSENT, BOUNDED, COPY, BROADCAST = 1, 2, 4, 8
DEVICES = {1: "cpu", 2: "cuda", 10: "rocm", 12: "emulator"}

_KINDS = {b"i": "int", b"u": "uint", b"f": "float", b"B": "bfloat", b"c": "complex"}
_SIZELESS_KINDS = {b"b": "bool", b"s": "string", b"4": "float8_e4m3fn", b"5": "float8_e5m2"}


class Value(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("shape", POINTER(c_int64)),
        ("ndim", c_int64),
        ("size", c_int64),
        ("scalar", c_int64),
        ("strides", POINTER(c_int64)),
        ("count", c_void_p),
        ("flags", c_uint64),
        ("name", c_char_p),
    )


class Block(ctypes.Structure):
    _fields_ = (("bytes", c_int64), ("data", c_void_p), ("owner", c_void_p))


Allocate, Release = CFUNCTYPE(c_bool, c_void_p, POINTER(Block)), CFUNCTYPE(None, c_void_p, POINTER(Block))


class Allocator(ctypes.Structure):
    _fields_ = (("allocate", Allocate), ("release", Release), ("context", c_void_p))


class TorchEntry(ctypes.Structure):
    _fields_ = (("function", c_void_p), ("binding", c_void_p))


class Call(ctypes.Structure):
    _fields_ = (
        ("values", c_void_p),
        ("stream", c_void_p),
        ("device_index", c_int64),
        ("framework_threads", c_void_p * 4),
        ("thread_limit", c_int64),
        ("error", POINTER(c_char)),
        ("allocator", Allocator),
    )


class _Parameter(ctypes.Structure):
    _fields_ = (("role", c_char), ("kind", c_char), ("bytes", c_uint8), ("flags", c_uint8))


class _Kernel(ctypes.Structure):
    _fields_ = (
        ("count", c_int64),
        ("parameters", c_void_p),
        ("run", CFUNCTYPE(c_bool, c_void_p, c_void_p)),
        ("xla_handler", c_void_p),
    )


class _Operator(ctypes.Structure):
    _fields_ = (
        ("rule", c_char_p),
        ("file", c_char_p),
        ("line", c_int64),
        ("device_type", c_int64),
        ("count", c_int64),
        ("kernels", POINTER(c_void_p)),
        ("torch", TorchEntry * 2),
        ("next", c_void_p),
        ("torch_call", c_void_p),
        ("numpy_call", c_void_p),
        ("names", POINTER(c_char_p)),
    )


class _Library(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("size", "needs", "parameter_size", "value_size", "call_size")),
        *((name, c_uint64) for name in ("kernel_size", "operator_size", "torch_binding_size")),
        ("operators", c_void_p),
        ("numpy_binding_size", c_uint64),
        ("read_numpy_binding", c_void_p),
    )


class Layout(NamedTuple):
    """A library's version of the ABI, and the sizes of its structures."""

    version: int
    parameter: int
    value: int
    call: int
    torch_binding: int
    numpy_binding: int


FIRST_LAYOUT = Layout(1, 3, 40, 72, 56, 0)


@functools.cache
def sized(structure: Any, size: int) -> Any:
    """Returns a structure as a library has it: without the fields that it lacks, or with zeros for later ones."""
    if size == ctypes.sizeof(structure):
        return structure
    fields = [field for field in structure._fields_ if getattr(structure, field[0]).offset < size]
    fields.append(("later", c_char * max(0, size - ctypes.sizeof(structure))))
    return type(structure.__name__, (ctypes.Structure,), {"_fields_": fields})


class Kernel:
    """One C++ function."""

    def __init__(self, address: int, device: str, place: str, layout: Layout) -> None:
        self.address, self.place, self._layout = address, place, layout
        self.is_emulated = device == "emulator"
        self.platform = "cpu" if self.is_emulated else device
        self.device = "cuda" if device == "rocm" else self.platform
        """As torch has it, which calls AMD's GPUs "cuda" too."""
        described = _Kernel.from_address(address)
        listed = (sized(_Parameter, layout.parameter) * described.count).from_address(described.parameters)
        self.roles = "".join(parameter.role.decode() for parameter in listed)
        self.dtypes = tuple(_SIZELESS_KINDS.get(p.kind) or f"{_KINDS[p.kind]}{8 * p.bytes}" for p in listed)
        self.flags = tuple(getattr(parameter, "flags", 0) for parameter in listed)
        self.xla_handler: int = described.xla_handler
        self._run = described.run

    def require_vendor(self, vendor: str, framework: str) -> None:
        """Raises if this is for a GPU, but not for those of the framework, whose memory it could not reach."""
        if self.platform not in ("cpu", vendor):
            raise OpkilnError(
                f"the kernel at {self.place} is built for {VENDORS[self.platform]}'s GPUs, but this {framework} "
                f"drives {VENDORS[vendor]}'s. List the architectures of those in 'cuda_archs', and build it again."
            )

    def run(self, values: Any, **fields: Any) -> None:
        """Runs the kernel on an array of values. `fields` are those of `Call`."""
        error = ctypes.create_string_buffer(ERROR_LENGTH)
        call = sized(Call, self._layout.call)(ctypes.addressof(values), error=error, **fields)
        if not self._run(self.address, ctypes.addressof(call)):
            raise OpkilnError(error.value.decode(errors="replace"))


class Registration(NamedTuple):
    """One use of OPKILN_OP."""

    rule: str
    place: str
    kernels: list[Kernel]
    layout: Layout
    torch_entries: Sequence[TorchEntry]
    torch_call: int | None
    numpy_call: int | None
    address: int = 0

    def name_parameters(self, names: Sequence[str]) -> None:
        """Tells the library what its messages are to call them."""
        if self.address:
            _kept.append(listed := (c_char_p * len(names))(*(name.encode() for name in names)))
            _Operator.from_address(self.address).names = listed


_kept: list[object] = []


def registrations(entry: Any, version: int) -> Iterator[Registration]:
    """Yields each registration that `entry`, the library's exported function, lists: the latest first."""
    entry.restype = c_void_p
    address, layout = entry(), FIRST_LAYOUT
    if version > 1:
        library = _Library.from_address(address)
        if library.needs:
            raise LoadError("its operators use something that needs a newer opkiln. Upgrade opkiln.")
        sizes = (library.parameter_size, library.value_size, library.call_size, library.torch_binding_size)
        address, layout = library.operators, Layout(version, *sizes, library.numpy_binding_size)
        library.read_numpy_binding = ctypes.cast(ctypes.pythonapi.PyLong_AsVoidPtr, c_void_p)
    while address:
        found = _Operator.from_address(address)
        address, place = found.next, f"{os.fsdecode(found.file)}:{found.line}"
        # The first ABI said only whether the device is a GPU. One that opkiln does not know gets no arrays.
        if device := DEVICES.get(found.device_type + (version == 1)):
            kernels = [Kernel(kernel, device, place, layout) for kernel in found.kernels[: found.count]]
            calls = (
                (found.torch_call, found.numpy_call, ctypes.addressof(found))
                if version > 1
                else (None, None, 0)
            )
            yield Registration(
                found.rule.decode(errors="replace"), place, kernels, layout, found.torch, *calls
            )


def scalar_bits(scalar: float) -> int:
    """Returns the signed word that carries a scalar to a kernel."""
    if isinstance(scalar, float):
        return int(struct.unpack("q", struct.pack("d", scalar))[0])
    return int(scalar - 2**64 if scalar >= 2**63 else scalar)


def scalar_from(bits: int, kind: type) -> Any:
    return struct.unpack("d", struct.pack("q", bits))[0] if kind is float else kind(bits)


def words_of(value: str | Sequence[float]) -> list[int]:
    """Returns the words that carry a list of numbers, or a string with its closing zero."""
    if not isinstance(value, str):
        return list(map(scalar_bits, value))
    text = value.encode()
    return memoryview(text + bytes(8 - len(text) % 8)).cast("q").tolist()
