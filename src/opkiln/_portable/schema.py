"""An operator's rule together with the C++ signatures of its kernels: what a call takes, and what it returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opkiln._base.errors import LoadError
from opkiln._portable import abi, notation
from opkiln._portable.kernels import Kernels, Place
from opkiln._portable.notation import Rule, RuleError
from opkiln._portable.parameters import Parameter, check_signature


class Schema:
    """A call's *arguments* are a value for each input, and then for each option.

    Its *results* are an array for each output but the scratch. In a padded call, one with a `<=` is at its
    full length, and is followed by its count.
    """

    def __init__(self, rule: Rule, registrations: Sequence[abi.Registration]) -> None:
        """Pairs the rule's arguments with the kernels' parameters. Raises RuleError if they do not agree."""
        self.name, self.first = rule.name, registrations[0]
        self.rule, self.registrations = rule, registrations
        kernels = [kernel for found in registrations for kernel in found.kernels]
        changed = {
            a.name for a, role in zip(rule.inputs, kernels[0].roles, strict=False) if role == abi.IN_OUT
        }
        arguments = [*rule.inputs, *(output for output in rule.outputs if output.name not in changed)]
        for kernel in kernels:
            check_signature(arguments, len(rule.inputs), kernel, kernels[0])
        kernels = _emulated_first(kernels, len(rule.inputs))
        for found in registrations:
            found.name_parameters([argument.name for argument in arguments])
        self.parameters = [Parameter(rule.name, *pair, kernels) for pair in enumerate(arguments)]
        self.inputs = self.parameters[: len(rule.inputs)]
        self.outputs = self.parameters[len(rule.inputs) :]
        self.arrays = [parameter for parameter in self.inputs if parameter.role != abi.SCALAR]
        self.scalars = [parameter for parameter in self.inputs if parameter.role == abi.SCALAR]
        self.changed = [parameter for parameter in self.inputs if parameter.role == abi.IN_OUT]
        self.results = [parameter for parameter in self.outputs if parameter.role != abi.SCRATCH]
        self.saved = [parameter for parameter in self.outputs if parameter.role == abi.SAVED]
        starred = [parameter for parameter in self.arrays if parameter.star is not None]
        self.has_star = bool(starred)
        self.broadcasts = len(starred) > 1 or any(parameter.is_list for parameter in starred)
        self.bounded = [parameter for parameter in self.outputs if parameter.bounded_axis is not None]
        self.certain = [p for p in self.arrays if not p.is_list and not p.is_optional]
        """The inputs that are an array in every call."""
        self.kernels = Kernels(kernels, self.parameters)
        self.options = ["out_dtype"] * bool(self.kernels.chosen_output) + ["device"] * (not self.certain)
        self.unsigned = tuple(
            p.position for p in self.scalars if any(k.dtypes[p.position] == "uint64" for k in kernels)
        )
        """The positions of the scalars that may be 2**63 or more."""
        self._check_names(rule)
        by_name, listed = {p.name: p for p in self.parameters}, [output.name for output in rule.outputs]
        # The InOut arrays that the rule does not list, then what it lists.
        returned = [*(p for p in self.changed if p.name not in listed), *map(by_name.__getitem__, listed)]
        self.public = [parameter for parameter in returned if parameter.role in (abi.IN_OUT, abi.OUT)]
        self._names = [*(parameter.name for parameter in self.inputs), *self.options]
        self._heading = f"{self.name}({', '.join(parameter.text for parameter in self.inputs)})"
        self._result_indices = [self._indices_of_results(padded) for padded in (False, True)]
        self._returned = [self._indices_of_returned(padded) for padded in (False, True)]

    def bind(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """Returns a call's arguments, with defaults filled in. Raises TypeError for a wrong call."""
        if len(arguments) > len(self.inputs):
            raise TypeError(f"{self._heading} takes {len(self.inputs)} argument(s), not {len(arguments)}")
        return self.filled(arguments, named)

    def filled(self, arguments: Sequence[Any], named: Mapping[str, Any] = {}) -> tuple[Any, ...]:
        """Does what `bind` does, and takes the options by position too."""
        if len(arguments) == len(self._names) and not named:
            return tuple(arguments)
        for name in named:
            if name not in self._names[len(arguments) :]:
                raise TypeError(f"{self._heading} got an unexpected {name!r} among its keyword arguments")
        values = list(arguments)
        for parameter in self.inputs[len(arguments) :]:
            if parameter.name not in named and not parameter.has_default:
                raise TypeError(f"{self._heading} lacks its argument {parameter.name!r}")
            values.append(named[parameter.name] if parameter.name in named else parameter.default())
        return (*values, *[named.get(name) for name in self._names[len(values) :]])

    def option(self, name: str, arguments: Sequence[Any]) -> Any:
        return arguments[len(self.inputs) + self.options.index(name)] if name in self.options else None

    def places_in(self, arguments: Sequence[Any]) -> list[Place]:
        """Returns where each input array of a call is. Lists are laid end to end, and None is left out."""
        places: list[Place] = []
        for parameter in self.arrays:
            value = arguments[parameter.position]
            if parameter.is_list:
                places += [(parameter, item) for item in range(len(parameter.items(value)))]
            elif value is not None or not parameter.is_optional:
                places.append((parameter, None))
        return places

    def arrays_in(self, arguments: Sequence[Any], among: Sequence[Parameter] | None = None) -> list[Any]:
        """Returns the input arrays of a call, in the order of `places_in`."""
        arrays: list[Any] = []
        for parameter in self.arrays if among is None else among:
            value = arguments[parameter.position]
            if parameter.is_list:
                arrays += parameter.items(value)
            elif value is not None or not parameter.is_optional:
                arrays.append(value)
        return arrays

    def with_arrays(self, arguments: Sequence[Any], arrays: Iterable[Any]) -> list[Any]:
        """Returns the arguments with other values in the places of their arrays."""
        replaced, others = list(arguments), iter(arrays)
        for parameter in self.arrays:
            value = arguments[parameter.position]
            if parameter.is_list:
                replaced[parameter.position] = [next(others) for _ in value]
            elif value is not None or not parameter.is_optional:
                replaced[parameter.position] = next(others)
        return replaced

    def with_plain_scalars(self, arguments: Sequence[Any]) -> list[Any]:
        plain = list(arguments)
        for parameter in self.scalars:
            plain[parameter.position] = parameter.plain(arguments[parameter.position])
        return plain

    def require_fit(self, kernel: abi.Kernel, arguments: Sequence[Any]) -> None:
        """Checks the scalars against the kernel's types."""
        for parameter in self.scalars:
            parameter.require_fit(kernel.dtypes[parameter.position], arguments[parameter.position])

    def result_indices(self, padded: bool) -> list[tuple[Parameter, int, bool]]:
        """Returns each output but the scratch, its index among the results, and whether its count follows."""
        return self._result_indices[padded]

    def returned(self, arguments: Sequence[Any], results: Sequence[Any], padded: bool = False) -> Any:
        """Picks what a call returns."""
        values, indices = (*arguments, *results), self._returned[padded]
        if len(indices) == 1:
            return values[indices[0]]
        return tuple([values[index] for index in indices]) if indices else None

    def _indices_of_results(self, padded: bool) -> list[tuple[Parameter, int, bool]]:
        found, index = [], 0
        for parameter in self.results:
            is_counted = padded and parameter.bounded_axis is not None
            found.append((parameter, index, is_counted))
            index += 1 + is_counted
        return found

    def _indices_of_returned(self, padded: bool) -> list[int]:
        start = len(self._names)
        spans = {p: range(start + at, start + at + 1 + more) for p, at, more in self.result_indices(padded)}
        return [index for parameter in self.public for index in spans.get(parameter, [parameter.position])]

    def _check_names(self, rule: Rule) -> None:
        inputs = {parameter.name: parameter for parameter in self.inputs}
        for output in (output for output in rule.outputs if output.name in inputs):
            same = inputs[output.name]
            if (
                same.role != abi.IN_OUT
                or output.sizes not in (None, same.sizes)
                or output.bounded_axis is not None
            ):
                raise RuleError(
                    f"{output.name!r} is an input too. Rename it, or make it an InOut<T> of one shape.",
                    output.column,
                )
        for option in (option for option in self.options if option in inputs):
            raise RuleError(f"a call chooses with {option}=, so no input may have that name. Rename it.")
        if not self.inputs and not self.results:
            raise RuleError("an operator needs an input, or an output that is no Scratch<T>. Add one.")


def read_schemas(registrations: Sequence[abi.Registration]) -> dict[str, Schema]:
    """Returns the schema of each operator, by name. Raises LoadError at the registration that is wrong."""
    by_name: dict[str, tuple[Rule, list[abi.Registration]]] = {}
    # Within a file, by line: the order of kernels decides an output's default dtype.
    for found in sorted(registrations, key=_in_order):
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


def _emulated_first(kernels: Sequence[abi.Kernel], inputs: int) -> list[abi.Kernel]:
    """Leaves out each of the CPU's kernels that an emulated one stands in for."""

    def taken(kernel: abi.Kernel) -> list[str]:
        return [
            dtype
            for dtype, role in zip(kernel.dtypes[:inputs], kernel.roles, strict=False)
            if role != abi.SCALAR
        ]

    emulated = [kernel for kernel in kernels if kernel.is_emulated]
    return [*emulated, *(kernel for kernel in kernels if taken(kernel) not in map(taken, emulated))]


def pointing_at(found: abi.Registration, error: RuleError) -> LoadError:
    rule = notation.on_one_line(found.rule)[: notation.MOST_CHARACTERS]
    return LoadError(f"{found.place}: in OPKILN_OP, {error}\n  {rule}\n  {' ' * error.column}^")


def _in_order(found: abi.Registration) -> tuple[str, str, int]:
    file, _, line = found.place.rpartition(":")
    return found.kernels[0].device, file, int(line)
