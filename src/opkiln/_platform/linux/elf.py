"""Reads 64-bit little-endian ELF files. It holds no opinion on what it finds.

Written on `struct` because importing a general ELF library takes longer than compiling a small operator.
"""

from __future__ import annotations

import itertools
import mmap
import os
import struct
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Literal, NamedTuple, Self

from opkiln._base.namedtuple import cached_property
from opkiln._platform.binary import BinaryError, BrokenBinaryError, Symbol

_SYMTAB, _STRTAB, _RELA, _DYNAMIC, _DYNSYM = 2, 3, 4, 6, 11
_GNU_HASH, _VERDEF, _VERNEED, _VERSYM = 0x6FFFFFF6, 0x6FFFFFFD, 0x6FFFFFFE, 0x6FFFFFFF
_NEEDED, _SONAME, _RPATH, _RUNPATH, _FLAGS_1 = 1, 14, 15, 29, 0x6FFFFFFB
_NO_DEFAULT_FOLDERS, _POSITION_INDEPENDENT_PROGRAM = 0x800, 0x8000000
_OLD_VERSION = 0x8000
_STACK_SEGMENT = 0x6474E551
_OBJECT_FILE, _SHARED_FILE = 1, 3
_LOCAL, _WEAK = 0, 2
_FUNCTION, _SOURCE_FILE, _INDIRECT_FUNCTION = 2, 4, 10
_INTERNAL, _HIDDEN = 1, 2
_VARIABLE = 1
_SYMBOL = struct.Struct("<IBBH16x")
_WORD = struct.Struct("<I")
# Up to this many names, a scan of the strings for each is faster than one walk over all symbols.
_FEW_NAMES = 8
_MACHINES = {62: "x86_64", 183: "aarch64", 21: "ppc64le", 243: "riscv64"}


class Import(NamedTuple):
    name: str
    weak: bool
    version: str | None = None
    library: str | None = None
    """The file that had this version at link time."""


class VersionNeed(NamedTuple):
    library: str
    version: str
    weak: bool


class _Section(NamedTuple):
    kind: int
    offset: int
    size: int
    link: int


class ElfFile:
    def __init__(self, path: str) -> None:
        self.path = path
        with open(path, "rb") as file:
            header = file.read(64)
            if header[:4] != b"\x7fELF":
                raise BinaryError("is not an ELF file")
            if header[4:6] != b"\x02\x01":
                raise BinaryError("is not for a 64-bit little-endian machine")
            if len(header) < 64:
                raise BrokenBinaryError("is truncated")
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._type, code, segments, table, segment_count, count = struct.unpack("<16xHH12xQQ8xH2xH2x", header)
        self.machine = _MACHINES.get(code, f"machine {code}")
        if table and not count:  # too many for the header's field
            (count,) = struct.unpack("<32xQ", self._bytes(table, 40))
        rows = self._bytes(table, count * 64)
        self._sections = [_Section(*row) for row in struct.iter_unpack("<4xI16xQQI20x", rows)]
        self._segments = segments, segment_count * 56
        if not self._sections:
            self._sections = self._sections_from_segments(self._bytes(*self._segments))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._data.close()

    def dynamic_symbols(self) -> list[Symbol]:
        return self._symbols(_DYNSYM)

    def static_symbols(self) -> list[Symbol]:
        """Returns the full symbol table, which is empty if the file is stripped."""
        return self._symbols(_SYMTAB)

    def variables(self, part: str) -> list[tuple[str, int]]:
        rows = ((table, row) for table in self._of_kind(_SYMTAB) for row in self._rows(table, "<IB3xQ8x"))
        found = (
            (self._string(table, name), value)
            for table, (name, info, value) in rows
            if info % 16 == _VARIABLE
        )
        return [(name, value) for name, value in found if part in name]

    def needed(self) -> list[str]:
        return self._dynamic_strings(_NEEDED)

    def soname(self) -> str | None:
        return next(iter(self._dynamic_strings(_SONAME)), None)

    def rpath(self) -> list[str]:
        return [entry for value in self._dynamic_strings(_RPATH) if value for entry in value.split(":")]

    def runpath(self) -> list[str]:
        return [entry for value in self._dynamic_strings(_RUNPATH) if value for entry in value.split(":")]

    def run_path(self) -> list[str]:
        return self.runpath() or self.rpath()

    def rename(self, names: Mapping[str, str]) -> None:
        places = [(section, value) for section, tag, value in self._dynamic if tag in (_NEEDED, _SONAME)]
        for section in self._of_kind(_VERNEED):
            places += [(section, library) for _, (library,) in self._chain(section.offset, "<4xI4xI")]
        with open(self.path, "r+b") as file:
            for section, offset in [place for place in places if self._string(*place) in names]:
                old = self._string(section, offset)
                os.pwrite(
                    file.fileno(), os.fsencode(names.get(old, old)), self._strings_of(section).offset + offset
                )

    def is_library(self) -> bool:
        """Returns whether it is a shared library, and neither a program nor an object file."""
        is_program = self._has_flag(_POSITION_INDEPENDENT_PROGRAM)
        return self._type == _SHARED_FILE and bool(self._dynamic) and not is_program

    def needs_executable_stack(self) -> bool:
        flags = dict(struct.iter_unpack("<II48x", self._bytes(*self._segments)))
        # On x86-64 a library that does not say is taken to need one.
        return bool(flags.get(_STACK_SEGMENT, self.machine == "x86_64") & 1)

    def is_stripped(self) -> bool:
        return not self._of_kind(_SYMTAB)

    def shuns_default_folders(self) -> bool:
        return self._has_flag(_NO_DEFAULT_FOLDERS)

    def source_name(self) -> str | None:
        """Returns the name of the source that an object file was compiled from."""
        for table in self._of_kind(_SYMTAB) if self._type == _OBJECT_FILE else ():
            for name, info, _, _ in self._rows(table, _SYMBOL.format):
                if info & 15 == _SOURCE_FILE:
                    return self._string(table, name)
        return None

    def versioned_imports(self) -> Iterator[tuple[str, str, str]]:
        """Yields the library, version and name of each import that asks for a version."""
        return ((i.library, i.version, i.name) for i in self.imports() if i.library and i.version)

    def version_needs(self) -> list[VersionNeed]:
        return list(self._needs.values())

    def versions(self) -> list[str]:
        """Returns the symbol versions that it defines."""
        return list(self._versions.values())

    def imports(self) -> list[Import]:
        """Returns the symbols that a library or an object file leaves undefined."""
        found = []
        for table in self._of_kind(_DYNSYM) or self._of_kind(_SYMTAB):
            for index in _positions(self._column(table, "H", 3), bytes(2)):
                symbol = self._symbol(table, index)
                if symbol.name and not symbol.local:
                    need = self._needs.get(self._version_index(index) & ~_OLD_VERSION)
                    found.append(
                        Import(symbol.name, symbol.weak, *((need.version, need.library) if need else ()))
                    )
        return found

    def relocated(self, names: Collection[str]) -> set[str]:
        """Returns those of these imports that the dynamic linker has to bind. It ignores the others."""
        used: set[int] = set()
        for section in self._of_kind(_RELA):
            if section.link < len(self._sections) and self._sections[section.link].kind == _DYNSYM:
                used.update(memoryview(self._column(section, "I", 3)).cast("I"))
        return {
            name
            for table in self._of_kind(_DYNSYM)
            for index in _positions(self._column(table, "H", 3), bytes(2))
            if index in used and (name := self._symbol(table, index).name) in names
        }

    def exports(self, name: str, version: str | None = None) -> bool:
        """Returns whether a reference from another file would bind to a symbol of this one."""
        for table, index in self._entries(name):
            symbol = self._symbol(table, index)
            if symbol.name != name or not symbol.defined or symbol.local:
                continue
            if table.kind == _SYMTAB:  # within one link, visibility does not count
                return True
            if not symbol.hidden and self._has_version(index, version):
                return True
        return False

    def exports_containing(self, fragment: str) -> Iterator[str]:
        for table in self._of_kind(_DYNSYM) or self._of_kind(_SYMTAB):
            strings = self._strings_of(table)
            for position in self._occurrences(strings, os.fsencode(fragment)):
                start = self._data.rfind(b"\0", strings.offset, position) + 1 or strings.offset
                name = self._string(table, start - strings.offset)
                # The linker stores a name that ends another only once.
                for spelling in dict.fromkeys((name, name[max(name.find("_Z"), 0) :])):
                    if fragment in spelling and self.exports(spelling):
                        yield spelling

    def definitions(self, names: Collection[str]) -> set[str]:
        """Returns those of `names` that the full symbol table defines, exported or not; none if it is stripped."""
        found = set()
        for table in self._of_kind(_SYMTAB):
            strings = self._strings_of(table)
            wanted = {os.fsencode(name) for name in names}
            if len(wanted) <= _FEW_NAMES:
                starts = [start for name in wanted for start in self._occurrences(strings, name + b"\0")]
                words = ((start - strings.offset).to_bytes(8, "little")[:4] for start in starts)
                offsets = self._column(table, "I", 0) if starts else b""
                indices = [index for word in words for index in _positions(offsets, word)]
            else:
                data, offsets = self._data, self._column(table, "I", 0)
                starts = [strings.offset + at for at in memoryview(offsets).cast("I")]
                indices = [i for i, at in enumerate(starts) if data[at : data.find(b"\0", at)] in wanted]
            found |= {symbol.name for i in indices if (symbol := self._symbol(table, i)).defined}
            # A framework's table is 100 MB, which would otherwise stay resident.
            self._data.madvise(mmap.MADV_DONTNEED)
        return found

    def _entries(self, name: str) -> list[tuple[_Section, int]]:
        """Returns the table and index of each symbol that may have this name."""
        if not self._hash_table:
            return self._index.get(name, [])
        table, buckets, bucket_count, chains = self._hash_table
        code, entries = _gnu_hash(name), []
        try:
            (index,) = _WORD.unpack_from(self._data, buckets + code % bucket_count * 4)
            while index:
                (other,) = _WORD.unpack_from(self._data, chains + index * 4)
                if other | 1 == code | 1:
                    entries.append((table, index))
                index = 0 if other & 1 else index + 1
        except struct.error:
            raise BrokenBinaryError("is damaged") from None
        return entries

    @cached_property
    def _hash_table(self) -> tuple[_Section, int, int, int] | None:
        for section, table in zip(self._of_kind(_GNU_HASH), self._of_kind(_DYNSYM), strict=False):
            bucket_count, first, filter_words = struct.unpack("<III", self._bytes(section.offset, 12))
            buckets = section.offset + 16 + filter_words * 8
            if bucket_count:
                return table, buckets, bucket_count, buckets + (bucket_count - first) * 4
        return None

    @cached_property
    def _index(self) -> dict[str, list[tuple[_Section, int]]]:
        """Indexes the symbols by name, for object files and for libraries without a GNU hash table."""
        index: dict[str, list[tuple[_Section, int]]] = {}
        for table in self._of_kind(_DYNSYM) or self._of_kind(_SYMTAB):
            for number, row in enumerate(self._rows(table, _SYMBOL.format)):
                index.setdefault(self._string(table, row[0]), []).append((table, number))
        return index

    def _has_version(self, index: int, wanted: str | None) -> bool:
        """Returns whether a symbol meets a reference to the `wanted` version, as glibc decides it."""
        number = self._version_index(index)
        plain, old = number & ~_OLD_VERSION, number & _OLD_VERSION
        if wanted is None:
            return plain <= 2 or not old
        return self._versions.get(plain) == wanted or number <= 1

    def _version_index(self, index: int) -> int:
        for section in self._version_tables:
            return int.from_bytes(self._bytes(section.offset + index * 2, 2), "little")
        return 1

    @cached_property
    def _version_tables(self) -> list[_Section]:
        return self._of_kind(_VERSYM)

    @cached_property
    def _needs(self) -> dict[int, VersionNeed]:
        needs = {}
        for section in self._of_kind(_VERNEED):
            for offset, (library, first) in self._chain(section.offset, "<4xIII"):
                for _, (flags, index, name) in self._chain(offset + first, "<4xHHII"):
                    names = self._string(section, library), self._string(section, name)
                    needs[index & ~_OLD_VERSION] = VersionNeed(*names, weak=bool(flags & 2))
        return needs

    @cached_property
    def _versions(self) -> dict[int, str]:
        return {
            index: self._string(section, _WORD.unpack(self._bytes(offset + first, 4))[0])
            for section in self._of_kind(_VERDEF)
            for offset, (index, first) in self._chain(section.offset, "<4xH6xII")
        }

    def _chain(self, offset: int, layout: str) -> Iterator[tuple[int, list[int]]]:
        """Yields the offset and fields of each record in a chain, whose last field is the distance to the next."""
        step = 1
        while step:
            *fields, step = struct.unpack(layout, self._bytes(offset, struct.calcsize(layout)))
            yield offset, fields
            offset += step

    def _symbols(self, kind: int) -> list[Symbol]:
        return [
            _make_symbol(self._string(table, name), info, other, index)
            for table in self._of_kind(kind)
            for name, info, other, index in self._rows(table, _SYMBOL.format)
        ]

    def _symbol(self, table: _Section, index: int) -> Symbol:
        name, info, other, section = _SYMBOL.unpack(self._bytes(table.offset + index * 24, 24))
        return _make_symbol(self._string(table, name), info, other, section)

    def _column(self, table: _Section, code: Literal["H", "I"], position: int) -> bytes:
        """Returns one field of each 24-byte row, packed, without a Python object per row."""
        rows = memoryview(self._bytes(table.offset, table.size - table.size % 24)).cast(code)
        return rows[position :: 24 // rows.itemsize].tobytes()

    def _occurrences(self, section: _Section, text: bytes) -> Iterator[int]:
        position, end = section.offset - 1, section.offset + section.size
        while (position := self._data.find(text, position + 1, end)) >= 0:
            yield position

    @cached_property
    def _dynamic(self) -> list[tuple[_Section, int, int]]:
        entries = ((s, tag, value) for s in self._of_kind(_DYNAMIC) for tag, value in self._rows(s, "<qQ"))
        return list(itertools.takewhile(lambda entry: entry[1], entries))

    def _has_flag(self, flag: int) -> bool:
        return any(tag == _FLAGS_1 and value & flag for _, tag, value in self._dynamic)

    def _sections_from_segments(self, rows: bytes) -> list[_Section]:
        """Rebuilds the sections that the dynamic linker uses. It needs no section table, so some tools strip it."""
        segments = list(struct.iter_unpack("<I4xQQ8xQ16x", rows))
        if any(offset + size > len(self._data) for _, offset, _, size in segments):
            raise BrokenBinaryError("is truncated")
        dynamic = [_Section(_DYNAMIC, offset, size, 0) for kind, offset, _, size in segments if kind == 2]
        tags = {tag: value for section in dynamic for tag, value in self._rows(section, "<qQ")}

        def at(kind: int, tag: int, size: int = 0, link: int = 0) -> list[_Section]:
            return [
                _Section(kind, offset + tags[tag] - address, size, link)
                for segment, offset, address, length in segments
                if segment == 1 and 0 <= tags.get(tag, -1) - address < length
            ][:1]

        # The tags: 2 PLTRELSZ, 4 HASH, 5 STRTAB, 6 SYMTAB, 7 RELA, 8 RELASZ, 10 STRSZ, 23 JMPREL.
        relocations = at(_RELA, 7, tags.get(8, 0), 1) + at(_RELA, 23, tags.get(2, 0), 1)
        hashes = at(_GNU_HASH, 0x6FFFFEF5)
        # No tag gives the number of symbols: it is past the last that anything refers to.
        counts = [max(memoryview(self._column(r, "I", 3)).cast("I"), default=0) + 1 for r in relocations]
        counts += [_WORD.unpack(self._bytes(section.offset + 4, 4))[0] for section in at(0, 4)]
        counts += [self._hashed_count(section.offset) for section in hashes]
        tables = at(_STRTAB, 5, tags.get(10, 0)) + at(_DYNSYM, 6, max(counts, default=0) * 24)
        versions = at(_VERSYM, 0x6FFFFFF0) + at(_VERDEF, 0x6FFFFFFC) + at(_VERNEED, 0x6FFFFFFE)
        return [*tables, *dynamic, *relocations, *hashes, *versions] if len(tables) == 2 else []

    def _hashed_count(self, offset: int) -> int:
        bucket_count, first, filter_words = struct.unpack("<III", self._bytes(offset, 12))
        buckets = offset + 16 + filter_words * 8
        last = max(memoryview(self._bytes(buckets, bucket_count * 4)).cast("I"), default=0)
        while last and not self._bytes(buckets + (bucket_count + last - first) * 4, 1)[0] & 1:
            last += 1
        return last + 1

    def _dynamic_strings(self, wanted: int) -> list[str]:
        return [self._string(section, value) for section, tag, value in self._dynamic if tag == wanted]

    def _of_kind(self, kind: int) -> list[_Section]:
        return [section for section in self._sections if section.kind == kind]

    def _rows(self, section: _Section, layout: str) -> Iterator[tuple[int, ...]]:
        whole = section.size - section.size % struct.calcsize(layout)
        return struct.iter_unpack(layout, self._bytes(section.offset, whole))

    def _strings_of(self, user: _Section) -> _Section:
        strings = self._sections[user.link] if user.link < len(self._sections) else None
        if not strings or strings.offset + strings.size > len(self._data):
            raise BrokenBinaryError("is damaged")
        return strings

    def _string(self, user: _Section, offset: int) -> str:
        strings = self._strings_of(user)
        if offset > strings.size:
            raise BrokenBinaryError("is damaged")
        start = strings.offset + offset
        return os.fsdecode(self._data[start : self._data.find(b"\0", start)])

    def _bytes(self, offset: int, size: int) -> bytes:
        if offset < 0 or offset + size > len(self._data):
            raise BrokenBinaryError("is truncated")
        return self._data[offset : offset + size]


def _make_symbol(name: str, info: int, other: int, section: int) -> Symbol:
    binding, kind = divmod(info, 16)
    is_hidden, is_function = other & 3 in (_INTERNAL, _HIDDEN), kind in (_FUNCTION, _INDIRECT_FUNCTION)
    return Symbol(name, section != 0, binding == _LOCAL, binding == _WEAK, is_hidden, is_function)


def _positions(column: bytes, value: bytes) -> Iterator[int]:
    """Yields the rows of a packed column that hold `value`."""
    at = -1
    while (at := column.find(value, at + 1)) >= 0:
        if at % len(value) == 0:
            yield at // len(value)


@lru_cache(maxsize=4096)
def _gnu_hash(name: str) -> int:
    code = 5381
    for byte in os.fsencode(name):
        code = (code * 33 + byte) & 0xFFFFFFFF
    return code
