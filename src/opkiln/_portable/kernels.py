"""Chooses among an operator's kernels by dtypes and device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opkiln._base.errors import OpkilnError
from opkiln._portable import abi
from opkiln._portable.notation import RuleError
from opkiln._portable.parameters import Parameter

Place = tuple[Parameter, int | None]
"""Where an array is in a call: its parameter, and its index if that is a list."""


class Kernels:
    def __init__(self, kernels: Sequence[abi.Kernel], parameters: Sequence[Parameter]) -> None:
        """Raises RuleError if a call could not tell two kernels apart."""
        self.all, self._name = list(kernels), parameters[0].operator
        self._results = [p for p in parameters if p.role in (abi.OUT, abi.SAVED)]
        inputs = [p for p in parameters if p.role in (abi.IN, abi.IN_OUT)]
        groups: dict[tuple[str, ...], dict[str, list[abi.Kernel]]] = {}
        for kernel in kernels:
            groups.setdefault(_dtypes(kernel, inputs), {}).setdefault(kernel.device, []).append(kernel)
        rivals = [group for by_device in groups.values() for group in by_device.values()]
        varying = (
            p
            for p in self._results
            if p.role == abi.OUT and any(len({k.dtypes[p.position] for k in group}) > 1 for group in rivals)
        )
        self.chosen_output = next(varying, None)
        """The output whose dtype `out_dtype=` chooses, if kernels differ in one."""
        for dtypes, by_device in groups.items():
            self._check(dtypes, by_device)

    def fitting(
        self,
        places: Sequence[Place],
        dtypes: Sequence[str],
        out_dtype: Any = None,
        can_hold: Callable[[str], bool] = bool,
    ) -> list[abi.Kernel]:
        """Returns the kernels of any device for input arrays of these dtypes, the preferred first. Raises for none."""
        fitting = self.all
        for index, ((parameter, item), dtype) in enumerate(zip(places, dtypes, strict=True)):
            if item and dtype == dtypes[index - 1]:
                continue
            offered, fitting = fitting, [k for k in fitting if k.dtypes[parameter.position] == dtype]
            if not fitting:
                since = f", when {name_of(places[0])} is {dtypes[0]}" if index else ""
                parameter.refuse(
                    f"is {dtype}, but must be {_either(offered, parameter)}{since}. "
                    "Convert it, or add a kernel to OPKILN_OP.",
                    item,
                )
        if not (output := self.chosen_output):
            return fitting
        if out_dtype is None:
            return sorted(fitting, key=lambda kernel: not all(map(can_hold, _dtypes(kernel, self._results))))
        wanted = dtype_name(out_dtype)
        if chosen := [kernel for kernel in fitting if kernel.dtypes[output.position] == wanted]:
            return chosen
        since = f", when {name_of(places[0])} is {dtypes[0]}" if places else ""
        raise OpkilnError(
            f"{self._name}: argument 'out_dtype' is {wanted}, but must be {_either(fitting, output)}{since}."
        )

    def on(self, device: str, fitting: Sequence[abi.Kernel], places: Sequence[Place]) -> abi.Kernel:
        """Returns the first of the fitting kernels for a device such as "cpu" or "cuda:0"."""
        kind = device.partition(":")[0]
        for kernel in fitting:
            if kernel.device == kind:
                return kernel
        offered = " and ".join(dict.fromkeys(kernel.device for kernel in fitting))
        advice = ", or add one in a .cu file" if kind == "cuda" else ""
        if not places:
            raise OpkilnError(
                f"{self._name}: argument 'device' is {device}, but there is only a kernel for {offered}. "
                f"Name that{advice}."
            )
        parameter, item = places[0]
        parameter.refuse(
            f"is on {device}, but for {fitting[0].dtypes[parameter.position]} there is only a kernel for {offered}. "
            f"Move it{advice}.",
            item,
        )

    def one_device(self, places: Sequence[Place], devices: Sequence[str], named: str | None = None) -> str:
        """Returns the device of the input arrays, or else the named one. Raises if there are several, or none."""
        for (parameter, item), device in zip(places, devices, strict=True):
            if device != devices[0]:
                parameter.refuse(
                    f"is on {device}, but {name_of(places[0])} is on {devices[0]}. Move one.", item
                )
        if (
            places
            and named
            and named.replace("cpu:0", "cpu") not in (devices[0], devices[0].partition(":")[0])
        ):
            places[0][0].refuse(f"is on {devices[0]}, but 'device' is {named}. Move it.", places[0][1])
        if not places and not named and self._results:
            raise OpkilnError(
                f"{self._name}: no argument is an array, so name the device: pass device= a torch.device, "
                'one of jax.devices(), a place of Paddle, or "cpu" for NumPy.'
            )
        return devices[0] if places else named or self.all[0].device

    def alike(self, one: abi.Kernel, other: abi.Kernel) -> bool:
        """Tells whether two kernels give the same dtypes."""
        return _dtypes(one, self._results) == _dtypes(other, self._results)

    def _check(self, dtypes: Sequence[str], by_device: dict[str, list[abi.Kernel]]) -> None:
        by_choice: dict[object, dict[str, abi.Kernel]] = {"default": {d: k[0] for d, k in by_device.items()}}
        for device, kernels in by_device.items():
            for kernel in kernels:
                choice = self.chosen_output and kernel.dtypes[self.chosen_output.position]
                if device in by_choice.setdefault(choice, {}):
                    places = " and ".join(dict.fromkeys((by_choice[choice][device].place, kernel.place)))
                    taken = ", ".join(dtypes) or "no array"
                    raise RuleError(f"two kernels take {taken} on {device}, at {places}. Keep one.")
                by_choice[choice][device] = kernel
        for first, *others in (siblings.values() for siblings in by_choice.values()):
            for other in others:
                if not self.alike(first, other):
                    raise RuleError(
                        f"the kernels at {first.place} and {other.place} give different dtypes for the same inputs. "
                        "Make them agree, in their order too."
                    )


def dtype_name(dtype: Any) -> str:
    """Returns the name of any framework's dtype or scalar type."""
    if isinstance(dtype, type):
        return {"float": "float64", "int": "int64", "complex": "complex128"}.get(
            dtype.__name__, dtype.__name__
        )
    return str(dtype).rpartition(".")[2]


def _dtypes(kernel: abi.Kernel, parameters: Sequence[Parameter]) -> tuple[str, ...]:
    return tuple([kernel.dtypes[parameter.position] for parameter in parameters])


def _either(kernels: Sequence[abi.Kernel], parameter: Parameter) -> str:
    return " or ".join(dict.fromkeys(kernel.dtypes[parameter.position] for kernel in kernels))


def name_of(place: Place) -> str:
    parameter, item = place
    return repr(parameter.name) if item is None else f"item {item} of {parameter.name!r}"
