"""Builds a target's library and puts it in the store."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence

from opkiln import _emulator
from opkiln._base import log
from opkiln._base.errors import BuildError
from opkiln._builder import record
from opkiln._builder.batch import Batch
from opkiln._builder.context import BuildContext, open_context, scanner_for
from opkiln._builder.link import link
from opkiln._builder.objects import Compiled, Unit
from opkiln._builder.progress import Progress
from opkiln._builder.shortcuts import Shortcuts
from opkiln._cache import digest, pruning
from opkiln._cache.inputs import Checker
from opkiln._cache.observe import merge
from opkiln._cache.publish import add_artifact, remember
from opkiln._cache.store import Store
from opkiln._formats import CUDA_FACT, Built, Inputs, Library, Record, gpu_record
from opkiln._target import Target
from opkiln._toolchain import flags

RECORD_FILE = "record.json"
# File times lag the clock a little.
_CLOCK_MARGIN_SECONDS = 0.05


def build_library(
    target: Target, store: Store, force: bool, find_shortcuts: Callable[[BuildContext], Shortcuts]
) -> Built:
    """Builds the target's library from its sources or with CMake, stores it, and prunes the store."""
    name, started = target.request.name, time.time() - _CLOCK_MARGIN_SECONDS
    # With shared slots, other builds write to the terminal too.
    is_plain = target.settings.verbose or bool(target.settings.shared_slots)
    with (
        Progress(f"building {name}", f"built {name}", plain=is_plain) as progress,
        open_context(target, store, force) as context,
    ):
        shortcuts = find_shortcuts(context)
        if target.request.cmake:
            from opkiln._builder.cmake import build_target

            made = build_target(context, target.request.cmake, shortcuts, progress)
            built = _finish(context, *made, sliced=target.settings.fast_headers)
        else:
            built = _from_sources(context, shortcuts, progress)
    pruning.keep_within(store, target.settings.cache_size, started)
    return built


def state_of_sources(target: Target) -> str:
    """Returns a digest that is equal for two processes if a compile error in one would be the other's too."""
    if target.request.cmake:  # its sources are not known beforehand
        return os.urandom(8).hex()
    files = scanner_for(target).closure(target.sources)
    try:
        contents = [[path, digest.of_file(path)[0]] for path in files]
    except OSError:
        return os.urandom(8).hex()
    return digest.of_value([target.request.root, contents, list(target.commands.values())])


def _finish(
    context: BuildContext,
    files: Sequence[str],
    described: Record,
    parts: Sequence[Inputs | None],
    sliced: bool,
) -> Built:
    """Publishes `files`, of which the first is the library, with their record."""
    target, store = context.target, context.store
    described["needs"] = [dependency.library.record["soname"] or "" for dependency in target.dependencies]
    codes = described["cuda"]["codes"] if described["cuda"] else []
    described["cuda"] = None
    if target.vendor and target.gpu and context.toolkit:
        described["cuda"] = gpu_record(target.vendor, context.toolkit.version, [*target.gpu.listed], codes)
    else:  # without CUDA, it serves the framework's CPU and CUDA builds alike
        described["facts"].pop(CUDA_FACT, None)
    record_path = os.path.join(context.folder(), RECORD_FILE)
    with open(record_path, "w", encoding="utf-8") as file:
        json.dump(described, file, indent=1)
    known = [part for part in parts if part]
    known += [
        context.programs_as_inputs(compiler.drivers, compiler.tools)
        for compiler in context.compilers.values()
    ]
    inputs = merge(known) if all(parts) else None
    contents, name = [*files, record_path], target.request.name
    current = inputs is not None and not any(Checker(target.paths).changes(inputs))
    artifact = add_artifact(store, "libraries", name, contents)
    if inputs and current:
        data = {"record": described, "request": target.description, "sliced": sliced}
        remember(store, target.key, inputs, artifact, data, codes)
    path = store.path(artifact.name, described["file"])
    return Built(Library(path, os.path.basename(artifact.name), described, "build", artifact.pin), current)


def _from_sources(context: BuildContext, shortcuts: Shortcuts, progress: Progress) -> Built:
    target, request = context.target, context.target.request
    texts = dict(target.inline)
    has_own_openmp = (
        "c++" in context.compilers
        and context.compilers["c++"].family == "clang"
        and "#define _OPENMP " in context.compilers["c++"].macros
    )
    if (
        has_own_openmp
        and target.framework.threads_source
        and (request.style.links_framework or "c10" in request.libraries)
    ):
        texts["opkiln_threads.cpp"] = target.framework.threads_source
    sources = [
        *target.sources,
        *(f"{context.keep_texts({name: code})}/{name}" for name, code in texts.items()),
    ]
    units = [Unit(source, request.language(source)) for source in sources]
    units += [Unit(_emulator.RUNTIME_SOURCE, "c++")] * target.emulates
    compiled = Batch(context, shortcuts, units, progress).compile()
    progress.activity = f"building {request.name}: linking"
    try:
        return _link(context, units, compiled, _own_macros(context, sources))
    except BuildError as error:
        if not (any(unit.sliced for unit in compiled) and shortcuts.give_up_after(error)):
            raise
    log.notice(f"compiling {request.name} again unsliced, since the linker misses a definition")
    built = _from_sources(context, shortcuts, progress)
    shortcuts.note_plain_link()
    return built


def _link(
    context: BuildContext,
    units: Sequence[Unit],
    compiled: Sequence[Compiled],
    macros: Mapping[str, str | None],
) -> Built:
    target, request = context.target, context.target.request
    suffix = target.platform.suffix if target.platform else "" if request.style.executable else ".so"
    output = os.path.join(context.folder(), request.name + suffix)
    objects = {
        path: context.name_of(unit.source).partition(">/")[2] or os.path.basename(unit.source)
        for unit, each in zip(units, compiled, strict=True)
        for path in each.paths
    }
    linked = link(context, list(objects), output)
    cpu = (feature for compiler in context.compilers.values() for feature in compiler.cpu)
    vendors = filter(None, [target.vendor])
    described = record.describe(request.name, output, target.framework, objects, cpu, macros, vendors)
    parts = [linked, *(unit.inputs for unit in compiled)]
    built = _finish(context, [output], described, parts, any(unit.sliced for unit in compiled))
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


def _own_macros(context: BuildContext, sources: Sequence[str]) -> dict[str, str | None]:
    defines = (text for words in context.flags.values() for text in flags.values_of(words, ["-D"]))
    macros: dict[str, str | None] = {
        name: value for name, _, value in (text.partition("=") for text in defines)
    }
    for path in context.scanner.closure(sources):
        macros |= dict.fromkeys(context.scanner.file(path).defined_macros())
    return macros
