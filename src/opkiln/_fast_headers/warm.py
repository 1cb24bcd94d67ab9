"""Does now what later compiles would wait for: builds the slicer, and precompiles the heads of recent sources."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from opkiln._base.settings import Settings
from opkiln._builder.context import open_context
from opkiln._builder.progress import Progress
from opkiln._builder.runner import Runner, SharedSlots, job_count
from opkiln._cache import pruning
from opkiln._cache.publish import work_folder
from opkiln._cache.store import Store
from opkiln._fast_headers.cxx import SPEC_VERSION, Command, CxxCompile
from opkiln._fast_headers.slicing import Slicer
from opkiln._fast_headers.sources import Sources
from opkiln._fast_headers.steps import Pool, StepFailed, Steps
from opkiln._formats import PCH_SPECS
from opkiln._spec.request import Request
from opkiln._target import Target
from opkiln._toolchain.commands import child_environment

_RECENT_SOURCES = 4
_MEMORY_EACH = 2 * 2**30


class Warmed(NamedTuple):
    source: str
    flags: list[str]
    """Those by which a person can tell one build from another."""
    made: bool


def warm(store: Store, settings: Settings, defaults: bool) -> list[Warmed]:
    """Returns the sources whose heads are now precompiled. With `defaults` the slicer is built in any case."""
    started, specs = (
        time.time(),
        list(_recent_specs(store))[:_RECENT_SOURCES] if settings.fast_headers else [],
    )
    if defaults and settings.fast_headers:
        target = Target(Request("slicer", "ctypes", store.folder, inline=(("empty.cpp", ""),)), settings)
        with open_context(target, store) as context:
            Sources(context).build_slicer()
    slots = SharedSlots(jobs := job_count(settings, _MEMORY_EACH))
    with (
        Progress(f"precompiling the headers of {len(specs)} source(s)", plain=settings.verbose),
        work_folder(store) as work,
        Runner(settings.verbose) as runner,
    ):

        def precompile(spec: Mapping[str, Any]) -> Warmed | None:
            environment = child_environment(spec["cwd"], work) | spec["variables"]
            steps = Steps(
                Pool(store, runner, work, spec["cwd"], environment, "warm", slots), spec["identity"]
            )
            command = Command(**spec["command"])
            compile = CxxCompile(steps, Slicer(*spec["slicer"]), command)
            with contextlib.suppress(StepFailed):  # its next build will say what is wrong
                if (made := compile.warm()) is not None:
                    shown = ("-O", "-g", "-std", "-m", "-fopenmp", "-ffast", "--cuda-gpu", "--cuda-host")
                    return Warmed(
                        command.source, [flag for flag in command.argv if flag.startswith(shown)], made
                    )
            return None

        results = runner.map(precompile, specs, jobs)
    pruning.keep_within(store, settings.cache_size, started)
    return list(filter(None, results))


def _recent_specs(store: Store) -> Iterator[Mapping[str, Any]]:
    for entry in sorted(pruning.entries(store, [PCH_SPECS]), key=lambda entry: -entry.used):
        spec = store.read_note(os.path.basename(entry.path), PCH_SPECS)
        # An earlier release's are lists.
        if isinstance(spec, dict) and spec["version"] == SPEC_VERSION:
            needed = (spec["cwd"], spec["command"]["source"], spec["command"]["argv"][0])
            if all(map(os.path.exists, needed)):
                yield spec
