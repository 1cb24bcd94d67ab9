"""A library that another build system made, or that torch's own loader is to make."""

from __future__ import annotations

from opkiln._base.errors import LoadError, UnavailableError
from opkiln._base.log import warn_once
from opkiln._base.threads import exclusive
from opkiln._builder.record import describe
from opkiln._cache import digest
from opkiln._formats import Library
from opkiln._frameworks import Framework
from opkiln._platform.binary import BinaryError
from opkiln._spec.request import Request
from opkiln._target import Target, find_framework

_built_by_torch: dict[tuple[str, str], tuple[object, str]] = {}
"""What each extension was built from, and its library."""


def built_by_torch(target: Target) -> Request:
    """Has torch's own loader build the target, once in a process. Returns a request for that library."""
    from opkiln._frameworks.torch.own_loader import build_and_load

    request = target.request
    identity = (request.name, request.root)
    state = (request.flattened(), [digest.of_file(path)[0] for path in target.sources])
    with exclusive(f"building extension {request.name!r} with torch's loader"):
        if identity not in _built_by_torch:
            if request.depends or request.public_headers or not target.settings.jit:
                remedy = (
                    "Do without 'depends' and 'public_headers'."
                    if target.settings.jit
                    else "Unset OPKILN_JIT."
                )
                raise UnavailableError(
                    f"extension {request.name!r} must be compiled by torch, which is built for ROCm. {remedy}"
                )
            warn_once(f"{request.name} is left to torch's own builder: this torch is built for ROCm")
            _built_by_torch[identity] = (
                state,
                build_and_load(request, target.sources, target.settings.verbose),
            )
    earlier, path = _built_by_torch[identity]
    if earlier != state:  # torch would register its operators again, and abort
        raise LoadError(
            f"extension {request.name!r} has changed since torch's loader loaded it. Restart the process."
        )
    return request._replace(library=path)


def examine(request: Request) -> tuple[Library, Framework]:
    """Describes the library that the request names, and returns it with its framework."""
    framework = find_framework(request.framework)
    path = request.path(request.library or "")
    try:
        record = describe(request.name, path, framework)
        return Library(path, digest.of_file(path)[0], record, "prebuilt"), framework
    except OSError as error:
        raise UnavailableError(
            f"extension {request.name!r}: cannot read the library {path} ({error.strerror}). "
            "Build it first, or correct 'library'."
        ) from None
    except BinaryError as error:
        raise LoadError(f"extension {request.name!r}: {path} {error}. Build it again.") from None
