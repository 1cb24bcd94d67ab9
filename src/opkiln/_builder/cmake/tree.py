"""A CMake build tree that is kept between builds, in which digests overrule ninja's file times."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opkiln._base.errors import BuildError
from opkiln._builder.cmake import ninja
from opkiln._builder.cmake.reads import Reads
from opkiln._builder.context import BuildContext
from opkiln._builder.requirements import cmake_tool
from opkiln._builder.runner import Outcome
from opkiln._cache import digest
from opkiln._cache.inputs import Checker
from opkiln._cache.path_map import is_within
from opkiln._cache.pruning import size_of_tree
from opkiln._cache.publish import WORK_PIN, add_to_tally
from opkiln._formats import Inputs

_STATE = "opkiln-steps.json"
_COPIED = "<copied>"
_GENERATED = "opkiln-generated.json"
_WRITTEN = "opkiln-written.json"


@contextlib.contextmanager
def build_tree(context: BuildContext, source_dir: str) -> Iterator[Tree]:
    """Yields the kept tree if its lock can be had, else a throwaway one."""
    target = context.target
    compilers = [context.compiler_identity(language) for language in context.compilers]
    # A lock on a network file system may exclude only this host.
    key = digest.of_value(
        [target.request.name, source_dir, compilers, target.environment, os.uname().nodename]
    )
    home = context.store.make_folder("trees", key)
    with contextlib.ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(open(f"{home}/{WORK_PIN}", "a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            home = context.folder()
        os.utime(home)
        before = size_of_tree(home)
        try:
            yield Tree(context, home, stack)
        finally:
            add_to_tally(context.store, size_of_tree(home) - before)


def _read_state(tree: Path) -> dict[str, Inputs] | None:
    try:
        checksum, _, text = (tree / _STATE).read_bytes().partition(b" ")
    except OSError:
        return None
    return dict(json.loads(text)) if checksum == digest.of_bytes(text).encode() else None


class Tree:
    def __init__(self, context: BuildContext, home: str, cleanup: contextlib.ExitStack) -> None:
        self._context, self._cleanup = context, cleanup
        self._state: dict[str, Inputs] = {}
        """For each step that is done, by its first output, what it read."""
        self.folder = os.path.join(home, os.urandom(4).hex())
        # A tree without a state was left in mid-build, and the dead builder's compilers may still write to it.
        for old in filter(Path.is_dir, Path(home).iterdir()):
            state = None if context.force else _read_state(old)
            if state is not None and not self._has_stale_copies(state):
                self.folder, self._state = str(old), state
            else:
                shutil.rmtree(old, ignore_errors=True)
        os.makedirs(self.folder, exist_ok=True)

    def make(
        self, cmake_target: str, jobs: int, variables: Mapping[str, str]
    ) -> tuple[Outcome, list[Inputs | None], list[str]]:
        """Builds the CMake target, and returns ninja's outcome, what it was made from, and its objects."""
        context, reads = self._context, Reads(self._context, self.folder)
        ninja.list_all_headers(self.folder)
        steps = ninja.steps_for(self.folder, cmake_target)
        self._refuse_sources_from_cache(steps)
        observer = context.observer({path for step in steps for path in reads.beforehand(step)})
        Path(self.folder, _STATE).unlink(missing_ok=True)
        checker = Checker(context.target.paths)
        current = {name for name, inputs in self._state.items() if not any(checker.changes(inputs))}
        ninja.forget(
            self.folder, {path for step in steps if step.outputs[0] not in current for path in step.outputs}
        )

        outcome, listed = self._run_ninja(cmake_target, jobs, steps, variables)
        made: dict[str, Inputs | None] = {}
        for step in steps:
            seen = observer.sibling()
            reads.note(step, listed.get(step.outputs[0], ()), seen)
            made[step.outputs[0]] = None if seen.unsettled else seen.inputs
        self._state = {
            name: inputs for name, inputs in (made | {_COPIED: self._state.get(_COPIED)}).items() if inputs
        }
        self.keep()
        objects = [step.outputs[0] for step in steps if step.compiles and step.outputs[0].endswith(".o")]
        return outcome, list(made.values()), objects

    def has_leftovers(self, written: Sequence[str]) -> bool:
        """Notes the files that the scripts generate, and returns whether they generated others before.

        One that lingers, or a new one, may shadow a header.
        """
        note, text = Path(self.folder, _WRITTEN), json.dumps(written).encode()
        earlier = note.read_bytes() if note.exists() else text
        note.write_bytes(text)
        return earlier != text

    def start_anew(self, outside_the_cache: bool) -> None:
        shutil.rmtree(self.folder)
        self._state = {}
        if outside_the_cache:
            self.folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="opkiln-tree-"))
            self._context.fixed.append(self.folder)
        os.makedirs(self.folder, exist_ok=True)

    def note_copied(self, originals: Inputs) -> None:
        """Notes what file(COPY) put in the tree. That goes by file times, so after a change the tree is given up."""
        self._state[_COPIED] = originals
        self.keep()

    def keep(self) -> None:
        """Marks the tree as fit to be used again."""
        text = json.dumps(self._state).encode()
        Path(self.folder, _STATE).write_bytes(digest.of_bytes(text).encode() + b" " + text)

    def _has_stale_copies(self, state: dict[str, Inputs]) -> bool:
        return _COPIED in state and any(Checker(self._context.target.paths).changes(state[_COPIED]))

    def _run_ninja(
        self, cmake_target: str, jobs: int, steps: Sequence[ninja.Step], variables: Mapping[str, str]
    ) -> tuple[Outcome, dict[str, list[str]]]:
        """Runs ninja, and returns its outcome and what each step read.

        It runs again for the users of a generated file that changed and kept an old date, as with `cp -p`.
        """
        context, program, note = self._context, cmake_tool("ninja"), Path(self.folder, _GENERATED)
        steps = [step for step in steps if step.rule != "phony"]
        outputs = {path for step in steps for path in step.outputs}
        known = json.loads(note.read_bytes()) if note.exists() else {}
        repeated: set[tuple[str, str]] = set()
        while True:
            argv, name = (
                [program, "-C", self.folder, "-j", str(jobs), cmake_target],
                context.target.request.name,
            )
            outcome = context.runner.run_with_retry(
                argv, context.root, {**context.environment, **variables}, name
            )
            listing = context.runner.run([program, "-t", "deps"], self.folder, context.environment).output
            listed = ninja.parse_dependencies(self.folder, listing)
            uses = [
                (step.outputs[0], path)
                for step in steps
                for path in (*step.inputs, *listed.get(step.outputs[0], ()))
                if (path in outputs or is_within(path, self.folder)) and os.path.isfile(path)
            ]
            digests = {path: digest.of_file(path)[0] for path in {path for _, path in uses}}
            overtaken = {
                (user, path)
                for user, path in uses
                if digests[path] != known.get(path) and 0 < _written_at(user) < _written_at(path)
            }
            ninja.forget(self.folder, {user for user, _ in overtaken})
            known = digests
            # Each round settles one more link of a chain, unless a step changes its own input for ever.
            if outcome.status or overtaken <= repeated:
                note.write_text(json.dumps(known), encoding="utf-8")
                return outcome, listed
            repeated |= overtaken

    def _refuse_sources_from_cache(self, steps: Sequence[ninja.Step]) -> None:
        store = self._context.store
        for source in (path for step in steps if step.compiles for path in step.inputs[:1]):
            if is_within(source, store.top) and not is_within(source, self.folder):
                raise BuildError(
                    f"extension {self._context.target.request.name!r}: a glob of its CMake project finds {source}, "
                    "which is in opkiln's cache. Narrow the glob, or move the cache out of its reach "
                    "and set OPKILN_CACHE_DIR."
                )


def _written_at(path: str) -> int:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return 0
