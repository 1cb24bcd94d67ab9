"""The operators of a loaded library, and the function that takes any framework's arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from opkiln._base.tracing import runs_while_tracing, unchanged_by_paddle
from opkiln._formats import Library
from opkiln._portable.notation import on_one_line
from opkiln._portable.schema import Schema
from opkiln._portable.shapes import ShapeRule
from opkiln._spec.request import Request

Bound = Callable[[Sequence[Any], bool], Any]
"""Calls an operator in one framework. It takes the arguments, and whether the call is padded."""


class Bindings(Protocol):
    def framework_of(self, schema: Schema, arguments: Sequence[Any]) -> str: ...
    def bind(self, operator: Operator, framework: str) -> Bound: ...


class Operator:
    request: Request
    """The declaration that loaded it last."""
    owner: object = None
    """The `ext.ops` through which its function is pickled."""
    bindings: dict[str, Bound]
    """By framework, each made when its first array comes."""
    on_torch: Bound
    on_numpy: Bound
    tensor: type | None
    ndarray: type | None
    """The types of torch's and NumPy's arrays, each once its function above is bound."""

    def __init__(self, schema: Schema, library: Library, frameworks: Bindings) -> None:
        self.schema, self.library, self._frameworks = schema, library, frameworks
        self.shapes = ShapeRule(schema)
        self.vjp: Callable[..., Any] | None = None
        self.jvp: Callable[..., Any] | None = None
        self.saves: Collection[str] | None = None
        """The inputs and outputs that the vjp needs, or None for all."""
        self.forget_bindings()
        self.function = Function(self, False)

    def callbacks(self) -> tuple[object, ...]:
        return self.vjp, self.jvp, self.saves, self.shapes.function

    @runs_while_tracing
    def bind_torch(self) -> None:
        if self.on_torch is not self.bindings.get("torch"):
            self.on_torch = self._binding("torch")
            self.tensor = sys.modules["torch"].Tensor

    def forget_bindings(self) -> None:
        self.bindings, self.tensor, self.ndarray = {}, None, None
        # A new object, which code that torch has compiled notices.
        self.on_torch = lambda arguments, padded: self.on_other(arguments, padded)

    def on_other(self, arguments: Sequence[Any], padded: bool) -> Any:
        """Calls the binding for the arrays' framework. Each binding refuses an array that is not its framework's."""
        return self._binding(self._frameworks.framework_of(self.schema, arguments))(arguments, padded)

    def _binding(self, framework: str) -> Bound:
        bindings = self.bindings
        if framework not in bindings:
            bindings.setdefault(framework, self._frameworks.bind(self, framework))
        return bindings[framework]


class Function:
    """What `ext.ops.NAME` is. It takes any framework's arrays, and is pickled as that expression."""

    def __init__(self, operator: Operator, is_padded: bool) -> None:
        schema = operator.schema
        self._operator, self._is_padded = operator, is_padded
        self._arity = -1 if schema.options else len(schema.inputs)
        self._first = schema.certain[0].position if schema.certain else -1
        self.__name__ = self.__qualname__ = schema.name
        self.__doc__ = on_one_line(schema.first.rule)
        self.padded = Function(operator, True) if schema.bounded and not is_padded else self

    @unchanged_by_paddle
    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        operator, first = self._operator, self._first
        if named or len(arguments) != self._arity:
            arguments = operator.schema.bind(arguments, named)
        kind = type(arguments[first])
        if kind is operator.tensor:
            return operator.on_torch(arguments, self._is_padded)
        if kind is operator.ndarray:
            return operator.on_numpy(arguments, self._is_padded)
        if hasattr(arguments[first], "__torch_function__") if first >= 0 else self._is_for_torch(arguments):
            # Two steps, since torch.compile runs the first and follows the second.
            operator.bind_torch()
            return operator.on_torch(arguments, self._is_padded)
        return operator.on_other(arguments, self._is_padded)

    def _is_for_torch(self, arguments: Sequence[Any]) -> bool:
        """Decides for an operator that may be given no array, and whose last argument is the device."""
        for parameter in self._operator.schema.arrays:
            value = arguments[parameter.position]
            for array in parameter.items(value)[:1] if parameter.is_list else [value]:
                if array is not None:
                    return hasattr(array, "__torch_function__")
        return type(arguments[-1]).__module__ == "torch"

    @property
    def __signature__(self) -> Any:
        from opkiln._portable.signatures import signature_of

        return signature_of(self._operator.schema, self._is_padded)

    def __repr__(self) -> str:
        return f"<portable operator {self.__doc__}{', padded' * self._is_padded}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._operator.function, "padded") if self._is_padded else (
            self._operator.owner,
            self.__name__,
        )

    def __copy__(self) -> Function:
        return self

    def __deepcopy__(self, memo: object) -> Function:
        return self
