"""Digests of content, and the stat fingerprints that save computing them."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Callable
from typing import TypeVar, cast

LENGTH = 40
# Some file systems keep time in whole seconds, so a second write this soon may leave the stat unchanged.
SETTLING_NS = 2_000_000_000

_T = TypeVar("_T")
_known: dict[str, tuple[int, str]] = {}
_parsed: dict[tuple[str, object], tuple[str, object]] = {}


def of_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:LENGTH]


def of_value(value: object) -> str:
    return of_bytes(json.dumps(value, sort_keys=True).encode())


def fingerprint(stat: os.stat_result) -> int:
    return hash((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))


def settled_fingerprint(stat: os.stat_result) -> int | None:
    """Returns the fingerprint, or None while an equal fingerprint would not yet prove equal content."""
    return fingerprint(stat) if time.time_ns() - stat.st_ctime_ns > SETTLING_NS else None


def parsed(path: str, parse: Callable[[bytes], _T]) -> _T:
    """Returns `parse` of a file's content, which is worked out again only when that changes."""
    known = _parsed.get((path, parse))
    if not known or known[0] != of_file(path)[0]:
        with open(path, "rb") as file:
            data = file.read()
        known = _parsed[path, parse] = (of_bytes(data), parse(data))
    return cast(_T, known[1])


def of_file(path: str) -> tuple[str, int | None]:
    """Returns a file's digest, and the fingerprint that may stand for it from now on, if there is one yet."""
    with open(path, "rb") as file:
        settled = settled_fingerprint(os.fstat(file.fileno()))
        known = _known.get(path)
        if known and known[0] == settled:
            return known[1], settled
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:LENGTH]
    if settled is not None:
        _known[path] = (settled, digest)
    return digest, settled
