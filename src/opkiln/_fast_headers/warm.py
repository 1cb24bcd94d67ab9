"""Does now what later compiles would wait for: builds the slicer, and precompiles the heads of recent sources."""

from __future__ import annotations

import itertools
import os
import time
from typing import NamedTuple

from opkiln._base.settings import Settings
from opkiln._builder.context import open_context
from opkiln._builder.progress import Progress
from opkiln._builder.runner import Runner, job_count
from opkiln._cache import pruning
from opkiln._cache.store import Store
from opkiln._fast_headers import heads
from opkiln._fast_headers.sources import Sources
from opkiln._formats import PCH_SPECS
from opkiln._spec.request import Request
from opkiln._target import Target

_RECENT_HEADS = 4
_MEMORY_EACH = 2 * 2**30
_SHOWN_FLAGS = ("-O", "-g", "-std", "-m", "-fopenmp", "-ffast", "--cuda-gpu", "--cuda-host")


class Warmed(NamedTuple):
    source: str
    flags: list[str]
    """Those by which a person can tell one build from another."""
    made: bool


def warm(store: Store, settings: Settings, defaults: bool) -> list[Warmed]:
    """Returns the sources whose heads are now precompiled. With `defaults` the slicer is built in any case."""
    if not settings.fast_headers:
        return []
    started, entries = time.time(), sorted(pruning.entries(store, [PCH_SPECS]), key=lambda entry: -entry.used)
    stored = filter(None, (heads.read(store, os.path.basename(entry.path)) for entry in entries))
    recent = list(itertools.islice(stored, _RECENT_HEADS))
    if defaults:
        target = Target(Request("slicer", "ctypes", store.folder, inline=(("empty.cpp", ""),)), settings)
        with open_context(target, store) as context:
            Sources(context).build_slicer()
    with (
        Progress(f"precompiling the headers of {len(recent)} source(s)", plain=settings.verbose),
        Runner(settings.verbose) as runner,
    ):
        jobs = job_count(settings, _MEMORY_EACH)
        results = runner.map(lambda head: heads.precompile(store, runner, head, wait=True), recent, jobs)
    pruning.keep_within(store, settings.cache_size, started)
    return [
        Warmed(head.source, [flag for flag in head.argv if flag.startswith(_SHOWN_FLAGS)], made)
        for head, made in zip(recent, results, strict=True)
        if made is not None
    ]
