"""Runs compilers in a pool, and stops them all when the build is given up."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from opkiln import _log
from opkiln._errors import UnavailableError
from opkiln._host import resources
from opkiln._settings import Settings
from opkiln._toolchain import launchers
from opkiln._toolchain.commands import words_of

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_STARVED = re.compile(
    r"Killed signal terminated program|unable to execute command: Killed|terminated with signal 9"
    r"|virtual memory exhausted|(cc1\w*|ld|LLVM ERROR): out of memory|due to signal 9|^Killed$"
    r"|failed to map segment from shared object",
    re.M,
)


class Abandoned(Exception):
    """Ends a worker after another has failed."""


class Outcome(NamedTuple):
    argv: Sequence[str]
    cwd: str
    status: int
    output: str

    @property
    def starved(self) -> bool:
        """Whether it was killed for want of memory."""
        killed = self.status in (-signal.SIGKILL, 128 + signal.SIGKILL)
        return killed or (self.status != 0 and bool(_STARVED.search(self.output)))


class SharedSlots:
    """The compiles that several builds may run between them."""

    def __init__(self, count: int) -> None:
        self._free, self._closed = threading.Semaphore(count), False

    def __enter__(self) -> None:
        self._free.acquire()
        if self._closed:
            self._free.release()
            raise Abandoned

    def __exit__(self, *error: object) -> None:
        self._free.release()

    def close(self) -> None:
        """No more compiles start."""
        self._closed = True


def job_count(settings: Settings, memory_each: int) -> int:
    """How many jobs fit on this machine."""
    return settings.jobs or max(1, min(resources.cores(), resources.free_memory() // memory_each))


def compile_count(settings: Settings, memory_each: int, with_cuda: bool) -> int:
    """How many compiles to run at once, here or on a launcher's hosts."""
    # Each of nvcc's threads is a whole compile, which takes more memory than the host's.
    here = job_count(settings, memory_each * 2 if with_cuda else memory_each)
    return settings.jobs or max(here, launchers.remote_slots(words_of("CXX")[0], with_cuda))


def share_out(settings: Settings, memory_each: int, files: int, architectures: int) -> tuple[int, int]:
    """How many files to compile at once, and how many GPU architectures of each. 0 means no CUDA file."""
    if files <= 1 and architectures <= 1:
        return 1, 1
    slots = compile_count(settings, memory_each, architectures > 0)
    jobs = min(slots, files)
    return jobs, 1 if settings.shared_slots else max(1, min(architectures, slots // jobs))


class Runner:
    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._changed = threading.Condition()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._exclusive = False
        self._stopped = False

    def map(self, work: Callable[[_Item], _Result], items: Sequence[_Item], jobs: int) -> list[_Result]:
        """The first error, or Ctrl-C, ends all the work."""
        if len(items) == 1 or jobs == 1:
            return [work(item) for item in items]
        # Plain threads, since an executor refuses work once the main thread has ended.
        pending, results = iter(list(enumerate(items))), dict[int, _Result]()
        failures: list[BaseException] = []

        finished = threading.Semaphore(0)

        def worker() -> None:
            try:
                while not self._stopped and (taken := next(pending, None)):
                    results[taken[0]] = work(taken[1])
            except BaseException as error:
                failures.append(error)
                self._stop()
            finished.release()

        running = 0
        try:
            for _ in range(min(jobs, len(items))):
                threading.Thread(target=worker, name="opkiln").start()
                running += 1
            while running:
                finished.acquire()
                running -= 1
        except BaseException:
            self._stop()
            for _ in range(running):
                finished.acquire()
            raise
        if failures:
            raise min(failures, key=lambda error: isinstance(error, Abandoned))
        return [results[index] for index in range(len(items))]

    def run(
        self, argv: Sequence[str], cwd: str, environment: Mapping[str, str], alone: bool = False
    ) -> Outcome:
        """`alone` waits until no other command runs, and holds the others back."""
        _log.detail(shlex.join(argv), self._verbose)
        with self._started(argv, cwd, environment, alone) as process:
            output = os.fsdecode(process.communicate()[0])
        if self._stopped:
            raise Abandoned
        return Outcome(argv, cwd, process.returncode, output)

    @contextlib.contextmanager
    def _started(
        self, argv: Sequence[str], cwd: str, environment: Mapping[str, str], alone: bool
    ) -> Iterator[subprocess.Popen[bytes]]:
        process = None
        with self._changed:
            self._changed.wait_for(lambda: not self._exclusive)
            self._exclusive = alone
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._running if alone else not self._exclusive)
                if self._stopped:
                    raise Abandoned
                process = _start(argv, cwd, environment)
                self._running.add(process)
            yield process
        finally:
            if process:
                with process:
                    _kill_tree(process)
            with self._changed:
                self._running.discard(process)
                self._exclusive = self._exclusive and not alone
                self._changed.notify_all()

    def _stop(self) -> None:
        with self._changed:
            self._stopped = True
            for process in self._running:
                _kill_tree(process)


def _start(argv: Sequence[str], cwd: str, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    # It stays in our process group, so that what stops or kills the job reaches the compiler too.
    try:
        return subprocess.Popen(
            argv,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        raise UnavailableError(f"cannot run {argv[0]} in {cwd}: {error.strerror}.") from error


def _kill_tree(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    import psutil

    # Each is frozen before its children are listed, so that none can start another unseen.
    family = []
    with contextlib.suppress(psutil.Error):
        family.append(psutil.Process(process.pid))
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.suspend()
            family += member.children()
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
