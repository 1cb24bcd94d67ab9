"""Gets the objects of one library: from the store, or by compiling in the order that ends soonest."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable, Sequence

from opkiln._build.headers.choice import HeaderChoice
from opkiln._build.headers.sharing import SharedHeader, shared_header
from opkiln._build.headers.support import support_for
from opkiln._build.objects import Compiled, Unit, cached_object, compile_object
from opkiln._build.progress import Progress
from opkiln._build.runner import SharedSlots, compile_count, share_out
from opkiln._build.workshop import Workshop
from opkiln._errors import BuildError
from opkiln._toolchain import nvcc


class Batch:
    def __init__(self, shop: Workshop, units: Sequence[Unit], progress: Progress) -> None:
        self._shop, self._units, self._progress = shop, units, progress
        self._slots: Callable[[int], contextlib.AbstractContextManager[object]] = (
            shop.job.settings.shared_slots or contextlib.nullcontext
        )
        self._cuda_weight = 1
        self._support = support_for(shop)
        self._compiled = {
            unit: found
            for unit in units
            if (found := cached_object(shop, unit)) and (self._support or not found.needs_support)
        }
        # The longest file first, so that it does not run alone at the end.
        self._missing = sorted(
            set(units) - set(self._compiled), key=lambda unit: (-os.path.getsize(unit.source), unit)
        )
        self._support_object: Compiled | None = None
        self._header_settled = threading.Event()

    def compile(self) -> list[Compiled]:
        """In the units' order, with the support object after the first that needs it: the first definition wins."""
        self._report()
        self._shop.runner.map(lambda step: step(), *self._steps())
        objects = [self._compiled[unit] for unit in self._units]
        if needing := [index for index, found in enumerate(objects) if found.needs_support]:
            objects.insert(needing[0] + 1, self._support_object or self._get_support())
        return objects

    def _steps(self) -> tuple[list[Callable[[], None]], int]:
        """What to do, and how much of it at once."""
        shop, missing = self._shop, self._missing
        choices = {
            unit.source: HeaderChoice(shop, unit.source, unit.language, shop.folder())
            for unit in missing
            if unit.language == "c++"
        }
        support = [self._foresee_support] if any(map(HeaderChoice.expects_support, choices.values())) else []
        has_cuda = any(unit.language == "cuda" for unit in missing)
        targets = " ".join(nvcc.targets_in(shop.flags["cuda"])) if has_cuda else ""
        architectures = max(len(set(re.findall(r"_(\d+\w?)", targets))), has_cuda)
        settings, memory = shop.job.settings, shop.job.framework.compile_memory
        jobs = share_out(settings, memory, len(missing) + len(support), architectures)[0]
        shop.cuda_threads = share_out(settings, memory, len(missing), architectures)[1]

        if has_cuda and not settings.counts_files:
            self._cuda_weight = _own_threads(shop, architectures)
        if self._cuda_weight > 1 and not settings.shared_slots:
            self._slots = SharedSlots(compile_count(settings, memory, with_cuda=True))

        def compiles(units: Sequence[Unit], wait: bool = False) -> list[Callable[[], None]]:
            return [functools.partial(self._compile, unit, wait) for unit in units]

        if not (header := shared_header(shop, choices, jobs)):
            return [*compiles(missing), *support], jobs
        users = [unit for unit in missing if unit.source in header.users]
        others = [*compiles([unit for unit in missing if unit not in users]), *support]
        # The other jobs would stand idle while it is made, so a few sources go without.
        early = max(0, (jobs - 1) * header.rounds - len(others))
        make = functools.partial(self._make, header)
        return [make, *others, *compiles(users[:early]), *compiles(users[early:], wait=True)], jobs

    def _make(self, header: SharedHeader) -> None:
        try:
            with self._slots(1):
                header.make(self._shop)
        finally:
            self._header_settled.set()

    def _compile(self, unit: Unit, wait: bool) -> None:
        if wait:
            self._header_settled.wait()
        with self._slots(self._cuda_weight if unit.language == "cuda" else 1):
            self._compiled[unit] = compile_object(self._shop, unit)
        self._report()

    def _foresee_support(self) -> None:
        # What breaks it breaks the source that needs it, whose error says more.
        with contextlib.suppress(BuildError):
            self._support_object = self._get_support()

    def _get_support(self) -> Compiled:
        support = self._support
        assert support, "without it no object needs it"
        unit = Unit(support.source, "c++")
        with support.pinned():
            if found := cached_object(self._shop, unit):
                return found
            with self._slots(1):
                return compile_object(self._shop, unit)

    def _report(self) -> None:
        missing = self._missing
        single = os.path.basename(missing[0].source) if len(missing) == 1 else None
        done = sum(unit in self._compiled for unit in missing)
        what = single or f"{len(missing)} files, {done} done"
        self._progress.activity = f"building {self._shop.job.request.name}: compiling {what}"


def _own_threads(shop: Workshop, architectures: int) -> int:
    """Returns how many compiles one nvcc runs at once under the user's own --threads."""
    threads = nvcc.threads_in([*shop.compilers["cuda"].words, *shop.flags["cuda"]])
    return 1 if threads is None else min(threads or architectures, architectures)
