"""Why a link failed."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence

from opkiln._audit import names
from opkiln._audit.environment import LIBRARY_NAME, Environment
from opkiln._audit.findings import Finding
from opkiln._audit.library import gpu_half_of
from opkiln._audit.symbols import Holder, judge
from opkiln._platform.linux.archive import Archive
from opkiln._platform.linux.elf import ElfFile

# GNU ld and gold quote the name; lld and mold end the line with it.
_UNDEFINED = re.compile(
    r"(?:undefined references? to|hidden symbol|undefined (?:protected )?symbol) [`'](.+?)'"
    r"|undefined (?:hidden |protected )?symbol: (.+)"
)
# As GNU ld, lld and mold say it. gold leaves out the "-l:" before a file's name.
_NO_LIBRARY = re.compile(
    r"(?:(?:cannot find|unable to find library) -l|library not found: |cannot find (?=lib))(:?[^\s:]+)"
)


def after_failure(
    objects: Sequence[str], read: Sequence[str], output: str, environment: Environment
) -> list[Finding]:
    """Returns a finding for each symbol or library that the linker's `output` misses, where there is one."""
    findings = [
        f for name in dict.fromkeys(_NO_LIBRARY.findall(output)) for f in _no_library(name, environment)
    ]
    reported = dict.fromkeys(
        (quoted or bare).partition("@")[0] for quoted, bare in _UNDEFINED.findall(output)
    )
    if not reported:
        return findings
    holders = list(_holders(objects, read, environment))
    missing = _as_symbols(list(reported), holders)
    for symbol, user in list(missing.items()):
        if holder := next((each for each in holders if each.file.exports(symbol)), None):
            case = "not-linked.order" if isinstance(holder.file, Archive) else "hidden.reference"
            findings.append(Finding(case, symbol, user, holder.label))
            del missing[symbol]
    shared = (holder.file.path for holder in holders if not holder.own)
    return findings + judge(missing, holders, environment, list(dict.fromkeys(map(os.path.dirname, shared))))


def _holders(objects: Sequence[str], read: Sequence[str], environment: Environment) -> Iterator[Holder]:
    for path in dict.fromkeys([*objects, *read]):
        if file := environment.open(path):
            label = file.source_name() or os.path.normpath(path)
            yield Holder(file, label, path in objects, environment.framework_of(path))
        else:
            with contextlib.suppress(OSError):
                yield Holder(Archive(path), os.path.normpath(path), own=False)


def _as_symbols(reported: Sequence[str], holders: Sequence[Holder]) -> dict[str, str]:
    """Maps the symbols behind the linker's demangled names to the inputs that use them."""
    left, found = {_comparable(name): name for name in reported}, {}
    for holder in holders:
        for item in holder.file.imports() if left and isinstance(holder.file, ElfFile) else ():
            if spellings := left.keys() & {item.name, _comparable(names.readable(item.name))}:
                found[item.name] = holder.label
                left = {spelling: name for spelling, name in left.items() if spelling not in spellings}
    # Archive members and bitcode show no imports, but a name that was left as it is needs no mapping.
    return found | {name: "an input of the link" for name in left.values() if name.isidentifier()}


def _comparable(name: str) -> str:
    return names.shortened(name).replace(" ", "")


def _no_library(name: str, environment: Environment) -> list[Finding]:
    is_whole = name.startswith(":") or LIBRARY_NAME.search(name)
    file_name = name.removeprefix(":") if is_whole else f"lib{name}.so"
    if title := gpu_half_of(file_name, environment):
        return [Finding("cuda", file_name, "the link", others=(file_name,), framework=title)]
    for path in environment.all_libraries():
        if f"{os.path.basename(path)}.".startswith(f"{file_name}.") and environment.open(path):
            return [
                Finding("not-found.link", file_name, "the link", path, detail=f":{os.path.basename(path)}")
            ]
    return []
