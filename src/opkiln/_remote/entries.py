"""The remote's format: an index for each key, and a pack for each library. docs/clusters.md describes it."""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import os
import re
import shutil
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opkiln._cache import digest
from opkiln._formats import (
    REMOTE_LAYOUT,
    Entry,
    FileState,
    Result,
    read_record,
)
from opkiln._remote.keys import Keys

LARGEST_INDEX = 2**26
LARGEST_LIBRARY = 2**32
_BLOCK = 2**20


class Line(NamedTuple):
    """One entry of an index, as it is stored."""

    checksum: str
    subject: str
    """A digest of its inputs and variant. A new line replaces the same signer's line on the same subject."""
    signer: str
    signature: str
    text: str

    def is_whole(self, key: str) -> bool:
        return self.checksum == digest.of_bytes(_message(key, self.text))

    def is_accepted(self, key: str, keys: Keys) -> bool:
        return keys.accept(self.signer, self.signature, _message(key, self.text))

    def entry(self) -> Entry:
        """Parses and checks the entry. Raises ValueError, KeyError or TypeError for one that no opkiln wrote."""
        entry: Entry = json.loads(self.text)
        record, files = read_record(entry["record"]), entry["files"]
        if not all(re.fullmatch(r"[^./\0][^/\0]*", name) for name in files):
            raise ValueError("it names a file outside its own folder")
        if not {record["file"], *record["companions"]} <= files.keys():
            raise ValueError("its record names a file that it lacks")
        if min(size for size, _ in files.values()) < 0 or size_of(entry) > LARGEST_LIBRARY:
            raise ValueError(f"it is larger than {LARGEST_LIBRARY >> 30} GiB")
        return entry


def index_path(key: str) -> str:
    return f"{REMOTE_LAYOUT}/indexes/{key}"


def pack_path(entry: Entry) -> str:
    return f"{REMOTE_LAYOUT}/packs/{digest.of_value(entry['files'])}"


def size_of(entry: Entry) -> int:
    return sum(size for size, _ in entry["files"].values())


def entry_for(result: Result, folder: str) -> Entry:
    """Makes a result's entry, without stat fingerprints and without the request, which may hold private defines."""

    def portable(facts: FileState) -> FileState:
        files, absent = (
            {name: [known[0], None] for name, known in part.items()}
            for part in (facts["files"], facts["absent"])
        )
        return {"files": files, "absent": absent}

    inputs = result["inputs"].copy()
    inputs["project"], inputs["toolchain"] = portable(inputs["project"]), portable(inputs["toolchain"])
    files = {}
    for name in sorted(name.removeprefix("<artifact>/") for name in result["products"]["files"]):
        with open(os.path.join(folder, name), "rb") as file:
            files[name] = (os.fstat(file.fileno()).st_size, hashlib.file_digest(file, "sha256").hexdigest())
    return {
        "inputs": inputs,
        "variant": result["variant"],
        "record": result["data"]["record"],
        "files": files,
    }


def line_for(key: str, entry: Entry, keys: Keys) -> Line:
    text = json.dumps(entry, sort_keys=True, separators=(",", ":"))
    message, subject = _message(key, text), digest.of_value([entry["inputs"], entry["variant"]])
    return Line(digest.of_bytes(message), subject, keys.signer, keys.sign(message), text)


def write_index(lines: Sequence[Line]) -> bytes:
    return gzip.compress("".join(f"{' '.join(line)}\n" for line in lines).encode(), 6, mtime=0)


def read_index(data: bytes) -> list[Line]:
    """Returns the lines of a compressed index. Raises ValueError if it is not one."""
    text = _read(gzip.GzipFile(fileobj=io.BytesIO(data)), LARGEST_INDEX + 1)
    rows = [row.split(" ", len(Line._fields) - 1) for row in text.decode().splitlines()]
    if len(text) > LARGEST_INDEX or not rows or any(len(row) != len(Line._fields) for row in rows):
        raise ValueError("it is no index")
    return [Line(*row) for row in rows]


def pack(entry: Entry, folder: str) -> bytes:
    packed = io.BytesIO()
    with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=3, mtime=0) as target:
        for name in entry["files"]:
            with open(os.path.join(folder, name), "rb") as file:
                shutil.copyfileobj(file, target)
    return packed.getvalue()


def unpack(files: Mapping[str, tuple[int, str]], packed: str, folder: str) -> list[str]:
    """Writes a pack's files into `folder` and returns their paths. Raises ValueError if it is damaged.

    A pack has neither names nor sizes of its own, so it gives just what its entry states.
    """
    with gzip.GzipFile(packed) as source:
        for name, (size, wanted) in files.items():
            content = hashlib.sha256()
            with open(os.path.join(folder, name), "xb") as file:
                os.fchmod(file.fileno(), 0o700)
                while block := _read(source, min(_BLOCK, size - file.tell())):
                    content.update(block)
                    file.write(block)
            if content.hexdigest() != wanted:
                raise ValueError("its content does not match its digest")
    return [os.path.join(folder, name) for name in files]


def _read(source: gzip.GzipFile, size: int) -> bytes:
    try:
        return source.read(size)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ValueError("it is cut short, or is not gzip") from None


def _message(key: str, text: str) -> bytes:
    """Returns the bytes to checksum and sign. They hold the key, so that an entry serves only its own request."""
    return f"opkiln remote {REMOTE_LAYOUT}\n{key}\n{text}".encode()
