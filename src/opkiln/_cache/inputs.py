"""What a build read, and whether it would read the same today."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from opkiln._cache import digest
from opkiln._cache.anchors import Anchors
from opkiln._records import TypedDict


class Facts(TypedDict):
    files: dict[str, list[Any]]
    """Anchored path: digest and fingerprint. An empty digest says only that the file exists."""
    absent: dict[str, list[Any]]
    """Anchored folder: the names that were sought there in vain, joined by "/", and its fingerprint."""


class Inputs(TypedDict):
    project: Facts
    toolchain: Facts
    """The compiler and the headers and libraries of the system. They leave with the compiler."""
    drivers: list[str]
    """Those files of `toolchain` that are the compiler's commands."""
    queries: dict[str, str]
    """What a build system asked of the machine, and a digest of the answer. See `answer_to`."""
    root: str | None
    """The project's folder, if its sources spell it out: then a copy reads the original's files."""


def no_facts() -> Facts:
    return {"files": {}, "absent": {}}


def answer_to(query: str, anchors: Anchors) -> str:
    """A query is "variable NAME", "glob PATTERN" or "CPU"."""
    kind, _, subject = query.partition(" ")
    if kind == "variable":
        return digest.of_value(os.environ.get(subject))
    if kind == "glob":
        import glob

        label, mark, pattern = subject.partition(">/") if subject[0] == "<" else ("", "", subject[1:])
        folder = anchors.concrete(label + ">") if mark else "/"
        return digest.of_value(
            sorted(glob.glob(pattern, root_dir=folder, recursive=True, include_hidden=True))
        )
    from opkiln._host import cpu

    return digest.of_value(cpu.identity())


class Checker:
    """Compares inputs with the disk. It renews the fingerprints of files whose content is unchanged."""

    def __init__(self, anchors: Anchors) -> None:
        self._anchors = anchors
        self.renewed = False

    def changes(self, inputs: Inputs) -> Iterator[str]:
        if inputs["root"] not in (None, self._anchors.folders.get("root")):
            yield f"the sources name the folder {inputs['root']}"
        yield from self.changes_in(inputs["project"])
        for query, answer in inputs["queries"].items():
            if answer_to(query, self._anchors) != answer:
                yield f"the {query} changed"
        drivers = inputs["drivers"]
        installed = [name for name in drivers if os.path.exists(self._anchors.concrete(name))]
        if len(installed) == len(drivers):
            yield from self.changes_in(inputs["toolchain"])
        else:
            # With no compiler to rebuild with, its headers are gone too, and what fits is accepted.
            files = {name: inputs["toolchain"]["files"][name] for name in installed}
            yield from self.changes_in({"files": files, "absent": {}})

    def changes_in(self, facts: Facts) -> Iterator[str]:
        concrete, fingerprint, stat = self._anchors.concrete, digest.fingerprint, os.stat
        for name, known in facts["files"].items():
            path = name if name[0] == "/" else concrete(name)
            try:
                if fingerprint(stat(path)) == known[1] or not known[0]:
                    continue
                content, settled = digest.of_file(path)
            except OSError:
                yield f"{path or name} is gone"
                continue
            if content != known[0]:
                is_program = name[0] == "<" and name[1:].partition(">")[0].isupper()
                yield f"{path} is not the program that built it" if is_program else f"{path} changed"
            elif settled is not None:
                known[1] = settled
                self.renewed = True
        for name, (sought, known_fingerprint) in facts["absent"].items():
            folder = concrete(name)
            try:
                if fingerprint(stat(folder)) == known_fingerprint:
                    continue
                present = set(os.listdir(folder))
            except OSError:
                continue
            for entry in filter(present.__contains__, sought.split("/")):
                if os.access(f"{folder}/{entry}", os.F_OK):
                    yield f"{folder}/{entry} is new, and the compiler would find it"
