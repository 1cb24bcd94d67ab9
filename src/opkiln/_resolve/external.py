"""A library that another build system made."""

from __future__ import annotations

from opkiln import _platform
from opkiln._base.errors import LoadError, UnavailableError
from opkiln._builder.record import describe
from opkiln._cache import digest
from opkiln._formats import Library
from opkiln._frameworks import Framework
from opkiln._platform.binary import BinaryError
from opkiln._spec.request import Request
from opkiln._target import find_framework


def examine(request: Request) -> tuple[Library, Framework]:
    """Describes the library that the request names, and returns it with its framework."""
    _platform.require_supported()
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
