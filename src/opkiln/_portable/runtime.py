"""Opens a library of portable operators, and gives them their callbacks."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from opkiln import _platform
from opkiln._base.errors import LoadError, did_you_mean
from opkiln._formats import Library
from opkiln._frameworks import Callbacks, LoadContext, Opened
from opkiln._portable import ABI_VERSION, ENTRY_PREFIX, abi, bindings
from opkiln._portable.notation import RuleError
from opkiln._portable.operators import Operator
from opkiln._portable.schema import pointing_at, read_schemas
from opkiln._spec.request import Request


def claims(library: Library) -> Collection[str]:
    return ()


def open_library(library: Library, context: LoadContext) -> Opened:
    entries = library.record["contents"]["entries"]
    known = [version for version in range(1, ABI_VERSION + 1) if f"{ENTRY_PREFIX}{version}" in entries]
    if not known:
        raise LoadError(
            f"it describes its operators by {entries[0]}, which needs a newer opkiln. Upgrade opkiln."
            if entries
            else f"it does not export {ENTRY_PREFIX}{ABI_VERSION}. Include <opkiln/op.h>, "
            "and let no version script hide that symbol."
        )
    if len(known) > 1:
        raise LoadError(
            "it has objects that were compiled with two versions of <opkiln/op.h>. Rebuild them all."
        )
    entry = _platform.loader().open_library(library.path)[f"{ENTRY_PREFIX}{known[0]}"]
    operators = {}
    for name, schema in read_schemas(list(abi.registrations(entry, known[0]))).items():
        try:
            operators[name] = Operator(schema, library, bindings)
        except RuleError as error:
            raise pointing_at(schema.first, error) from None

    def activate(request: Request, callbacks: Callbacks, ops: object = None) -> None:
        _give_callbacks(operators, request, callbacks)
        for operator in operators.values():
            # The callbacks stay when an equal declaration without any loads the library again.
            if callbacks or operator.owner is None or operator.request != request:
                operator.owner = ops
            operator.request = request
            try:
                operator.shapes.require_complete()
            except RuleError as error:
                raise pointing_at(operator.schema.first, error) from None
        bindings.publish(request, list(operators.values()))

    hint = 'Register it with OPKILN_OP("name(x[n]) -> y[n]", kernel).'
    return Opened(operators, lambda name: operators[name].function, hint, activate=activate)


def _give_callbacks(operators: Mapping[str, Operator], request: Request, callbacks: Callbacks) -> None:
    for (kind, name), function in list(callbacks.items()):
        operator, saves = operators.get(name), callbacks.get(("saves", name)) if kind == "vjp" else None
        if kind == "saves" or (
            not operator and request.cuda == "optional"
        ):  # its only kernel may be the GPU's
            continue
        if not operator or (problem := _problem_of(operator, kind, saves)):
            del callbacks[kind, name]  # so that the corrected one is not held up by it
            hint = did_you_mean(name, operators) or f" It has: {', '.join(operators)}."
            raise LoadError(
                f"@ext.{kind}({name!r}) {problem if operator else f'names no operator of it.{hint}'}"
            )
        before = operator.callbacks()
        if kind == "shape":
            operator.shapes.function = function
        elif kind == "vjp":
            operator.vjp, operator.saves = function, saves
        else:
            operator.jvp = function
        if operator.callbacks() != before:
            operator.forget_bindings()


def _problem_of(operator: Operator, kind: str, saves: Collection[str] | None) -> str | None:
    schema = operator.schema
    if kind != "shape" and schema.changed:
        return "is for an operator with an InOut<T>, which cannot have a gradient. Use Out<T>."
    arrays = [parameter.name for parameter in (*schema.arrays, *schema.results)]
    for name in saves or ():
        if name not in arrays and name not in (parameter.name for parameter in schema.scalars):
            hint = did_you_mean(name, arrays) or f" It may list: {', '.join(arrays)}."
            return f"saves {name!r}, which is no input or output that can be kept.{hint}"
    return None
