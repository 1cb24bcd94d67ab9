"""A CMake build tree that is kept between builds, in which digests overrule ninja's file times."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from opkiln._build.requirements import cmake_tool
from opkiln._build.workshop import Workshop
from opkiln._cache import digest
from opkiln._cache.inputs import Checker, Inputs
from opkiln._cache.observe import Observer
from opkiln._cache.publish import WORK_PIN, add_to_tally
from opkiln._cache.upkeep import size_of_tree

_STATE = "opkiln-state.json"
_COPIED = "<copied>"


@contextlib.contextmanager
def build_tree(shop: Workshop, source_dir: str) -> Iterator[Tree]:
    """The kept tree if its lock can be had, else a throwaway one."""
    job = shop.job
    compilers = [shop.compiler_identity(language) for language in shop.compilers]
    # A lock on a network file system may exclude only this host.
    key = digest.of_value([job.request.name, source_dir, compilers, job.environment, os.uname().nodename])
    home = shop.store.make_folder("trees", key)
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(open(f"{home}/{WORK_PIN}", "a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            home = shop.folder()
        os.utime(home)
        before = size_of_tree(home)
        yield Tree(shop, home)
        add_to_tally(shop.store, size_of_tree(home) - before)


def _read_state(tree: Path) -> dict[str, Inputs] | None:
    try:
        checksum, _, text = (tree / _STATE).read_bytes().partition(b" ")
    except OSError:
        return None
    return dict(json.loads(text)) if checksum == digest.of_bytes(text).encode() else None


class Tree:
    def __init__(self, shop: Workshop, home: str) -> None:
        self._shop = shop
        self._state: dict[str, Inputs] = {}
        """For each object, what it was made from. For each other file that ninja reads, its digest."""
        self.folder = os.path.join(home, os.urandom(4).hex())
        # A tree without a state was left in mid-build, and the dead builder's compilers may still write to it.
        for old in filter(Path.is_dir, Path(home).iterdir()):
            state = None if shop.force else _read_state(old)
            if state is not None and not self._has_stale_copies(state):
                self.folder, self._state = str(old), state
            else:
                shutil.rmtree(old, ignore_errors=True)
        os.makedirs(self.folder, exist_ok=True)

    def make(self, target: str, search: Sequence[str], jobs: int) -> tuple[list[Inputs | None], list[str]]:
        """Gives what the target was made from, and its objects."""
        shop = self._shop
        nodes = set(re.findall(r'(?m)^"\w+" \[label="(.*)"\]$', self._ask("graph", target)))
        given = [node for node in nodes if os.path.isabs(node) and os.path.isfile(node)]
        observer = shop.observer(given)
        Path(self.folder, _STATE).unlink(missing_ok=True)
        self._remove_stale_outputs()
        outcome = shop.run([cmake_tool("ninja"), "-C", self.folder, "-j", str(jobs), target])

        made = dict(self._observe_objects(observer, nodes, search))
        objects = [os.path.join(self.folder, name) for name in made]
        for path in given:
            made[path] = observer.sibling()
            made[path].read([path])
        if not any(seen.unsettled for seen in made.values()):
            self._state |= {name: seen.inputs for name, seen in made.items()}
            self.keep()
        if outcome.status:
            raise shop.error(f"making the CMake target {target}", outcome)
        return [None if seen.unsettled else seen.inputs for seen in made.values()], objects

    def note_copied(self, originals: Inputs) -> None:
        """What file(COPY) has put in the tree. It goes by file times, so after a change the tree is given up."""
        self._state[_COPIED] = originals
        self.keep()

    def keep(self) -> None:
        """Marks the tree as fit to be used again."""
        text = json.dumps(self._state).encode()
        Path(self.folder, _STATE).write_bytes(digest.of_bytes(text).encode() + b" " + text)

    def _has_stale_copies(self, state: dict[str, Inputs]) -> bool:
        return _COPIED in state and any(Checker(self._shop.job.anchors).changes(state[_COPIED]))

    def _remove_stale_outputs(self) -> None:
        checker = Checker(self._shop.job.anchors)
        for name in [name for name, inputs in self._state.items() if any(checker.changes(inputs))]:
            del self._state[name]
            users = self._ask("query", name).partition("\n  outputs:\n")[2] if os.path.isabs(name) else name
            for path in (Path(self.folder, line.strip()) for line in users.splitlines()):
                # Never a file of the user's, even one that the build generates.
                if path.is_relative_to(self.folder) and path.is_file() and path.name != "build.ninja":
                    path.unlink()

    def _observe_objects(
        self, observer: Observer, nodes: set[str], search: Sequence[str]
    ) -> Iterator[tuple[str, Observer]]:
        built_in = [folder for compiler in self._shop.compilers.values() for folder in compiler.include_dirs]
        for name, listing in re.findall(r"(?m)^(.*): #deps .*\n((?:    .*\n)+)", self._ask("deps")):
            if name in nodes and os.path.exists(os.path.join(self.folder, name)):
                source, *headers = (os.path.join(self.folder, line[4:]) for line in listing.splitlines())
                seen = observer.sibling()
                seen.compiled(source, headers, [*search, *built_in], self.folder)
                yield name, seen

    def _ask(self, *tool: str) -> str:
        shop = self._shop
        return shop.runner.run([cmake_tool("ninja"), "-t", *tool], self.folder, shop.environment).output
