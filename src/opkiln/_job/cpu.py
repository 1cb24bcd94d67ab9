"""Which of an extension's CPU levels to build."""

from __future__ import annotations

from opkiln import _host
from opkiln._errors import UnavailableError
from opkiln._host import cpu
from opkiln._spec.request import Request
from opkiln._spec.targets import CPU_LEVELS


def levels_for(request: Request, machine: str) -> list[str]:
    """The declared levels of one kind of machine, the lowest first."""
    return [
        level for level in CPU_LEVELS if level in request.cpu_variants and CPU_LEVELS[level][0] == machine
    ]


def for_each_level(request: Request) -> list[Request]:
    """One request for each library that some CPU would choose, of this extension or of one that it depends on."""

    order = list(CPU_LEVELS)
    lists = [levels for each in request.with_dependencies() if (levels := levels_for(each, _host.machine()))]
    lowest = max((order.index(levels[0]) for levels in lists), default=0)
    return [
        request.replaced_throughout(as_for_cpu=level)
        for level in order[lowest:]
        if any(level in levels for levels in lists)
    ] or [request]


def best_level(request: Request) -> str | None:
    """None, for the compiler's default, on a kind of machine for which no level is declared."""
    levels = levels_for(request, _host.machine())
    features = frozenset(CPU_LEVELS[request.as_for_cpu][1]) if request.as_for_cpu else cpu.features()
    runnable = [level for level in levels if request.for_wheel or features.issuperset(CPU_LEVELS[level][1])]
    if levels and not runnable:
        missing = [feature for feature in CPU_LEVELS[levels[0]][1] if feature not in features]
        raise UnavailableError(
            f"extension {request.name!r} needs a CPU of level {levels[0]} or higher, and this one lacks "
            f"{', '.join(missing)}. Add a lower level to 'cpu_variants'."
        )
    return runnable[-1] if runnable else None
