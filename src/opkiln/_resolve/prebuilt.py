"""The libraries that a wheel ships. docs/packaging.md describes their format."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence

from opkiln._cache import digest
from opkiln._cache.inputs import Checker, Inputs
from opkiln._job import Job
from opkiln._records import TypedDict
from opkiln._resolve.lookup import against_machine
from opkiln._spec.request import Request
from opkiln._variants import Library, Record

# The dot keeps it out of import's way.
FOLDER = "opkiln.prebuilt"
LABEL_FILE = "prebuilt.json"
FORMAT = 1
# What a wheel's libraries must agree on with the declaration. Fields added later count only when set.
_DECLARED = (
    "name", "framework", "include_dirs", "defines", "cflags", "cxxflags", "cudaflags", "ldflags", "libraries",
    "library_dirs", "openmp", "cmake", "public_headers",
)  # fmt: skip


class Label(TypedDict):
    format: int
    digest: str
    """Of the library's file, as it was built."""
    identity: str
    """The digest that the store gave it, with its record and companions."""
    size: int
    declaration: dict[str, str]
    flags: str
    """A digest of CXXFLAGS and the like, so that a wheel gathers only builds that were made alike."""
    inputs: Inputs
    """Only the files that the wheel ships."""
    record: Record


def declaration_of(request: Request, sources: Sequence[str]) -> dict[str, str]:
    values = {name: getattr(request, name) for name in _DECLARED}
    values["sources"] = [path.removeprefix(request.root) for path in sources]
    return {name: digest.of_value(value) for name, value in values.items() if value}


def candidates(job: Job) -> Iterator[tuple[Library | None, list[str]]]:
    """Each shipped library, and the reasons why it cannot be used. None stands for an unreadable one."""
    assert job.request.package
    folder = os.path.join(os.path.dirname(job.request.package.file), FOLDER, job.request.name)
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        try:
            label = read_label(f"{folder}/{name}")
            record = label["record"]
            library = Library(f"{folder}/{name}/{record['file']}", label["identity"], record, "prebuilt")
            reasons = _misfits(job, record) or _against_sources(job, label) or _damage(library, label)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            yield None, [f"cannot read {folder}/{name} ({error})"]
        else:
            yield library, reasons


def read_label(folder: str) -> Label:
    with open(os.path.join(folder, LABEL_FILE), "rb") as file:
        label: Label = json.load(file)
    if label["format"] != FORMAT:
        raise ValueError(f"it has format {label['format']}, which needs a newer opkiln")
    return label


def _against_sources(job: Job, label: Label) -> list[str]:
    then, now = label["declaration"], declaration_of(job.request, job.sources)
    if bool(label["record"]["cuda"]) != bool(job.cuda):
        return ["built without CUDA" if job.cuda else "built with CUDA, which is not in use"]
    if changed := sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
        return [f"built with other {' and '.join(changed)}"]
    return list(Checker(job.anchors).changes(label["inputs"]))


def _misfits(job: Job, record: Record) -> list[str]:
    reasons = against_machine(job, record, every_gpu=job.can_compile())
    if record["needs"] != [dependency.library.record["soname"] for dependency in job.dependencies]:
        reasons.append("linked to another build of an extension that it depends on")
    return reasons


def _damage(library: Library, label: Label) -> list[str]:
    """auditwheel and strip may rewrite the file, so its digest proves nothing. A cut one would crash dlopen."""
    if os.stat(library.path).st_size == label["size"]:
        return []
    from opkiln._host.elf import ElfError, ElfFile

    try:
        with ElfFile(library.path):
            return []
    except ElfError as error:
        return [f"{library.path} {error}"]
