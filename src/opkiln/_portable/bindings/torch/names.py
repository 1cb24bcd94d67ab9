"""The names in torch's dispatcher. Each is defined once, and an edit puts another operator behind it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from opkiln._base.errors import LoadError
from opkiln._base.forks import registering
from opkiln._base.tracing import runs_while_tracing
from opkiln._frameworks.torch import private
from opkiln._portable import abi
from opkiln._portable.bindings import overlap
from opkiln._portable.bindings.torch import autograd, entry
from opkiln._portable.bindings.torch.fingerprint import fingerprint
from opkiln._portable.operators import Operator
from opkiln._portable.schema import Parameter, Schema
from opkiln._spec.request import Request

_PUBLIC, _PRIVATE = 0, 1
_names: dict[tuple[str, str], Name] = {}

_compilations: weakref.WeakSet[object] = weakref.WeakSet()
"""Those of torch.compile for which the fingerprints have been taken."""


class _Definition:
    """An operator of the dispatcher, with all but the kernel that computes."""

    operator: Operator

    def __init__(self, namespace: str, schema: Schema, declaration: str) -> None:
        try:
            self._library = torch.library.Library(namespace, "FRAGMENT")
            self._library.define(declaration, tags=(torch.Tag.pt2_compliant_tag,))
            self.overload = getattr(getattr(torch.ops, namespace), schema.name).default
        except (RuntimeError, ValueError, AttributeError) as error:
            raise LoadError(
                f"torch cannot define {namespace}::{schema.name}: {str(error).partition('. ')[0]}. "
                "Rename the extension or the operator."
            ) from None
        # The public function searches all loaded modules for its caller, which is slower than a warm load.
        private.register_fake(self._library, schema.name, self._fake)
        self._refusal: Any = None
        self._awaits_gradients = False
        if schema.changed:  # torch's own way to resolve these takes the first result for the changed tensor
            for key in ("Conjugate", "Negative"):
                self._library.impl(schema.name, torch.library.fallthrough_kernel, key)
        if not schema.outputs and not schema.changed:  # it only checks, and would be dropped as unused
            torch.fx.node.has_side_effect(self.overload)
        elif entry.refuse_derivatives(namespace, schema.name):
            self._refusal = torch.library.get_kernel(self.overload, "AutogradCPU")
            self._awaits_gradients = True
        else:
            self._library.impl(schema.name, self._differentiate, "Autograd", with_keyset=True)

    @runs_while_tracing
    def expect_gradients(self) -> None:
        """Registers the Python autograd kernel. Each call then passes through Python, so it is done only on need."""
        if not self._awaits_gradients:
            return
        with registering():
            if self._awaits_gradients:
                # These keys come before that of torch's kernel, so no call finds the operator without one.
                for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
                    self._library.impl(self.overload, self._differentiate, key, with_keyset=True)
                self._awaits_gradients = False

    def _differentiate(self, keys: Any, *arguments: Any) -> Any:
        return autograd.differentiate(self.operator, self.overload, self._refusal, keys, arguments)

    def _fake(self, *arguments: Any, **named: Any) -> Any:
        operator, schema = self.operator, self.operator.schema
        _note_tracing()
        arguments = entry.as_numbers(schema.bind(arguments, named))
        tensors = [arguments[parameter.position] for parameter in schema.arrays]
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
        devices = [str(tensor.device) for tensor in tensors]
        schema.require_one_device(devices)
        is_meta = devices[0] == "meta"
        kernel = (
            next(iter(schema.kernels_for(dtypes).values())) if is_meta else schema.kernel_for(dtypes, devices)
        )
        schema.require_fit(kernel, arguments)
        inputs = [tuple(value.shape) if isinstance(value, torch.Tensor) else value for value in arguments]
        outputs = tuple(
            tensors[0].new_empty(shape, dtype=getattr(torch, kernel.dtypes[parameter.position]))
            for parameter, shape in zip(schema.outputs, operator.shapes.outputs(inputs, _holds), strict=True)
        )
        return outputs[0] if len(outputs) == 1 else outputs or None


class Name(_Definition):
    def __init__(self, namespace: str, operator: Operator, slot: int) -> None:
        schema = operator.schema
        self.root, self.declaration = operator.request.root, _declaration(schema)
        super().__init__(namespace, schema, self.declaration)
        self.unsigned: _Unsigned | None = None
        self.traced_as: str | None = None
        """Its fingerprint when torch last traced an operator."""
        self._entry = schema.first.torch_entries[slot]
        self.serve(operator)
        entry.register(namespace, schema.name, self._entry)
        if schema.changed:
            self._compute = torch.library.get_kernel(self.overload, "CPU")
            for key in ("CPU", "CUDA"):
                self._library.impl(schema.name, self._change_in_place, key, with_keyset=True)

    def serve(self, operator: Operator) -> None:
        self.operator, self._callbacks = operator, (operator.vjp, operator.shapes.function)
        self._entry.binding = entry.binding_for(operator)
        if operator.vjp or operator.schema.changed:
            self.expect_gradients()
        if operator.schema.unsigned:
            self.unsigned = self.unsigned or _Unsigned(self)
            self.unsigned.operator = operator

    def forget_compiled(self) -> None:
        """Resets torch.compile if the operator changed: its code has the old shapes, dtypes and gradient built in."""
        _compilations.clear()
        if self.traced_as and self.traced_as != fingerprint(self.operator, _published()):
            self.traced_as = None
            if not torch.compiler.is_compiling():
                torch.compiler.reset()

    def serves(self, operator: Operator) -> bool:
        return self.operator is operator and self._callbacks == (operator.vjp, operator.shapes.function)

    def _change_in_place(self, keys: Any, *arguments: Any) -> Any:
        """Runs a kernel with InOut arrays, handling the strides and lazy signs that the native entry cannot see."""
        schema, passed = self.operator.schema, list(arguments)
        changed = [arguments[parameter.position] for parameter in schema.changed]
        if len(changed) > 1 or not changed[0].is_contiguous():
            schema.require_one_device([str(arguments[p.position].device) for p in schema.arrays])
            overlap.require_separate(schema, [_layout(tensor) for tensor in changed])
        for parameter in schema.arrays:
            tensor = passed[parameter.position]
            if tensor.is_neg() or tensor.is_conj():
                passed[parameter.position] = tensor.resolve_conj().resolve_neg()
        private.increment_version(changed)
        found = self._compute.call_boxed(keys, *passed)
        for parameter, tensor in zip(schema.changed, changed, strict=True):
            if passed[parameter.position] is not tensor:
                tensor.copy_(passed[parameter.position])
        return found


class _Unsigned(_Definition):
    """A name's twin that takes its integers as text, since torch's own end at 2**63 - 1."""

    def __init__(self, name: Name) -> None:
        schema = name.operator.schema
        super().__init__(
            f"{name.overload.namespace}_opkiln_uint64", schema, _declaration(schema, as_text=True)
        )
        self.expect_gradients()
        self._library.impl(
            schema.name,
            lambda *arguments: entry.call_unsigned(name.overload, arguments),
            "CompositeExplicitAutograd",
        )


def publish(request: Request, operators: Iterable[Operator]) -> None:
    """Makes the operators torch.ops.EXTENSION.NAME: all of them, or none if one cannot be."""
    replaced = []
    with registering():
        for operator in operators:
            _require_swappable(request, operator)
        for operator in operators:
            key = (request.name, operator.schema.name)
            if key not in _names:
                _names[key] = Name(request.name, operator, _PUBLIC)
            elif not _names[key].serves(operator):
                _names[key].operator.forget_bindings()
                operator.forget_bindings()
                _names[key].serve(operator)
                replaced.append(_names[key])
    for name in replaced:
        name.forget_compiled()


def name_for(operator: Operator) -> Name:
    """Returns the operator's name in the dispatcher. One that a later build has replaced gets a private name."""
    namespace, name = operator.request.name, operator.schema.name
    if (namespace, name) not in _names:
        publish(operator.request, [operator])
    if _names[namespace, name].operator is operator:
        return _names[namespace, name]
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


def _require_swappable(request: Request, operator: Operator) -> None:
    known = _names.get((request.name, operator.schema.name))
    shown = f"torch.ops.{request.name}.{operator.schema.name}"
    if not known or known.operator is operator:
        return
    if known.root != request.root:
        raise LoadError(
            f"{shown} belongs to extension {request.name!r} of {known.root}. Rename one of the two extensions."
        )
    if known.declaration != _declaration(operator.schema):
        raise LoadError(
            f"the schema of {shown} has changed, and torch cannot take the first one back.\n"
            f"  was: {known.declaration}\n  now: {_declaration(operator.schema)}\n"
            "Restart the process, or rename the operator."
        )


def _published() -> list[Operator]:
    return [name.operator for (space, _), name in list(_names.items()) if space == name.operator.request.name]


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
    for name in list(_names.values()):
        if is_new or not name.traced_as:
            name.traced_as = fingerprint(name.operator, _published())
        keys[f"torch.ops.{name.overload}"] = name.traced_as
    marked = config.unsafe_marked_cacheable_functions
    if not keys.items() <= marked.items():
        config.unsafe_marked_cacheable_functions = dict(sorted((marked | keys).items()))  # type: ignore[attr-defined]


def _declaration(schema: Schema, as_text: bool = False) -> str:
    has_defaults = not as_text and all((p.default or 0) < 2**63 for p in schema.scalars if p.kind is int)

    def declared(parameter: Parameter) -> str:
        if parameter.role == abi.SCALAR:
            default = f"={parameter.default}" if has_defaults and parameter.default is not None else ""
            integer = "str" if as_text else "SymInt"
            return (
                f"{integer if parameter.kind is int else parameter.kind.__name__} {parameter.name}{default}"
            )
        return f"Tensor{f'(a{parameter.position}!)' * (parameter.role == abi.IN_OUT)} {parameter.name}"

    outputs = ", ".join(["Tensor"] * len(schema.outputs))
    return f"{schema.name}({', '.join(map(declared, schema.inputs))}) -> ({outputs})"


def _layout(tensor: torch.Tensor) -> overlap.Layout:
    size = tensor.itemsize
    return overlap.Layout(tensor.data_ptr(), tensor.shape, [step * size for step in tensor.stride()], size)


def _holds(condition: Any) -> bool:
    """Decides a condition on sizes. One that depends on data is assumed, and checked when the code runs."""
    if isinstance(condition, bool):
        return condition
    try:
        private.check(condition)
    except RuntimeError:
        return False
    return True
