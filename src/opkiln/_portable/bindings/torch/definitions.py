"""One operator of torch's dispatcher. A portable operator has several where torch cannot say all in one."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch

from opkiln._base.errors import LoadError, OpkilnError
from opkiln._base.forks import registering
from opkiln._frameworks.torch import private
from opkiln._portable import abi
from opkiln._portable.bindings import overlap
from opkiln._portable.bindings.torch import autograd, entry, transforms
from opkiln._portable.bindings.torch.fake import as_returned, fake_results
from opkiln._portable.derivatives import refuse_gradient
from opkiln._portable.operators import Operator
from opkiln._portable.parameters import Parameter
from opkiln._portable.schema import Schema

AS_TEXT = "uint64"
"""Integers as text, since torch's own end at 2**63 - 1."""
AS_TENSORS = "tensors"
"""Floats in tensors, since compiled code has any other float built in."""
AS_SYMBOLS = "symbols"
"""Floats that may be symbols. It puts them in tensors, but gives the gradient the symbols, which it may compare."""
UNRECORDED = "unrecorded"
"""Scalars as they are. Autograd does not see it, so it is for a caller that has looked for derivatives itself."""

_AUTOCAST_KEYS = {"cpu": torch.DispatchKey.AutocastCPU, "cuda": torch.DispatchKey.AutocastCUDA}
_OPTIONS = {"out_dtype": "ScalarType? out_dtype", "device": "Device? device"}


class Listener(Protocol):
    def note_tracing(self) -> None: ...
    def expect_dtensors(self) -> None: ...


class Definition:
    """A schema in the dispatcher, which can be taken back."""

    def __init__(self, namespace: str, name: str, declaration: str, tags: Sequence[Any] = ()) -> None:
        self.namespace, self.name = namespace, name
        self._native_libraries: list[Any] = []
        try:
            self._library = torch.library.Library(namespace, "FRAGMENT")
            self._library.define(declaration, tags=(torch.Tag.pt2_compliant_tag, *tags))
            self.overload = getattr(getattr(torch.ops, namespace), name).default
        except (RuntimeError, ValueError, AttributeError) as error:
            raise LoadError(
                f"torch cannot define {namespace}::{name}: {str(error).partition('. ')[0]}. "
                "Rename the extension or the operator."
            ) from None

    def compose(self, kernel: Callable[..., Any]) -> None:
        """Makes it a function of other operators, through which torch traces and differentiates."""
        self._library.impl(self.name, kernel, "CompositeImplicitAutograd")

    def cast_under_autocast(self, current: Callable[[], Operator]) -> None:
        def cast(device: str, *given: Any) -> Any:
            return transforms.autocast(current(), self.overload, device, _AUTOCAST_KEYS[device], given)

        for device, key in _AUTOCAST_KEYS.items():
            # torch.library.register_autocast expects a kernel that it replaces to be in both places.
            self._library.impl(
                self.name, self.overload.py_impl(key)(functools.partial(cast, device)), key.name
            )

    def remove(self) -> None:
        def refuse(*arguments: Any, **named: Any) -> NoReturn:
            raise OpkilnError(
                f"an edit has removed this torch.ops.{self.namespace}.{self.name}, or changed its arguments. "
                "Look it up again, or trace again."
            )

        # These point into the dispatcher's entry, which is about to be freed.
        private.disconnect(self.overload, refuse)
        for library in self._native_libraries:
            entry.remove(library)
        private.destroy_library(self._library)


class Computing(Definition):
    """A definition that torch does not look into: it has its own fake kernel and its own rules for transforms."""

    def __init__(
        self, namespace: str, operator: Operator, padded: bool, scalars: str, listener: Listener
    ) -> None:
        schema = operator.schema
        self.operator, self._padded, self._scalars, self._listener = operator, padded, scalars, listener
        trims = bool(schema.bounded) and not padded
        tags = [torch.Tag.dynamic_output_shape] * trims
        tags += [torch.Tag.cudagraph_unsafe] * (trims or scalars == AS_TENSORS)
        super().__init__(namespace, schema.name, declaration_of(schema, padded, scalars), tags)
        self._refusal: Any = None
        self._awaits_gradients = False
        # The public function searches all loaded modules for its caller, which is slower than a warm load.
        private.register_fake(self._library, schema.name, self._fake)
        self.cast_under_autocast(lambda: self.operator)
        # torch's own way to resolve these takes the first result for the changed tensor.
        for name in ("Conjugate", "Negative") if schema.changed else ():
            self._library.impl(schema.name, self._resolve_signs, name)
        if scalars == UNRECORDED:
            self._library.impl(schema.name, torch.library.fallthrough_kernel, "Autograd")
        else:
            self._register_transforms()
        # A program may bring its own rule for vmap or autocast.
        private.allow_overriding(self._library)

    def _register_transforms(self) -> None:
        schema = self.operator.schema
        self._library.impl(schema.name, self._map, "FuncTorchBatched")
        if schema.changed:
            self._library.impl(schema.name, self._count_change, "ADInplaceOrView", with_keyset=True)
        if not schema.results and not schema.changed:  # it only checks, and would be dropped as unused
            torch.fx.node.has_side_effect(self.overload)
        elif library := entry.refuse_derivatives(self.namespace, schema.name):
            self._native_libraries.append(library)
            self._refusal = torch.library.get_kernel(self.overload, "AutogradCPU")
            self._awaits_gradients = True
        else:
            self._library.impl(schema.name, self._differentiate, "Autograd", with_keyset=True)

    def pass_on_old_batches(self, recorded: Any) -> None:
        """The batches of `is_grads_batched` hide that they require a gradient."""
        self._library.impl(self.name, recorded, "Batched")

    def expect_dtensors(self) -> None:
        from torch.distributed.tensor import DTensor

        from opkiln._portable.bindings.torch import dtensor

        def run(kind: type, overload: Any, types: Any, given: Sequence[Any], named: dict[str, Any]) -> Any:
            arguments, numbers = self.operator.schema.filled(given, named), self._arguments(given, named)
            return dtensor.run_on_parts(self.operator, overload, self._padded, arguments, numbers)

        torch.library.register_torch_dispatch(self.overload, DTensor, run, lib=self._library)

    def compute_in_python(self, kernel: Callable[..., Any]) -> None:
        self._library.impl(self.name, kernel, "CompositeExplicitAutograd")

    def compute_natively(self, slot: abi.TorchEntry) -> None:
        self._native_libraries.append(entry.register(self.namespace, self.name, slot))
        schema = self.operator.schema
        if schema.changed and schema.first.layout.version == 1:  # its entry sees no strides
            compute = torch.library.get_kernel(self.overload, "CPU")

            def check_and_compute(keys: Any, *arguments: Any) -> Any:
                _require_separate(schema, arguments)
                return compute.call_boxed(keys, *arguments)

            for key in ("CPU", "CUDA"):
                self._library.impl(self.name, check_and_compute, key, with_keyset=True)

    def expect_gradients(self) -> None:
        """Registers the Python autograd kernel. Each call then passes through Python, so it is done only on need."""
        with registering():
            if self._awaits_gradients:
                # These keys come before that of torch's kernel, so no call finds the operator without one.
                for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
                    self._library.impl(self.overload, self._differentiate, key, with_keyset=True)
                self._awaits_gradients = False

    def _differentiate(self, keys: Any, *given: Any) -> Any:
        """Calls the operator, and records the call. Every transform passes here once for each of its levels."""
        operator, schema, is_wanted = self.operator, self.operator.schema, autograd.is_wanted(given)
        self._listener.expect_dtensors()
        if schema.changed:
            if is_wanted:
                refuse_gradient(schema)
            # These may be a transform's wrappers, which count their versions apart from what they wrap.
            private.increment_version(schema.arrays_in(schema.filled(given), schema.changed))
        if self._refusal and not is_wanted and not private.is_in_forward_mode():
            try:
                return self._refusal.call_boxed(keys, *given)
            except NotImplementedError:  # it has found a tangent, at a level that Python does not know of
                if not operator.jvp:
                    raise
        arguments = self._arguments(given)
        if schema.changed:
            autograd.record(operator, self._padded, arguments, ())  # it refuses a tangent before any change
        # Not in the Function's `forward`, where gradients are off: outer transforms would see a constant.
        with autograd.at_outer_levels(operator, arguments):
            found = self.overload.redispatch(keys & private.after_autograd_keys, *given)
        return found if schema.changed else autograd.record(operator, self._padded, arguments, found)

    def _count_change(self, keys: Any, *given: Any) -> Any:
        """Tells autograd of a change in inference mode, which skips `_differentiate`."""
        schema = self.operator.schema
        private.increment_version(schema.arrays_in(schema.filled(given), schema.changed))
        with private.below_views():
            return self.overload.redispatch(keys & private.after_view_keys, *given)

    def _resolve_signs(self, *given: Any) -> Any:
        """Calls the operator on copies of the tensors that are lazily negated or conjugated."""
        schema, arguments = self.operator.schema, self.operator.schema.filled(given)
        tensors = schema.arrays_in(arguments)
        # One that stands in for another has no address.
        if all(type(tensor) is torch.Tensor for tensor in tensors):
            _require_separate(schema, arguments)
        passed = [tensor.resolve_conj().resolve_neg() for tensor in tensors]
        inputs = [
            v.resolve_neg() if isinstance(v, torch.Tensor) else v
            for v in schema.with_arrays(arguments, passed)
        ]
        found = self.overload(*inputs)
        for (parameter, _), tensor, content in zip(schema.places_in(arguments), tensors, passed, strict=True):
            if parameter.role == abi.IN_OUT and content is not tensor:
                tensor.copy_(content)
        return found

    def _map(self, *given: Any) -> Any:
        return transforms.mapped(self.operator, self.overload, self._padded, given)

    def _fake(self, *given: Any, **named: Any) -> Any:
        self._listener.note_tracing()
        return as_returned(fake_results(self.operator, self._arguments(given, named), self._padded))

    def _arguments(self, given: Sequence[Any], named: dict[str, Any] | None = None) -> Sequence[Any]:
        arguments = self.operator.schema.filled(given, named or {})
        return from_text(self.operator.schema, arguments) if self._scalars == AS_TEXT else arguments


def from_text(schema: Schema, arguments: Sequence[Any]) -> list[Any]:
    integers = {parameter.position for parameter in schema.scalars if parameter.kind is int}
    return [int(v) if at in integers and isinstance(v, str) else v for at, v in enumerate(arguments)]


def declaration_of(schema: Schema, padded: bool, scalars: str = "", shows_saved: bool = True) -> str:
    """Returns the operator's schema in torch's notation."""
    defaults = [_default(parameter) for parameter in schema.inputs]
    if scalars or None in defaults:
        defaults = [""] * len(defaults)
    inputs = [f"{_type(p, scalars)} {p.name}{text}" for p, text in zip(schema.inputs, defaults, strict=True)]
    options = [f"{_OPTIONS[name]}=None" for name in schema.options]
    shown = [more for p, _, more in schema.result_indices(padded) if shows_saved or p.role == abi.OUT]
    return f"{schema.name}({', '.join(inputs + options)}) -> ({', '.join(['Tensor'] * (len(shown) + sum(shown)))})"


def _type(parameter: Parameter, scalars: str) -> str:
    if parameter.role != abi.SCALAR:
        text = f"Tensor(a{parameter.position}!)" if parameter.role == abi.IN_OUT else "Tensor"
    else:
        others = {(int, AS_TEXT): "str", (float, AS_TENSORS): "Tensor", (float, AS_SYMBOLS): "Scalar"}
        text = "SymInt" if parameter.kind is int else parameter.kind.__name__
        text = text if parameter.is_list else others.get((parameter.kind, scalars), text)
    return text + "[]" * parameter.is_list + "?" * parameter.is_optional


def _default(parameter: Parameter) -> str | None:
    """Returns an input's default as torch writes it, or None if it cannot."""
    if not parameter.has_default:
        return ""
    default = parameter.default()
    if isinstance(default, str):
        return None if re.search("['\"]", default) else f'="{default}"'
    if isinstance(default, int) and default >= 2**63:
        return None
    return f"={list(default) if isinstance(default, tuple) else default}"


def _require_separate(schema: Schema, given: Sequence[Any]) -> None:
    arguments = schema.filled(given)
    places, tensors = schema.places_in(arguments), schema.arrays_in(arguments)
    schema.kernels.one_device(places, [str(tensor.device) for tensor in tensors])
    layouts = [
        overlap.Layout(x.data_ptr(), x.shape, [step * x.itemsize for step in x.stride()], x.itemsize)
        for x in tensors
    ]
    overlap.inputs_to_copy(places, layouts)
