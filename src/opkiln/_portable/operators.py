"""The operators of a loaded library, and the function that takes any framework's arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

from opkiln._base.errors import OpkilnError
from opkiln._base.tracing import runs_while_tracing
from opkiln._formats import Library
from opkiln._portable.notation import on_one_line
from opkiln._portable.schema import Schema
from opkiln._portable.shapes import ShapeRule
from opkiln._spec.request import Request


class Bindings(Protocol):
    def framework_of(self, arrays: Sequence[Any]) -> str | None: ...
    def bind(self, operator: Operator, framework: str) -> Callable[..., Any]: ...


class Operator:
    request: Request
    """The declaration that loaded it last."""
    owner: object = None
    """The `ext.ops` through which its function is pickled."""
    bindings: dict[str, Callable[..., Any]]
    """By framework, each made when its first array comes."""
    on_torch: Callable[..., Any]

    def __init__(self, schema: Schema, library: Library, frameworks: Bindings) -> None:
        self.schema, self.library, self._frameworks = schema, library, frameworks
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
        """Calls the binding for the arrays' framework. Each binding refuses an array that is not its framework's."""
        arrays = [arguments[parameter.position] for parameter in self.schema.arrays]
        if framework := self._frameworks.framework_of(arrays):
            return self._binding(framework)(*arguments)
        static = " Paddle's static graphs cannot call it." if type(arrays[0]).__name__ == "Value" else ""
        self.schema.refuse(
            self.schema.arrays[0],
            f"must be an array of torch, JAX, Paddle or NumPy, not {type(arrays[0]).__name__}.{static}",
        )

    def gradients(self, grads: Sequence[Any], outputs: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
        """Returns a gradient or None for each input array, from `ext.vjp`."""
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
            bindings[framework] = self._frameworks.bind(self, framework)
        return bindings[framework]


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
