"""A load's dealings with the remote cache. Whatever goes wrong there costs one warning, and never the load."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from opkiln import _log
from opkiln._cache import digest, upkeep
from opkiln._cache.inputs import Checker
from opkiln._cache.store import Store
from opkiln._job import Job
from opkiln._remote.address import NoAnswer, Refused, RemoteError
from opkiln._remote.cache import MALFORMED, RemoteCache
from opkiln._remote.entries import Entry, index_path
from opkiln._remote.lease import Lease
from opkiln._resolve.lookup import library_of, misfits
from opkiln._resolve.reasons import listed
from opkiln._variants import Library

# After a failure the remote is left alone this long, so that a program's other extensions do not wait too.
REST_SECONDS = 300.0
# The other ranks of this node are spared the wait too, but a job that is started again soon asks again.
_SHARED_REST_SECONDS = 30.0
_MOST_LEASES = 16

_failures: dict[tuple[object, str], tuple[float, str]] = {}
_warned: set[str | None] = set()


class Fleet:
    def __init__(self, job: Job, store: Store) -> None:
        self._job, self._store, self._settings = job, store, job.settings
        self._remote: RemoteCache | None = None
        self.reasons: dict[str, None] = {}
        """Why the remote gave no library."""
        self._seen: set[str] = set()
        self._identity = (job.settings.remote, job.settings.trusted_keys, job.settings.signing_key)
        if self._works("reading"):
            with self._trying("reading"):
                self._remote = RemoteCache(job.settings, job.settings.remote_push, self._complain)
        if (
            self._remote
            and (silence := store.read_note(self._silence_key()))
            and abs(time.time() - silence[0]) < _SHARED_REST_SECONDS
        ):
            _failures[self._identity, "reading"] = (time.monotonic(), silence[1])

    def fetch(self) -> Library | None:
        if not self._remote or not self._works("reading"):
            return None
        job, started = self._job, time.time() - 1
        with self._trying("reading"):
            for entry in self._remote.entries_of(job.key):
                if self._fits(entry) and (
                    result := self._remote.pull(job.key, entry, self._store, job.description)
                ):
                    upkeep.keep_within(self._store, self._settings.cache_size, started)
                    _log.detail(
                        f"{job.request.name}: fetched from {self._remote.title}", self._settings.verbose
                    )
                    return library_of(self._store, result, "remote")
        if not self.reasons:
            self.reasons[f"no entry for these sources and flags in {self._remote.title}"] = None
        return None

    @contextlib.contextmanager
    def turn(self, may_build: bool) -> Iterator[Library | None]:
        """Gives the library that another node was building. Else this node is to build, within the block."""
        if not self._remote or not self._works("reading"):
            yield None
            return
        with Lease(self._remote.bucket, self._lease_name()) as lease:
            library = None
            with self._trying("reading"):
                library = self._await_builder(lease, may_build)
            try:
                yield library
            finally:
                if not self._works("writing"):
                    lease.abandon()

    def push(self, library: Library) -> None:
        if self._remote and self._pushes():
            with self._trying("writing"):
                for result in self._store.results(self._job.key):
                    if result["artifact"].endswith(library.digest):
                        return self._remote.push(self._job.key, result, self._store)
        return None

    def _await_builder(self, lease: Lease, may_build: bool) -> Library | None:
        from opkiln._build.progress import Progress

        name = self._job.request.name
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
            reasons = misfits(self._job, entry["record"], from_elsewhere=True)
            reasons = reasons or list(Checker(self._job.anchors).changes(entry["inputs"]))
        except MALFORMED as error:
            self._remote.reject(index_path(self._job.key), error)
            return False
        if reasons:
            self.reasons[listed(reasons)] = None
            _log.detail(
                f"a remote {self._job.request.name} is turned down: {listed(reasons)}", self._settings.verbose
            )
        return not reasons

    def _lease_name(self) -> str:
        """Nodes with other headers or GPUs need other libraries, and do not wait for each other."""
        from opkiln._build.workshop import scanner_for

        job, headers = self._job, []
        for path in scanner_for(job).closure(job.sources):
            with contextlib.suppress(OSError):
                headers.append(digest.of_file(path)[0])
        return digest.of_value([job.key, sorted(headers), job.cuda and job.cuda.audience()])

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
            _log.detail(problem, self._settings.verbose)
        else:
            _warned.add(self._settings.remote)
            _log.warn_once(problem)
