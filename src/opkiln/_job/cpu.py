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


def best_level(request: Request) -> str | None:
    """None, for the compiler's default, on a kind of machine for which no level is declared."""
    levels = levels_for(request, _host.machine())
    runnable = [
        level for level in levels if request.for_wheel or cpu.features().issuperset(CPU_LEVELS[level][1])
    ]
    if levels and not runnable:
        missing = [feature for feature in CPU_LEVELS[levels[0]][1] if feature not in cpu.features()]
        raise UnavailableError(
            f"extension {request.name!r} needs a CPU of level {levels[0]} or higher, and this one lacks "
            f"{', '.join(missing)}. Add a lower level to 'cpu_variants'."
        )
    return runnable[-1] if runnable else None
