"""Gets the objects of one library: from the store, or by compiling in the order that ends soonest."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from opkiln._builder.context import BuildContext
from opkiln._builder.objects import Compiled, Share, Unit, cached_object, compile_object
from opkiln._builder.progress import Progress
from opkiln._builder.runner import share_out
from opkiln._builder.shortcuts import Shortcuts

_FILES_OF_AN_EDIT = 4


class Batch:
    def __init__(
        self, context: BuildContext, shortcuts: Shortcuts, units: Sequence[Unit], progress: Progress
    ) -> None:
        self._context, self._shortcuts, self._units, self._progress = context, shortcuts, units, progress
        self._compiled = {unit: found for unit in units if (found := cached_object(context, shortcuts, unit))}
        # The longest file first, so that it does not run alone at the end.
        self._missing = sorted(
            set(units) - set(self._compiled), key=lambda unit: (-os.path.getsize(unit.source), unit)
        )
        self._jobs, self._share = self._share_out()
        self._started: dict[Unit, float] = {}
        self._seconds: dict[Unit, float] = {}

    def compile(self) -> list[Compiled]:
        """Compiles what the store lacks, and returns the objects in the units' order."""
        self._report()
        self._context.runner.map(self._compile, self._missing, self._jobs)
        self._progress.expected_end = None
        return [self._compiled[unit] for unit in self._units]

    def _share_out(self) -> tuple[int, Share]:
        """Returns how many files to compile at once, and what each gets."""
        context, files = self._context, len(self._missing)
        settings, memory = context.target.settings, context.target.framework.compile_memory
        share = Share(is_edit=files <= _FILES_OF_AN_EDIT)
        if not context.toolkit or all(unit.language != "cuda" for unit in self._missing):
            return share_out(settings, memory, files, 0)[0], share
        jobs, threads = share_out(
            settings, memory, files, context.toolkit.architecture_count(context.flags["cuda"])
        )
        own_threads = context.toolkit.own_threads(context.compilers["cuda"], context.flags["cuda"])
        if own_threads is None:
            return jobs, share._replace(gpu_threads=threads)
        return jobs, share._replace(gpu_slots=1 if settings.counts_files else own_threads)

    def _compile(self, unit: Unit) -> None:
        self._started[unit] = time.monotonic()
        self._compiled[unit] = compile_object(self._context, self._shortcuts, unit, self._share)
        self._seconds[unit] = time.monotonic() - self._started[unit]
        self._report()

    def _report(self) -> None:
        missing, seconds, now = self._missing, self._seconds.copy(), time.monotonic()
        single = os.path.basename(missing[0].source) if len(missing) == 1 else None
        what = single or f"{len(missing)} files, {len(seconds)} done"
        self._progress.activity = f"building {self._context.target.request.name}: compiling {what}"
        if seconds and (waiting := [unit for unit in missing if unit not in seconds]):
            usual = sum(seconds.values()) / len(seconds)
            left = [max(0.0, usual - (now - self._started.get(unit, now))) for unit in waiting]
            self._progress.expected_end = now + max(sum(left) / self._jobs, *left)
