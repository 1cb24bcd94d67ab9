"""Compiles less of a framework's headers: lean ones, precompiled ones, and the support object."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

from opkiln._base.errors import BuildError
from opkiln._builder.context import BuildContext
from opkiln._builder.objects import Unit
from opkiln._builder.shortcuts import Headers, Preparation, Shortcuts
from opkiln._fast_headers import pch, support
from opkiln._fast_headers.choice import HeaderChoice, SupportHeaders
from opkiln._fast_headers.sharing import shared_header
from opkiln._frameworks.recipe import HeaderRecipe


class FastHeaders(Shortcuts):
    def __init__(self, context: BuildContext, recipe: HeaderRecipe) -> None:
        self._context, self._recipe = context, recipe
        self._due: set[str] = set()
        # Decided once, whatever other processes note meanwhile.
        self._support = support.support_for(context, recipe.support)
        self.support_source = self._support.source if self._support else None

    def headers_for(self, source: str, language: str, folder: str) -> Headers:
        if self._support and source == self._support.source:
            return SupportHeaders(self._support, self._context.compilers[language].family)
        unit = Unit(source, language)
        return Headers() if language == "c" or unit.assembly else self.choice_for(unit, folder)

    def choice_for(self, unit: Unit, folder: str) -> HeaderChoice:
        offered = self._support if unit.language == "c++" else None
        return HeaderChoice(self._context, self._recipe, offered, self._due, unit, folder)

    def support_flags(self, given: list[str]) -> list[str]:
        return self._support.flags(given) if self._support else given

    def pinned_support(self) -> contextlib.AbstractContextManager[None]:
        return self._support.pinned() if self._support else contextlib.nullcontext()

    def foresee(self, sources: Sequence[str], jobs: Callable[[bool], int]) -> tuple[bool, Preparation | None]:
        context = self._context
        units = (Unit(source, "c++") for source in sources)
        choices = {
            unit.source: self.choice_for(unit, context.folder()) for unit in units if not unit.assembly
        }
        expects_support = any(map(HeaderChoice.expects_support, choices.values()))
        if not (header := shared_header(context, choices, jobs(expects_support))):
            return expects_support, None
        return expects_support, Preparation(
            functools.partial(header.make, context), header.users, header.rounds
        )

    def give_up_after(self, error: BuildError) -> bool:
        if not self._support or not support.give_up_after(self._context, self._support, error):
            return False
        self._support = self.support_source = None
        return True

    def after_build(self) -> None:
        pch.start_in_background(self._context.store, self._due)
