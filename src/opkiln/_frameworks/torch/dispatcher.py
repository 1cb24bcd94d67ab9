"""Loads libraries that register operators. A name claimed twice would abort inside dlopen."""

from __future__ import annotations

import gc
import re
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from opkiln import _platform
from opkiln._base.errors import LoadError
from opkiln._formats import Library
from opkiln._frameworks import LoadContext
from opkiln._frameworks.torch import private
from opkiln._frameworks.torch.reloading import Build
from opkiln._frameworks.torch.replay import register_again

if TYPE_CHECKING:
    from opkiln._frameworks.literals import Literals

_TORCHS_NAMESPACES = ("aten", "prim", "prims")
_UNKNOWN = "operators of the dispatcher"


def claims(library: Library) -> list[str]:
    blocks = library.record["contents"]["dispatcher"]
    named = [_namespace(name) for name in (*blocks["owned"], *blocks["shared"])]
    named += [f"the kernels for {name!r}" for name in blocks["implemented"]]
    return named if blocks["foreseeable"] else [*named, _UNKNOWN]


def register(library: Library, context: LoadContext) -> tuple[dict[str, Any], Collection[str], Build]:
    """Loads the library, and returns its operators by bare name, its claims, and what can take them back."""
    # Listing every operator takes longer than the rest of a warm load, so what was learnt is kept.
    learnt = context.recall()
    earlier = context.earlier if isinstance(context.earlier, Build) else None
    if earlier:
        learnt = _learn(library, _replace(earlier, library, context))
    elif _platform.loader().is_loaded(library.path):
        learnt = learnt or _learn(library, _adopted(library))
    elif learnt:
        for namespace in learnt["owned"]:
            _require_free(namespace, context)
        for operator in filter(_is_defined, learnt["operators"]):
            _refuse(_operator(operator), context, "")
        _platform.loader().open_library(library.path)
    else:
        learnt = _learn(library, _discover(library, context))
        context.remember(learnt)
    operators = learnt["operators"]
    qualified = sorted({operator.partition(".")[0] for operator in operators}, reverse=True)
    found = {}
    for namespace, _, name in (operator.partition("::") for operator in qualified):
        found[name] = getattr(getattr(torch.ops, namespace), name)
    made = [*claims(library), *map(_namespace, learnt["owned"]), *map(_operator, operators)]
    return found, made, Build(library, operators, earlier)


def _learn(library: Library, operators: list[str]) -> dict[str, list[str]]:
    blocks = library.record["contents"]["dispatcher"]
    owned = blocks["owned"]
    if not blocks["foreseeable"]:
        # A library has the name of the file in which it claims a namespace, since torch is told it.
        literals = _literals(library.path)
        namespaces = {*owned, *(operator.partition("::")[0] for operator in operators)}
        owned = [
            namespace
            for namespace in namespaces
            if (place := _claimed_at(namespace)) and literals.has_whole(place.rpartition(":")[0])
        ]
    return {"operators": operators, "owned": sorted(owned)}


def _discover(library: Library, context: LoadContext) -> list[str]:
    blocks = library.record["contents"]["dispatcher"]
    for namespace in blocks["owned"]:
        _require_free(namespace, context)
    before = _all_operators()
    namespaces = {*blocks["owned"], *blocks["shared"]}
    may_clash = not blocks["foreseeable"] or any(_in_namespaces(before, namespaces))
    # A mistake in a schema aborts too, and only a library from a wheel has been past its author.
    if may_clash or library.origin != "prebuilt":
        named = {
            *namespaces,
            *(name.rpartition("_")[0] for name in blocks["implemented"]),
        }  # less the dispatch key
        _try_elsewhere(library, context, before, named if blocks["foreseeable"] else None)
    _platform.loader().open_library(library.path)
    added = _all_operators() - before
    # Python code in another thread may be registering too.
    return sorted(_in_namespaces(added, namespaces) if blocks["foreseeable"] else added)


def _replace(earlier: Build, library: Library, context: LoadContext) -> list[str]:
    """Loads a build in place of the earlier one, and returns its operators."""
    others = _all_operators().difference(earlier.operators)
    state = _state_of(others, None)
    literals = _literals(earlier.path)
    for found in state.values():
        found["owner"] = (
            None
            if found["owner"] and literals.has_whole(found["owner"].rpartition(":")[0])
            else found["owner"]
        )
    if (message := earlier.replace_by(library, context, state)) is not None:
        _refuse_for(message, context)
    return sorted(_all_operators() - others)


def _try_elsewhere(
    library: Library, context: LoadContext, operators: Collection[str], namespaces: set[str] | None
) -> None:
    """Raises if the library aborts a trial process in which these namespaces, or else all, are as they are here."""
    if (message := context.abort_message(register_again, _state_of(operators, namespaces))) is not None:
        _refuse_for(message, context)


def _state_of(operators: Collection[str], namespaces: set[str] | None) -> dict[str, Any]:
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
    for operator in _in_namespaces(operators, namespaces):
        name, _, overload = operator.partition(".")
        schemas = (schema for schema in private.schemas_of(name) if schema.overload_name == overload)
        state[name.partition("::")[0]]["schemas"] += map(str, schemas)
    return state


def _refuse_for(abort_message: str, context: LoadContext) -> NoReturn:
    if match := re.search(r"register the namespace (\w+)", abort_message):
        _refuse(_namespace(match[1]), context, _earlier_place(abort_message))
    if match := re.search(r"register an operator \(([\w:.]+)", abort_message):
        _refuse(_operator(match[1]), context, _earlier_place(abort_message))
    raise LoadError(f"its registration would abort the process. Correct this:\n{_brief(abort_message)}")


def _literals(path: str) -> Literals:
    from opkiln._frameworks.literals import Literals

    return Literals(path)


def _adopted(library: Library) -> list[str]:
    """Returns the operators of a library that something else loaded, known by their names in its file."""
    owned, literals = library.record["contents"]["dispatcher"]["owned"], _literals(library.path)

    def is_ours(operator: str) -> bool:
        namespace, _, name = operator.partition(".")[0].partition("::")
        if namespace in (*owned, *_TORCHS_NAMESPACES):
            return namespace in owned
        is_named_apart = literals.has_whole(f"{namespace}\0") and literals.has_whole(name)
        return is_named_apart or literals.has_start_of(f"{namespace}::{name}")

    return sorted(filter(is_ours, _all_operators()))


def _require_free(namespace: str, context: LoadContext) -> None:
    if (place := _claimed_at(namespace)) is not None:
        _refuse(_namespace(namespace), context, place)


def _claimed_at(namespace: str) -> str | None:
    """Returns the file and line of the block that owns a namespace, or None if it is free."""
    try:
        private.dispatch_library("DEF", namespace, "", __file__, 0).reset()
    except RuntimeError as error:
        return _earlier_place(str(error))
    return None


def _earlier_place(torch_says: str) -> str:
    place = re.search(r"(?:Previous|Original) registration.*?registered at (.+?:\d+)", torch_says, re.S)
    return place[1] if place else ""


def _refuse(claim: str, context: LoadContext, place: str) -> NoReturn:
    owner = context.owner_of(claim) or (f"the code at {place}" if place else "other code")
    raise LoadError(
        f"it registers {claim}, which {owner} has registered in this process, and torch would abort. "
        "Load only one of the two, or give this one its own namespace: "
        "one that is taken from TORCH_EXTENSION_NAME follows the extension's name."
    ) from None


def _is_defined(operator: str) -> bool:
    name, _, overload = operator.partition(".")
    return any(schema.overload_name == overload for schema in private.schemas_of(name))


def _all_operators() -> set[str]:
    # A name is listed from its first kernel on, which may come before its definition.
    names = private.all_operator_names()
    return {name for name in names if name.startswith("aten::") or _is_defined(name)}


def _in_namespaces(operators: Iterable[str], namespaces: Collection[str]) -> Iterable[str]:
    return (operator for operator in operators if operator.partition("::")[0] in namespaces)


def _brief(abort_message: str) -> str:
    return (
        abort_message.partition("what():")[2].partition("Exception raised from")[0].strip() or abort_message
    )


def _namespace(name: str) -> str:
    return f"the namespace {name!r}"


def _operator(name: str) -> str:
    return f"the operator {name!r}"
