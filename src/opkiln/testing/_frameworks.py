"""Makes the calls in each framework, eager and compiled, and on a GPU where the framework has one."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkiln._portable.bindings.numpy import ARRAYS
from opkiln._portable.kernels import dtype_name
from opkiln._portable.operators import Operator
from opkiln._portable.schema import Schema
from opkiln.testing._calls import Call, is_real
from opkiln.testing._compare import Comparer, Failure

Flat = Callable[..., list[Any]]
"""A function from a call's input arrays to a list of arrays."""


class Framework:
    """NumPy, and what the others have in common."""

    name = "numpy"

    def __init__(self) -> None:
        self.module: Any = importlib.import_module(self.name)

    def devices(self) -> dict[str, Any]:
        return {"cpu": "cpu"}

    def holds(self, dtype: str) -> bool:
        return True

    def array(self, array: Any, device: Any) -> Any:
        return array.copy()

    def numpy(self, array: Any) -> Any:
        return np.asarray(array)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def gradients(self, function: Flat, arrays: Sequence[Any], grads: Sequence[Any]) -> Sequence[Any]:
        """Returns a gradient for each array, or None where the formula gives none."""
        return [None] * len(arrays)

    def tangents(
        self, function: Flat, arrays: Sequence[Any], tangents: Sequence[Any]
    ) -> Sequence[Any] | None:
        return None

    def all_numpy(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self.all_numpy(item) for item in value]
        return self.numpy(value) if hasattr(value, "shape") else value

    def reference(self, function: Callable[..., Any], call: Call) -> Any:
        """Calls the author's reference on this framework's arrays, with no float narrower than 32 bits."""
        wide = [x.astype(np.float32) if is_real(x.dtype) and x.itemsize < 4 else x for x in call.arrays]
        arguments = call.with_arrays([self.array(x, self.devices()["cpu"]) for x in wide]).arguments
        try:
            return self.all_numpy(function(*arguments[: len(call.schema.inputs)]))
        except Exception as error:
            raise Failure(call, f"the reference raised {error!r}.") from error


class _Torch(Framework):
    name = "torch"

    def devices(self) -> dict[str, Any]:
        return {
            name: self.module.device(name) for name in ["cpu", *["cuda"] * self.module.cuda.is_available()]
        }

    def array(self, array: Any, device: Any) -> Any:
        flat = self.module.empty(array.size, dtype=getattr(self.module, array.dtype.name))
        flat.view(self.module.uint8).numpy()[:] = np.frombuffer(array.tobytes(), np.uint8)
        return flat.reshape(array.shape).to(device, copy=True)

    def numpy(self, array: Any) -> Any:
        if not isinstance(array, self.module.Tensor):
            return np.asarray(array)
        ARRAYS.can_hold(dtype := dtype_name(array.dtype))
        flat = self.module.empty(array.numel(), dtype=array.dtype).copy_(array.detach().reshape(-1))
        return flat.view(self.module.uint8).numpy().view(dtype).reshape(array.shape)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.module.compiler.reset()  # or it would refuse the ninth function with this code
        # This backend traces as inductor does, and spares the half minute in which that compiles code of its own.
        made: Callable[..., Any] = self.module.compile(function, fullgraph=True, backend="aot_eager")
        return made

    def gradients(self, function: Flat, arrays: Sequence[Any], grads: Sequence[Any]) -> Sequence[Any]:
        with self.module.enable_grad():
            results = function(*(array.requires_grad_() for array in arrays))
            return list(self.module.autograd.grad(results, arrays, grads, allow_unused=True))

    def tangents(
        self, function: Flat, arrays: Sequence[Any], tangents: Sequence[Any]
    ) -> Sequence[Any] | None:
        return list(self.module.func.jvp(function, tuple(arrays), tuple(tangents))[1])


class _Jax(Framework):
    name = "jax"

    def devices(self) -> dict[str, Any]:
        gpus = [device for device in self.module.devices() if device.platform == "gpu"]
        return {"cpu": self.module.devices("cpu")[0], **({"cuda": gpus[0]} if gpus else {})}

    def holds(self, dtype: str) -> bool:
        return bool(self.module.dtypes.canonicalize_dtype(dtype).name == dtype)

    def array(self, array: Any, device: Any) -> Any:
        return self.module.device_put(array.copy(), device)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        made: Callable[..., Any] = self.module.jit(function)
        return made

    def gradients(self, function: Flat, arrays: Sequence[Any], grads: Sequence[Any]) -> Sequence[Any]:
        # JAX has turned a formula's None into zeros.
        return [
            found if found.any() else None for found in self.module.vjp(function, *arrays)[1](list(grads))
        ]

    def tangents(
        self, function: Flat, arrays: Sequence[Any], tangents: Sequence[Any]
    ) -> Sequence[Any] | None:
        return list(self.module.jvp(function, tuple(arrays), tuple(tangents))[1])


class _Paddle(Framework):
    name = "paddle"

    def devices(self) -> dict[str, Any]:
        return {"cpu": self.module.CPUPlace()}

    def holds(self, dtype: str) -> bool:
        return not dtype.startswith(("float8", "bfloat", "uint16", "uint32", "uint64"))

    def array(self, array: Any, device: Any) -> Any:
        return self.module.to_tensor(array.copy(), place=device)

    def numpy(self, array: Any) -> Any:
        return array.numpy() if isinstance(array, self.module.Tensor) else np.asarray(array)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def of_list(arrays: list[Any]) -> Any:  # to_static takes no *arrays
            return function(*arrays)

        made = self.module.jit.to_static(of_list, full_graph=True)
        return lambda *arrays: made(list(arrays))

    def gradients(self, function: Flat, arrays: Sequence[Any], grads: Sequence[Any]) -> Sequence[Any]:
        for array in arrays:
            array.stop_gradient = False
        found = self.module.grad(function(*arrays), list(arrays), list(grads), allow_unused=True)
        return [each if each is not None and each.numpy().any() else None for each in found]


KINDS: dict[str, type[Framework]] = {kind.name: kind for kind in (_Torch, _Jax, _Paddle)}


def of_example(arrays: Sequence[Any]) -> Framework:
    packages = (type(array).__module__.partition(".")[0].removesuffix("lib") for array in arrays)
    return KINDS.get(next(packages, ""), Framework)()


def as_numpy(schema: Schema, arguments: Sequence[Any], framework: Framework) -> list[Any]:
    found = schema.with_arrays(
        schema.with_plain_scalars(arguments), map(framework.numpy, schema.arrays_in(arguments))
    )
    chosen = schema.option("out_dtype", arguments)
    options = {"device": "cpu", "out_dtype": chosen and dtype_name(chosen).lower()}
    return [*found[: len(schema.inputs)], *map(options.get, schema.options)]


def as_function(
    operator: Operator, call: Call, framework: Framework, device: Any, padded: bool
) -> Callable[..., Any]:
    """Returns the call as a function of its input arrays."""
    schema = operator.schema
    function, arguments = operator.function.padded if padded else operator.function, call.arguments
    options = {"device": device} if "device" in schema.options else {}
    if chosen := schema.option("out_dtype", arguments):
        options["out_dtype"] = getattr(framework.module, chosen, chosen)
    template = schema.with_arrays(arguments, range(len(call.arrays)))[: len(schema.inputs)]
    is_array = [
        parameter in schema.arrays and template[parameter.position] is not None for parameter in schema.inputs
    ]

    def call_with(*arrays: Any) -> Any:
        filled = [
            ([arrays[at] for at in value] if isinstance(value, list) else arrays[value])
            if is_taken
            else value
            for value, is_taken in zip(template, is_array)  # noqa: B905
        ]
        return function(*filled, **options)

    return call_with


def can_run(framework: Framework, operator: Operator, call: Call, kind: str) -> bool:
    kernels = [kernel for kernel in call.kernels_in(operator) if kernel.device == kind][:1]
    schema = operator.schema
    return any(
        all(framework.holds(k.dtypes[p.position]) for p in (*schema.arrays, *schema.results)) for k in kernels
    )


def check(
    framework: Framework, operator: Operator, passed: Sequence[tuple[Call, Any]], comparer: Comparer
) -> None:
    """Compares the library that is loaded with the results that its twin has given."""
    for kind, device in framework.devices().items():
        possible = [(call, results) for call, results in passed if can_run(framework, operator, call, kind)]
        example = [pair for pair in possible if pair[0].is_example] or possible[len(possible) // 2 :][:1]
        # On the CPU the kernels are those that have passed.
        for call, results in possible if kind == "cuda" else [*possible[:1], *example, *possible[-1:]]:
            where = f" in {framework.name} on {kind}"
            found = _result(
                framework, call, as_function(operator, call, framework, device, False), device, where
            )
            comparer.require_same(call, found, results, "NumPy", where)
        for call, _ in example:
            padded, where = (
                as_function(operator, call, framework, device, True),
                f" in compiled {framework.name} on {kind}",
            )
            compiled, eager = (
                _result(framework, call, f, device, where) for f in (framework.compiled(padded), padded)
            )
            comparer.require_same(call, compiled, eager, "an eager call", where)


def _result(framework: Framework, call: Call, function: Callable[..., Any], device: Any, where: str) -> Any:
    try:
        return framework.all_numpy(function(*(framework.array(array, device) for array in call.arrays)))
    except Exception as error:
        raise Failure(call, f"it raises{where}: {error}") from error
