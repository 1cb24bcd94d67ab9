"""An operator's rule together with the C++ signatures of its kernels, and the checks of a call against them."""

from __future__ import annotations

import functools
import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import Any, NoReturn

from opkiln._base.errors import LoadError, OpkilnError
from opkiln._base.namedtuple import NamedTuple
from opkiln._portable import notation
from opkiln._portable.abi import IN_OUT, OUT, SCALAR, Kernel, Registration
from opkiln._portable.notation import Argument, Rule, RuleError, Size

_TYPES = {"i": "In<T>", "o": "Out<T>", "m": "InOut<T>", "s": "a scalar"}
# The greatest double that does not round to infinity as a float.
_FLOAT_LIMIT = math.nextafter(2.0**128 - 2.0**103, 0)
_EXPECTED = {bool: "a bool", int: "an integer", float: "a real number"}


class Parameter(NamedTuple):
    position: int
    name: str
    role: str
    sizes: tuple[Size | EllipsisType, ...] | None
    text: str
    column: int
    default: Any
    kind: type
    """For a scalar: bool, int or float."""
    bounds: tuple[float, float]
    """For a scalar: what every kernel's type can hold, and torch's too."""


class Schema:
    def __init__(self, rule: Rule, registrations: Sequence[Registration]) -> None:
        """Pairs the rule's arguments with the kernels' parameters. Raises RuleError if they do not agree."""
        self.name, self.first = rule.name, registrations[0]
        self.kernels = [kernel for found in registrations for kernel in found.kernels]
        roles = self.kernels[0].roles
        changed = {a.name for a, role in zip(rule.inputs, roles, strict=False) if role == IN_OUT}
        arguments = [*rule.inputs, *(output for output in rule.outputs if output.name not in changed)]
        for kernel in self.kernels:
            _check_signature(arguments, len(rule.inputs), kernel, self.kernels[0])
        self.parameters = [_parameter(*pair, self.kernels) for pair in enumerate(arguments)]
        self.inputs = self.parameters[: len(rule.inputs)]
        self.outputs = self.parameters[len(rule.inputs) :]
        self.arrays = [parameter for parameter in self.inputs if parameter.role != SCALAR]
        self.scalars = [parameter for parameter in self.inputs if parameter.role == SCALAR]
        self.changed = [parameter for parameter in self.inputs if parameter.role == IN_OUT]
        self.unsigned = tuple(
            p.position for p in self.scalars if any(k.dtypes[p.position] == "uint64" for k in self.kernels)
        )
        """The positions of the scalars that may be 2**63 or more."""
        by_name, listed = {p.name: p for p in self.parameters}, [output.name for output in rule.outputs]
        # The InOut arrays that the rule does not list, then what it lists.
        results = [*(p for p in self.changed if p.name not in listed), *map(by_name.__getitem__, listed)]
        self._check_names(rule)
        # Plain values, for the methods that torch.compile traces.
        self._heading = f"{self.name}({', '.join(parameter.text for parameter in self.inputs)})"
        self._defaults = [(parameter.name, parameter.default) for parameter in self.inputs]
        self._returned = [parameter.position for parameter in results]
        self._by_dtypes: dict[tuple[str, ...], dict[str, Kernel]] = {}
        for kernel in self.kernels:
            self._add(kernel)

    def refuse(self, parameter: Parameter, problem: str) -> NoReturn:
        kind = "output" if parameter.role == OUT else "argument"
        raise OpkilnError(f"{self.name}: {kind} '{parameter.name}' {problem}")

    def bind(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """Returns one value for each input, with defaults filled in. Raises TypeError for a wrong call."""
        rest = self._defaults[len(arguments) :]
        for name in named:
            if name not in dict(rest):
                raise TypeError(f"{self._heading} got an unexpected {name!r}")
        for name, default in rest:
            if name not in named and default is None:
                raise TypeError(f"{self._heading} lacks its argument {name!r}")
        if len(arguments) > len(self._defaults):
            raise TypeError(f"{self._heading} takes {len(self._defaults)} argument(s), not {len(arguments)}")
        return (*arguments, *[named.get(name, default) for name, default in rest])

    def scalar(self, parameter: Parameter, value: object) -> Any:
        """Returns `value` as exactly a bool, an int or a float."""
        kind = parameter.kind
        if type(value) is not kind:
            plain: Any = (
                value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value
            )
            wanted = {bool: bool, int: numbers.Integral, float: numbers.Real}[kind]
            if not isinstance(plain, wanted):
                self.refuse(parameter, f"must be {_EXPECTED[kind]}, not {type(plain).__name__}.")
            if kind is float and type(plain) is not float and _overflows(plain, sys.float_info.max):
                self.refuse(parameter, "is too large for a double. Pass a smaller number, or infinity.")
            value = kind(plain)
        return value

    def require_fit(self, kernel: Kernel, inputs: Sequence[Any]) -> None:
        """Checks the scalars among the inputs against the kernel's types. A symbol passes."""
        for parameter in self.scalars:
            value, dtype = inputs[parameter.position], kernel.dtypes[parameter.position]
            is_number = type(value) in (int, float)
            if is_number and not _holds(dtype, value):
                ends = (f"{n:.7g}" if type(n) is float else str(n) for n in _bounds_of(dtype))
                shown = value if type(value) is float or abs(value) < 2**128 else "over 128 bits long"
                self.refuse(parameter, f"is {shown}, but its C++ type holds only {' to '.join(ends)}.")

    def refuse_derivative(self, parameter: Parameter) -> NoReturn:
        self.refuse(
            parameter,
            "is a tensor that may be differentiated, but a scalar has no derivative. Pass a number, "
            f"or make it an array: In<T> in C++ and {parameter.name}[] in the rule.",
        )

    def kernels_for(self, dtypes: Sequence[str]) -> Mapping[str, Kernel]:
        """Returns, by device, the kernels whose input arrays have these dtypes. Raises if there is none."""
        if found := self._by_dtypes.get(tuple(dtypes)):
            return found
        fitting = list(self._by_dtypes)
        for index, (parameter, dtype) in enumerate(zip(self.arrays, dtypes, strict=True)):
            offered = list(dict.fromkeys(known[index] for known in fitting))
            if dtype not in offered:
                first = f", when {self.arrays[0].name!r} is {dtypes[0]}" if index else ""
                self.refuse(
                    parameter,
                    f"is {dtype}, but must be {' or '.join(offered)}{first}. "
                    "Convert it, or add a kernel to OPKILN_OP.",
                )
            fitting = [known for known in fitting if known[index] == dtype]
        raise AssertionError(dtypes)

    def kernel_for(self, dtypes: Sequence[str], devices: Sequence[str]) -> Kernel:
        """Returns the kernel for input arrays of these dtypes and devices, such as "cpu" or "cuda:0"."""
        self.require_one_device(devices)
        kernels, kind = self.kernels_for(dtypes), devices[0].partition(":")[0]
        if kind not in kernels:
            advice = ", or add one in a .cu file" if kind == "cuda" else ""
            self.refuse(
                self.arrays[0],
                f"is on {devices[0]}, but for {dtypes[0]} there is only a kernel for {' and '.join(kernels)}. "
                f"Move it{advice}.",
            )
        return kernels[kind]

    def require_one_device(self, devices: Sequence[str]) -> None:
        for parameter, device in zip(self.arrays, devices, strict=True):
            if device != devices[0]:
                self.refuse(
                    parameter, f"is on {device}, but {self.arrays[0].name!r} is on {devices[0]}. Move one."
                )

    def in_order(self, arrays: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        """Merges the arrays and the scalars into one list, in the order of the inputs."""
        given = dict(zip((*self.arrays, *self.scalars), (*arrays, *scalars), strict=True))
        return [given[parameter] for parameter in self.inputs]

    def returned(self, values: Sequence[Any]) -> Any:
        """Picks what a call returns, given a value for each parameter."""
        results = tuple([values[position] for position in self._returned])
        return results if len(results) > 1 else results[0] if results else None

    def _add(self, kernel: Kernel) -> None:
        dtypes = tuple(kernel.dtypes[parameter.position] for parameter in self.arrays)
        siblings = self._by_dtypes.setdefault(dtypes, {})
        if other := siblings.get(kernel.device):
            places = " and ".join(dict.fromkeys((other.place, kernel.place)))
            raise RuleError(
                f"two kernels take {', '.join(dtypes)} on {kernel.device}, at {places}. Keep one."
            )
        for other in siblings.values():
            if any(kernel.dtypes[p.position] != other.dtypes[p.position] for p in self.outputs):
                raise RuleError(
                    f"the kernels at {other.place} and {kernel.place} give different dtypes for the same inputs. "
                    "Make them agree."
                )
        siblings[kernel.device] = kernel

    def _check_names(self, rule: Rule) -> None:
        if not self.arrays:
            raise RuleError(
                "an operator needs an array as input, which tells it framework and device. Add one."
            )
        inputs = {parameter.name: parameter for parameter in self.inputs}
        for output in (output for output in rule.outputs if output.name in inputs):
            if inputs[output.name].role != IN_OUT or output.sizes not in (None, inputs[output.name].sizes):
                raise RuleError(
                    f"{output.name!r} is an input too. Rename it, or make it an InOut<T> of one shape.",
                    output.column,
                )
        taken = {p.name for p in self.parameters if p.role != SCALAR or p.kind is not int}
        for parameter in self.parameters:
            for name in (name for size in parameter.sizes or () for name in notation.names_in(size)):
                if name in taken:
                    raise RuleError(
                        f"{name!r} is no integer, so it cannot be a size. Rename one.", parameter.column
                    )


def read_schemas(registrations: Sequence[Registration]) -> dict[str, Schema]:
    """Returns the schema of each operator, by name. Raises LoadError at the registration that is wrong."""
    by_name: dict[str, tuple[Rule, list[Registration]]] = {}
    for found in sorted(registrations, key=lambda found: (found.kernels[0].device, found.place)):
        try:
            rule = notation.parse(notation.on_one_line(found.rule))
            first, group = by_name.setdefault(rule.name, (rule, []))
            if rule.meaning() != first.meaning():
                raise RuleError(
                    f"{group[0].place} gives {rule.name} the rule {group[0].rule!r}. Make them equal."
                )
        except RuleError as error:
            raise pointing_at(found, error) from None
        group.append(found)
    schemas = {}
    for name, (rule, group) in by_name.items():
        for count, found in enumerate(group, 1):  # one more each time, so that an error is at its own place
            try:
                schemas[name] = Schema(rule, group[:count])
            except RuleError as error:
                raise pointing_at(found, error) from None
    return schemas


def pointing_at(found: Registration, error: RuleError) -> LoadError:
    rule = notation.on_one_line(found.rule)
    return LoadError(f"{found.place}: in OPKILN_OP, {error}\n  {rule}\n  {' ' * error.column}^")


def _check_signature(arguments: Sequence[Argument], inputs: int, kernel: Kernel, first: Kernel) -> None:
    shown = f"({', '.join(map(_shown, kernel.roles, kernel.dtypes))})"
    if len(arguments) != len(kernel.roles):
        raise RuleError(
            f"the rule has {inputs} input(s) and {len(arguments) - inputs} output(s), but the kernel takes "
            f"{len(kernel.roles)} parameter(s): {shown}. Give it one for each, in the same order."
        )
    for index, (argument, role) in enumerate(zip(arguments, kernel.roles, strict=True)):
        kind, problem = _kind_of(kernel.dtypes[index]), None
        if (role == OUT) != (index >= inputs):
            problem = (
                "is an output, and so needs Out<T>" if role != OUT else "is an input, and outputs come last"
            )
        elif role == SCALAR and argument.sizes is not None:
            problem = "has a shape, and so needs In<T> or InOut<T>"
        elif argument.default is not None and (
            role != SCALAR or not _holds(kernel.dtypes[index], argument.default)
        ):
            problem = f"has the default {argument.default}"
        elif role != first.roles[index] or (role == SCALAR and kind is not _kind_of(first.dtypes[index])):
            problem = f"is {_shown(first.roles[index], first.dtypes[index])} in the first kernel"
        if problem:
            raise RuleError(
                f"{argument.name!r} {problem}, but parameter {index + 1} of the kernel {shown} is {_TYPES[role]}. "
                "Make them agree.",
                argument.column,
            )


def _parameter(index: int, argument: Argument, kernels: Sequence[Kernel]) -> Parameter:
    kind = _kind_of(kernels[0].dtypes[index])
    lows, highs = zip(*(_bounds_of(kernel.dtypes[index]) for kernel in kernels), strict=True)
    default = None if argument.default is None else kind(argument.default)
    name, sizes, _, text, column = argument
    bounds = (max(lows), min(*highs, 2**63 - 1 if kind is int else math.inf))
    return Parameter(index, name, kernels[0].roles[index], sizes, text, column, default, kind, bounds)


def _shown(role: str, dtype: str) -> str:
    return dtype if role == SCALAR else _TYPES[role].replace("<T>", f"<{dtype}>")


def _kind_of(dtype: str) -> type:
    return bool if dtype == "bool" else int if "int" in dtype else float


@functools.cache
def _bounds_of(dtype: str) -> tuple[float, float]:
    if _kind_of(dtype) is float:
        limit = _FLOAT_LIMIT if dtype == "float32" else math.inf
        return -limit, limit
    bits = int(dtype.partition("int")[2] or 64)
    return (0, 2**bits - 1) if dtype.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _overflows(value: Any, limit: float) -> bool:
    return bool(limit < abs(value) < math.inf)


def _holds(dtype: str, value: float) -> bool:
    low, high = _bounds_of(dtype)
    if _kind_of(dtype) is float:
        return not isinstance(value, bool) and not _overflows(value, high)
    return type(value) is _kind_of(dtype) and low <= value <= high
