"""Whether a library exports what its headers promise."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from opkiln._audit import headers
from opkiln._audit.environment import Environment
from opkiln._audit.findings import Finding
from opkiln._audit.symbols import Holder, judge
from opkiln._platform.linux.elf import ElfFile

# An abstract class may have only the constructor and destructor that a derived class calls.
_COMPLETE_OBJECT = re.compile(r"(?<=[CD])1(?=[EB])")


class Exports(NamedTuple):
    checked: int
    marked: bool
    """False if the headers mark nothing as exported, and every function that they declare was checked."""
    missing: list[Finding]
    unparsed: dict[str, str]


def check(file: ElfFile, paths: Sequence[str], options: headers.Options, environment: Environment) -> Exports:
    """Returns which of the functions that the headers declare the library does not export, and why."""
    uses_cxx = any(file.exports_containing("_Z")) or any("c++" in name for name in file.needed())
    declarations, unparsed = headers.parse(paths, options, maybe_c=not uses_cxx)
    marked = [declaration for declaration in declarations if declaration.marked]
    missing = {
        symbol: place
        for symbol, place, _ in marked or declarations
        if not file.exports(symbol) and not file.exports(_COMPLETE_OBJECT.sub("2", symbol, count=1))
    }
    findings = judge(missing, [Holder(file, file.path, own=True)], environment, None)
    return Exports(
        len(marked or declarations), bool(marked), [_as_declared(f, file) for f in findings], unparsed
    )


def _as_declared(finding: Finding, file: ElfFile) -> Finding:
    """Restates a finding so that its remedy is for the library's author, not for its user."""
    if finding.verdict == "hidden":
        return finding._replace(case="hidden.declared")
    if finding.verdict in ("undefined", "python"):
        case = "undefined.stripped" if file.is_stripped() else "undefined.declared"
        return finding._replace(case=case, holder=file.path)
    return finding
