"""The store's layout, and lookups in it. docs/cache.md describes the format."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import Any

from opkiln._cache import digest
from opkiln._cache.anchors import Anchors
from opkiln._cache.inputs import Checker, Facts, Inputs
from opkiln._records import TypedDict

LAYOUT = "v1"
RESULTS_PER_KEY = 16
# Use is recorded this coarsely so that a thousand ranks do not all write to one shared file.
_USE_RESOLUTION_SECONDS = 1


class Result(TypedDict):
    """One line of a manifest: with these inputs, a key gave this artifact."""

    inputs: Inputs
    artifact: str
    """Its folder within the store: kind/digest."""
    products: Facts
    variant: list[str]
    """What else tells this result from others of its key: its GPU architectures."""
    data: Any


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.top = os.path.join(folder, LAYOUT)

    def path(self, *parts: str) -> str:
        return "/".join((self.top, *parts))

    def results(self, key: str) -> Iterator[Result]:
        """Newest first."""
        return map(json.loads, self._lines("manifests", key))

    def damage(self, result: Result, checker: Checker | None = None) -> Iterator[str]:
        checker = checker or Checker(Anchors({"artifact": self.path(result["artifact"])}))
        return checker.changes_in(result["products"])

    def matches(self, key: str, anchors: Anchors, use: bool = True) -> Iterator[Result]:
        """The results whose inputs are as they were and whose files are whole. `use=False` writes nothing."""
        for result in self.results(key):
            inputs = Checker(anchors)
            products = Checker(Anchors({"artifact": self.path(result["artifact"])}))
            if any(inputs.changes(result["inputs"])) or any(self.damage(result, products)):
                continue
            if use:
                with contextlib.suppress(OSError):  # a read-only cache still serves
                    _mark_used(self.path(result["artifact"]))
                    _mark_used(self.path("manifests", key))
                    if inputs.renewed or products.renewed:
                        self.remember(key, result)
            yield result

    def remember(self, key: str, result: Result) -> None:
        """Two writers may lose one's result. That costs a compile, never a wrong answer."""
        others = [old for old in self.results(key) if _content(old) != _content(result)]
        self._write_lines("manifests", key, [result, *others][:RESULTS_PER_KEY])

    def read_note(self, key: str, kind: str = "notes") -> Any:
        """A small value that saves work; None if there is none."""
        return next(map(json.loads, self._lines(kind, key)), None)

    def write_note(self, key: str, value: object, kind: str = "notes") -> None:
        with contextlib.suppress(OSError):
            self._write_lines(kind, key, [value])

    def make_folder(self, *parts: str) -> str:
        """Everything takes its permissions from the cache's folder, whatever the umask."""
        path = self.path(*parts)
        if not os.path.isdir(path):
            if parts:
                self.make_folder(*parts[:-1])
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, self.mode())
                os.chmod(path, self.mode())
        return path

    def mode(self) -> int:
        mode = os.stat(self.folder).st_mode
        shared_on_purpose = mode & 0o2000
        return mode & (0o2775 if shared_on_purpose else 0o755)

    def write_file(self, kind: str, name: str, data: bytes) -> str:
        """Readers see all of the file or none of it."""
        path = os.path.join(self.make_folder(kind), name)
        partial = os.path.join(self.make_folder("tmp"), os.urandom(digest.LENGTH // 2).hex())
        try:
            with open(partial, "xb") as file:
                os.fchmod(file.fileno(), self.mode() & 0o666)
                file.write(data)
            os.replace(partial, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            raise
        return path

    def _lines(self, kind: str, key: str) -> Iterator[bytes]:
        try:
            with open(self.path(kind, key), "rb") as file:
                lines = file.read().splitlines()
        except OSError:
            return
        for line in lines:
            checksum, _, text = line.partition(b" ")
            # With the key inside the checksum, a whole file under the wrong name fails too.
            if checksum == digest.of_bytes(key.encode() + text).encode():
                yield text

    def _write_lines(self, kind: str, key: str, values: list[Any]) -> None:
        texts = (json.dumps(value, separators=(",", ":")) for value in values)
        lines = (f"{digest.of_bytes((key + text).encode())} {text}\n" for text in texts)
        self.write_file(kind, key, "".join(lines).encode())


def _content(result: Result) -> object:
    """What makes two results the same, fingerprints aside."""
    inputs = result["inputs"]
    return (
        result["variant"],
        inputs["root"],
        inputs["queries"],
        [
            {name: known[0] for name, known in (*facts["files"].items(), *facts["absent"].items())}
            for facts in (inputs["project"], inputs["toolchain"])
        ],
    )


def _mark_used(path: str) -> None:
    if time.time() - os.stat(path).st_mtime > _USE_RESOLUTION_SECONDS:
        os.utime(path)
