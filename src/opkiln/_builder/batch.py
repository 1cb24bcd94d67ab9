"""Gets the objects of one library: from the store, or by compiling in the order that ends soonest."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence

from opkiln._base.errors import BuildError
from opkiln._builder.context import BuildContext
from opkiln._builder.objects import Compiled, Unit, cached_object, compile_object
from opkiln._builder.progress import Progress
from opkiln._builder.runner import SharedSlots, compile_count, share_out
from opkiln._builder.shortcuts import Preparation, Shortcuts


class Batch:
    def __init__(
        self, context: BuildContext, shortcuts: Shortcuts, units: Sequence[Unit], progress: Progress
    ) -> None:
        self._context, self._shortcuts, self._units, self._progress = context, shortcuts, units, progress
        self._slots: Callable[[int], contextlib.AbstractContextManager[object]] = (
            context.target.settings.shared_slots or contextlib.nullcontext
        )
        self._gpu_threads = self._gpu_slots = 1
        self._compiled = {
            unit: found
            for unit in units
            if (found := cached_object(context, shortcuts, unit))
            and (shortcuts.support_source or not found.needs_support)
        }
        # The longest file first, so that it does not run alone at the end.
        self._missing = sorted(
            set(units) - set(self._compiled), key=lambda unit: (-os.path.getsize(unit.source), unit)
        )
        self._support_object: Compiled | None = None
        self._prepared = threading.Event()

    def compile(self) -> list[Compiled]:
        """Compiles what the store lacks, and returns the objects in the units' order.

        The support object goes after the first that needs it, since the first definition wins.
        """
        self._report()
        self._context.runner.map(lambda step: step(), *self._steps())
        objects = [self._compiled[unit] for unit in self._units]
        if needing := [index for index, found in enumerate(objects) if found.needs_support]:
            objects.insert(needing[0] + 1, self._support_object or self._get_support())
        return objects

    def _steps(self) -> tuple[list[Callable[[], None]], int]:
        """Returns the steps to run, and how many of them to run at once."""
        context, missing = self._context, self._missing
        settings, memory = context.target.settings, context.target.framework.compile_memory
        architectures = 0
        if context.toolkit and any(unit.language == "cuda" for unit in missing):
            architectures = context.toolkit.architecture_count(context.flags["cuda"])
            own_threads = context.toolkit.own_threads(context.compilers["cuda"], context.flags["cuda"])
            if own_threads is None:
                self._gpu_threads = share_out(settings, memory, len(missing), architectures)[1]
            elif own_threads > 1 and not settings.counts_files:
                self._gpu_slots = own_threads
                self._slots = settings.shared_slots or SharedSlots(
                    compile_count(settings, memory, with_cuda=True)
                )

        def count_jobs(with_support: bool) -> int:
            return share_out(settings, memory, len(missing) + with_support, architectures)[0]

        cxx_sources = [unit.source for unit in missing if unit.language == "c++"]
        expects_support, preparation = self._shortcuts.foresee(cxx_sources, count_jobs)
        support, jobs = [self._foresee_support] if expects_support else [], count_jobs(expects_support)

        def compiles(units: Sequence[Unit], wait: bool = False) -> list[Callable[[], None]]:
            return [functools.partial(self._compile, unit, wait) for unit in units]

        if not preparation:
            return [*compiles(missing), *support], jobs
        users = [unit for unit in missing if unit.source in preparation.sources]
        others = [*compiles([unit for unit in missing if unit not in users]), *support]
        # The other jobs would stand idle while it is made, so a few sources go without.
        early = max(0, (jobs - 1) * preparation.rounds - len(others))
        make = functools.partial(self._prepare, preparation)
        return [make, *others, *compiles(users[:early]), *compiles(users[early:], wait=True)], jobs

    def _prepare(self, preparation: Preparation) -> None:
        try:
            with self._slots(1):
                preparation.run()
        finally:
            self._prepared.set()

    def _compile(self, unit: Unit, wait: bool) -> None:
        if wait:
            self._prepared.wait()
        with self._slots(self._gpu_slots if unit.language == "cuda" else 1):
            self._compiled[unit] = compile_object(self._context, self._shortcuts, unit, self._gpu_threads)
        self._report()

    def _foresee_support(self) -> None:
        # What breaks it breaks the source that needs it, whose error says more.
        with contextlib.suppress(BuildError):
            self._support_object = self._get_support()

    def _get_support(self) -> Compiled:
        shortcuts = self._shortcuts
        assert shortcuts.support_source, "without it no object needs it"
        unit = Unit(shortcuts.support_source, "c++")
        with shortcuts.pinned_support():
            if found := cached_object(self._context, shortcuts, unit):
                return found
            with self._slots(1):
                return compile_object(self._context, shortcuts, unit)

    def _report(self) -> None:
        missing = self._missing
        single = os.path.basename(missing[0].source) if len(missing) == 1 else None
        done = sum(unit in self._compiled for unit in missing)
        what = single or f"{len(missing)} files, {done} done"
        self._progress.activity = f"building {self._context.target.request.name}: compiling {what}"
