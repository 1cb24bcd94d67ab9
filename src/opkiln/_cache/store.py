"""The store's layout, and lookups in it. docs/cache.md describes the format."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from opkiln._cache import digest
from opkiln._cache.inputs import Checker
from opkiln._cache.path_map import PathMap
from opkiln._formats import CACHE_LAYOUT, Result

ARTIFACT_KINDS = ("libraries", "objects", "headers", "texts")
RESULTS_PER_KEY = 16
LOST_RACE = (errno.ENOENT, errno.ESTALE, errno.EEXIST, errno.ENOTEMPTY)
"""The errors of a writer whose folder another process has just removed or made, or which NFS does not show yet."""
_PAUSES_SECONDS = (0, 0, 0.01, 0.05, 0.2, 0.5, 1, 2, 2)
_T = TypeVar("_T")
# Use is recorded this coarsely so that a thousand ranks do not all write to one shared file.
_USE_RESOLUTION_SECONDS = 1


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.top = os.path.join(folder, CACHE_LAYOUT)

    def path(self, *parts: str) -> str:
        return "/".join((self.top, *parts))

    def results(self, key: str) -> Iterator[Result]:
        """Yields the results in the key's manifest, newest first."""
        return map(json.loads, self._lines("manifests", key))

    def damage(self, result: Result, checker: Checker | None = None) -> Iterator[str]:
        checker = checker or Checker(PathMap({"artifact": self.path(result["artifact"])}))
        return checker.changes_in(result["products"])

    def matches(self, key: str, paths: PathMap, use: bool = True) -> Iterator[Result]:
        """Yields the results whose inputs are unchanged and whose files are whole. `use=False` writes nothing."""
        for result in self.results(key):
            inputs = Checker(paths)
            products = Checker(PathMap({"artifact": self.path(result["artifact"])}))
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
        """Puts a result first in the key's manifest. A race may lose one, which costs only a compile."""
        others = [old for old in self.results(key) if _content(old) != _content(result)]
        self._write_lines("manifests", key, [result, *others][:RESULTS_PER_KEY])

    def read_note(self, key: str, kind: str = "notes") -> Any:
        """Returns a small stored value that saves work, or None if there is none."""
        return next(map(json.loads, self._lines(kind, key)), None)

    def write_note(self, key: str, value: object, kind: str = "notes") -> None:
        with contextlib.suppress(OSError):
            self._write_lines(kind, key, [value])

    def make_folder(self, *parts: str) -> str:
        """Makes and returns a folder of the store, with the cache folder's permissions whatever the umask."""
        path = self.path(*parts)
        if not os.path.isdir(path):
            if parts:
                self.make_folder(*parts[:-1])
            with contextlib.suppress(FileExistsError):
                self.retrying(lambda: os.mkdir(path, self.mode()), (errno.ENOENT, errno.ESTALE))
                self.retrying(lambda: os.chmod(path, self.mode()))
        return path

    def retrying(self, write: Callable[[], _T], errors: tuple[int, ...] = LOST_RACE) -> _T:
        """Tries `write` again, for some seconds, while it loses races."""
        for pause in _PAUSES_SECONDS:
            try:
                return write()
            except OSError as error:
                if error.errno not in errors or not os.path.isdir(self.folder):
                    raise
            time.sleep(pause)
        return write()

    def mode(self) -> int:
        mode = os.stat(self.folder).st_mode
        shared_on_purpose = mode & 0o2000
        return mode & (0o2775 if shared_on_purpose else 0o755)

    def write_file(self, kind: str, name: str, data: bytes) -> str:
        """Writes a file so that readers see all of it or none, and returns its path."""
        return self.retrying(lambda: self._write_file(kind, name, data))

    def _write_file(self, kind: str, name: str, data: bytes) -> str:
        path = os.path.join(self.make_folder(*filter(None, kind.split("/"))), name)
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


def is_of_a_cache(path: str) -> bool:
    """Returns whether a path leads through a store, as a project's patterns do when a cache lies inside it."""
    parts = path.split("/")
    return any(
        layout == CACHE_LAYOUT and kind in (*ARTIFACT_KINDS, "trees", "tmp") and len(name) == digest.LENGTH
        for layout, kind, name in zip(parts, parts[1:], parts[2:], strict=False)
    )


def _content(result: Result) -> object:
    """Returns what makes two results the same, fingerprints aside."""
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
