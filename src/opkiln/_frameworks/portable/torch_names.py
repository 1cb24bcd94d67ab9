"""The names in torch's dispatcher. Each is defined once, and an edit puts another operator behind it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from opkiln._errors import LoadError
from opkiln._frameworks.portable import abi, torch_entry
from opkiln._frameworks.portable.fingerprint import fingerprint
from opkiln._frameworks.portable.operators import Operator
from opkiln._frameworks.portable.schema import Parameter, Schema
from opkiln._spec.request import Request
from opkiln._tracing import runs_while_tracing

_PUBLIC, _PRIVATE = 0, 1
_names: dict[tuple[str, str], Name] = {}
_lock = threading.RLock()


class Name:
    def __init__(self, namespace: str, operator: Operator, entry: int) -> None:
        schema = operator.schema
        self.root, self.declaration = operator.request.root, _declaration(schema)
        self._entry = schema.first.torch_entries[entry]
        self._differentiable = False
        self._traced_as: str | None = None
        try:
            self._library = torch.library.Library(namespace, "FRAGMENT")
            self._library.define(self.declaration, tags=(torch.Tag.pt2_compliant_tag,))
            self.overload = getattr(getattr(torch.ops, namespace), schema.name).default
        except (RuntimeError, ValueError, AttributeError) as error:
            raise LoadError(
                f"torch cannot define {namespace}::{schema.name}: {str(error).partition('. ')[0]}. "
                "Rename the extension or the operator."
            ) from None
        self.serve(operator)
        torch_entry.register(namespace, schema.name, self._entry)
        # The public function searches all loaded modules for its caller, which is slower than a warm load.
        self._library._register_fake(schema.name, self._fake)
        if not schema.outputs and not schema.changed:  # it only checks, and would be dropped as unused
            torch.fx.node.has_side_effect(self.overload)
        if schema.changed:
            self._library.impl(schema.name, self._change_in_place, "ADInplaceOrView", with_keyset=True)

    def serve(self, operator: Operator) -> None:
        self.operator, self._formulas = operator, (operator.vjp, operator.shapes.function)
        self._entry.binding = torch_entry.binding_for(operator)
        if operator.vjp:
            self.expect_gradients()
        # Compiled code has the old shapes, dtypes and gradient built in.
        if self._traced_as and self._traced_as != fingerprint(operator):
            self._traced_as = None
            if not torch.compiler.is_compiling():
                torch.compiler.reset()

    def serves(self, operator: Operator) -> bool:
        return self.operator is operator and self._formulas == (operator.vjp, operator.shapes.function)

    def _note_tracing(self) -> None:
        """torch's caches on disk know an operator by its name alone. A gradient may call any of the others."""
        if config := sys.modules.get("torch._inductor.config"):
            keys = {}
            for name in list(_names.values()):
                name._traced_as = name._traced_as or fingerprint(name.operator)
                keys[f"torch.ops.{name.overload}"] = name._traced_as
            marked = config.unsafe_marked_cacheable_functions
            if not keys.items() <= marked.items():
                config.unsafe_marked_cacheable_functions = dict(sorted((marked | keys).items()))  # type: ignore[attr-defined]

    @runs_while_tracing
    def expect_gradients(self) -> None:
        """A formula takes each call through Python, so an operator has one only if it needs one."""
        with _lock:
            if not self._differentiable and self.operator.schema.outputs and not self.operator.schema.changed:
                torch.library.register_autograd(
                    self.overload, _backward, setup_context=self._save, lib=self._library
                )
            self._differentiable = True

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.operator, schema = self.operator, self.operator.schema
        ctx.scalars = [inputs[parameter.position] for parameter in schema.scalars]
        outputs = (output,) if len(schema.outputs) == 1 else output
        ctx.save_for_backward(*(inputs[parameter.position] for parameter in schema.arrays), *outputs)

    def _fake(self, *arguments: Any, **named: Any) -> Any:
        operator, schema = self.operator, self.operator.schema
        self._note_tracing()
        arguments = schema.bind(arguments, named)
        tensors = [arguments[parameter.position] for parameter in schema.arrays]
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
        devices = [str(tensor.device) for tensor in tensors]
        schema.require_one_device(devices)
        is_meta = devices[0] == "meta"
        kernel = (
            next(iter(schema.kernels_for(dtypes).values())) if is_meta else schema.kernel_for(dtypes, devices)
        )
        inputs = [tuple(value.shape) if isinstance(value, torch.Tensor) else value for value in arguments]
        outputs = tuple(
            tensors[0].new_empty(shape, dtype=getattr(torch, kernel.dtypes[parameter.position]))
            for parameter, shape in zip(schema.outputs, operator.shapes.outputs(inputs, _holds), strict=True)
        )
        return outputs[0] if len(outputs) == 1 else outputs or None

    def _change_in_place(self, keys: Any, *arguments: Any) -> Any:
        """Tells autograd of the change, as torch's own operators do."""
        schema = self.operator.schema
        if torch.is_grad_enabled() and any(arguments[p.position].requires_grad for p in schema.arrays):
            self.operator.refuse_gradient()
        torch.autograd.graph.increment_version(
            [arguments[parameter.position] for parameter in schema.changed]
        )
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self.overload.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *arguments)


def publish(request: Request, operators: Iterable[Operator]) -> None:
    """Makes them torch.ops.EXTENSION.NAME: all of them, or none if one cannot be."""
    with _lock:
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


def name_for(operator: Operator) -> Name:
    """Whoever still holds an operator that a later build has replaced gets its own code, by a private name."""
    namespace, name = operator.request.name, operator.schema.name
    with _lock:
        if (namespace, name) not in _names:
            publish(operator.request, [operator])
        if _names[namespace, name].operator is operator:
            return _names[namespace, name]
        namespace += f"_{operator.library.digest[:16]}"
        if (namespace, name) not in _names:
            _names[namespace, name] = Name(namespace, operator, _PRIVATE)
        _names[namespace, name].serve(operator)
        return _names[namespace, name]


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


def _declaration(schema: Schema) -> str:
    def declared(parameter: Parameter) -> str:
        if parameter.role == abi.SCALAR:
            default = "" if parameter.default is None else f"={parameter.default}"
            return (
                f"{'SymInt' if parameter.kind is int else parameter.kind.__name__} {parameter.name}{default}"
            )
        return f"Tensor{f'(a{parameter.position}!)' * (parameter.role == abi.IN_OUT)} {parameter.name}"

    outputs = ", ".join(["Tensor"] * len(schema.outputs))
    return f"{schema.name}({', '.join(map(declared, schema.inputs))}) -> ({outputs})"


def _backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    schema, saved = ctx.operator.schema, ctx.saved_tensors
    arrays, outputs = saved[: len(schema.arrays)], saved[len(schema.arrays) :]
    found = ctx.operator.gradients(grads, outputs, schema.in_order(arrays, ctx.scalars))
    return tuple(schema.in_order(found, [None] * len(schema.scalars)))


def _holds(condition: Any) -> bool:
    """A symbolic size may depend on data. Then the condition is assumed, and checked when it runs."""
    if isinstance(condition, bool):
        return condition
    try:
        torch._check(condition)
    except RuntimeError:
        return False
    return True
