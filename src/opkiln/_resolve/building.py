"""The last step of a resolution: compiles, or says why it may not and why nothing else would do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from opkiln._base.errors import BuildError, UnavailableError, is_repeatable
from opkiln._base.log import warn_once
from opkiln._builder.requirements import require_tools
from opkiln._cache.locks import BuildLock
from opkiln._cache.store import Store
from opkiln._formats import Built
from opkiln._platform import IS_LINUX
from opkiln._resolve.reasons import (
    note_build,
    why_no_library,
    why_not_cached,
    why_not_prebuilt,
    why_other_key,
)
from opkiln._target import Target

if TYPE_CHECKING:
    from opkiln._builder.context import BuildContext
    from opkiln._builder.shortcuts import Shortcuts


def build(target: Target, store: Store, force: bool, lock: BuildLock) -> Built:
    """Compiles the target. An error in its sources is passed on to the processes that wait for `lock`."""
    from opkiln._builder.library import build_library, state_of_sources

    if not force and (turned_down := why_not_prebuilt(target)):
        warn_once(
            f"compiling {target.request.name} from its sources, since no shipped library fits: "
            + " | ".join(turned_down)
        )
    sources = state_of_sources(target)
    try:
        built = build_library(target, store, force, _shortcuts)
    except BuildError as error:
        if is_repeatable(error):
            lock.write_result({"error": str(error), "sources": sources})
        raise
    if not target.request.audience.wheel:
        note_build(target, store)
    return built


def require_compiling(target: Target, from_remote: Iterable[str] | None = None) -> None:
    """Raises unless this machine may compile the target. `from_remote` is why none was fetched."""
    name = target.request.name
    unasked = ["it is asked only by a load"] if target.settings.remote else []
    remote = [f"remote: {reason}" for reason in (unasked if from_remote is None else from_remote)]
    if not target.settings.jit and IS_LINUX:
        raise UnavailableError(
            f"cannot load extension {name!r}: no library fits, and compiling is off."
            f"{_indented([*why_no_library(target), *remote])}\n"
            "Unset OPKILN_JIT (now 0) to compile it here, or fill the cache on a machine that may compile."
        )
    try:
        require_tools(target)
    except UnavailableError as error:
        turned_down = _indented(
            [*why_not_prebuilt(target), *(why_not_cached(target) or why_other_key(target)), *remote]
        )
        remark = f"\nExtension {name!r} must be compiled, since no library fits:{turned_down}"
        raise UnavailableError(f"{error}{remark if turned_down else ''}") from None


def _indented(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)


def _shortcuts(context: BuildContext) -> Shortcuts:
    from opkiln._builder.shortcuts import Shortcuts

    if "c++" not in context.compilers or context.target.platform:
        return Shortcuts()
    from opkiln._fast_headers import FastHeaders

    return FastHeaders(context)
