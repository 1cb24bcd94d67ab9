"""Compiles only what a source uses of its headers, and a GPU source as steps that are cached one by one."""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from opkiln._base.errors import BuildError
from opkiln._builder.context import BuildContext
from opkiln._builder.scan import may_be_large
from opkiln._builder.shortcuts import Product, Shortcuts, Task

if TYPE_CHECKING:
    from opkiln._fast_headers.sources import Sources

_MISSES_A_DEFINITION = re.compile("undefined|hidden symbol")


class FastHeaders(Shortcuts):
    """A small source is compiled by one plain command, and the rest of this package is not even imported."""

    def __init__(self, context: BuildContext) -> None:
        self._context = context
        self._sources: Sources | None = None
        self._lock = threading.Lock()
        self.trusts_slices = context.target.settings.fast_headers
        self._given_up: list[Task] = []

    def compile(self, task: Task) -> Product | None:
        context = self._context
        is_fast = context.target.settings.fast_headers
        if is_fast and not self.trusts_slices:
            self._given_up.append(task)
        is_large = self.trusts_slices and task.language != "c" and may_be_large(context.scanner, task.scanned)
        if task.language == "cuda" and context.toolkit and (is_fast or context.toolkit.needs_steps):
            return self._get_sources().compile_gpu(task, is_large)
        return self._get_sources().compile_cxx(task) if is_large else None

    def note_plain_success(self, task: Task) -> None:
        if self._sources:
            self._sources.note_plain_success(task)

    def note_plain_link(self) -> None:
        for task in self._given_up:
            self._get_sources().never_slice(task)

    def give_up_after(self, error: BuildError) -> bool:
        if self.trusts_slices and _MISSES_A_DEFINITION.search(str(error)):
            self.trusts_slices = False
            return True
        return False

    def cmake_launcher(self) -> tuple[Sequence[str], Mapping[str, str]] | None:
        return (
            self._get_sources().cmake_launcher()
            if self._context.target.settings.fast_headers and sys.executable
            else None
        )

    def _get_sources(self) -> Sources:
        from opkiln._fast_headers.sources import Sources

        with self._lock:
            self._sources = self._sources or Sources(self._context)
            return self._sources
