"""Finds the precompiled header that pays within one build, because enough of its sources would use it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opkiln._base import log
from opkiln._base.errors import BuildError
from opkiln._builder.context import BuildContext
from opkiln._fast_headers import pch
from opkiln._fast_headers.choice import HeaderChoice
from opkiln._formats import PCH_SPECS

# Making one takes as long as compiling this many small sources without it.
_COST = {"gcc": 3.0, "clang": 1.7}


class SharedHeader(NamedTuple):
    spec: pch.PchSpec
    users: Mapping[str, HeaderChoice]
    """By source."""
    fewest: int
    """With fewer users it would not pay."""

    @property
    def rounds(self) -> int:
        """Returns how many sources another job compiles while the header is made."""
        return int(_COST[self.spec.family])

    def make(self, context: BuildContext) -> None:
        """Precompiles the header. The build goes on without it if this fails, or if another process is at it."""

        def pays(contents: pch.PchContents) -> bool:
            return sum(user.accepts(self.spec, contents) for user in self.users.values()) >= self.fewest

        context.store.write_note(self.spec.name(), self.spec, PCH_SPECS)
        try:
            with next(iter(self.users.values())).pinned():  # the headers that the spec names
                pch.build(context.store, self.spec, context.runner, wait=False, pays=pays)
        except (BuildError, OSError) as error:
            log.detail(f"no precompiled header: {error}", context.target.settings.verbose)


def shared_header(
    context: BuildContext, choices: Mapping[str, HeaderChoice], jobs: int
) -> SharedHeader | None:
    """Returns the header that pays, or None. `choices` are those of the sources that must be compiled."""
    groups: dict[str, dict[str, pch.PchSpec]] = {}
    for source, choice in choices.items():
        for spec in () if choice.is_precompiled else choice.specs:
            groups.setdefault(spec.key(), {})[source] = spec
    if (
        not groups
        or context.compilers["c++"].launcher
        or context.target.settings.cache_size < pch.ROOM_NEEDED
    ):
        return None
    group = max(groups.values(), key=len)
    wanted: Sequence[pch.PchSpec] = list(group.values())
    fewest = int(_COST[wanted[0].family] * jobs) + 1
    if len(group) < fewest:
        return None
    # All wait for what goes in, so a header that few want, such as the bindings' pybind11, is left to them.
    demand = Counter(name for spec in wanted for name in spec.extras)
    extras = [name for name, count in demand.items() if count * 3 >= len(wanted)]
    return SharedHeader(
        wanted[0]._replace(extras=extras), {source: choices[source] for source in group}, fewest
    )
