"""Runs the commands of a compile as steps in the build's pool, and keeps the products of some by their inputs."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from opkiln._builder.runner import Outcome, Runner
from opkiln._cache import digest
from opkiln._cache.observe import no_inputs
from opkiln._cache.path_map import PathMap
from opkiln._cache.publish import publish
from opkiln._cache.store import Store
from opkiln._formats import Result

# gcc first collects garbage at twice this many KiB, which few slices reach.
GCC_TUNING = ("--param", "ggc-min-heapsize=400000", "-pipe")
# Fewer page faults and fewer calls for memory.
_ALLOCATOR = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=268435456"}


class StepFailed(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Pool(NamedTuple):
    """Where steps run."""

    store: Store
    runner: Runner
    work: str
    cwd: str
    environment: Mapping[str, str]
    name: str
    """The extension's, for messages."""
    slots: Callable[[int], AbstractContextManager[object]] = contextlib.nullcontext
    force: bool = False


class Steps:
    """The steps of one source."""

    def __init__(self, pool: Pool, identity: object) -> None:
        """`identity` stands for the programs that the steps run, in the keys of their products."""
        self.pool, self.identity = pool, identity
        self.variables: Mapping[str, str] = {}
        self._messages: list[str] = []
        self._folders: list[str] = []

    def messages(self) -> str:
        """Returns the warnings of the steps that have succeeded, each once."""
        return "".join(dict.fromkeys(self._messages))

    def folder(self) -> str:
        self._folders.append(folder := tempfile.mkdtemp(dir=self.pool.work))
        return folder

    def remove_folders(self, keep: Collection[str] = ()) -> None:
        """Removes all but the folders of these files, since a source's texts take some 50 MB."""
        for folder in set(self._folders) - set(map(os.path.dirname, keep)):
            shutil.rmtree(folder, ignore_errors=True)

    def attempt(self, argv: Sequence[str], writes: Sequence[str], tuning: Sequence[str] = ()) -> Outcome:
        """Runs a command that is to write these files, and returns how it went."""
        pool = self.pool
        with pool.slots(1):
            environment = {**pool.environment, **self.variables}
            outcome = pool.runner.run_with_retry(argv, pool.cwd, environment, pool.name, tuning, _ALLOCATOR)
        # Where SIGCHLD is ignored, every exit status reads 0.
        if not outcome.status and not all(map(os.path.exists, writes)):
            return outcome._replace(
                status=1, output=outcome.output or f"{argv[0]} wrote nothing: check its flags"
            )
        return outcome

    def accept(self, outcome: Outcome) -> None:
        """Keeps a step's warnings, or raises its failure."""
        if outcome.status:
            raise StepFailed(outcome)
        self._messages.append(outcome.output)

    def run(self, argv: Sequence[str], writes: Sequence[str], tuning: Sequence[str] = ()) -> None:
        self.accept(self.attempt(argv, writes, tuning))

    def run_cached(
        self, argv: Sequence[str], reads: Sequence[str], writes: Sequence[str], tuning: Sequence[str] = ()
    ) -> None:
        """Runs a command that reads nothing else, unless the store has what it wrote for the same content."""

        def run() -> tuple[Sequence[str], str]:
            outcome = self.attempt(argv, writes, tuning)
            self.accept(outcome)
            return writes, outcome.output

        for path, destination in zip(self.cached(argv, reads, run), writes, strict=True):
            os.replace(path, destination)

    def cached(
        self, argv: Sequence[str], reads: Sequence[str], make: Callable[[], tuple[Sequence[str], str]]
    ) -> Sequence[str]:
        """Returns the files of `make`, or copies of those that it once made. It also returns its warnings."""
        key, folder = self.key(argv, reads), self.folder()
        if found := self.find(key):
            with contextlib.suppress(FileNotFoundError):  # pruned meanwhile
                stored = (self.pool.store.path(found["artifact"], name) for name in found["data"]["files"])
                copies = [shutil.copy(path, folder) for path in stored]
                self._messages.append(found["data"]["messages"])
                return copies
        made, messages = make()
        names = [f"{number}{os.path.splitext(path)[1]}" for number, path in enumerate(made)]
        copies = [shutil.copy(path, f"{folder}/{name}") for path, name in zip(made, names, strict=True)]
        self.keep(key, "objects", os.path.basename(made[0]), copies, {"files": names, "messages": messages})
        return made

    def key(self, argv: Sequence[str], reads: Sequence[str] = ()) -> str:
        work = f"{self.pool.work}/"
        words = [word.partition(work)[0] + os.path.basename(word) if work in word else word for word in argv]
        return digest.of_value(["step", self.identity, words, [digest.of_file(path)[0] for path in reads]])

    def find(self, key: str) -> Result | None:
        return None if self.pool.force else next(self.pool.store.matches(key, PathMap({})), None)

    def keep(self, key: str, kind: str, label: str, files: Sequence[str], data: Any = None) -> str:
        """Moves files into the store, and returns the name of their artifact."""
        return publish(self.pool.store, key, no_inputs(), kind, label, files, data)["artifact"]

    def together(self, *works: Callable[[], Any]) -> list[Any]:
        """Returns the result of each, running them side by side. Of several failures it raises the first one's."""

        def catching(work: Callable[[], Any]) -> Any:
            # The pool would stop the whole build, which may yet go on another way.
            try:
                return work()
            except StepFailed as failure:
                return failure

        results = self.pool.runner.map(catching, works, len(works))
        for failure in (result for result in results if isinstance(result, StepFailed)):
            raise failure
        return results
