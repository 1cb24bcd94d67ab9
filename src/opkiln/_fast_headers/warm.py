"""Makes precompiled headers now: those for default flags, and those that recent builds could have used."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

from opkiln._base.errors import UnavailableError
from opkiln._base.settings import Settings
from opkiln._builder.context import open_context
from opkiln._builder.objects import Unit
from opkiln._builder.progress import Progress
from opkiln._builder.runner import Runner, job_count
from opkiln._cache import pruning
from opkiln._cache.store import Store
from opkiln._fast_headers import FastHeaders, pch
from opkiln._formats import PCH_SPECS
from opkiln._spec.request import FRAMEWORKS, Request, Style
from opkiln._target import Target, find_framework

_RECENT_SPECS = 4
_MEMORY_EACH = 3 * 2**30


def warm(store: Store, settings: Settings, defaults: bool) -> list[tuple[pch.PchSpec, bool]]:
    """Makes the precompiled headers, and returns each spec with whether it had to be made."""
    started = time.time()
    usual = list(_usual_specs(store, settings))
    identities = {spec.argv[0] for spec in usual}
    recent = [spec for spec in _recent_specs(store) if spec.argv[0] in identities]
    wanted = {spec.name(): spec for spec in (*recent[:_RECENT_SPECS], *(usual if defaults else ()))}

    def build(spec: pch.PchSpec) -> tuple[pch.PchSpec, bool]:
        return spec, pch.build(store, spec, runner, wait=True)

    with (
        Progress(f"precompiling {len(wanted)} header(s)", plain=settings.verbose),
        Runner(settings.verbose) as runner,
    ):
        results = runner.map(build, list(wanted.values()), job_count(settings, _MEMORY_EACH))
    pruning.keep_within(store, settings.cache_size, started)
    return results


def _usual_specs(store: Store, settings: Settings) -> Iterator[pch.PchSpec]:
    for name in FRAMEWORKS:
        try:
            recipe = find_framework(name).header_recipe()
        except UnavailableError:
            continue
        for opkiln_defaults in (True, False) if recipe and settings.fast_headers else ():
            assert recipe
            target = Target(
                Request(
                    "usual", name, store.folder, inline=(("usual.cpp", ""),), style=Style(opkiln_defaults)
                ),
                settings,
            )
            with open_context(target, store) as context:
                source = os.path.join(context.keep_texts({"usual.cpp": recipe.usual_source}), "usual.cpp")
                choice = FastHeaders(context, recipe).choice_for(Unit(source, "c++"), context.folder())
                with choice.pinned():  # this lays out the headers that the spec names
                    yield from choice.specs[:1]


def _recent_specs(store: Store) -> Iterator[pch.PchSpec]:
    entries = pruning.entries(store, [PCH_SPECS])
    for entry in sorted(entries, key=lambda entry: -entry.used):
        if fields := store.read_note(os.path.basename(entry.path), PCH_SPECS):
            spec = pch.PchSpec(*fields)
            # The store makes each of its own folders only when it first needs it.
            if all(os.path.isdir(folder) or os.path.dirname(folder) == store.top for folder in spec.fixed):
                yield spec
