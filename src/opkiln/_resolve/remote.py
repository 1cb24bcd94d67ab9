"""A load's dealings with the remote cache. Whatever goes wrong there costs one warning, and never the load."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from opkiln._base import log
from opkiln._cache import digest, pruning
from opkiln._cache.inputs import Checker
from opkiln._cache.store import Store
from opkiln._formats import Entry, Library
from opkiln._remote.address import NoAnswer, Refused, RemoteError
from opkiln._remote.cache import MALFORMED, RemoteCache
from opkiln._remote.entries import index_path
from opkiln._remote.lease import Lease
from opkiln._resolve.lookup import library_of
from opkiln._resolve.reasons import listed
from opkiln._resolve.verdict import judge, need_of
from opkiln._target import Target

# After a failure the remote is left alone this long, so that a program's other extensions do not wait too.
REST_SECONDS = 300.0
# The other ranks of this node are spared the wait too, but a job that is started again soon asks again.
_SHARED_REST_SECONDS = 30.0
_MOST_LEASES = 16

_failures: dict[tuple[object, str], tuple[float, str]] = {}
_warned: set[str | None] = set()


class Remote:
    def __init__(self, target: Target, store: Store) -> None:
        self._target, self._store, self._settings = target, store, target.settings
        self._remote: RemoteCache | None = None
        self.reasons: dict[str, None] = {}
        """Why the remote gave no library."""
        self._seen: set[str] = set()
        self._identity = (target.settings.remote, target.settings.trusted_keys, target.settings.signing_key)
        if self._works("reading"):
            with self._trying("reading"):
                self._remote = RemoteCache(target.settings, target.settings.remote_push, self._complain)
        if (
            self._remote
            and (silence := store.read_note(self._silence_key()))
            and abs(time.time() - silence[0]) < _SHARED_REST_SECONDS
        ):
            _failures[self._identity, "reading"] = (time.monotonic(), silence[1])

    @contextlib.contextmanager
    def fetch_or_take_turn(self, force: bool, may_wait: bool) -> Iterator[Library | None]:
        """Yields the remote's library, or the one that another node was building; None if this node is to build."""
        library = None if force else self.fetch()
        if library or force or not may_wait or not self._remote or not self._works("reading"):
            yield library
            return
        with Lease(self._remote.bucket, self._lease_name()) as lease:
            with self._trying("reading"):
                library = self._await_builder(lease, self._target.can_compile())
            try:
                yield library
            finally:
                if not self._works("writing"):
                    lease.abandon()

    def fetch(self) -> Library | None:
        if not self._remote or not self._works("reading"):
            return None
        target, started = self._target, time.time() - 1
        with self._trying("reading"):
            for entry in self._remote.entries_of(target.key):
                if self._fits(entry) and (
                    result := self._remote.pull(target.key, entry, self._store, target.description)
                ):
                    pruning.keep_within(self._store, self._settings.cache_size, started)
                    log.detail(
                        f"{target.request.name}: fetched from {self._remote.title}", self._settings.verbose
                    )
                    return library_of(self._store, result, "remote")
        if not self.reasons:
            self.reasons[f"no entry for these sources and flags in {self._remote.title}"] = None
        return None

    def push(self, library: Library) -> None:
        if self._remote and self._pushes():
            with self._trying("writing"):
                for result in self._store.results(self._target.key):
                    if result["artifact"].endswith(library.digest):
                        return self._remote.push(self._target.key, result, self._store)
        return None

    def _await_builder(self, lease: Lease, may_build: bool) -> Library | None:
        from opkiln._builder.progress import Progress

        name = self._target.request.name
        with Progress(f"looking for another node that is building {name}") as progress:

            def waiting_for(holder: str) -> None:
                progress.activity = f"waiting for {holder}, which is building {name}"

            for _ in range(_MOST_LEASES):
                if self._takes(lease, may_build):
                    return self.fetch()  # the last holder may have just finished
                is_candidate, known = may_build and self._pushes(), len(self._seen)
                outcome = lease.wait(waiting_for, expects_successor=not is_candidate)
                if outcome == "too long":
                    self._complain(f"another node is taking too long to build {name}. Check that node.")
                if outcome == "dead":
                    continue
                if (is_candidate or lease.has_waited) and (library := self.fetch()):
                    return library
                has_failed = outcome == "ended" and len(self._seen) == known
                if has_failed and may_build:
                    self._takes(lease, may_build)  # for the nodes that cannot build, and need one to wait for
                    return None
                if outcome == "too long" or (outcome == "absent" and not is_candidate):
                    return None
                # Its library does not fit this node, or a write that beat ours cannot be read yet.
                time.sleep(0.2)
        return None

    def _takes(self, lease: Lease, may_build: bool) -> bool:
        if may_build and self._pushes():
            with self._trying("writing"):
                return lease.acquire()
        return False

    def _fits(self, entry: Entry) -> bool:
        assert self._remote
        self._seen.add(digest.of_value(entry))
        try:
            reasons = judge(entry["record"], need_of(self._target, "remote"), self._target.framework.facts)
            reasons = reasons or list(Checker(self._target.paths).changes(entry["inputs"]))
        except MALFORMED as error:
            self._remote.reject(index_path(self._target.key), error)
            return False
        if reasons:
            self.reasons[listed(reasons)] = None
            log.detail(
                f"a remote {self._target.request.name} is turned down: {listed(reasons)}",
                self._settings.verbose,
            )
        return not reasons

    def _lease_name(self) -> str:
        """Names the build's lease. Nodes with other headers or GPUs need other libraries, so they share none."""
        from opkiln._builder.context import scanner_for

        target, headers = self._target, []
        for path in scanner_for(target).closure(target.sources):
            with contextlib.suppress(OSError):
                headers.append(digest.of_file(path)[0])
        return digest.of_value([target.key, sorted(headers), target.gpu and target.gpu.wanted_gpus()])

    def _silence_key(self) -> str:
        return digest.of_value(["no answer", self._remote and self._remote.title])

    def _pushes(self) -> bool:
        if self._remote and self._settings.remote_push and self._works("writing"):
            with self._trying("writing"):
                self._remote.require_writing()
                return True
        return False

    def _works(self, action: str) -> bool:
        for kind in dict.fromkeys(("reading", action)):
            when, why = _failures.get((self._identity, kind), (-REST_SECONDS, ""))
            if why and time.monotonic() - when < REST_SECONDS:
                self.reasons[why] = None
                return False
        return True

    @contextlib.contextmanager
    def _trying(self, action: str) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            # It is about one entry. A node that pushes will learn from its writes whether its rights are at fault.
            self.reasons[str(error)] = None
            if action == "writing" or not self._pushes():
                self._complain(str(error))
        except RemoteError as error:
            _failures[self._identity, action] = (time.monotonic(), str(error))
            self._complain(str(error))
            if isinstance(error, NoAnswer) and self._remote and action == "reading":
                self._store.write_note(self._silence_key(), [time.time(), str(error)])
        except OSError as error:
            self._complain(
                f"cannot move a library to or from the remote cache: {error}. Check that file and its disk."
            )

    def _complain(self, problem: str) -> None:
        self.reasons[problem] = None
        if self._settings.remote in _warned:
            log.detail(problem, self._settings.verbose)
        else:
            _warned.add(self._settings.remote)
            log.warn_once(problem)
