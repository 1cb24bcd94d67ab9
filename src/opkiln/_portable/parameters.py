"""One parameter of an operator, as its rule and its kernels' C++ types describe it, and the values that it takes."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from opkiln._base.errors import OpkilnError
from opkiln._portable import abi
from opkiln._portable.notation import Argument, RuleError

_ARRAYS = {"i": "In", "m": "InOut", "o": "Out", "k": "Saved", "w": "Scratch"}
_OUTPUT_ROLES = (abi.OUT, abi.SAVED, abi.SCRATCH)
# The greatest double that does not round to infinity as a float.
_FLOAT_LIMIT = math.nextafter(2.0**128 - 2.0**103, 0)
_BOUNDS: dict[str, tuple[float, float]] = {
    "float32": (-_FLOAT_LIMIT, _FLOAT_LIMIT),
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}
_ABSTRACT: dict[type, Any] = {int: numbers.Integral, float: numbers.Real}
_EXPECTED = {bool: "a bool", int: "an integer", float: "a real number", str: "a string"}


class Parameter:
    """Its attributes are plain ones, since torch.compile follows its methods."""

    def __init__(
        self, operator: str, position: int, argument: Argument, kernels: Sequence[abi.Kernel]
    ) -> None:
        self.operator, self.position, self.role = operator, position, kernels[0].roles[position]
        self.name, self.sizes, self.bounded_axis, self.rest, defaults, self.text, self.column = argument
        self.star = (self.sizes or ()).index(...) if self.rest == "*" else None
        """The first axis of its `*`, if it has one."""
        flags = kernels[0].flags[position]
        self.is_list, self.is_optional = bool(flags & abi.LIST), bool(flags & abi.OPTIONAL)
        self.is_strided = any(kernel.flags[position] & abi.STRIDED for kernel in kernels)
        self.kind = _kind_of(kernels[0].dtypes[position])
        """For a scalar, or each number of a list: bool, int, float or str."""
        lows, highs = zip(*(_bounds_of(kernel.dtypes[position]) for kernel in kernels), strict=True)
        self.bounds = (max(lows), min(*highs, 2**63 - 1 if self.kind is int else math.inf))
        """For a number: what every kernel's type can hold, and torch's too."""
        self.has_default, self._default = bool(defaults), self.plain(defaults[0]) if defaults else None
        # torch.compile would take a float that it reads here for one that may change.
        if self.kind is float and self._default is not None:
            self._default = tuple(map(repr, self._default)) if self.is_list else repr(self._default)

    def default(self) -> Any:
        if self.kind is not float or self._default is None:
            return self._default
        return tuple([float(text) for text in self._default]) if self.is_list else float(self._default)

    def refuse(self, problem: str, item: int | None = None) -> NoReturn:
        raise OpkilnError(f"{self.operator}: {self.called(item)} {problem}")

    def called(self, item: int | None = None) -> str:
        kind = "output" if self.role in _OUTPUT_ROLES else "argument"
        return f"{kind} '{self.name}'" if item is None else f"item {item} of {kind} '{self.name}'"

    def items(self, value: Any) -> Sequence[Any]:
        """Returns the items of a list's value, or raises if it is no list."""
        if not isinstance(value, (list, tuple)):
            self.refuse(f"must be a list or a tuple, not {type(value).__name__}.")
        return value

    def plain(self, value: Any) -> Any:
        """Returns a scalar's value as exactly its kind, as a tuple of those, or as None."""
        if value is None and self.is_optional:
            return None
        if self.is_list:
            return tuple([self.plain_item(each, item) for item, each in enumerate(self.items(value))])
        return self.plain_item(value, None)

    def plain_item(self, value: Any, item: int | None) -> Any:
        kind = self.kind
        if type(value) is not kind:
            plain = value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value
            if not isinstance(plain, _ABSTRACT.get(kind, kind)):
                self.refuse(f"must be {_EXPECTED[kind]}, not {type(plain).__name__}.", item)
            if kind is float and type(plain) is not float and _overflows(plain, sys.float_info.max):
                self.refuse("is too large for a double. Pass a smaller number, or infinity.", item)
            # `str` would give the name of an enum's member, and not its value.
            value = "".join(plain) if kind is str else kind(plain)
        if (
            kind is str
            and not value.isprintable()
            and any(c == "\0" or "\ud800" <= c <= "\udfff" for c in value)
        ):
            self.refuse("has a zero or a lone surrogate, which a C string cannot hold. Remove it.")
        return value

    def require_fit(self, dtype: str, value: Any) -> None:
        """Checks a scalar's value against a kernel's type. A symbol passes."""
        for item, each in enumerate(value or ()) if self.is_list else [(None, value)]:
            if type(each) in (int, float) and not _holds(dtype, each):
                ends = (f"{n:.7g}" if type(n) is float else str(n) for n in _bounds_of(dtype))
                shown = each if type(each) is float or abs(each) < 2**128 else "over 128 bits long"
                self.refuse(f"is {shown}, but its C++ type holds only {' to '.join(ends)}.", item)

    def refuse_derivative(self, item: int | None = None) -> NoReturn:
        self.refuse(
            "is a tensor that may be differentiated or mapped, but a scalar is one constant. Pass a number, "
            f"or make it an array: In<T> in C++ and {self.name}[] in the rule.",
            item,
        )


def check_signature(
    arguments: Sequence[Argument], inputs: int, kernel: abi.Kernel, first: abi.Kernel
) -> None:
    """Raises RuleError unless a kernel's parameters are those of the rule, and like those of the first kernel."""
    types = [_cxx_type(kernel, index) for index in range(len(kernel.roles))]
    if len(arguments) != len(types):
        raise RuleError(
            f"the rule has {inputs} input(s) and {len(arguments) - inputs} output(s), but the kernel takes "
            f"{len(types)} parameter(s): ({', '.join(types)}). Give it one for each, in the same order."
        )
    for index, argument in enumerate(arguments):
        problem = _disagreement(argument, index >= inputs, kernel, index)
        if not problem and _essence(kernel, index) != _essence(first, index):
            problem = f"is {_cxx_type(first, index)} in the first kernel"
        if problem:
            raise RuleError(
                f"{argument.name!r} {problem}, but parameter {index + 1} of the kernel ({', '.join(types)}) is "
                f"{types[index]}. Make them agree.",
                argument.column,
            )


def _disagreement(argument: Argument, is_output: bool, kernel: abi.Kernel, index: int) -> str | None:
    role, dtype, flags = kernel.roles[index], kernel.dtypes[index], kernel.flags[index]
    if (role in _OUTPUT_ROLES) != is_output:
        return "is an output, and so needs Out<T>" if is_output else "is an input, and outputs come last"
    if argument.bounded_axis is not None and role == abi.SCRATCH:
        return "has a <=, and so needs Out<T> or Saved<T>"
    sizes, is_numbers = argument.sizes, role == abi.SCALAR and flags & abi.LIST
    if role == abi.SCALAR and sizes is not None and not (is_numbers and len(sizes) == 1 and ... not in sizes):
        return "has a shape, and so needs In<T> or InOut<T>"
    for default in argument.defaults:
        if default is None:
            return None if flags & abi.OPTIONAL else "has the default None, and so needs Optional<...>"
        items = default if isinstance(default, tuple) else [default]
        fits = role == abi.SCALAR and isinstance(default, tuple) == bool(is_numbers)
        if not fits or not all(_holds(dtype, item) for item in items):
            return f"has the default {default!r}"
        if sizes and isinstance(sizes[0], int) and len(items) != sizes[0]:
            return f"has a default of {len(items)} item(s)"
    return None


def _essence(kernel: abi.Kernel, index: int) -> object:
    """Returns what all kernels of an operator share in a parameter. One may take views where another does not."""
    role = kernel.roles[index]
    return role, kernel.flags[index] & ~abi.STRIDED, role == abi.SCALAR and _kind_of(kernel.dtypes[index])


def _cxx_type(kernel: abi.Kernel, index: int) -> str:
    role, text, flags = kernel.roles[index], kernel.dtypes[index], kernel.flags[index]
    if role != abi.SCALAR:
        text = f"{'Strided' * bool(flags & abi.STRIDED)}{_ARRAYS[role]}<{text}>"
    text = f"List<{text}>" if flags & abi.LIST else text
    return f"Optional<{text}>" if flags & abi.OPTIONAL else text


def _kind_of(dtype: str) -> type:
    return {"bool": bool, "string": str}.get(dtype) or (int if "int" in dtype else float)


def _bounds_of(dtype: str) -> tuple[float, float]:
    return _BOUNDS.get(dtype, (-math.inf, math.inf))


def holds_all_of(dtype: str, other: str) -> bool:
    """Tells whether an integer type holds every number of another."""
    return all(_holds(dtype, end) for end in _bounds_of(other))


def _overflows(value: Any, limit: float) -> bool:
    return bool(limit < abs(value) < math.inf)


def _holds(dtype: str, value: Any) -> bool:
    kind, (low, high) = _kind_of(dtype), _bounds_of(dtype)
    if kind is float:
        return type(value) in (int, float) and not _overflows(value, high)
    return (kind is not int or (type(value) is int and low <= value <= high)) and type(value) is kind
