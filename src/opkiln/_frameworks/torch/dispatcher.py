"""Loads libraries that register operators. A name claimed twice would abort inside dlopen."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import re
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from opkiln._errors import LoadError
from opkiln._frameworks.base import Setting
from opkiln._host import linker
from opkiln._variants import Library

if TYPE_CHECKING:
    from opkiln._frameworks.binary import Binary

_BLOCK = r"L(?P<length>\d+)(?P<rest>(?:STABLE_)?TORCH_LIBRARY(?P<kind>_FRAGMENT|_IMPL)?_static_init_.*)"
_REGISTERING_CALLS = ("_ZN5torch7LibraryC", "_ZN3c1017RegisterOperators", "aoti_torch_library_init")
_TORCHS_NAMESPACES = ("aten", "prim", "prims")
_UNKNOWN = "operators of the dispatcher"


def registrations(binary: Binary, library_header: str) -> dict[str, Any] | None:
    """The namespaces of each kind of block; None if the library registers nothing."""
    calls = [s.name for s in binary.dynamic if not s.defined and s.name.startswith(_REGISTERING_CALLS)]
    if not calls:
        return None
    found: dict[str | None, set[str]] = {None: set(), "_FRAGMENT": set(), "_IMPL": set()}
    foreseeable = binary.macros is not None and not any("RegisterOperators" in call for call in calls)
    with open(library_header, encoding="utf-8") as header:  # older versions take the name as it was typed
        macros = (binary.macros or {}) if "C10_STRINGIZE(ns)" in header.read() else {}
    for symbol in binary.static:
        # In a C++ namespace the mangled name has a prefix and a suffix.
        if "_static_init_" in symbol.name and (match := re.search(_BLOCK, symbol.name)):
            name = match["rest"][: int(match["length"])].partition("_static_init_")[2]
            if match["kind"]:  # there may be many such blocks, so a counter follows
                name = name.rpartition("_")[0]
            # The symbol has the name as it was typed, and torch gets it with macros expanded.
            expanded = macros.get(name, name)
            foreseeable &= expanded is not None and expanded not in macros
            found[match["kind"]].add(expanded or name)
    return {
        "owned": sorted(found[None]),
        "shared": sorted(found["_FRAGMENT"]),
        "implemented": sorted(found["_IMPL"]),
        "foreseeable": foreseeable and any(found.values()),
    }


def claims(library: Library) -> list[str]:
    blocks = library.record["contents"]["dispatcher"]
    named = [_namespace(name) for name in (*blocks["owned"], *blocks["shared"])]
    named += [f"the kernels for {name!r}" for name in blocks["implemented"]]
    return named if blocks["foreseeable"] else [*named, _UNKNOWN]


def register(library: Library, setting: Setting) -> tuple[dict[str, Any], Collection[str]]:
    """Loads the library. Gives its operators by bare name, and its claims."""
    import torch

    # Listing every operator takes longer than the rest of a warm load, so what was learnt is kept.
    learnt = setting.recall()
    if linker.is_loaded(library.path):
        learnt = learnt or _learn(library, _adopted(library))
    elif learnt:
        for namespace in learnt["owned"]:
            _require_free(namespace, setting)
        for operator in filter(_is_defined, learnt["operators"]):
            _refuse(_operator(operator), setting, "")
        linker.open_library(library.path)
    else:
        learnt = _learn(library, _discover(library, setting))
        setting.remember(learnt)
    operators = learnt["operators"]
    qualified = sorted({operator.partition(".")[0] for operator in operators}, reverse=True)
    found = {}
    for namespace, _, name in (operator.partition("::") for operator in qualified):
        found[name] = getattr(getattr(torch.ops, namespace), name)
    return found, [*claims(library), *map(_namespace, learnt["owned"]), *map(_operator, operators)]


def _learn(library: Library, operators: list[str]) -> dict[str, list[str]]:
    blocks = library.record["contents"]["dispatcher"]
    owned = blocks["owned"]
    if not blocks["foreseeable"]:
        from opkiln._host.literals import Literals

        # A library has the name of the file in which it claims a namespace, since torch is told it.
        literals = Literals(library.path)
        namespaces = {*owned, *(operator.partition("::")[0] for operator in operators)}
        owned = [
            namespace
            for namespace in namespaces
            if (place := _claimed_at(namespace)) and literals.has_whole(place.rpartition(":")[0])
        ]
    return {"operators": operators, "owned": sorted(owned)}


def _discover(library: Library, setting: Setting) -> list[str]:
    blocks = library.record["contents"]["dispatcher"]
    for namespace in blocks["owned"]:
        _require_free(namespace, setting)
    before = _all_operators()
    namespaces = {*blocks["owned"], *blocks["shared"]}
    may_clash = not blocks["foreseeable"] or any(_in_namespaces(before, namespaces))
    # A mistake in a schema aborts too, and only a library from a wheel has been past its author.
    if may_clash or library.origin != "prebuilt":
        named = {
            *namespaces,
            *(name.rpartition("_")[0] for name in blocks["implemented"]),
        }  # less the dispatch key
        _try_elsewhere(library, setting, before, named if blocks["foreseeable"] else None)
    linker.open_library(library.path)
    added = _all_operators() - before
    # Python code in another thread may be registering too.
    return sorted(_in_namespaces(added, namespaces) if blocks["foreseeable"] else added)


def _try_elsewhere(
    library: Library, setting: Setting, operators: Collection[str], namespaces: set[str] | None
) -> None:
    """Raises if it aborts a process in which these namespaces, or else all, are as they are here."""
    import torch

    from opkiln._host.trial import abort_message

    if namespaces is None:
        # A namespace that Python has claimed may have no operator yet.
        claimed = (
            x.ns for x in gc.get_referrers(torch.library.Library) if isinstance(x, torch.library.Library)
        )
        namespaces = {*claimed, *(operator.partition("::")[0] for operator in operators)}
    namespaces = namespaces.difference(_TORCHS_NAMESPACES, ["_"])
    state: dict[str, Any] = {
        name: {"owner": _claimed_at(name), "schemas": list[str]()} for name in namespaces
    }
    for name in {operator.partition(".")[0] for operator in _in_namespaces(operators, namespaces)}:
        state[name.partition("::")[0]]["schemas"] += map(str, torch._C._jit_get_schemas_for_operator(name))
    if (message := abort_message(library.path, _register_again, state)) is not None:
        if match := re.search(r"register the namespace (\w+)", message):
            _refuse(_namespace(match[1]), setting, _earlier_place(message))
        if match := re.search(r"register an operator \(([\w:.]+)", message):
            _refuse(_operator(match[1]), setting, _earlier_place(message))
        raise LoadError(f"its registration would abort the process. Correct this:\n{_brief(message)}")


def _register_again(state: dict[str, Any]) -> None:
    """Runs in the trial's process, through torch's C interface, which takes no import and ignores a duplicate."""
    core, handle = linker.open_library("libtorch_cpu.so"), ctypes.c_void_p()
    for name, found in state.items():
        if found["owner"] is not None:
            file, _, line = found["owner"].rpartition(":")
            core.aoti_torch_library_init_def(_kept(name), _kept(file), int(line or 0), ctypes.byref(handle))
        core.aoti_torch_library_init_fragment(_kept(name), b"", 0, ctypes.byref(handle))
        for schema in found["schemas"]:
            core.aoti_torch_library_def(handle, schema.encode())


_kept = functools.cache(os.fsencode)  # torch keeps the pointers


def _adopted(library: Library) -> list[str]:
    """The operators of a library that something else loaded, known by their names in its file."""
    from opkiln._host.literals import Literals

    owned, literals = library.record["contents"]["dispatcher"]["owned"], Literals(library.path)

    def is_ours(operator: str) -> bool:
        namespace, _, name = operator.partition(".")[0].partition("::")
        if namespace in (*owned, *_TORCHS_NAMESPACES):
            return namespace in owned
        is_named_apart = literals.has_whole(f"{namespace}\0") and literals.has_whole(name)
        return is_named_apart or literals.has_start_of(f"{namespace}::{name}")

    return sorted(filter(is_ours, _all_operators()))


def _require_free(namespace: str, setting: Setting) -> None:
    if (place := _claimed_at(namespace)) is not None:
        _refuse(_namespace(namespace), setting, place)


def _claimed_at(namespace: str) -> str | None:
    """The file and line of the block that owns a namespace; None if it is free."""
    import torch

    try:
        torch._C._dispatch_library("DEF", namespace, "", __file__, 0).reset()
    except RuntimeError as error:
        return _earlier_place(str(error))
    return None


def _earlier_place(torch_says: str) -> str:
    place = re.search(r"(?:Previous|Original) registration.*?registered at (.+?:\d+)", torch_says, re.S)
    return place[1] if place else ""


def _refuse(claim: str, setting: Setting, place: str) -> NoReturn:
    owner = setting.owner_of(claim) or (f"the code at {place}" if place else "other code")
    raise LoadError(
        f"it registers {claim}, which {owner} has registered in this process, and torch would abort. "
        "Load only one of the two, or give this one its own namespace: "
        "one that is taken from TORCH_EXTENSION_NAME follows the extension's name. After an edit, restart the process."
    ) from None


def _is_defined(operator: str) -> bool:
    import torch

    name, _, overload = operator.partition(".")
    return any(schema.overload_name == overload for schema in torch._C._jit_get_schemas_for_operator(name))


def _all_operators() -> set[str]:
    import torch

    # A name is listed from its first kernel on, which may come before its definition.
    names = torch._C._dispatch_get_all_op_names()
    return {name for name in names if name.startswith("aten::") or _is_defined(name)}


def _in_namespaces(operators: Iterable[str], namespaces: Collection[str]) -> Iterable[str]:
    return (operator for operator in operators if operator.partition("::")[0] in namespaces)


def _brief(last_words: str) -> str:
    return last_words.partition("what():")[2].partition("Exception raised from")[0].strip() or last_words


def _namespace(name: str) -> str:
    return f"the namespace {name!r}"


def _operator(name: str) -> str:
    return f"the operator {name!r}"
