"""Compiles one source, unless the store has its object."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opkiln import _log
from opkiln._build import depfile, plan
from opkiln._build.headers.choice import HeaderChoice
from opkiln._build.headers.support import support_for
from opkiln._build.headers.tuning import ENVIRONMENT
from opkiln._build.runner import Outcome
from opkiln._build.workshop import Workshop
from opkiln._cache import digest
from opkiln._cache.inputs import Inputs
from opkiln._cache.observe import versions_in
from opkiln._cache.publish import publish
from opkiln._spec.request import ASSEMBLY
from opkiln._toolchain import flags, launchers, nvcc
from opkiln._variants import version_numbers

_OBJECT = "unit.o"


class Unit(NamedTuple):
    source: str
    language: str

    @property
    def assembly(self) -> str | None:
        """The compiler's name for its kind of assembly."""
        return ASSEMBLY.get(os.path.splitext(self.source)[1])


class Compiled(NamedTuple):
    path: str
    """A private copy, which pruning cannot take away."""
    inputs: Inputs | None
    """None if they changed under the compiler, so that nothing may be remembered."""
    needs_support: bool
    versions: Mapping[str, frozenset[str]]
    """For each file that was read, the digests of the contents that it may have had."""


def cached_object(shop: Workshop, unit: Unit) -> Compiled | None:
    for result in () if shop.force else shop.store.matches(_key(shop, unit), shop.job.anchors):
        if result["data"]["precompiled"] and shop.job.request.for_wheel:
            continue
        with contextlib.suppress(FileNotFoundError):
            copy = shutil.copy(shop.store.path(result["artifact"], _OBJECT), shop.folder())
            return Compiled(
                copy, result["inputs"], result["data"]["needs support"], versions_in(result["inputs"])
            )
    return None


def compile_object(shop: Workshop, unit: Unit) -> Compiled:
    compiler = shop.compilers[unit.language]
    given = [*compiler.words[1:], *shop.flags[unit.language]]
    named, words = flags.named_files(given, shop.root), flags.with_responses(given, shop.root)
    forced = flags.forced_includes(words)
    found = (shop.scanner.find(f"{shop.root}/", f'"{name}"') for name in forced)
    scanned = shop.scanner.closure([unit.source, *filter(None, found)])
    expected = [*scanned, *named]
    for _ in range(2):
        key = _key(shop, unit)
        folder = shop.folder()
        observer = shop.observer(expected)
        choice = HeaderChoice(shop, unit.source, unit.language, folder)
        headers = _compile(shop, unit, choice, folder)
        search = [*choice.lean_folders(), *compiler.include_dirs]
        # A launcher's cache may give the list of an earlier compile, in which other files had the same text.
        # nvcc's -MMD cannot be overruled, and shows in that not even the C library's headers are listed.
        is_short = unit.language == "cuda" and not any(header.endswith("/stddef.h") for header in headers)
        unlisted = scanned if compiler.launcher or is_short else _unlisted(scanned, headers)
        observer.compiled(
            unit.source, [*headers, *unlisted], search, shop.root, flags.values_of(words, ["-D"])
        )
        observer.read(named)
        # A forced include is sought in the working directory first.
        observer.sought(
            [shop.root], [name + end for name in forced if name[:1] != "/" for end in ("", ".gch")]
        )
        for parent, paths in itertools.groupby(sorted(scanned[1:]), os.path.dirname):
            observer.sought([parent], [f"{os.path.basename(path)}.gch" for path in paths])
        path = os.path.join(folder, _OBJECT)
        needs_support = bool(choice.support and choice.support.is_needed_by(path))
        if not observer.unsettled:
            label = shop.name_of(unit.source).removeprefix("<root>/")
            copy = shutil.copy(path, shop.folder())
            data = {"needs support": needs_support, "precompiled": choice.is_precompiled}
            publish(shop.store, key, observer.inputs, "objects", label, [path], data)
            return Compiled(copy, observer.inputs, needs_support, observer.versions())
        _log.notice(f"compiling {unit.source} again, since {min(observer.unsettled)} changed meanwhile")
        expected += observer.unsettled
    return Compiled(path, None, needs_support, observer.versions())


def _unlisted(scanned: Sequence[str], headers: Collection[str]) -> list[str]:
    """Headers that count although the compiler does not list them."""
    # It lists neither a precompiled header of the user's own, nor what that was made from.
    if precompiled := [f"{path}.gch" for path in scanned if os.path.isfile(f"{path}.gch")]:
        return [*scanned, *precompiled]
    # `#pragma once` skips a file that is equal to one read before.
    headers = set(headers)
    with contextlib.suppress(OSError):
        listed = {digest.of_file(path)[0] for path in scanned if path in headers}
        return [path for path in scanned if path not in headers and digest.of_file(path)[0] in listed]
    return []


def _compile(shop: Workshop, unit: Unit, choice: HeaderChoice, folder: str) -> list[str]:
    """Gives the headers that were read."""
    rule = os.path.join(folder, "unit.d")
    while True:
        outcome = _run_compiler(shop, unit, choice, os.path.join(folder, _OBJECT), rule)
        headers = [] if outcome.status else depfile.read_depfile(rule, shop.root)
        if not (reason := choice.reconsider(outcome, headers)):
            break
        _log.notice(f"compiling {unit.source} again, since {reason}")
    if outcome.status:
        raise shop.error(f"compiling {unit.source}", outcome)
    if outcome.output.strip():
        _log.detail(outcome.output.rstrip(), shop.job.settings.verbose)
    choice.remember()
    headers += choice.precompiled_headers()
    return [header for header in headers if header != unit.source]


def command_for(
    shop: Workshop, unit: Unit, header_flags: Sequence[str] = (), shown: Mapping[str, str] = {}
) -> list[str]:
    """Without the launcher and the outputs."""
    compiler, is_cuda = shop.compilers[unit.language], unit.language == "cuda"
    folders = {**plan.shown_folders(shop.job), **shown, shop.store.path("texts"): "inline"}
    host = [
        *plan.family_flags(compiler.host_family, unit.language),
        *plan.prefix_maps(folders),
    ]
    if is_cuda:
        header_flags, host = nvcc.with_paths_kept(header_flags), nvcc.for_host(host)
    # With -x, distcc's host would preprocess a C++ source a second time.
    is_plain = unit.language == "c++" and unit.source.endswith((".cc", ".cpp", ".cxx"))
    kind = [] if is_plain else ["-x", unit.assembly or ("cu" if is_cuda else unit.language)]
    return [*compiler.words, *header_flags, *host, *_flags(shop, unit), *kind, "-c", unit.source]


def _run_compiler(shop: Workshop, unit: Unit, choice: HeaderChoice, output: str, rule: str) -> Outcome:
    compiler = shop.compilers[unit.language]
    argv = command_for(shop, unit, choice.flags(), choice.shown_folders())
    argv += ["-MD", "-MT", depfile.TARGET, "-MF", rule, *compiler.listing_flags(rule), "-o", output]
    tuning = choice.tuning()
    if unit.language == "cuda" and shop.toolkit:
        # Otherwise nvcc puts a process id and random numbers in the object. sccache moves those files itself.
        argv += [] if launchers.may_distribute(compiler.launcher) else ["--objdir-as-tempdir"]
        if version_numbers(shop.toolkit.version) >= (12, 9):
            argv.append(f"--frandom-seed={int(digest.of_value(shop.name_of(unit.source))[:7], 16)}")
        has_own = nvcc.threads_in([*compiler.words, *shop.flags["cuda"]]) is not None
        tuning = [f"--threads={shop.cuda_threads}"] if shop.cuda_threads > 1 and not has_own else []
    with choice.pinned():
        outcome = shop.run([*compiler.launcher, *argv], tuning, ENVIRONMENT if choice.is_lean() else {})
        is_foreign = (
            launchers.may_distribute(compiler.launcher) and unit.language != "cuda" and os.path.exists(output)
        )
        if (
            is_foreign
            and not outcome.status
            and (other := launchers.other_compiler_of(output, compiler.version))
        ):
            _log.warn_once(
                f"a host of {compiler.launcher[-1]} has {other}, and this one {compiler.version}, so its objects "
                "are compiled again here. Install the same compiler on every host."
            )
            outcome = shop.run(argv, tuning)
    if unit.assembly == "assembler":  # it is not preprocessed, so nothing lists what it read
        Path(rule).write_text(f"{depfile.TARGET}:\n", encoding="utf-8")
    # Where SIGCHLD is ignored, every exit status reads 0.
    if not outcome.status and not (os.path.exists(output) and os.path.exists(rule)):
        return outcome._replace(
            status=1, output=outcome.output or "the compiler wrote no object: check its flags"
        )
    return outcome


def _flags(shop: Workshop, unit: Unit) -> list[str]:
    support, given = support_for(shop), shop.flags[unit.language]
    if unit.assembly:  # the public headers are not assembly
        given = flags.without_forced(given, shop.job.public_headers)
    return support.flags(given) if support and unit.source == support.source else given


def _key(shop: Workshop, unit: Unit) -> str:
    job = shop.job
    return job.key_of(
        {
            "object": [shop.name_of(unit.source), unit.language, digest.of_file(unit.source)[0]],
            "compiler": shop.compiler_identity(unit.language),
            "flags": job.abstract_flags(flag.replace(shop.store.top, "") for flag in _flags(shop, unit)),
            **job.environment,
        }
    )
