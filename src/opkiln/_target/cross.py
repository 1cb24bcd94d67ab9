"""Which extensions can be built for the platform that OPKILN_TARGET names."""

from __future__ import annotations

from opkiln._base.errors import UnavailableError
from opkiln._base.settings import read_words
from opkiln._platform.cross import PLATFORMS, Platform
from opkiln._spec.request import Request
from opkiln._toolchain.commands import FLAG_VARIABLES

FRAMEWORKS = ("portable", "ctypes")


def platform_for(request: Request) -> Platform:
    """Returns the platform of the request's audience. Raises UnavailableError if it cannot be built for that."""
    platform = PLATFORMS[request.audience.platform or ""]
    flags = [
        *request.cflags,
        *request.cxxflags,
        *(word for name in FLAG_VARIABLES for word in read_words(name)),
    ]
    obstacles = {
        "a flag for this machine's own CPU, such as -march=native": any(
            flag.endswith("=native") for flag in flags
        ),
        f"framework={request.framework!r}": request.framework not in FRAMEWORKS,
        "'cmake'": request.cmake,
        "'openmp'": request.openmp,
        "'depends'": request.depends and not platform.is_linux(),
    }
    for what in (what for what, applies in obstacles.items() if applies):
        raise UnavailableError(
            f"extension {request.name!r} has {what}, with which it cannot be built for {platform.tag} from here. "
            "Do without that, or leave the extension out with OPKILN_PREBUILD."
        )
    return platform
