"""Finds the precompiled header that pays within one build, because enough of its sources would use it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opkiln import _log
from opkiln._build.headers import orders
from opkiln._build.headers.choice import HeaderChoice
from opkiln._build.workshop import Workshop
from opkiln._errors import BuildError

# Making one takes as long as compiling this many small sources without it.
_COST = {"gcc": 3.0, "clang": 1.7}


class SharedHeader(NamedTuple):
    order: orders.Order
    users: Mapping[str, HeaderChoice]
    """By source."""
    fewest: int
    """With fewer users it would not pay."""

    @property
    def rounds(self) -> int:
        """How many sources another job compiles meanwhile."""
        return int(_COST[self.order.family])

    def make(self, shop: Workshop) -> None:
        """The build goes on without it if this fails, or if another process is at it."""

        def pays(facts: orders.Facts) -> bool:
            return sum(user.accepts(self.order, facts) for user in self.users.values()) >= self.fewest

        shop.store.write_note(self.order.name(), self.order, "orders")
        try:
            with next(iter(self.users.values())).pinned():  # the headers that the order names
                orders.fill(shop.store, self.order, shop.runner, wait=False, pays=pays)
        except (BuildError, OSError) as error:
            _log.detail(f"no precompiled header: {error}", shop.job.settings.verbose)


def shared_header(shop: Workshop, choices: Mapping[str, HeaderChoice], jobs: int) -> SharedHeader | None:
    """`choices` are those of the sources that must be compiled."""
    groups: dict[str, dict[str, orders.Order]] = {}
    for source, choice in choices.items():
        for order in () if choice.is_precompiled else choice.orders:
            groups.setdefault(order.key(), {})[source] = order
    if not groups or shop.compilers["c++"].launcher or shop.job.settings.cache_size < orders.ROOM_NEEDED:
        return None
    group = max(groups.values(), key=len)
    wanted: Sequence[orders.Order] = list(group.values())
    fewest = int(_COST[wanted[0].family] * jobs) + 1
    if len(group) < fewest:
        return None
    # All wait for what goes in, so a header that few want, such as the bindings' pybind11, is left to them.
    demand = Counter(name for order in wanted for name in order.extras)
    extras = [name for name, count in demand.items() if count * 3 >= len(wanted)]
    return SharedHeader(
        wanted[0]._replace(extras=extras), {source: choices[source] for source in group}, fewest
    )
