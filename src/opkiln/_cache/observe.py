"""Turns what a compiler or linker read into inputs, and notices if any changed while it ran."""

from __future__ import annotations

import contextlib
import copy
import os
import re
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from opkiln._cache import digest
from opkiln._cache.inputs import answer_to, no_files
from opkiln._cache.mentions import mentions_in, mentions_of
from opkiln._cache.path_map import PathMap
from opkiln._formats import FileState, Inputs

_CLOCK_REALTIME_COARSE = 5  # the clock that stamps files
_REDUNDANT = re.compile(r"/(?:\.?/)+")
_LARGEST_ASSEMBLY = 2**22
Tree = dict[str, "Tree"]


class Observer:
    """Make one just before the tool starts.

    `fixed` folders are not tracked: the key holds their identity. `system` folders are the toolchain's.
    """

    def __init__(
        self, paths: PathMap, fixed: Sequence[str], system: Sequence[str], expected: Iterable[str] = ()
    ) -> None:
        self._paths = paths
        # As prefixes, since each of many thousand paths is tested.
        self._fixed, self._system = (tuple(f"{folder}/" for folder in each) for each in (fixed, system))
        self.inputs = no_inputs()
        self.unsettled: set[str] = set()
        """Files that changed, or may have, after the tool started."""
        # For these files no clock is trusted: a file server's may differ from ours.
        self._before: dict[str, tuple[int, str]] = {}
        for path in expected:
            with contextlib.suppress(OSError):
                self._before[path] = (digest.fingerprint(os.stat(path)), digest.of_file(path)[0])
        self._started = time.time_ns()
        # Let the clock tick, so that a write from now on is stamped later than every earlier one.
        for _ in range(20):
            if time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) > self._started:
                break
            time.sleep(0.001)

    def sibling(self) -> Observer:
        """Returns an observer with the same start and no inputs, for another output of the same run."""
        other = copy.copy(self)
        other.inputs, other.unsettled = no_inputs(), set()
        return other

    def asked(self, queries: Iterable[str]) -> None:
        self.inputs["queries"] |= {query: answer_to(query, self._paths) for query in queries}

    def compiled(
        self,
        source: str,
        headers: Sequence[str],
        search: Sequence[str],
        cwd: str,
        defines: Sequence[str] = (),
    ) -> None:
        """Notes what a compile read, and where it looked in vain, since a new file there would be read instead."""
        tracked = [path for path in (source, *headers) if not self._is_fixed(path)]
        own = dict.fromkeys(path for path in (source, *tracked) if not self._is_system(path))
        names = names_under(search, headers)
        own_folders = list(dict.fromkeys(os.path.dirname(path) for path in own))
        names |= names_under(own_folders, [path for path in tracked if path != source])
        self.read(tracked)
        mentions = [mentions_of(path, is_own=path in own) for path in dict.fromkeys((source, *tracked))]
        mentions += map(mentions_in, defines)
        # A macro may carry a file's name to __has_include or .incbin, so then every name in the project counts.
        literals = {name for found in mentions for name in found.literals}
        names.update(*(found.probed for found in mentions))
        if any(found.probes_by_macro for found in mentions):
            names |= literals
        if any(found.embeds for found in mentions):
            self._read_embedded(literals, (cwd, *search))

        if any(name[0] == "/" and self._paths.to_placeholder(name).startswith("<root>") for name in literals):
            self.inputs["root"] = self._paths.folders["root"]
        self.sought([*own_folders, *search], names)

    def _read_embedded(self, names: Collection[str], folders: Sequence[str]) -> None:
        """Notes the files that the assembler may have included, and those that they name in turn."""
        pending, seen = list(names), set(names)
        for name in pending:
            for path in filter(os.path.isfile, (os.path.join(folder, name) for folder in folders)):
                self.read([path])
                if (
                    os.path.getsize(path) < _LARGEST_ASSEMBLY
                    and (found := mentions_of(path, is_own=True)).embeds
                ):
                    pending += set(found.literals) - seen
                    seen.update(found.literals)

    def versions(self) -> dict[str, frozenset[str]]:
        """Returns the digests that each file may have had as it was read. An empty one stands for any."""
        versions = versions_in(self.inputs)
        for path in self.unsettled:
            if (name := self._paths.to_placeholder(path)) in versions:
                versions[name] |= {self._before.get(path, (0, ""))[1]}
        return versions

    def read(self, paths: Iterable[str]) -> None:
        for path in paths:
            if not self._is_fixed(path):
                self._note(path, with_content=True)

    def sought(self, folders: Iterable[str], names: Iterable[str]) -> None:
        tree: Tree = {}
        for name in names:
            if name.startswith("/"):
                self._descend("/", _tree_of(name, {}))
            else:
                _tree_of(name, tree)
        for folder in dict.fromkeys(map(self._plain, folders)):
            if not self._is_fixed(folder):
                self._descend(folder, tree)

    def _plain(self, folder: str) -> str:
        """Returns a folder of the project without its `..`. Includes with those spell it in many ways."""
        if (
            ".." not in folder
            or self._is_system(folder)
            or self._is_system(plain := os.path.normpath(folder))
        ):
            return folder
        label, plain_label = (self._paths.to_placeholder(each).partition("/")[0] for each in (folder, plain))
        with contextlib.suppress(OSError):
            if label and label == plain_label and os.path.samefile(folder, plain):
                return plain
        return folder

    def _descend(self, folder: str, tree: Tree) -> None:
        try:
            settled = digest.settled_fingerprint(os.stat(folder))
            present = {entry.name: entry for entry in os.scandir(folder)}
        except OSError:
            present, settled = {}, None
        missing = []
        for name, inner in tree.items():
            if not (entry := present.get(name)) and name != "..":
                missing.append(name)
                continue
            path = entry.path if entry else self._plain(os.path.join(folder, name))
            if (not entry or entry.is_symlink()) and not os.path.exists(path):
                missing.append(name)
                settled = None  # a dangling link can come to life
            elif inner:
                self._descend(path, inner)
            elif entry and entry.is_file() and not self._is_fixed(path):
                self._note(path, with_content=False)
        if missing:
            _add_absent(self._facts(folder), self._paths.to_placeholder(folder), ["/".join(missing), settled])

    def _note(self, path: str, with_content: bool) -> None:
        files, name = self._facts(path)["files"], self._paths.to_placeholder(path)
        if name in files and (files[name][0] or not with_content):
            return
        try:
            content, settled = digest.of_file(path) if with_content else ("", None)
            found = os.stat(path)
        except OSError:
            self.unsettled.add(path)
            return
        files[name] = [content, settled]
        if path in self._before:
            fingerprint, earlier = self._before[path]
            steady = fingerprint == digest.fingerprint(found) and content in ("", earlier)
        else:
            # A link has its own stamp, and a file system that keeps whole seconds rounds down.
            stamp = max(found.st_ctime_ns, os.lstat(path).st_ctime_ns)
            steady = stamp + (0 if stamp % 10**9 else digest.SETTLING_NS) <= self._started
        if not steady:
            self.unsettled.add(path)

    def _facts(self, path: str) -> FileState:
        return self.inputs["toolchain" if self._is_system(path) else "project"]

    def _is_fixed(self, path: str) -> bool:
        return f"{path}/".startswith(self._fixed)

    def _is_system(self, path: str) -> bool:
        return f"{path}/".startswith(self._system)


def no_inputs() -> Inputs:
    return {"project": no_files(), "toolchain": no_files(), "drivers": [], "queries": {}, "root": None}


def versions_in(inputs: Inputs) -> dict[str, frozenset[str]]:
    files = inputs["project"]["files"] | inputs["toolchain"]["files"]
    return {name: frozenset([content]) for name, (content, _) in files.items() if content}


def merge(parts: Iterable[Inputs]) -> Inputs | None:
    """Returns the union of the inputs, or None if two parts saw different content in one file."""
    whole = no_inputs()
    for part in parts:
        whole["root"] = whole["root"] or part["root"]
        whole["queries"] |= part["queries"]
        whole["drivers"] = list(dict.fromkeys(whole["drivers"] + part["drivers"]))
        for into, facts in ((whole["project"], part["project"]), (whole["toolchain"], part["toolchain"])):
            for name, known in facts["files"].items():
                earlier = into["files"].get(name, [""])[0]
                if earlier and known[0] and earlier != known[0]:
                    return None
                if not earlier:
                    into["files"][name] = known
            for name, known in facts["absent"].items():
                _add_absent(into, name, known)
    return whole


def names_under(folders: Iterable[str], paths: Iterable[str]) -> set[str]:
    """Returns every spelling by which an #include could have reached one of `paths`."""
    prefixes = {
        _REDUNDANT.sub("/", f"{spelling}/")
        for folder in folders
        for spelling in (folder, os.path.normpath(folder))
    }
    names = set()
    for path in (_REDUNDANT.sub("/", path) for path in paths):
        end = 0
        while end := path.find("/", end) + 1:
            if path[:end] in prefixes:
                names.add(path[end:])
    return names


def _add_absent(facts: FileState, folder: str, known: list[Any]) -> None:
    names, settled = facts["absent"].get(folder, known)
    joined = names if names == known[0] else "/".join({*names.split("/"), *known[0].split("/")})
    facts["absent"][folder] = ["/".join(sorted(joined.split("/"))), settled if settled == known[1] else None]


def _tree_of(name: str, tree: Tree) -> Tree:
    node = tree
    for part in name.split("/"):
        if part not in ("", "."):
            node = node.setdefault(part, {})
    return tree
