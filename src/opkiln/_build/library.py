"""Builds a job's library and puts it in the store."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opkiln import _log
from opkiln._build import record
from opkiln._build.batch import Batch
from opkiln._build.headers import orders, support
from opkiln._build.link import link
from opkiln._build.objects import Compiled, Unit
from opkiln._build.progress import Progress
from opkiln._build.workshop import Workshop, open_workshop, scanner_for
from opkiln._cache import digest, upkeep
from opkiln._cache.inputs import Checker, Inputs
from opkiln._cache.observe import merge
from opkiln._cache.publish import add_artifact, remember
from opkiln._cache.store import Store
from opkiln._errors import BuildError
from opkiln._job import Job
from opkiln._toolchain import flags
from opkiln._variants import CUDA_FACT, Library, Record

RECORD_FILE = "record.json"
# File times lag the clock a little.
_CLOCK_MARGIN_SECONDS = 0.05


class Built(NamedTuple):
    library: Library
    current: bool
    """False if an input changed during the build. Such a library is not remembered."""
    torn_by: str | None = None
    """A file of which its objects may have different versions. Such a library must not be used."""


def build_library(job: Job, store: Store, force: bool) -> Built:
    name, started = job.request.name, time.time() - _CLOCK_MARGIN_SECONDS
    is_plain = job.settings.verbose or bool(job.settings.shared_slots)  # others write to the terminal too
    with (
        Progress(f"building {name}", f"built {name}", plain=is_plain) as progress,
        open_workshop(job, store, force) as shop,
    ):
        if job.request.cmake:
            from opkiln._build.cmake import build_target

            built = _finish(shop, *build_target(shop, job.request.cmake, progress))
        else:
            try:
                built = _from_sources(shop, progress)
            except BuildError as error:
                if not support.give_up_after(shop, error):
                    raise
                _log.notice(
                    f"compiling {name} again without the support object, which does not suit its flags"
                )
                built = _from_sources(shop, progress)
    upkeep.keep_within(store, job.settings.cache_size, started)
    orders.start_in_background(store, shop.due_orders)
    return built


def state_of_sources(job: Job) -> str:
    """Equal for two processes if a compile error in one would be the other's too."""
    if job.request.cmake:  # its sources are not known beforehand
        return os.urandom(8).hex()
    files = scanner_for(job).closure(job.sources)
    try:
        contents = [[path, digest.of_file(path)[0]] for path in files]
    except OSError:
        return os.urandom(8).hex()
    return digest.of_value([job.request.root, contents, list(job.commands.values())])


def _finish(shop: Workshop, files: Sequence[str], described: Record, parts: Sequence[Inputs | None]) -> Built:
    """Publishes `files`, the library first."""
    job, store = shop.job, shop.store
    described["needs"] = [dependency.library.record["soname"] or "" for dependency in job.dependencies]
    codes = described["cuda"]["codes"] if described["cuda"] else []
    described["cuda"] = None
    if job.cuda and shop.toolkit:
        described["cuda"] = {"toolkit": shop.toolkit.version, "asked": [*job.cuda.listed], "codes": codes}
    else:  # without CUDA, it serves the framework's CPU and CUDA builds alike
        described["facts"].pop(CUDA_FACT, None)
    record_path = os.path.join(shop.folder(), RECORD_FILE)
    with open(record_path, "w", encoding="utf-8") as file:
        json.dump(described, file, indent=1)
    known = [part for part in parts if part]
    known += [
        shop.programs_as_inputs(compiler.drivers, compiler.tools) for compiler in shop.compilers.values()
    ]
    inputs = merge(known) if all(parts) else None
    contents, name = [*files, record_path], job.request.name
    current = inputs is not None and not any(Checker(job.anchors).changes(inputs))
    artifact = add_artifact(store, "libraries", name, contents)
    if inputs and current:
        remember(store, job.key, inputs, artifact, {"record": described, "request": job.description}, codes)
    path = store.path(artifact.name, described["file"])
    return Built(Library(path, os.path.basename(artifact.name), described, "build", artifact.pin), current)


def _from_sources(shop: Workshop, progress: Progress) -> Built:
    job, request = shop.job, shop.job.request
    texts = dict(request.inline)
    has_own_openmp = (
        "c++" in shop.compilers
        and shop.compilers["c++"].family == "clang"
        and "#define _OPENMP " in shop.compilers["c++"].macros
    )
    if (
        has_own_openmp
        and job.framework.threads_source
        and (request.links_framework or "c10" in request.libraries)
    ):
        texts["opkiln_threads.cpp"] = job.framework.threads_source
    sources = [*job.sources, *(f"{shop.keep_texts({name: code})}/{name}" for name, code in texts.items())]
    units = [Unit(source, request.language(source)) for source in sources]
    compiled = Batch(shop, units, progress).compile()
    progress.activity = f"building {request.name}: linking"
    return _link(shop, compiled, _own_macros(shop, sources))


def _link(shop: Workshop, compiled: Sequence[Compiled], macros: Mapping[str, str | None]) -> Built:
    request = shop.job.request
    output = os.path.join(shop.folder(), request.name + ("" if request.executable else ".so"))
    objects = [unit.path for unit in compiled]
    linked = link(shop, objects, output)
    cpu = (feature for compiler in shop.compilers.values() for feature in compiler.cpu)
    described = record.describe(request.name, output, shop.job.framework, objects, cpu, macros)
    built = _finish(shop, [output], described, [linked, *(unit.inputs for unit in compiled)])
    return built._replace(torn_by=None if built.current else _read_in_two_versions(compiled))


def _read_in_two_versions(compiled: Sequence[Compiled]) -> str | None:
    """Returns a file that two objects may have read with different content."""
    readers: dict[str, list[frozenset[str]]] = {}
    for unit in compiled:
        for name, versions in unit.versions.items():
            readers.setdefault(name, []).append(versions)
    return next(
        (name for name, seen in readers.items() if len(seen) > 1 and len(frozenset().union(*seen)) > 1), None
    )


def _own_macros(shop: Workshop, sources: Sequence[str]) -> dict[str, str | None]:
    defines = (text for words in shop.flags.values() for text in flags.values_of(words, ["-D"]))
    macros: dict[str, str | None] = {
        name: value for name, _, value in (text.partition("=") for text in defines)
    }
    for path in shop.scanner.closure(sources):
        macros |= dict.fromkeys(shop.scanner.file(path).defined_macros())
    return macros
