"""The verdict on each symbol that nothing exports."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from opkiln._audit import names
from opkiln._audit.environment import Environment, Installed, libraries_in, open_native
from opkiln._audit.extensions import extension_in
from opkiln._audit.findings import Finding
from opkiln._platform.binary import BinaryError

_GPU_NAME = re.compile(r"(?i)cuda|gpu")
_OPENMP_NAME = re.compile(r"omp_|GOMP_|__kmpc_")
_PYTHON_NAME = re.compile(r"_?Py[A-Z_]")
_NO_ONES_NAMESPACES = ("std", "__gnu_cxx", "__cxxabiv1")
_MOST_OTHERS = 3


class Symbols(Protocol):
    """A shared library, an object file or an archive."""

    path: str

    def exports(self, name: str, version: str | None = None) -> bool: ...
    def exports_containing(self, fragment: str) -> Iterator[str]: ...
    def definitions(self, names: Collection[str]) -> set[str]: ...


class Holder(NamedTuple):
    """A file in which the symbols were looked for."""

    file: Symbols
    label: str
    own: bool
    """Whether it is the code under audit, and not something that it uses."""
    framework: Installed | None = None


def judge(
    missing: Mapping[str, str],
    holders: Sequence[Holder],
    environment: Environment,
    near: Sequence[str] | None,
) -> list[Finding]:
    """Returns a finding for each symbol in `missing`, which maps a symbol to its user.

    Libraries that were not linked are sought in the folders `near` and in the environment, unless `near` is None.
    """
    if not missing:
        return []
    blanks = [Finding("", symbol, user) for symbol, user in missing.items()]
    related = {blank.subject: _by_relatives(blank, holders) for blank in blanks}
    exporters: dict[str, str] = {}
    if near is not None:
        seen = {_identity(holder.file.path) for holder in holders}
        kin = [folder for holder in holders if holder.framework for folder in holder.framework.folders]
        exporters = _exporters(missing, libraries_in(dict.fromkeys([*near, *kin])), seen)
        # A name that is a framework's will be in none of the machine's hundreds of other libraries.
        rest = [
            name
            for name, found in related.items()
            if name not in exporters and not (found and found.framework)
        ]
        exporters |= _exporters(rest, environment.all_libraries() if rest else [], seen)
    private = _private_definitions(missing, holders)
    # Another library may have any plain C name by chance, so what the user's code says comes first.
    own = [holder for holder in holders if holder.own]
    return [
        _hidden(blank, private.get(blank.subject), own_only=True)
        or _other_linkage(blank, own)
        or _without_openmp(blank, exporters.get(blank.subject))
        or _not_depended_on(blank, exporters.get(blank.subject))
        or _not_linked(blank, exporters.get(blank.subject), holders, environment)
        or _hidden(blank, private.get(blank.subject), own_only=False)
        or related[blank.subject]
        or _other_linkage(blank, holders)
        or _absent(blank, holders)
        for blank in blanks
    ]


def _exporters(symbols: Collection[str], paths: Sequence[str], seen: set[object]) -> dict[str, str]:
    """Maps each symbol to the first of the libraries that exports it, and adds those it reads to `seen`."""
    found: dict[str, str] = {}
    for path in paths:
        if len(found) == len(symbols) or (identity := _identity(path)) in seen:
            continue
        seen.add(identity)
        if file := open_native(path):
            with file, contextlib.suppress(BinaryError):
                here = [name for name in symbols if name not in found and file.exports(name)]
                found |= dict.fromkeys(here if here and file.is_library() else (), path)
    return found


def _identity(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _private_definitions(
    symbols: Collection[str], holders: Sequence[Holder]
) -> dict[str, tuple[Holder, str]]:
    found: dict[str, tuple[Holder, str]] = {}
    for holder in holders:
        spellings = {symbol: symbol for symbol in symbols if symbol not in found}
        if not holder.framework:
            spellings |= {other: symbol for symbol in spellings for other in names.private_spellings(symbol)}
        for spelling in sorted(holder.file.definitions(spellings) if spellings else ()):
            found[spellings[spelling]] = (holder, spelling)
    return found


def _found(blank: Finding, case: str, holder: Holder, others: Sequence[str] = ()) -> Finding:
    framework = holder.framework.title if holder.framework else ""
    return blank._replace(
        case=case, holder=holder.label, others=tuple(others[:_MOST_OTHERS]), framework=framework
    )


def _hidden(blank: Finding, definition: tuple[Holder, str] | None, own_only: bool) -> Finding | None:
    if not definition:
        return None
    holder, spelling = definition
    if not holder.own and (extension := extension_in(holder.file.path)):
        return _found(blank, "hidden.extension", holder)._replace(detail=extension)
    if own_only and not holder.own:
        return None
    if holder.framework:
        return _found(blank, "hidden.framework", holder)
    return _found(blank, "hidden.local" if holder.own or spelling != blank.subject else "hidden", holder)


def _without_openmp(blank: Finding, exporter: str | None) -> Finding | None:
    return (
        blank._replace(case="not-linked.openmp") if exporter and _OPENMP_NAME.match(blank.subject) else None
    )


def _not_depended_on(blank: Finding, exporter: str | None) -> Finding | None:
    extension = exporter and extension_in(exporter)
    return blank._replace(case="not-linked.extension", detail=extension) if extension else None


def _not_linked(
    blank: Finding, path: str | None, holders: Sequence[Holder], environment: Environment
) -> Finding | None:
    if not path:
        return None
    soname = _library_name(path, environment)
    for holder in holders:
        if not holder.own and _library_name(holder.file.path, environment) == soname:
            return _found(blank, "shadowed", holder, [path])
    framework, name = environment.framework_of(path), os.path.basename(path)
    short = re.fullmatch(r"lib(.+?)\.so.*", name)
    # Without the development package there is no libNAME.so, and only the full name links.
    has_link = short and os.path.exists(f"{os.path.dirname(path)}/lib{short[1]}.so")
    return blank._replace(
        case="not-linked",
        holder=path,
        detail=short[1] if short and has_link else f":{name}",
        framework=framework.title if framework else "",
    )


def _library_name(path: str, environment: Environment) -> str:
    file = environment.open(path)
    return (file and file.soname()) or os.path.basename(path)


def _by_relatives(blank: Finding, holders: Sequence[Holder]) -> Finding | None:
    """Explains a missing symbol by an export of the same name with another ABI, signature or template argument."""
    symbol, parts = blank.subject, names.identifiers(blank.subject)
    if not parts:
        # A variable at file scope is mangled only to carry the new ABI's tag.
        tagged = f"_Z{names.mangled([symbol])}B5cxx11"
        return next((_found(blank, "abi.old", h, [tagged]) for h in holders if h.file.exports(tagged)), None)
    wanted = names.parse(symbol)
    relatives = [
        (holder, other)
        for holder in holders
        for other in dict.fromkeys(
            [*holder.file.exports_containing(names.mangled(parts)), *_untagged(symbol, holder)]
        )
        if other != symbol
        and names.identifiers(other) in (parts, [])
        and names.parse(other).plain == wanted.plain
    ]
    for holder, other in relatives:
        has_other_abi = names.has_new_abi(other) != names.has_new_abi(symbol)
        if has_other_abi and names.parse(other).neutral == wanted.neutral:
            return _found(blank, "abi.new" if names.has_new_abi(symbol) else "abi.old", holder, [other])
    # The variants of one constructor differ only in their mangling.
    relatives = [pair for pair in relatives if names.parse(pair[1]).neutral != wanted.neutral]
    overloads = [pair for pair in relatives if names.parse(pair[1]).qualified == wanted.qualified]
    if not relatives:
        return None
    holder = (overloads or relatives)[0][0]
    distinct = {names.readable(other): other for each, other in overloads or relatives if each is holder}
    others = sorted(
        distinct.values(), key=lambda other: -_likeness(wanted.neutral, names.parse(other).neutral)
    )
    if not overloads:
        return _found(blank, "undefined.instance", holder, others)
    case = "signature.framework" if holder.framework else "signature.own" if holder.own else "signature"
    return _found(blank, case, holder, others)


def _untagged(symbol: str, holder: Holder) -> list[str]:
    parts = names.identifiers(symbol)
    return parts if symbol == f"_Z{names.mangled(parts)}B5cxx11" and holder.file.exports(parts[0]) else []


def _likeness(one: str, other: str) -> float:
    words, other_words = Counter(re.findall(r"\w+", one)), Counter(re.findall(r"\w+", other))
    return (words & other_words).total() / (words | other_words).total()


def _other_linkage(blank: Finding, holders: Sequence[Holder]) -> Finding | None:
    symbol, parts = blank.subject, names.identifiers(blank.subject)
    for holder in holders:
        # Someone else's `open` has nothing to do with a `ns::open`.
        if symbol.startswith("_Z"):
            is_function = bool(parts) and names.parse(symbol).neutral.startswith(f"{'::'.join(parts)}(")
            if is_function and (holder.own or len(parts) == 1) and holder.file.exports(parts[-1]):
                return _found(blank, "linkage.c", holder, parts[-1:])
            continue
        fragment = names.mangled([symbol]) if holder.own else f"_Z{names.mangled([symbol])}"
        others = [
            other
            for other in holder.file.exports_containing(fragment)
            if (found := names.identifiers(other))[-1:] == [symbol]
            and names.parse(other).neutral.startswith(f"{'::'.join(found)}(")
        ]
        if others:
            return _found(blank, "linkage.c++", holder, others)
    return None


def _absent(blank: Finding, holders: Sequence[Holder]) -> Finding:
    symbol, parts = blank.subject, names.identifiers(blank.subject)
    if _PYTHON_NAME.match(symbol):
        return blank._replace(case="python.symbol")
    if len(parts) > 1 and parts[0] not in _NO_ONES_NAMESPACES:
        namespace = f"_ZN{names.mangled(parts[:1])}"
        for holder in holders:
            if holder.framework and not holder.own and any(holder.file.exports_containing(namespace)):
                on_gpu = any(map(_GPU_NAME.search, parts)) and holder.framework.is_cpu_only()
                return _found(blank, "cuda.symbol" if on_gpu else "removed", holder)._replace(detail=parts[0])
    if symbol.startswith(("_ZTV", "_ZTI")):
        return blank._replace(case="undefined.class")
    name = names.parse(symbol)
    return blank._replace(case="undefined.template" if name.plain != name.qualified else "undefined")
