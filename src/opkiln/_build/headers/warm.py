"""Makes precompiled headers now: those for default flags, and those that recent builds could have used."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

from opkiln._build.headers import orders
from opkiln._build.headers.choice import HeaderChoice
from opkiln._build.progress import Progress
from opkiln._build.runner import Runner, job_count
from opkiln._build.workshop import open_workshop
from opkiln._cache import upkeep
from opkiln._cache.store import Store
from opkiln._errors import UnavailableError
from opkiln._frameworks import find_framework
from opkiln._job import Job
from opkiln._settings import Settings
from opkiln._spec.request import FRAMEWORKS, Request

_RECENT_ORDERS = 4
_MEMORY_EACH = 3 * 2**30


def warm(store: Store, settings: Settings, defaults: bool) -> list[tuple[orders.Order, bool]]:
    """Each order, and whether it had to be made."""
    started = time.time()
    usual = list(_usual_orders(store, settings))
    identities = {order.words[0] for order in usual}
    recent = [order for order in _recent_orders(store) if order.words[0] in identities]
    wanted = {order.name(): order for order in (*recent[:_RECENT_ORDERS], *(usual if defaults else ()))}

    def fill(order: orders.Order) -> tuple[orders.Order, bool]:
        return order, orders.fill(store, order, runner, wait=True)

    with (
        Progress(f"precompiling {len(wanted)} header(s)", plain=settings.verbose),
        Runner(settings.verbose) as runner,
    ):
        results = runner.map(fill, list(wanted.values()), job_count(settings, _MEMORY_EACH))
    upkeep.keep_within(store, settings.cache_size, started)
    return results


def _usual_orders(store: Store, settings: Settings) -> Iterator[orders.Order]:
    for name in FRAMEWORKS:
        try:
            recipe = find_framework(name).header_recipe()
        except UnavailableError:
            continue
        for tuned in (True, False) if recipe else ():
            assert recipe
            job = Job(
                Request("usual", name, store.folder, inline=(("usual.cpp", ""),), tuned=tuned), settings
            )
            with open_workshop(job, store) as shop:
                source = os.path.join(shop.keep_texts({"usual.cpp": recipe.usual_source}), "usual.cpp")
                choice = HeaderChoice(shop, source, "c++", shop.folder())
                with choice.pinned():  # this lays out the headers that the order names
                    yield from choice.orders[:1]


def _recent_orders(store: Store) -> Iterator[orders.Order]:
    entries = upkeep.entries(store, ["orders"])
    for entry in sorted(entries, key=lambda entry: -entry.used):
        if fields := store.read_note(os.path.basename(entry.path), "orders"):
            order = orders.Order(*fields)
            if all(os.path.isdir(folder) for folder in order.fixed):
                yield order
