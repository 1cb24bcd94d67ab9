"""The libraries that a wheel ships. docs/packaging.md describes their format."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence

from opkiln import _platform
from opkiln._cache import digest
from opkiln._cache.inputs import Checker
from opkiln._formats import LABEL_FORMAT, Label, Library, read_record
from opkiln._resolve.verdict import best, judge, need_of
from opkiln._spec.request import Request
from opkiln._target import Target

# The dot keeps it out of import's way.
FOLDER = "opkiln.prebuilt"
LABEL_FILE = "prebuilt.json"
# What a wheel's libraries must agree on with the declaration. Fields added later count only when set.
_DECLARED = (
    "name", "framework", "include_dirs", "defines", "cflags", "cxxflags", "cudaflags", "ldflags", "libraries",
    "library_dirs", "openmp", "cmake", "public_headers",
)  # fmt: skip


def declaration_of(request: Request, sources: Sequence[str]) -> dict[str, str]:
    values = {name: getattr(request, name) for name in _DECLARED}
    values["sources"] = [path.removeprefix(request.root).replace(os.sep, "/") for path in sources]
    return {name: digest.of_value(value) for name, value in values.items() if value}


def shipped(target: Target) -> Library | None:
    """Returns the best library of the target's package that fits."""
    return best([library for library, reasons in candidates(target) if library and not reasons])


def candidates(target: Target) -> Iterator[tuple[Library | None, list[str]]]:
    """Yields each shipped library, and the reasons why it cannot be used. None stands for an unreadable one."""
    if not target.request.package or target.request.audience.wheel:
        return
    folder = os.path.join(os.path.dirname(target.request.package.file), FOLDER, target.request.name)
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        try:
            label = read_label(f"{folder}/{name}")
            record = read_record(label["record"])
            library = Library(f"{folder}/{name}/{record['file']}", label["identity"], record, "prebuilt")
            reasons = judge(record, need_of(target, "prebuilt"), target.framework.facts)
            reasons = reasons or _against_sources(target, label) or _damage(library, label)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            yield None, [f"cannot read {folder}/{name} ({error})"]
        else:
            yield library, reasons


def read_label(folder: str) -> Label:
    with open(os.path.join(folder, LABEL_FILE), "rb") as file:
        label: Label = json.load(file)
    if label["format"] != LABEL_FORMAT:
        raise ValueError(f"it has format {label['format']}, which needs a newer opkiln")
    return label


def _against_sources(target: Target, label: Label) -> list[str]:
    then, now = label["declaration"], declaration_of(target.request, target.sources)
    if bool(label["record"]["cuda"]) != bool(target.gpu):
        return ["built without CUDA" if target.gpu else "built with CUDA, which is not in use"]
    if changed := sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
        return [f"built with other {' and '.join(changed)}"]
    return list(Checker(target.paths).changes(label["inputs"]))


def _damage(library: Library, label: Label) -> list[str]:
    """Returns why the library's file is damaged, if it is. A cut one would crash dlopen.

    auditwheel and strip may rewrite the file, so its digest proves nothing.
    """
    if os.stat(library.path).st_size == label["size"]:
        return []
    from opkiln._platform.binary import BinaryError

    try:
        with _platform.read_library(library.path):
            return []
    except BinaryError as error:
        return [f"{library.path} {error}"]
