"""Precompiles the head of a slice. `python -m` this with a cache and a head's name does it with time to spare."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from opkiln._base.settings import read_settings
from opkiln._base.threads import start_thread
from opkiln._builder.runner import Runner
from opkiln._cache import pruning
from opkiln._cache.locks import BuildLock
from opkiln._cache.publish import work_folder
from opkiln._cache.store import Store
from opkiln._fast_headers.steps import GCC_TUNING, Pool, Steps
from opkiln._formats import PCH_SPECS
from opkiln._platform import processes
from opkiln._platform.python import module_command
from opkiln._toolchain.commands import child_environment

TEXT, _BINARY = "head.h", "head.h.gch"
_VERSION = 2
_GCC_PLUGIN = os.path.join(os.path.dirname(__file__), "instantiate.cpp")
_CLANG_MAKES = ("-emit-pch", "-fmodules-embed-all-files", "-fno-pch-timestamp", "-fpch-instantiate-templates")


class Head(NamedTuple):
    """All that it takes to precompile a source's latest head. It is stored as JSON."""

    source: str
    key: str
    """Of the precompiled head."""
    text: str
    """The stored artifact that has its text."""
    argv: Sequence[str]
    family: str
    cwd: str
    version: int = _VERSION


def write(store: Store, name: str, head: Head) -> None:
    store.write_note(name, head._asdict(), PCH_SPECS)


def read(store: Store, name: str) -> Head | None:
    """Returns None if what it needs has gone."""
    stored = store.read_note(name, PCH_SPECS)
    if not isinstance(stored, dict) or stored["version"] != _VERSION:  # those of version 1 are lists
        return None
    head = Head(**stored)
    return head if all(map(os.path.exists, (head.cwd, head.argv[0], store.path(head.text, TEXT)))) else None


def flags_to_use(folder: str, family: str) -> list[str]:
    if family == "clang":
        return _for_front_end(["-include-pch", f"{folder}/{_BINARY}", "-fno-validate-pch"])
    return ["-include", f"{folder}/{TEXT}", "-Winvalid-pch"]


def precompile(store: Store, runner: Runner, head: Head, wait: bool) -> bool | None:
    """Returns whether this call has made it, or None if it is still missing."""
    with work_folder(store) as work:
        steps = Steps(
            Pool(store, runner, work, head.cwd, child_environment(head.cwd, work), head.source), None
        )
        while not steps.find(head.key):
            with BuildLock(store, head.key) as lock:
                if lock.acquire() or (wait and lock.wait(lambda holder: None) is None):
                    return False if steps.find(head.key) else _make(steps, head)
            if not wait:
                return None
    return False


def precompile_in_background(store: Store, name: str) -> None:
    """Starts a process that outlives this one, since a script that is being edited may run for a second."""
    if not sys.executable:
        return
    argv, variables = module_command(__name__)
    with contextlib.suppress(OSError):
        worker = processes.start(
            [*argv, store.folder, name],
            cwd="/",
            env=os.environ | variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        start_thread(worker.wait, "opkiln-head")


def _make(steps: Steps, head: Head) -> bool | None:
    folder = steps.folder()
    text, binary = shutil.copy(steps.pool.store.path(head.text, TEXT), folder), f"{folder}/{_BINARY}"
    if head.family == "clang":
        tries = [["-S", *_for_front_end(_CLANG_MAKES), text]]
    else:
        tries = [*_with_plugin(steps, head, text), [text]]
    for words in tries:
        argv = [*head.argv, "-w", *words, "-o", binary]
        if not steps.attempt(argv, [binary], GCC_TUNING if head.family == "gcc" else ()).status:
            steps.keep(head.key, "headers", os.path.basename(head.source), [binary, text])
            return True
    return None


def _with_plugin(steps: Steps, head: Head, text: str) -> list[list[str]]:
    """Returns, if it can, the arguments with which gcc instantiates the templates that it would leave to the source."""
    plugin, source = (Path(text).with_name(name) for name in ("opkiln.so", "instantiated.h"))
    source.write_bytes(Path(text).read_bytes() + b"#pragma opkiln instantiate\n")
    plain = itertools.takewhile(lambda word: word[0] != "-", head.argv)
    argv = [*plain, "-shared", "-fPIC", "-nostdlib", _GCC_PLUGIN, "-o", str(plugin)]
    return [] if steps.attempt(argv, [str(plugin)]).status else [[f"-fplugin={plugin}", str(source)]]


def _for_front_end(flags: Sequence[str]) -> list[str]:
    return [word for flag in flags for word in ("-Xclang", flag)]


def _work(cache: str, name: str) -> None:
    os.nice(19)
    store, started = Store(cache), time.time()
    if head := read(store, name):
        with Runner(verbose=False) as runner:
            precompile(store, runner, head, wait=False)
        pruning.keep_within(store, read_settings().cache_size, started)


if __name__ == "__main__":
    _work(*sys.argv[1:])
