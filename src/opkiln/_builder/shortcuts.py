"""The seam for ways to compile less. These defaults take none, and `_fast_headers` overrides them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opkiln._base.errors import BuildError
from opkiln._builder.runner import Outcome


class Task(NamedTuple):
    """One source to compile."""

    source: str
    language: str
    argv: Sequence[str]
    """The compiler and its flags, without the source and the outputs."""
    launcher: Sequence[str]
    scanned: Sequence[str]
    """The source, and the project's headers that it may include."""
    is_edit: bool
    """Whether few others are compiled with it, as after an edit."""


class Product(NamedTuple):
    """What a compile has made, if its outcome is a success."""

    outcome: Outcome
    objects: Sequence[str] = ()
    headers: Sequence[str] = ()
    precompiled: bool = False
    sliced: bool = False
    """After a failure, the message then shows the plain command, which the user can run."""


class Shortcuts:
    """The shortcuts of one build."""

    trusts_slices = True
    """Whether a stored object may serve that was compiled from a part of its source's text."""

    def compile(self, task: Task) -> Product | None:
        """Compiles a source in some faster way, or returns None to have one plain command do it."""
        return None

    def note_plain_success(self, task: Task) -> None:
        """Takes note that the plain command has compiled a source."""

    def note_plain_link(self) -> None:
        """Takes note that the library has linked after `give_up_after`."""

    def cmake_launcher(self) -> tuple[Sequence[str], Mapping[str, str]] | None:
        """Returns a command that CMake is to put before its C++ compiler, and the environment that it needs."""
        return None

    def give_up_after(self, error: BuildError) -> bool:
        """Returns True if a shortcut may have caused this error of the linker's, and is not taken again."""
        return False
