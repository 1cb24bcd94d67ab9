"""Whether a request could be loaded, answered without building or loading."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from opkiln._base.errors import OpkilnError, UnavailableError
from opkiln._base.settings import Settings, read_settings
from opkiln._resolve import Resolved, locate, resolve
from opkiln._resolve.building import require_compiling
from opkiln._resolve.verdict import TO_LOAD, judge
from opkiln._spec.request import Request
from opkiln._target import Target


@dataclass(frozen=True)
class Status:
    """True when the extension is available."""

    available: bool
    reasons: tuple[str, ...] = ()
    origin: str | None = None

    def __bool__(self) -> bool:
        return self.available


class Forecast(NamedTuple):
    request: Request
    target: Target | None
    """None for a library that is built elsewhere."""
    found: Resolved | None
    """None if it would be built."""


def status_of(request: Request) -> Status:
    try:
        forecasts = forecast(request, read_settings())
        for each in forecasts:
            _require_available(each)
    except OpkilnError as error:
        return Status(False, (str(error),))
    found = forecasts[-1].found
    return Status(True, (), found.library.origin if found else "build")


def forecast(request: Request, settings: Settings) -> list[Forecast]:
    """Returns what a load would find for each dependency, and last for the request itself."""
    if request.library:
        return [Forecast(request, None, resolve(request, settings))]
    known: dict[int, Forecast] = {}
    for each in request.with_dependencies():
        dependencies = [found for other in each.depends if (found := known[id(other)].found)]
        target, library = locate(each, settings, dependencies, use=False)
        is_ready = len(dependencies) == len(each.depends)
        found = Resolved(each, library, target.framework, dependencies) if library and is_ready else None
        known[id(each)] = Forecast(each, target, found)
    return list(known.values())


def _require_available(expected: Forecast) -> None:
    request, target, found = expected
    if request.package and request.package.conflicts:
        from opkiln._resolve.conflicts import require_no_conflicts

        require_no_conflicts(request.name, request.package)
    if found:
        if reasons := judge(found.library.record, TO_LOAD, found.framework.facts):
            raise UnavailableError(f"the library of extension {request.name!r} {'; '.join(reasons)}.")
    elif target:
        require_compiling(target)
        if target.gpu:
            target.gpu.require_architectures()
