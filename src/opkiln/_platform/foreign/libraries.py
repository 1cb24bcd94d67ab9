"""Reads what a library of Windows (PE) or of macOS (Mach-O) exports and needs."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator
from typing import NamedTuple, Self

from opkiln._platform.binary import BinaryError, BrokenBinaryError, Symbol

_PE_MACHINES = {0x8664: "windows-x86_64", 0xAA64: "windows-aarch64"}
_PE_IS_LIBRARY, _PE_64_BITS, _PE_EXECUTES = 0x2000, 0x20B, 0x20000000
# MinGW exports these beside the functions of a library that marks none.
_OF_MINGW = ("_CRT_INIT", "atexit")
_MACH_MACHINES = {0x01000007: "macos-x86_64", 0x0100000C: "macos-aarch64"}
_MACH_LIBRARIES = (6, 8)
_SYMBOL_TABLE, _LOAD_LIBRARY, _SEGMENT = 0x2, 0xC, 0x19
_EXPORTED_FROM_A_SECTION, _HAS_INSTRUCTIONS = 0x0F, 0x80000400
_LONGEST_NAME = 2**16


class _Contents(NamedTuple):
    machine: str
    exports: dict[str, bool]
    """Whether each is a function."""
    needed: list[str]


class ForeignLibrary:
    """The `LibraryFile` of `_platform/binary.py`. Neither format has sonames or versions of symbols."""

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                self.machine, self._exports, self._needed = (_read_pe if data[:2] == b"MZ" else _read_mach)(
                    data
                )
            except (struct.error, IndexError, OverflowError):
                raise BrokenBinaryError("is truncated or damaged") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def dynamic_symbols(self) -> list[Symbol]:
        return [Symbol(name, True, False, False, False, is_code) for name, is_code in self._exports.items()]

    def static_symbols(self) -> list[Symbol]:
        return []

    def soname(self) -> None:
        return None

    def needed(self) -> list[str]:
        return self._needed

    def versioned_imports(self) -> Iterator[tuple[str, str, str]]:
        return iter(())


def _read_pe(data: mmap.mmap) -> _Contents:
    (header,) = struct.unpack_from("<I", data, 0x3C)
    mark, machine, count, optional_size, flags, kind = struct.unpack_from("<4sHH12xHHH", data, header)
    if mark != b"PE\0\0" or kind != _PE_64_BITS or not flags & _PE_IS_LIBRARY:
        raise BinaryError("is not a 64-bit library of Windows")
    sections = list(_table(data, header + 24 + optional_size, count, "<12xIII12xI"))
    _require_within(data, max((start + size for _, size, start, _ in sections), default=0))

    def locate(address: int) -> tuple[int, bool]:
        """Returns an address's place in the file, or -1 for zeroed memory, and whether it is code."""
        for base, size, start, traits in sections:
            if base <= address < base + size:
                return start + address - base, bool(traits & _PE_EXECUTES)
        return -1, False

    def place(address: int) -> int:
        return _require_within(data, locate(address)[0])

    exports, imports = struct.unpack_from("<I4xI", data, header + 24 + 112)
    found, needed = {}, []
    if exports:
        count, addresses, names, ordinals = struct.unpack_from("<24x4I", data, place(exports))
        tables = (
            _table(data, place(at), count, row) for at, row in ((names, "<I"), (ordinals, "<H")) if count
        )
        for (name,), (ordinal,) in zip(*tables, strict=True):
            (address,) = struct.unpack_from("<I", data, place(addresses) + 4 * ordinal)
            found[_text(data, place(name))] = locate(address)[1]
    while imports and (name := struct.unpack_from("<12xI", data, place(imports))[0]):
        needed.append(_text(data, place(name)))
        imports += 20
    own = {name: is_code for name, is_code in found.items() if name not in _OF_MINGW}
    return _Contents(_PE_MACHINES.get(machine, "windows-other"), own, needed)


def _read_mach(data: mmap.mmap) -> _Contents:
    machine, kind, count = struct.unpack_from("<4xI4xII", data)
    if kind not in _MACH_LIBRARIES:
        raise BinaryError("is not a library of macOS")
    at, has_code, needed, symbols = 32, [False], [], []
    for _ in range(count):
        command, size, first = struct.unpack_from("<3I", data, at)
        if command == _SEGMENT:
            start, length, sections = struct.unpack_from("<40x2Q8xI", data, at)
            _require_within(data, start + length)
            has_code += [bool(f & _HAS_INSTRUCTIONS) for (f,) in _table(data, at + 72, sections, "<64xI12x")]
        elif command == _LOAD_LIBRARY:
            needed.append(_text(data, at + first))
        elif command == _SYMBOL_TABLE:
            rows, names = struct.unpack_from("<12x2I", data, at)
            symbols = [(names + name, *rest) for name, *rest in _table(data, first, rows, "<IBB10x")]
        at += max(size, 8)
    exports = {
        _text(data, name).removeprefix("_"): has_code[section]
        for name, traits, section in symbols
        if traits == _EXPORTED_FROM_A_SECTION
    }
    return _Contents(_MACH_MACHINES.get(machine, "macos-other"), exports, needed)


def _table(data: mmap.mmap, start: int, count: int, row: str) -> Iterator[tuple[int, ...]]:
    return struct.iter_unpack(row, data[start : _require_within(data, start + count * struct.calcsize(row))])


def _text(data: mmap.mmap, start: int) -> str:
    end = _require_within(data, data.find(b"\0", start, start + _LONGEST_NAME))
    return data[start:end].decode(errors="replace")


def _require_within(data: mmap.mmap, place: int) -> int:
    if not 0 <= place <= len(data):
        raise IndexError(place)
    return place
