"""The operators of a loaded library, and the function that takes any framework's arrays."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from opkiln._errors import LoadError, OpkilnError, did_you_mean
from opkiln._frameworks.base import Formulas, Opened
from opkiln._frameworks.portable import abi
from opkiln._frameworks.portable.notation import RuleError, on_one_line
from opkiln._frameworks.portable.schema import Schema, pointing_at, read_schemas
from opkiln._frameworks.portable.shapes import ShapeRule
from opkiln._host.linker import open_library
from opkiln._spec.request import Request
from opkiln._tracing import runs_while_tracing
from opkiln._variants import Library

# Each has a module of its name here. NumPy is last, since JAX takes its arrays among its own.
_ARRAY_TYPES = {"torch": "Tensor", "jax": "Array", "paddle": "Tensor", "numpy": "ndarray"}


class Operator:
    request: Request
    """The declaration that loaded it last."""
    owner: object = None
    """The `ext.ops` through which its function is pickled."""
    bindings: dict[str, Callable[..., Any]]
    """By framework, each made when its first array comes."""
    on_torch: Callable[..., Any]

    def __init__(self, schema: Schema, library: Library) -> None:
        self.schema, self.library = schema, library
        self.shapes = ShapeRule(schema)
        self.vjp: Callable[..., Any] | None = None
        self.forget_bindings()
        self.function = Function(self)

    @runs_while_tracing
    def bind_torch(self) -> None:
        if self.on_torch is not self.bindings.get("torch"):
            self.on_torch = self._binding("torch")

    def forget_bindings(self) -> None:
        self.bindings = {}
        # A new object, which code that torch has compiled notices.
        self.on_torch = lambda *arguments: self.on_other(arguments)

    def on_other(self, arguments: Sequence[Any]) -> Any:
        """Each binding refuses an array that is not its framework's."""
        arrays = [arguments[parameter.position] for parameter in self.schema.arrays]
        for name, type_name in _ARRAY_TYPES.items():
            kind = getattr(sys.modules.get(name), type_name, ())
            if any(isinstance(array, kind) for array in arrays):
                return self._binding(name)(*arguments)
        if "numpy" in sys.modules and hasattr(arrays[0], "__array_interface__"):
            return self._binding("numpy")(*arguments)
        static = " Paddle's static graphs cannot call it." if type(arrays[0]).__name__ == "Value" else ""
        self.schema.refuse(
            self.schema.arrays[0],
            f"must be an array of torch, JAX, Paddle or NumPy, not {type(arrays[0]).__name__}.{static}",
        )

    def gradients(self, grads: Sequence[Any], outputs: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
        """One for each input array, from `ext.vjp`."""
        if not self.vjp:
            self.refuse_gradient()
        schema, found = self.schema, self.vjp(tuple(grads), tuple(outputs), *inputs)
        if not isinstance(found, tuple | list) or len(found) != len(schema.arrays):
            given = (
                f"{len(found)} value(s)" if isinstance(found, tuple | list) else f"a {type(found).__name__}"
            )
            raise OpkilnError(
                f"{schema.name}: its @ext.vjp function returned {given}. Return a tuple with a gradient, or None, "
                f"for each of {', '.join(parameter.name for parameter in schema.arrays)}."
            )
        for parameter, gradient in zip(schema.arrays, found, strict=True):
            shape, wanted = getattr(gradient, "shape", ()), tuple(inputs[parameter.position].shape)
            if gradient is not None and tuple(shape) != wanted:
                schema.refuse(
                    parameter, f"has the shape {wanted}, but @ext.vjp gave it a gradient of {tuple(shape)}."
                )
        return found

    def refuse_gradient(self) -> NoReturn:
        if self.schema.changed:
            self.schema.refuse(
                self.schema.changed[0], "is changed in place, so there is no gradient. Detach the arguments."
            )
        raise OpkilnError(
            f"{self.schema.name} has no gradient. Give it one with @ext.vjp({self.schema.name!r}), "
            "or detach its arguments."
        )

    def _binding(self, framework: str) -> Callable[..., Any]:
        bindings = self.bindings
        if framework not in bindings:
            bindings[framework] = importlib.import_module(f"{__package__}.{framework}").bind(self)
        return bindings[framework]


def open_operators(library: Library, entry: str) -> Opened:
    operators = {}
    for name, schema in read_schemas(list(abi.registrations(open_library(library.path)[entry]))).items():
        try:
            operators[name] = Operator(schema, library)
        except RuleError as error:
            raise pointing_at(schema.first, error) from None

    def activate(request: Request, formulas: Formulas, ops: object = None) -> None:
        _give_formulas(operators, request, formulas)
        for operator in operators.values():
            # The formulas stay when an equal declaration without any loads the library again.
            if formulas or operator.owner is None or operator.request != request:
                operator.owner = ops
            operator.request = request
            try:
                operator.shapes.require_complete()
            except RuleError as error:
                raise pointing_at(operator.schema.first, error) from None
        if "torch" in sys.modules:
            from opkiln._frameworks.portable.torch_names import publish

            publish(request, operators.values())

    hint = 'Register it with OPKILN_OP("name(x[n]) -> y[n]", kernel).'
    return Opened(operators, lambda name: operators[name].function, hint, activate=activate)


def _give_formulas(operators: Mapping[str, Operator], request: Request, formulas: Formulas) -> None:
    for (kind, name), function in list(formulas.items()):
        operator = operators.get(name)
        if not operator and request.cuda == "optional":  # its only kernel may be the GPU's
            continue
        if not operator or (kind == "vjp" and operator.schema.changed):
            del formulas[kind, name]  # so that the corrected one is not held up by it
            hint = did_you_mean(name, operators) or f" It has: {', '.join(operators)}."
            raise LoadError(
                f"@ext.vjp({name!r}) is for an operator with an InOut<T>, which cannot have a gradient. Use Out<T>."
                if operator
                else f"@ext.{kind}({name!r}) names no operator of it.{hint}"
            )
        if kind == "vjp" and operator.vjp is not function:
            operator.vjp = function
            operator.forget_bindings()
        elif kind == "shape" and operator.shapes.function is not function:
            operator.shapes.function = function
            operator.forget_bindings()


class Function:
    """What `ext.ops.NAME` is. It takes any framework's arrays, and is pickled as that expression."""

    def __init__(self, operator: Operator) -> None:
        schema = operator.schema
        self._operator, self._arity, self._first = operator, len(schema.inputs), schema.arrays[0].position
        self.__name__ = self.__qualname__ = schema.name
        self.__doc__ = on_one_line(schema.first.rule)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        operator = self._operator
        if named or len(arguments) != self._arity:
            arguments = operator.schema.bind(arguments, named)
        if hasattr(arguments[self._first], "__torch_function__"):
            # Two steps, since torch.compile runs the first and follows the second.
            operator.bind_torch()
            return operator.on_torch(*arguments)
        return operator.on_other(arguments)

    def __repr__(self) -> str:
        return f"<portable operator {self.__doc__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._operator.owner, self.__name__)

    def __copy__(self) -> Function:
        return self

    def __deepcopy__(self, memo: object) -> Function:
        return self
