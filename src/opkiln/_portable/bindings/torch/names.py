"""The names in torch's dispatcher, and what an edit does to them."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from opkiln._base.errors import LoadError
from opkiln._base.forks import registering
from opkiln._base.tracing import runs_while_tracing
from opkiln._frameworks.torch import private
from opkiln._portable import abi
from opkiln._portable.bindings import counts, latest
from opkiln._portable.bindings.torch import autograd, entry
from opkiln._portable.bindings.torch.definitions import (
    AS_SYMBOLS,
    AS_TENSORS,
    AS_TEXT,
    UNRECORDED,
    Computing,
    Definition,
    declaration_of,
    from_text,
)
from opkiln._portable.bindings.torch.fake import as_results, as_returned
from opkiln._portable.operators import Operator
from opkiln._spec.request import Request

_PUBLIC, _PRIVATE = 0, 1
_names: dict[tuple[str, str], Name] = {}

_compilations: weakref.WeakSet[object] = weakref.WeakSet()
"""Those of torch.compile for which the fingerprints have been taken."""


class Name:
    """An operator's definitions. All but `NAMESPACE::NAME` are in such namespaces as `NAMESPACE_opkiln_padded`.

    One has the library's native entry. The others call it from Python.
    """

    def __init__(self, namespace: str, operator: Operator, slot: int) -> None:
        schema = operator.schema
        self.namespace, self.operator, self.outline = namespace, operator, _outline(operator)
        self.root = operator.request.root
        self.traced_as: str | None = None
        """Its fingerprint when torch last traced an operator."""
        self._entry = schema.first.torch_entries[slot]
        self._definitions: dict[tuple[bool, str] | None, Definition] = {}
        self._has_saved = any(parameter.role == abi.SAVED for parameter in schema.outputs)
        self.expects_gradients = self._expects_dtensors = False
        try:
            self.serve(operator)
            self.overloads("")
            self.expect_dtensors()
            if self._has_saved:
                declaration = declaration_of(schema, False, shows_saved=False)
                self._definitions[None] = Definition(namespace, schema.name, declaration)
                self._definitions[None].compose(self._hide_saved)
        except LoadError:
            self.remove()
            raise

    def serve(self, operator: Operator) -> None:
        """Puts an operator of the same outline behind the name."""
        schema = operator.schema
        self.operator, self._callbacks = operator, operator.callbacks()
        self._entry.binding = entry.binding_for(operator)
        for definition in self._computing():
            definition.operator = operator
        if operator.vjp or operator.jvp or schema.changed or operator.shapes.lists:
            self.expect_gradients()
        # An exported program may name these.
        if schema.unsigned:
            self.overloads(AS_TEXT)
        if self._floats():
            self.overloads(AS_SYMBOLS)

    def serves(self, operator: Operator) -> bool:
        return self.operator is operator and self._callbacks == operator.callbacks()

    def overloads(self, scalars: str) -> tuple[Any, Any]:
        """Returns what gives all results of a plain call, and of a padded one, for one way to pass scalars."""
        with registering():
            padded = self._define(bool(self.operator.schema.bounded), scalars)
            return self._define(False, scalars), padded

    @runs_while_tracing
    def expect_gradients(self) -> None:
        if not self.expects_gradients:
            for definition in self._computing():
                definition.expect_gradients()
            self.expects_gradients = True

    @runs_while_tracing
    def expect_dtensors(self) -> None:
        """Registers the rule for DTensors once a program has imported them, which takes a second."""
        if not self._expects_dtensors and hasattr(sys.modules.get("torch.distributed.tensor"), "DTensor"):
            with registering():
                for definition in () if self._expects_dtensors else self._computing():
                    definition.expect_dtensors()
                self._expects_dtensors = True

    def note_tracing(self) -> None:
        _note_tracing()

    def remove(self) -> None:
        for definition in self._definitions.values():
            definition.remove()
        self._definitions, self.expects_gradients, self._expects_dtensors = {}, True, True

    def forget_compiled(self) -> None:
        """Resets torch.compile if the operator changed: its code has the old shapes, dtypes and gradient built in."""
        _compilations.clear()
        if self.traced_as and (not self._definitions or self.traced_as != _fingerprint(self.operator)):
            self.traced_as = None
            if not torch.compiler.is_compiling():
                torch.compiler.reset()

    def _computing(self) -> list[Computing]:
        return [each for each in list(self._definitions.values()) if isinstance(each, Computing)]

    def _define(self, padded: bool, scalars: str) -> Any:
        if (padded, scalars) in self._definitions:
            return self._definitions[padded, scalars].overload
        schema = self.operator.schema
        marks = [mark for mark in ("padded" if padded else "saved" * self._has_saved, scalars) if mark]
        namespace = "_".join([self.namespace, *["opkiln"] * bool(marks), *marks])
        if scalars == AS_SYMBOLS:
            inner = self._define(padded, AS_TENSORS)
            definition = Definition(namespace, schema.name, declaration_of(schema, padded, scalars))
            definition.compose(functools.partial(self._put_in_tensors, inner, padded))
            definition.cast_under_autocast(lambda: self.operator)
        else:
            is_native = scalars in ("", UNRECORDED) and padded == bool(schema.bounded)
            inner = None if is_native else self._define(padded if scalars else True, "")
            definition = Computing(namespace, self.operator, padded, scalars, self)
            if is_native:
                definition.compute_natively(self._entry)
                if scalars == UNRECORDED:
                    definition.pass_on_old_batches(self._define(padded, ""))
            else:
                kernel = {AS_TEXT: self._read_text, AS_TENSORS: self._read_tensors, "": self._trim}[scalars]
                definition.compute_in_python(functools.partial(kernel, inner))
            if self.expects_gradients:
                definition.expect_gradients()
            if self._expects_dtensors:
                definition.expect_dtensors()
        self._definitions[padded, scalars] = definition
        return definition.overload

    def _floats(self) -> set[int]:
        return {p.position for p in self.operator.schema.scalars if p.kind is float and not p.is_list}

    def _hide_saved(self, *arguments: Any) -> Any:
        found, outputs = self._definitions[False, ""].overload(*arguments), self.operator.schema.results
        results = as_results(found)
        return as_returned(
            [y for parameter, y in zip(outputs, results, strict=True) if parameter.role == abi.OUT]
        )

    def _trim(self, padded: Any, *arguments: Any) -> Any:
        copy = functools.partial(torch.clone, memory_format=torch.contiguous_format)
        return as_returned(counts.trimmed(self.operator.schema, padded(*arguments), copy))

    def _read_text(self, plain: Any, *arguments: Any) -> Any:
        return entry.call_unsigned(plain, from_text(self.operator.schema, arguments))

    def _read_tensors(self, plain: Any, *arguments: Any) -> Any:
        floats = self._floats()
        return plain(*(v.item() if at in floats and v is not None else v for at, v in enumerate(arguments)))

    def _put_in_tensors(self, with_tensors: Any, padded: bool, *given: Any) -> Any:
        operator, floats, one = (
            self.operator,
            self._floats(),
            torch.ones((), dtype=torch.float64, device="cpu"),
        )
        # A product is among the few things that torch.compile can do with a float without building it in.
        inputs = [
            one * value if at in floats and value is not None else value for at, value in enumerate(given)
        ]
        arguments, is_wanted = (
            operator.schema.filled(given),
            autograd.is_wanted(given) or private.is_in_forward_mode(),
        )
        if operator.schema.changed or not operator.schema.results or not is_wanted:
            return with_tensors(*inputs)
        with autograd.at_outer_levels(operator, arguments):
            found = with_tensors(*inputs)
        return autograd.record(operator, padded, arguments, found)


def publish(request: Request, operators: Sequence[Operator]) -> None:
    """Makes the operators torch.ops.EXTENSION.NAME, and takes back those that an edit has removed."""
    touched = []
    with registering():
        for operator in operators:
            _require_own(request, operator)
        wanted = {operator.schema.name: operator for operator in operators}
        earlier = latest.operators_of(request)
        for key, name in list(_names.items()):
            operator = wanted.get(key[1], name.operator)
            is_removed = key[1] not in wanted and name.operator in earlier
            if key[0] == request.name and (is_removed or not name.serves(operator)):
                name.operator.forget_bindings()
                operator.forget_bindings()
                touched.append(name)
                if is_removed or name.outline != _outline(operator):
                    _names.pop(key).remove()
                else:
                    name.serve(operator)
        for operator in operators:
            if (request.name, operator.schema.name) not in _names:
                operator.forget_bindings()
                _names[request.name, operator.schema.name] = Name(request.name, operator, _PUBLIC)
    for name in touched:
        name.forget_compiled()


def name_for(operator: Operator) -> Name:
    """Returns the operator's name in the dispatcher. One that a later build has replaced gets a private name."""
    namespace, name = operator.request.name, operator.schema.name
    if (namespace, name) not in _names and operator in (operators := latest.operators_of(operator.request)):
        publish(operator.request, operators)
    if (public := _names.get((namespace, name))) and public.operator is operator:
        return public
    namespace += f"_{operator.library.digest[:16]}"
    with registering():
        if (namespace, name) not in _names:
            _names[namespace, name] = Name(namespace, operator, _PRIVATE)
        own = _names[namespace, name]
        if own.serves(operator):
            return own
        own.serve(operator)
    own.forget_compiled()
    return own


def _outline(operator: Operator) -> object:
    """Returns what must stay the same for a name to be given other code without being defined again."""
    schema = operator.schema
    outputs = [(parameter.role, parameter.bounded_axis is None) for parameter in schema.results]
    return declaration_of(schema, True), outputs, schema.first.layout


def _require_own(request: Request, operator: Operator) -> None:
    known = _names.get((request.name, operator.schema.name))
    if known and known.operator is not operator and known.root != request.root:
        raise LoadError(
            f"torch.ops.{request.name}.{operator.schema.name} belongs to extension {request.name!r} of {known.root}. "
            "Rename one of the two extensions."
        )


def _fingerprint(operator: Operator) -> str:
    from opkiln._portable.bindings.torch.fingerprint import fingerprint

    names = list(_names.items())
    return fingerprint(
        operator, [name.operator for (space, _), name in names if space == name.operator.request.name]
    )


def _note_tracing() -> None:
    """Adds each operator's fingerprint to the keys of torch's caches on disk.

    Those know an operator by its name alone, and a gradient may call any of the others.
    """
    if not (config := sys.modules.get(private.INDUCTOR_CONFIG)):
        return
    # What a callback reads may have changed since the last compilation.
    compilation = private.TracingContext.try_get()
    is_new = compilation is not None and compilation not in _compilations
    if is_new:
        _compilations.add(compilation)
    keys = {}
    for (namespace, short), name in list(_names.items()):
        if is_new or not name.traced_as:
            name.traced_as = _fingerprint(name.operator)
        keys[f"torch.ops.{namespace}.{short}.default"] = name.traced_as
    marked = config.unsafe_marked_cacheable_functions
    if not keys.items() <= marked.items():
        config.unsafe_marked_cacheable_functions = dict(sorted((marked | keys).items()))  # type: ignore[attr-defined]
