"""Which GPU architectures a binary has code for, read from the containers that nvcc embeds."""

from __future__ import annotations

import contextlib
import mmap
import struct

_CONTAINER = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_KINDS = {1: "compute", 2: "sm"}
_SUFFIXES = {0x100000: "a", 0x200000: "f"}


def codes_in(path: str) -> list[str]:
    codes = set()
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.find(_CONTAINER)
        while start >= 0:
            entry = start + 16
            with contextlib.suppress(struct.error):  # the same bytes by chance
                end = min(len(data), entry + struct.unpack_from("<Q", data, start + 8)[0])
                while entry < end:
                    kind, header, size, number, flags = struct.unpack_from("<H2xIQ12xI8xQ", data, entry)
                    if header < 48:
                        break
                    if kind in _KINDS:
                        suffix = "".join(letter for bit, letter in _SUFFIXES.items() if flags & bit)
                        codes.add((number, f"{_KINDS[kind]}_{number}{suffix}"))
                    entry += header + size
            start = data.find(_CONTAINER, start + 16)
    return [code for _, code in sorted(codes)]
