"""A library that another build system made."""

from __future__ import annotations

from opkiln import _host
from opkiln._build.record import describe
from opkiln._cache import digest
from opkiln._errors import LoadError, UnavailableError
from opkiln._frameworks import find_framework
from opkiln._frameworks.base import Framework
from opkiln._host.elf import ElfError
from opkiln._spec.request import Request
from opkiln._variants import Library


def examine(request: Request) -> tuple[Library, Framework]:
    _host.require_linux()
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
    except ElfError as error:
        raise LoadError(f"extension {request.name!r}: {path} {error}. Build it again.") from None
