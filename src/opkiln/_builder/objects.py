"""Compiles one source, unless the store has its object."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opkiln._base import log
from opkiln._builder import depfile, plan
from opkiln._builder.context import BuildContext
from opkiln._builder.runner import Outcome
from opkiln._builder.shortcuts import Headers, Shortcuts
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


class Compiled(NamedTuple):
    path: str
    """A private copy, which pruning cannot take away."""
    inputs: Inputs | None
    """None if they changed under the compiler, so that nothing may be remembered."""
    needs_support: bool
    versions: Mapping[str, frozenset[str]]
    """For each file that was read, the digests of the contents that it may have had."""


def cached_object(context: BuildContext, shortcuts: Shortcuts, unit: Unit) -> Compiled | None:
    key = _key(context, unit, _flags(context, shortcuts, unit))
    for result in () if context.force else context.store.matches(key, context.target.paths):
        if result["data"]["precompiled"] and context.target.request.audience.wheel:
            continue
        with contextlib.suppress(FileNotFoundError):
            copy = shutil.copy(context.store.path(result["artifact"], _OBJECT), context.folder())
            return Compiled(
                copy, result["inputs"], result["data"]["needs support"], versions_in(result["inputs"])
            )
    return None


def compile_object(context: BuildContext, shortcuts: Shortcuts, unit: Unit, threads: int = 1) -> Compiled:
    """Compiles and stores the object. A GPU compiler may use `threads`."""
    compiler = context.compilers[unit.language]
    given = [*compiler.argv[1:], *context.flags[unit.language]]
    named, words = flags.named_files(given, context.root), flags.with_responses(given, context.root)
    forced = flags.forced_includes(words)
    found = (context.scanner.find(f"{context.root}/", f'"{name}"') for name in forced)
    scanned = context.scanner.closure([unit.source, *filter(None, found)])
    expected, own = [*scanned, *named], _flags(context, shortcuts, unit)
    for _ in range(2):
        key = _key(context, unit, own)
        folder = context.folder()
        observer = context.observer(expected)
        choice = shortcuts.headers_for(unit.source, unit.language, folder)
        headers = _compile(context, unit, own, choice, folder, threads)
        search = [*choice.folders(), *compiler.include_dirs]
        # A launcher's cache may give the list of an earlier compile, in which other files had the same text.
        # A GPU compiler's -MMD cannot be overruled, and shows in that not even the C library's headers are listed.
        is_short = unit.language == "cuda" and not any(header.endswith("/stddef.h") for header in headers)
        unlisted = scanned if compiler.launcher or is_short else _unlisted(scanned, headers)
        observer.compiled(
            unit.source, [*headers, *unlisted], search, context.root, flags.values_of(words, ["-D"])
        )
        observer.read(named)
        # A forced include is sought in the working directory first.
        observer.sought(
            [context.root], [name + end for name in forced if name[:1] != "/" for end in ("", ".gch")]
        )
        for parent, paths in itertools.groupby(sorted(scanned[1:]), os.path.dirname):
            observer.sought([parent], [f"{os.path.basename(path)}.gch" for path in paths])
        path = os.path.join(folder, _OBJECT)
        needs_support = choice.needs_support(path)
        if not observer.unsettled:
            label = context.name_of(unit.source).removeprefix("<root>/")
            copy = shutil.copy(path, context.folder())
            data = {"needs support": needs_support, "precompiled": bool(choice.precompiled_headers())}
            publish(context.store, key, observer.inputs, "objects", label, [path], data)
            return Compiled(copy, observer.inputs, needs_support, observer.versions())
        log.notice(f"compiling {unit.source} again, since {min(observer.unsettled)} changed meanwhile")
        expected += observer.unsettled
    return Compiled(path, None, needs_support, observer.versions())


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


def _compile(
    context: BuildContext, unit: Unit, own: Sequence[str], choice: Headers, folder: str, threads: int
) -> list[str]:
    """Compiles the unit, again for as long as `choice` asks, and returns the headers that were read."""
    rule = os.path.join(folder, "unit.d")
    while True:
        argv = _command(context, unit, own, choice)
        outcome = _run_compiler(context, unit, argv, choice, os.path.join(folder, _OBJECT), rule, threads)
        headers = [] if outcome.status else depfile.read_depfile(rule, context.root)
        if not (reason := choice.reconsider(outcome, headers)):
            break
        log.notice(f"compiling {unit.source} again, since {reason}")
    if outcome.status:
        raise context.error(f"compiling {unit.source}", outcome)
    if outcome.output.strip():
        log.detail(outcome.output.rstrip(), context.target.settings.verbose)
    choice.remember()
    headers += choice.precompiled_headers()
    return [header for header in headers if header != unit.source]


def _command(context: BuildContext, unit: Unit, own: Sequence[str], choice: Headers) -> list[str]:
    """Returns the compile command, without the launcher and the outputs."""
    compiler, is_cuda = context.compilers[unit.language], unit.language == "cuda"
    folders = {
        **plan.shown_folders(context.target),
        **choice.shown_folders(),
        context.store.path("texts"): "inline",
    }
    host = [
        *plan.family_flags(compiler.host_family, unit.language),
        *plan.prefix_maps(folders),
    ]
    first = (
        context.toolkit.source_flags(choice.flags(), host)
        if is_cuda and context.toolkit
        else [*choice.flags(), *host]
    )
    # With -x, distcc's host would preprocess a C++ source a second time.
    is_plain = unit.language == "c++" and unit.source.endswith((".cc", ".cpp", ".cxx"))
    kind = [] if is_plain else ["-x", unit.assembly or ("cu" if is_cuda else unit.language)]
    return [*compiler.argv, *first, *own, *kind, "-c", unit.source]


def _run_compiler(
    context: BuildContext, unit: Unit, argv: list[str], choice: Headers, output: str, rule: str, threads: int
) -> Outcome:
    compiler, toolkit = context.compilers[unit.language], context.toolkit
    argv = [*argv, "-MD", "-MT", depfile.TARGET, "-MF", rule, *compiler.listing_flags(rule), "-o", output]
    tuning, variables = choice.tuning()
    if unit.language == "cuda" and toolkit:
        argv += toolkit.reproducible_flags(compiler, context.name_of(unit.source))
        tuning = toolkit.thread_flags(threads) if threads > 1 else []
    with choice.pinned():
        outcome = context.run([*compiler.launcher, *argv], tuning, variables)
        is_foreign = (
            launchers.may_distribute(compiler.launcher) and unit.language != "cuda" and os.path.exists(output)
        )
        if (
            is_foreign
            and not outcome.status
            and (other := launchers.other_compiler_of(output, compiler.version))
        ):
            log.warn_once(
                f"a host of {compiler.launcher[-1]} has {other}, and this one {compiler.version}, so its objects "
                "are compiled again here. Install the same compiler on every host."
            )
            outcome = context.run(argv, tuning)
    if unit.assembly == "assembler":  # it is not preprocessed, so nothing lists what it read
        Path(rule).write_text(f"{depfile.TARGET}:\n", encoding="utf-8")
    # Where SIGCHLD is ignored, every exit status reads 0.
    if not outcome.status and not (os.path.exists(output) and os.path.exists(rule)):
        return outcome._replace(
            status=1, output=outcome.output or "the compiler wrote no object: check its flags"
        )
    return outcome


def _flags(context: BuildContext, shortcuts: Shortcuts, unit: Unit) -> list[str]:
    given = context.flags[unit.language]
    if unit.assembly:  # the public headers are not assembly
        given = flags.without_forced(given, context.target.public_headers)
    return shortcuts.support_flags(given) if unit.source == shortcuts.support_source else given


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
