"""The structures of include/opkiln/detail/abi.h."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char, c_char_p, c_int64, c_uint8, c_void_p
from typing import Any

from opkiln._base.errors import OpkilnError
from opkiln._base.namedtuple import NamedTuple

MOST_SIZES = 512
ERROR_LENGTH = 1024
IN, OUT, IN_OUT, SCALAR = "ioms"

_KINDS = {b"i": "int", b"u": "uint", b"f": "float", b"B": "bfloat", b"c": "complex"}


class Value(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("shape", POINTER(c_int64)),
        ("ndim", c_int64),
        ("size", c_int64),
        ("scalar", c_int64),
    )


class TorchEntry(ctypes.Structure):
    _fields_ = (("function", c_void_p), ("binding", c_void_p))


class _Call(ctypes.Structure):
    _fields_ = (
        ("values", POINTER(Value)),
        ("stream", c_void_p),
        ("gpu", c_int64),
        ("framework_threads", c_void_p * 4),
        ("thread_limit", c_int64),
        ("error", POINTER(c_char)),
    )


class _Parameter(ctypes.Structure):
    _fields_ = (("role", c_char), ("kind", c_char), ("bytes", c_uint8))


class _Kernel(ctypes.Structure):
    _fields_ = (
        ("count", c_int64),
        ("parameters", POINTER(_Parameter)),
        ("run", ctypes.CFUNCTYPE(ctypes.c_bool, c_void_p, POINTER(_Call))),
        ("xla_handler", c_void_p),
    )


class _Operator(ctypes.Structure):
    _fields_ = (
        ("rule", c_char_p),
        ("file", c_char_p),
        ("line", c_int64),
        ("on_gpu", c_int64),
        ("count", c_int64),
        ("kernels", POINTER(c_void_p)),
        ("torch", TorchEntry * 2),
        ("next", c_void_p),
    )


class Kernel:
    """One C++ function."""

    def __init__(self, address: int, device: str, place: str) -> None:
        self.address, self.device, self.place = address, device, place
        described = _Kernel.from_address(address)
        parameters = described.parameters[: described.count]
        self.roles = "".join(parameter.role.decode() for parameter in parameters)
        self.dtypes = tuple(
            "bool" if p.kind == b"b" else f"{_KINDS[p.kind]}{8 * p.bytes}" for p in parameters
        )
        self.xla_handler: int = described.xla_handler
        self._run = described.run

    def run(self, values: Sequence[Value], threads: int, gpu: int = -1, stream: int | None = None) -> None:
        error = ctypes.create_string_buffer(ERROR_LENGTH)
        call = _Call((Value * len(values))(*values), stream, gpu, thread_limit=threads, error=error)
        if not self._run(self.address, call):
            raise OpkilnError(error.value.decode(errors="replace"))


class Registration(NamedTuple):
    """One use of OPKILN_OP."""

    rule: str
    place: str
    kernels: list[Kernel]
    torch_entries: Sequence[TorchEntry]


def registrations(entry: Any) -> Iterator[Registration]:
    """Yields each registration that `entry`, the library's exported function, lists: the latest first."""
    entry.restype = c_void_p
    address = entry()
    while address:
        found = _Operator.from_address(address)
        place, device = f"{os.fsdecode(found.file)}:{found.line}", "cuda" if found.on_gpu else "cpu"
        kernels = [Kernel(kernel, device, place) for kernel in found.kernels[: found.count]]
        yield Registration(found.rule.decode(errors="replace"), place, kernels, found.torch)
        address = found.next


def array_value(data: int, shape: Sequence[int]) -> Value:
    return Value(data, (c_int64 * len(shape))(*shape), len(shape))


def scalar_bits(scalar: float) -> int:
    """Returns the signed word that carries a scalar to a kernel."""
    if isinstance(scalar, float):
        return int(struct.unpack("q", struct.pack("d", scalar))[0])
    return int(scalar - 2**64 if scalar >= 2**63 else scalar)


def scalar_from(bits: int, kind: type) -> Any:
    return struct.unpack("d", struct.pack("q", bits))[0] if kind is float else kind(bits)
