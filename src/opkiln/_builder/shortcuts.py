"""The seam for ways to compile less. These defaults take none, and `_fast_headers` overrides them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from opkiln._base.errors import BuildError
from opkiln._builder.runner import Outcome


class Headers:
    """The headers with which one source is compiled."""

    def flags(self) -> list[str]:
        """Returns the flags that go before the source's own."""
        return []

    def folders(self) -> list[str]:
        """Returns the folders that those flags put first in the search."""
        return []

    def shown_folders(self) -> dict[str, str]:
        """Returns what __FILE__ is to show in place of each folder."""
        return {}

    def tuning(self) -> tuple[Sequence[str], Mapping[str, str]]:
        """Returns flags and variables that trade memory for time, and leave the object as it is."""
        return (), {}

    def pinned(self) -> contextlib.AbstractContextManager[None]:
        """Keeps their files in the cache during a compile."""
        return contextlib.nullcontext()

    def reconsider(self, outcome: Outcome, headers: Sequence[str]) -> str | None:
        """Returns why the compile must be done again with these headers, which have changed; else None."""
        return None

    def remember(self) -> None:
        """Takes note that the source has compiled with these headers."""

    def precompiled_headers(self) -> list[str]:
        """Returns the headers that were read through a precompiled one, which the compiler does not list."""
        return []

    def needs_support(self, object_file: str) -> bool:
        return False


class Preparation(NamedTuple):
    """Work that makes some compiles of a build faster."""

    run: Callable[[], None]
    sources: Collection[str]
    rounds: int
    """How many sources another job compiles meanwhile."""


class Shortcuts:
    """The shortcuts of one build."""

    support_source: str | None = None
    """A source that defines what the headers have left out of other objects."""

    def headers_for(self, source: str, language: str, folder: str) -> Headers:
        return Headers()

    def support_flags(self, given: list[str]) -> list[str]:
        """Returns those of the build's flags that matter to `support_source`."""
        return given

    def pinned_support(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def foresee(self, sources: Sequence[str], jobs: Callable[[bool], int]) -> tuple[bool, Preparation | None]:
        """Returns whether these C++ sources will need the support object, and the preparation that pays.

        `jobs` gives the number of parallel compiles, with or without that object.
        """
        return False, None

    def give_up_after(self, error: BuildError) -> bool:
        """Returns True if a shortcut has caused `error`, and the build should start again without it."""
        return False

    def after_build(self) -> None:
        """Starts work that will make later builds faster."""
