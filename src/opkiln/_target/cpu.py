"""Which of an extension's CPU levels to build."""

from __future__ import annotations

from opkiln import _platform
from opkiln._base.errors import UnavailableError
from opkiln._platform import cpu
from opkiln._platform.cross import PLATFORMS
from opkiln._spec.architectures import CPU_LEVELS
from opkiln._spec.request import Audience, Request


def levels_for(request: Request) -> list[str]:
    """Returns the declared levels of the kind of machine that it is built for, the lowest first.

    macOS has none: the compiler's default there is what every Apple silicon runs.
    """
    platform = request.audience.platform
    kind = (PLATFORMS[platform].machine if platform else _platform.machine()).removeprefix("windows-")
    return [level for level in CPU_LEVELS if level in request.cpu_variants and CPU_LEVELS[level][0] == kind]


def for_each_level(request: Request) -> list[Request]:
    """Returns a request for each library that some CPU would choose, of this extension or of a dependency."""

    order = list(CPU_LEVELS)
    lists = [levels for each in request.with_dependencies() if (levels := levels_for(each))]
    lowest = max((order.index(levels[0]) for levels in lists), default=0)
    return [
        request.replaced_throughout(audience=Audience(cpu_level=level))
        for level in order[lowest:]
        if any(level in levels for levels in lists)
    ] or [request]


def best_level(request: Request) -> str | None:
    """Returns the highest declared level that the CPU runs.

    Returns None, for the compiler's default, on a kind of machine for which no level is declared.
    """
    levels = levels_for(request)
    features = (
        frozenset(CPU_LEVELS[request.audience.cpu_level][1]) if request.audience.cpu_level else cpu.features()
    )
    runnable = [
        level for level in levels if request.audience.wheel or features.issuperset(CPU_LEVELS[level][1])
    ]
    if levels and not runnable:
        missing = [feature for feature in CPU_LEVELS[levels[0]][1] if feature not in features]
        raise UnavailableError(
            f"extension {request.name!r} needs a CPU of level {levels[0]} or higher, and this one lacks "
            f"{', '.join(missing)}. Add a lower level to 'cpu_variants'."
        )
    return runnable[-1] if runnable else None
