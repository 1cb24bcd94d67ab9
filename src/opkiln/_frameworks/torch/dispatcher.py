"""Loads libraries that register operators. A name claimed twice would abort inside dlopen."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from opkiln._errors import LoadError
from opkiln._frameworks.base import Setting
from opkiln._host import linker
from opkiln._variants import Library

if TYPE_CHECKING:
    from opkiln._host.elf import Symbol

_STATIC = r"L(\d+)((?:STABLE_)?TORCH_LIBRARY(_FRAGMENT|_IMPL)?_static_init_.*)"
_REGISTERING_CALLS = ("_ZN5torch7LibraryC", "_ZN3c1017RegisterOperators", "aoti_torch_library_init")
_UNKNOWN = "operators of the dispatcher"


def registrations(dynamic: Sequence[Symbol], static: Sequence[Symbol]) -> dict[str, Any] | None:
    """The namespaces of each kind of block; None if the library registers nothing."""
    calls = [s.name for s in dynamic if not s.defined and s.name.startswith(_REGISTERING_CALLS)]
    if not calls:
        return None
    found: dict[str | None, set[str]] = {None: set(), "_FRAGMENT": set(), "_IMPL": set()}
    for symbol in static:
        # In a C++ namespace the mangled name has a prefix and a suffix.
        if "_static_init_" in symbol.name and (match := re.search(_STATIC, symbol.name)):
            name = match[2][: int(match[1])].partition("_static_init_")[2]
            found[match[3]].add(name.rpartition("_")[0] if match[3] else name)
    return {
        "owned": sorted(found[None]),
        "shared": sorted(found["_FRAGMENT"]),
        "implemented": sorted(found["_IMPL"]),
        "foreseeable": any(found.values()) and not any("RegisterOperators" in call for call in calls),
    }


def claims(library: Library) -> list[str]:
    blocks = library.record["contents"]["dispatcher"]
    named = [_namespace(name) for name in (*blocks["owned"], *blocks["shared"])]
    named += [f"the kernels for {name!r}" for name in blocks["implemented"]]
    return named if blocks["foreseeable"] else [*named, _UNKNOWN]


def register(library: Library, setting: Setting) -> tuple[dict[str, Any], Collection[str]]:
    """Loads the library. Gives its operators by bare name, and its claims."""
    import torch

    blocks = library.record["contents"]["dispatcher"]
    # Listing every operator takes longer than the rest of a warm load, so the result is kept.
    operators: list[str] | None = setting.recall()
    if linker.is_loaded(library.path):
        operators = _adopted(library) if operators is None else operators
    else:
        for namespace in blocks["owned"]:
            _require_free(namespace, setting)
        if operators is None:
            operators = _discover(library, setting)
            setting.remember(operators)
        else:
            for operator in filter(_is_defined, operators):
                _refuse(_operator(operator), setting, "")
            linker.open_library(library.path)
    qualified = sorted({operator.partition(".")[0] for operator in operators}, reverse=True)
    found = {}
    for namespace, _, name in (operator.partition("::") for operator in qualified):
        found[name] = getattr(getattr(torch.ops, namespace), name)
    return found, [*claims(library), *map(_operator, operators)]


def _discover(library: Library, setting: Setting) -> list[str]:
    blocks = library.record["contents"]["dispatcher"]
    before = _all_operators()
    namespaces = {*blocks["owned"], *blocks["shared"]}
    may_clash = not blocks["foreseeable"] or any(_in_namespaces(before, namespaces))
    if may_clash and (last_words := linker.fatal_output(library.path)) is not None:
        if match := re.search(r"register the namespace (\w+)", last_words):
            _refuse(_namespace(match[1]), setting, last_words)
        if match := re.search(r"register an operator \(([\w:.]+)", last_words):
            _refuse(_operator(match[1]), setting, last_words)
        raise LoadError(f"its registration would abort the process. Correct this:\n{_brief(last_words)}")
    linker.open_library(library.path)
    added = _all_operators() - before
    # Python code in another thread may be registering too.
    return sorted(_in_namespaces(added, namespaces) if blocks["foreseeable"] else added)


def _adopted(library: Library) -> list[str]:
    """The operators of a library that something else loaded, known by their names in its file."""
    blocks = library.record["contents"]["dispatcher"]
    with open(library.path, "rb") as file:
        data = file.read()
    candidates: Iterable[str] = _all_operators()
    if blocks["foreseeable"]:
        candidates = _in_namespaces(candidates, {*blocks["owned"], *blocks["shared"]})

    def is_ours(operator: str) -> bool:
        namespace, _, name = operator.partition(".")[0].partition("::")
        if namespace in ("aten", "prim", "prims") or namespace in blocks["owned"]:
            return namespace in blocks["owned"]
        # The compiler stores a short string in pieces of eight bytes.
        return f"{namespace}::{name}".encode()[:8] in data or (
            f"{namespace}\0".encode() in data and name.encode() in data
        )

    return sorted(filter(is_ours, candidates))


def _require_free(namespace: str, setting: Setting) -> None:
    import torch

    try:
        trial = torch._C._dispatch_library("DEF", namespace, "", __file__, 0)
    except RuntimeError as error:
        _refuse(_namespace(namespace), setting, str(error))
    trial.reset()


def _refuse(claim: str, setting: Setting, torch_says: str) -> NoReturn:
    place = re.search(r"(?:Previous|Original) registration.*?registered at (\S+?:\d+)", torch_says, re.S)
    owner = setting.owner_of(claim) or (f"the code at {place[1]}" if place else "other code")
    raise LoadError(
        f"it registers {claim}, which {owner} has registered in this process, and torch would abort. "
        "Load only one of the two, or give this one its own namespace: "
        "TORCH_LIBRARY(TORCH_EXTENSION_NAME, m) follows the extension's name. After an edit, restart the process."
    ) from None


def _is_defined(operator: str) -> bool:
    import torch

    name, _, overload = operator.partition(".")
    return any(schema.overload_name == overload for schema in torch._C._jit_get_schemas_for_operator(name))


def _all_operators() -> set[str]:
    import torch

    return set(torch._C._dispatch_get_all_op_names())


def _in_namespaces(operators: Iterable[str], namespaces: Collection[str]) -> Iterable[str]:
    return (operator for operator in operators if operator.partition("::")[0] in namespaces)


def _brief(last_words: str) -> str:
    return last_words.partition("what():")[2].partition("Exception raised from")[0].strip() or last_words


def _namespace(name: str) -> str:
    return f"the namespace {name!r}"


def _operator(name: str) -> str:
    return f"the operator {name!r}"
