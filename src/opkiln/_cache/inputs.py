"""What a build read, and whether it would read the same today."""

from __future__ import annotations

import os
from collections.abc import Iterator

from opkiln._cache import digest
from opkiln._cache.path_map import PathMap
from opkiln._formats import FileState, Inputs


def no_files() -> FileState:
    return {"files": {}, "absent": {}}


def answer_to(query: str, paths: PathMap) -> str:
    """Returns a digest of today's answer to a query, which is "variable NAME", "glob PATTERN" or "CPU"."""
    kind, _, subject = query.partition(" ")
    if kind == "variable":
        return digest.of_value(os.environ.get(subject))
    if kind == "glob":
        import glob

        label, mark, pattern = subject.partition(">/") if subject[0] == "<" else ("", "", subject[1:])
        folder = paths.to_path(label + ">") if mark else "/"
        return digest.of_value(
            sorted(glob.glob(pattern, root_dir=folder, recursive=True, include_hidden=True))
        )
    from opkiln._platform import cpu

    return digest.of_value(cpu.identity())


class Checker:
    """Compares inputs with the disk. It renews the fingerprints of files whose content is unchanged."""

    def __init__(self, paths: PathMap) -> None:
        self._paths = paths
        self.renewed = False

    def changes(self, inputs: Inputs) -> Iterator[str]:
        if inputs["root"] not in (None, self._paths.folders.get("root")):
            yield f"the sources name the folder {inputs['root']}"
        yield from self.changes_in(inputs["project"])
        for query, answer in inputs["queries"].items():
            if answer_to(query, self._paths) != answer:
                yield f"the {query} changed"
        drivers = inputs["drivers"]
        installed = [name for name in drivers if os.path.exists(self._paths.to_path(name))]
        if len(installed) == len(drivers):
            yield from self.changes_in(inputs["toolchain"])
        else:
            # With no compiler to rebuild with, its headers are gone too, and what fits is accepted.
            files = {name: inputs["toolchain"]["files"][name] for name in installed}
            yield from self.changes_in({"files": files, "absent": {}})

    def changes_in(self, facts: FileState) -> Iterator[str]:
        to_path, fingerprint, stat = self._paths.to_path, digest.fingerprint, os.stat
        for name, known in facts["files"].items():
            path = name if name[0] == "/" else to_path(name)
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
            folder = to_path(name)
            try:
                if fingerprint(stat(folder)) == known_fingerprint:
                    continue
                present = set(os.listdir(folder))
            except OSError:
                continue
            for entry in filter(present.__contains__, sought.split("/")):
                if os.access(f"{folder}/{entry}", os.F_OK):
                    yield f"{folder}/{entry} is new, and the compiler would find it"
