"""Compiles one source, unless the store has its object."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opkiln import _emulator
from opkiln._base import log
from opkiln._builder import depfile, plan
from opkiln._builder.context import BuildContext
from opkiln._builder.shortcuts import Product, Shortcuts, Task
from opkiln._cache import digest
from opkiln._cache.observe import versions_in
from opkiln._cache.publish import publish
from opkiln._formats import Inputs
from opkiln._spec.request import ASSEMBLY
from opkiln._toolchain import flags, launchers

_OBJECT = "unit.o"


class Unit(NamedTuple):
    source: str
    language: str

    @property
    def assembly(self) -> str | None:
        """Returns the compiler's name for the source's kind of assembly, or None if it is not assembly."""
        return ASSEMBLY.get(os.path.splitext(self.source)[1])


class Share(NamedTuple):
    """What a source gets of the machine."""

    is_edit: bool
    gpu_threads: int = 1
    gpu_slots: int = 1
    """For the threads that the user's own flags ask for."""


class Compiled(NamedTuple):
    paths: Sequence[str]
    """Private copies, which pruning cannot take away."""
    inputs: Inputs | None
    """None if they changed under the compiler, so that nothing may be remembered."""
    sliced: bool
    versions: Mapping[str, frozenset[str]]
    """For each file that was read, the digests of the contents that it may have had."""


def cached_object(context: BuildContext, shortcuts: Shortcuts, unit: Unit) -> Compiled | None:
    key = _key(context, unit, _flags(context, unit))
    for result in () if context.force else context.store.matches(key, context.target.paths):
        data, folder = result["data"], context.folder()
        is_sliced = data.get("sliced", False)
        # An earlier release left some functions to an object that it stored apart.
        is_whole = not data["needs support"]
        is_reproducible = not data["precompiled"] or not context.target.request.audience.wheel
        if is_whole and is_reproducible and (shortcuts.trusts_slices or not is_sliced):
            with contextlib.suppress(FileNotFoundError):
                names = data.get("files", [_OBJECT])
                copies = [shutil.copy(context.store.path(result["artifact"], name), folder) for name in names]
                return Compiled(copies, result["inputs"], is_sliced, versions_in(result["inputs"]))
    return None


def compile_object(context: BuildContext, shortcuts: Shortcuts, unit: Unit, share: Share) -> Compiled:
    """Compiles and stores a source's objects."""
    compiler = context.compilers[unit.language]
    given = [*compiler.argv[1:], *context.flags[unit.language]]
    named, words = flags.named_files(given, context.root), flags.with_responses(given, context.root)
    forced = flags.forced_includes(words)
    found = (context.scanner.find(f"{context.root}/", f'"{name}"') for name in forced)
    scanned = context.scanner.closure([unit.source, *filter(None, found)])
    expected, own = [*scanned, *named], _flags(context, unit)
    for _ in range(2):
        key = _key(context, unit, own)
        observer = context.observer(expected)
        task = Task(
            unit.source,
            unit.language,
            _command(context, unit, own),
            compiler.launcher,
            scanned,
            share.is_edit,
        )
        product = _compile(context, shortcuts, task, share)
        headers = [header for header in product.headers if header != unit.source]
        # A launcher's cache may give the list of an earlier compile, in which other files had the same text.
        # A GPU compiler's -MMD cannot be overruled, and shows in that not even the C library's headers are listed.
        # For HIP, clang lists only what the host's pass has read.
        is_short = unit.language == "cuda" and (
            context.target.vendor == "rocm" or not any(header.endswith("/stddef.h") for header in headers)
        )
        unlisted = scanned if compiler.launcher or is_short else _unlisted(scanned, headers)
        observer.compiled(
            unit.source,
            [*headers, *unlisted],
            compiler.include_dirs,
            context.root,
            flags.values_of(words, ["-D"]),
        )
        observer.read(named)
        # A forced include is sought in the working directory first.
        observer.sought(
            [context.root], [name + end for name in forced if name[:1] != "/" for end in ("", ".gch")]
        )
        for parent, paths in itertools.groupby(sorted(scanned[1:]), os.path.dirname):
            observer.sought([parent], [f"{os.path.basename(path)}.gch" for path in paths])
        if not observer.unsettled:
            _publish(context, unit, key, observer.inputs, product)
            return Compiled(product.objects, observer.inputs, product.sliced, observer.versions())
        log.notice(f"compiling {unit.source} again, since {min(observer.unsettled)} changed meanwhile")
        expected += observer.unsettled
    return Compiled(product.objects, None, product.sliced, observer.versions())


def _publish(context: BuildContext, unit: Unit, key: str, inputs: Inputs, product: Product) -> None:
    folder = context.folder()
    # An earlier release would link the first alone. It passes over an entry that has none of the usual name.
    count = len(product.objects)
    names = [_OBJECT] if count == 1 else [f"part{number}.o" for number in range(count)]
    copies = [
        shutil.copy(path, f"{folder}/{name}") for path, name in zip(product.objects, names, strict=True)
    ]
    data = {
        "needs support": False,
        "precompiled": product.precompiled,
        "sliced": product.sliced,
        "files": names,
    }
    label = context.name_of(unit.source).removeprefix("<root>/")
    publish(context.store, key, inputs, "objects", label, copies, data)


def _unlisted(scanned: Sequence[str], headers: Collection[str]) -> list[str]:
    """Returns the headers that count although the compiler does not list them."""
    # It lists neither a precompiled header of the user's own, nor what that was made from.
    if precompiled := [f"{path}.gch" for path in scanned if os.path.isfile(f"{path}.gch")]:
        return [*scanned, *precompiled]
    # `#pragma once` skips a file that is equal to one read before.
    headers = set(headers)
    with contextlib.suppress(OSError):
        listed = {digest.of_file(path)[0] for path in scanned if path in headers}
        return [path for path in scanned if path not in headers and digest.of_file(path)[0] in listed]
    return []


def _compile(context: BuildContext, shortcuts: Shortcuts, task: Task, share: Share) -> Product:
    compiler, unit = context.compilers[task.language], Unit(task.source, task.language)
    if task.language == "cuda" and context.target.emulates:
        from opkiln._builder.emulation import compile_emulated

        product: Product | None = compile_emulated(context, task)
    else:
        product = (
            None if unit.assembly or unit.source == _emulator.RUNTIME_SOURCE else shortcuts.compile(task)
        )
    if product is None:
        product = _run_compiler(context, task, share)
        if not product.outcome.status:
            shortcuts.note_plain_success(task)
    if product.outcome.status:
        shown = product.outcome._replace(argv=[*task.argv, *_source_flags(context, unit)])
        raise context.error(f"compiling {task.source}", shown if product.sliced else product.outcome)
    if launchers.may_distribute(task.launcher) and task.language != "cuda":
        for other in filter(
            None, (launchers.other_compiler_of(path, compiler.version) for path in product.objects)
        ):
            log.warn_once(
                f"a host of {task.launcher[-1]} has {other}, and this one {compiler.version}, so its objects "
                "are compiled again here. Install the same compiler on every host."
            )
            return _compile(context, shortcuts, task._replace(launcher=()), share)
    if product.outcome.output.strip():
        log.detail(product.outcome.output.rstrip(), context.target.settings.verbose)
    return product


def _command(context: BuildContext, unit: Unit, own: Sequence[str]) -> list[str]:
    """Returns the compiler with its flags."""
    compiler = context.compilers[unit.language]
    folders = {**plan.shown_folders(context.target), context.store.path("texts"): "inline"}
    if context.target.has_debug_information:
        folders = {}
    host = [*plan.family_flags(compiler.host_family, unit.language), *plan.prefix_maps(folders)]
    if unit.language == "cuda" and context.toolkit:
        last = context.toolkit.flags_of_source(compiler, context.name_of(unit.source))
        return [*compiler.argv, *context.toolkit.source_flags([], host), *own, *last]
    return [*compiler.argv, *host, *own]


def _source_flags(context: BuildContext, unit: Unit) -> list[str]:
    # With -x, distcc's host would preprocess a C++ source a second time.
    is_plain = unit.language == "c++" and unit.source.endswith((".cc", ".cpp", ".cxx"))
    language = context.toolkit.language if unit.language == "cuda" and context.toolkit else unit.language
    kind = [] if is_plain else ["-x", unit.assembly or language]
    return [*kind, "-c", unit.source]


def _run_compiler(context: BuildContext, task: Task, share: Share) -> Product:
    """Compiles a source with one plain command."""
    unit, folder, is_gpu = Unit(task.source, task.language), context.folder(), task.language == "cuda"
    output, rule = os.path.join(folder, _OBJECT), os.path.join(folder, "unit.d")
    listing = [*depfile.flags(rule), *context.compilers[task.language].listing_flags(rule)]
    threads = share.gpu_threads if is_gpu else 1
    with context.slots(max(threads, share.gpu_slots) if is_gpu else 1):
        outcome = context.run(
            [*task.launcher, *task.argv, *_source_flags(context, unit), *listing, "-o", output],
            context.toolkit.thread_flags(threads) if context.toolkit and threads > 1 else [],
        )
    if unit.assembly == "assembler":  # it is not preprocessed, so nothing lists what it read
        Path(rule).write_text(f"{depfile.TARGET}:\n", encoding="utf-8")
    # Where SIGCHLD is ignored, every exit status reads 0.
    if not outcome.status and not (os.path.exists(output) and os.path.exists(rule)):
        outcome = outcome._replace(
            status=1, output=outcome.output or "the compiler wrote no object: check its flags"
        )
    return (
        Product(outcome)
        if outcome.status
        else Product(outcome, [output], depfile.read_depfile(rule, context.root))
    )


def _flags(context: BuildContext, unit: Unit) -> list[str]:
    if unit.source == _emulator.RUNTIME_SOURCE:
        return _emulator.runtime_flags(plan.testing_flags(context.target), context.target.debugs)
    given = context.flags[unit.language]
    # The public headers are not assembly.
    return flags.without_forced(given, context.target.public_headers) if unit.assembly else given


def _key(context: BuildContext, unit: Unit, own: Sequence[str]) -> str:
    target = context.target
    return target.key_of(
        {
            "object": [context.name_of(unit.source), unit.language, digest.of_file(unit.source)[0]],
            "compiler": context.compiler_identity(unit.language),
            "flags": target.with_placeholders(flag.replace(context.store.top, "") for flag in own),
            **target.environment,
        }
    )
