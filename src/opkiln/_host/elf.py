"""Reads 64-bit little-endian ELF files. It holds no opinion on what it finds.

Written on `struct` because importing a general ELF library takes longer than compiling a small operator.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple, Self

_SYMTAB, _DYNAMIC, _DYNSYM = 2, 6, 11
_VERNEED, _VERSYM = 0x6FFFFFFE, 0x6FFFFFFF
_NEEDED, _SONAME = 1, 14
_MACHINES = {62: "x86_64", 183: "aarch64", 21: "ppc64le", 243: "riscv64"}


class ElfError(ValueError):
    """Completes the sentence "FILE ..."."""


class Symbol(NamedTuple):
    name: str
    defined: bool
    local: bool
    weak: bool
    hidden: bool
    function: bool


class _Section(NamedTuple):
    kind: int
    offset: int
    size: int
    link: int
    info: int


class ElfFile:
    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            header = file.read(64)
            if header[:4] != b"\x7fELF":
                raise ElfError("is not an ELF file")
            if header[4:6] != b"\x02\x01":
                raise ElfError("is not for a 64-bit little-endian machine")
            if len(header) < 64:
                raise ElfError("is truncated")
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        code, table, count = struct.unpack("<18xH20xQ12xH2x", header)
        self.machine = _MACHINES.get(code, f"machine {code}")
        rows = self._bytes(table, count * 64)
        self._sections = [_Section(*row) for row in struct.iter_unpack("<4xI16xQQII16x", rows)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._data.close()

    def dynamic_symbols(self) -> list[Symbol]:
        return self._symbols(_DYNSYM)

    def static_symbols(self) -> list[Symbol]:
        """Empty if the file is stripped."""
        return self._symbols(_SYMTAB)

    def needed(self) -> list[str]:
        return self._dynamic_strings(_NEEDED)

    def soname(self) -> str | None:
        return next(iter(self._dynamic_strings(_SONAME)), None)

    def versioned_imports(self) -> Iterator[tuple[str, str, str]]:
        """Library, version and name of each import that asks for a version."""
        versions = {}
        for section in self._of_kind(_VERNEED):
            offset = section.offset
            for _ in range(section.info):
                count, library, first, following = struct.unpack("<2xHIII", self._bytes(offset, 16))
                item = offset + first
                for _ in range(count):
                    index, name, step = struct.unpack("<6xHII", self._bytes(item, 16))
                    versions[index] = (self._string(section, library), self._string(section, name))
                    item += step
                offset += following
        for section in self._of_kind(_VERSYM):
            for (index,), symbol in zip(self._rows(section, "<H"), self.dynamic_symbols(), strict=False):
                if index in versions and not symbol.defined:
                    yield (*versions[index], symbol.name)

    def _symbols(self, kind: int) -> list[Symbol]:
        return [
            Symbol(self._string(table, name), index != 0, info >> 4 == 0, info >> 4 == 2, other & 3 in (1, 2),
                   info & 15 in (2, 10))
            for table in self._of_kind(kind)
            for name, info, other, index in self._rows(table, "<IBBH16x")
        ]  # fmt: skip

    def _dynamic_strings(self, wanted: int) -> list[str]:
        return [
            self._string(section, value)
            for section in self._of_kind(_DYNAMIC)
            for tag, value in self._rows(section, "<qQ")
            if tag == wanted
        ]

    def _of_kind(self, kind: int) -> list[_Section]:
        return [section for section in self._sections if section.kind == kind]

    def _rows(self, section: _Section, layout: str) -> Iterator[tuple[int, ...]]:
        whole = section.size - section.size % struct.calcsize(layout)
        return struct.iter_unpack(layout, self._bytes(section.offset, whole))

    def _string(self, user: _Section, offset: int) -> str:
        if user.link >= len(self._sections):
            raise ElfError("is damaged")
        start = self._sections[user.link].offset + offset
        return os.fsdecode(self._data[start : self._data.find(b"\0", start)])

    def _bytes(self, offset: int, size: int) -> bytes:
        if offset + size > len(self._data):
            raise ElfError("is truncated")
        return self._data[offset : offset + size]
