"""Runs compilers in a pool, and stops them all when the build is given up."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

from opkiln._base import log
from opkiln._base.errors import UnavailableError
from opkiln._base.settings import Settings
from opkiln._base.threads import start_thread
from opkiln._platform import IS_LINUX, processes, resources
from opkiln._toolchain import launchers
from opkiln._toolchain.commands import words_of

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_OUT_OF_MEMORY = re.compile(
    r"Killed signal terminated program|unable to execute command: Killed|terminated with signal 9"
    r"|virtual memory exhausted|(cc1\w*|ld|LLVM ERROR): out of memory|due to signal 9|^Killed$"
    r"|failed to map segment from shared object",
    re.M,
)


_NO_PROCESS = "cannot start a process: Resource temporarily unavailable"
# A thread of ours, and a wrapper, a driver and a compiler or two.
_TASKS_PER_JOB = 5


class Abandoned(Exception):
    """Ends a worker after another has failed."""


class Outcome(NamedTuple):
    argv: Sequence[str]
    cwd: str
    status: int
    output: str

    @property
    def out_of_memory(self) -> bool:
        """Returns whether the command was killed for want of memory."""
        killed = self.status in (-signal.SIGKILL, 128 + signal.SIGKILL)
        return killed or (self.status != 0 and bool(_OUT_OF_MEMORY.search(self.output)))

    @property
    def lacked_processes(self) -> bool:
        return self.status != 0 and processes.met_the_limit(self.output)


class SharedSlots:
    """The compiles that may run at once, in one build or in several."""

    def __init__(self, count: int | Callable[[], int]) -> None:
        """A function that counts them is not called while there is only one compile."""
        self._count: Callable[[], int] = functools.cache(count) if callable(count) else lambda: count
        self._taken = 0
        self._changed, self._closed = threading.Condition(), False

    @contextlib.contextmanager
    def __call__(self, wanted: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(
                lambda: not self._taken or self._taken + wanted <= self._count() or self._closed
            )
            if self._closed:
                raise Abandoned
            self._taken += wanted
        try:
            yield
        finally:
            with self._changed:
                self._taken -= wanted
                self._changed.notify_all()

    def close(self) -> None:
        """Lets no more compiles start."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()


def job_count(settings: Settings, memory_each: int) -> int:
    """Returns how many parallel jobs fit on this machine, unless the settings give the number."""
    if settings.jobs or not IS_LINUX:
        return settings.jobs or 1
    cores = resources.cores()
    by_tasks = resources.free_tasks(cores * _TASKS_PER_JOB) // _TASKS_PER_JOB
    return max(1, min(cores, resources.free_memory() // memory_each, by_tasks))


def compile_count(settings: Settings, memory_each: int, with_cuda: bool) -> int:
    """Returns how many compiles to run at once, here or on a launcher's hosts."""
    # Each thread of a GPU compiler is a whole compile, which takes more memory than the host's.
    here = job_count(settings, memory_each * 2 if with_cuda else memory_each)
    return settings.jobs or max(here, launchers.remote_slots(words_of("CXX")[0], with_cuda))


def share_out(settings: Settings, memory_each: int, files: int, architectures: int) -> tuple[int, int]:
    """Returns how many files to compile at once, and how many GPU architectures of each.

    `architectures` is 0 if there is no CUDA file.
    """
    if files <= 1 and architectures <= 1:
        return 1, 1
    slots = compile_count(settings, memory_each, architectures > 0)
    jobs = min(slots, files)
    return jobs, 1 if settings.shared_slots else max(1, min(architectures, slots // jobs))


class Runner:
    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._changed = threading.Condition()
        self._family = processes.Family()
        self._running = 0
        self._exclusive = False
        self._stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure:
            self._stop()
        self._family.release()

    def map(self, work: Callable[[_Item], _Result], items: Sequence[_Item], jobs: int) -> list[_Result]:
        """Returns `work` of each item, running `jobs` at once. The first error, or Ctrl-C, ends all the work."""
        if len(items) == 1 or jobs == 1:
            return [work(item) for item in items]
        # Plain threads, since an executor refuses work once the main thread has ended.
        pending, results = iter(list(enumerate(items))), dict[int, _Result]()
        failures: list[BaseException] = []

        def worker() -> None:
            try:
                while not self._stopped and (taken := next(pending, None)):
                    results[taken[0]] = work(taken[1])
            except BaseException as error:
                failures.append(error)
                self._stop()

        threads: list[threading.Thread] = []
        try:
            while len(threads) < min(jobs, len(items)) and (thread := start_thread(worker, "opkiln", None)):
                threads.append(thread)
            if not threads:
                worker()
            for thread in threads:
                thread.join()
        except BaseException:
            self._stop()
            for thread in threads:
                thread.join()
            raise
        if failures:
            raise min(failures, key=lambda error: isinstance(error, Abandoned))
        return [results[index] for index in range(len(items))]

    def run(
        self, argv: Sequence[str], cwd: str, environment: Mapping[str, str], alone: bool = False
    ) -> Outcome:
        """Runs a command to its end. With `alone` it waits until no other runs, and holds the others back."""
        log.detail(shlex.join(argv), self._verbose)
        with self._started(argv, cwd, environment, alone) as process:
            output = os.fsdecode(process.communicate()[0]) if process else _NO_PROCESS
        if self._stopped:
            raise Abandoned
        return Outcome(argv, cwd, process.returncode if process else 1, output)

    def run_with_retry(
        self,
        argv: Sequence[str],
        cwd: str,
        environment: Mapping[str, str],
        name: str,
        tuning: Sequence[str] = (),
        extra: Mapping[str, str] = {},
    ) -> Outcome:
        """Runs a tool for the extension `name`, and once more alone if it lacked memory or processes.

        `tuning` and `extra` trade memory for time, so the second try goes without them.
        """
        outcome = self.run([*argv, *tuning], cwd, {**environment, **extra})
        if outcome.out_of_memory or outcome.lacked_processes:
            cause = "was killed for memory" if outcome.out_of_memory else "met the limit of processes"
            log.warn_once(f"a compiler for {name!r} {cause}; trying it again alone")
            outcome = self.run(argv, cwd, environment, alone=True)
        return outcome

    @contextlib.contextmanager
    def _started(
        self, argv: Sequence[str], cwd: str, environment: Mapping[str, str], alone: bool
    ) -> Iterator[subprocess.Popen[bytes] | None]:
        process = None
        with self._changed:
            self._changed.wait_for(lambda: not self._exclusive)
            self._exclusive = alone
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._running if alone else not self._exclusive)
                if self._stopped:
                    raise Abandoned
                self._family.guard()
                process = _start(argv, cwd, {**environment, **self._family.variables})
                self._running += bool(process)
            yield process
        finally:
            if process:
                with process:
                    if process.poll() is None:  # interrupted
                        self._stop()
            with self._changed:
                self._running -= bool(process)
                self._exclusive = self._exclusive and not alone
                self._changed.notify_all()

    def _stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._family.kill()


def _start(argv: Sequence[str], cwd: str, environment: Mapping[str, str]) -> subprocess.Popen[bytes] | None:
    """Starts a command, or returns None at the limit of processes."""
    try:
        # It stays in our process group, so that what stops or kills the job reaches the compiler too.
        return processes.start(
            argv, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except BlockingIOError:
        return None
    except OSError as error:
        raise UnavailableError(f"cannot run {argv[0]} in {cwd}: {error.strerror}.") from error
