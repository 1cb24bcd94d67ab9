"""Portable operators as calls of XLA's foreign function interface."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from opkiln._portable import abi
from opkiln._portable.operators import Operator
from opkiln._portable.schema import Parameter, Schema

_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
_registered: set[str] = set()


def _require_kernel(context: Any, array: Any, *, schema: Schema, dtypes: Sequence[str]) -> list[Any]:
    for platform in context.platforms or context.module_context.platforms:
        schema.kernel_for(dtypes, [platform] * len(dtypes))
    return [array]


# It passes an array on unchanged. The device is known only when JAX lowers a program.
_on_a_served_device = Primitive("opkiln_on_a_served_device")
_on_a_served_device.def_impl(lambda array, **parameters: array)
_on_a_served_device.def_abstract_eval(lambda array, **parameters: array)
batching.defvectorized(_on_a_served_device)
mlir.register_lowering(_on_a_served_device, _require_kernel)


def bind(operator: Operator) -> Callable[..., Any]:
    schema = operator.schema

    # A float is static by its bits, since 0.0 equals -0.0.
    def traced(static: Sequence[Any], *arrays: Any) -> Any:
        scalars = [
            abi.scalar_from(value, float) if p.kind is float else value
            for value, p in zip(static, schema.scalars, strict=True)
        ]
        axes = frozenset().union(*map(_varying_axes, arrays))
        return _differentiable(operator, scalars)(*(_varying_over(axes, array) for array in arrays))

    traced.__name__ = traced.__qualname__ = schema.name
    jitted = jax.jit(traced, static_argnums=0, inline=True)

    def call(*arguments: Any) -> Any:
        arrays = [_array(schema, p, arguments[p.position]) for p in schema.arrays]
        scalars = [_scalar(schema, p, arguments[p.position]) for p in schema.scalars]
        static = tuple([abi.scalar_bits(value) if type(value) is float else value for value in scalars])
        found = dict(zip((*schema.changed, *schema.outputs), jitted(static, *arrays), strict=True))
        return schema.returned([found.get(parameter) for parameter in schema.parameters])

    return call


def _varying_axes(array: Any) -> frozenset[Any]:
    """Returns the shard_map axes along which an array differs. An FFI call's results would count as replicated."""
    described = jax.typeof(array)
    return frozenset(described.mat.varying if hasattr(described, "mat") else described.vma)


def _varying_over(axes: frozenset[Any], array: Any) -> Any:
    missing = tuple(axes - _varying_axes(array))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def _array(schema: Schema, parameter: Parameter, value: Any) -> Any:
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        schema.refuse(parameter, f"must be a JAX array like the others, not {type(value).__name__}.")
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    return value


def _scalar(schema: Schema, parameter: Parameter, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        schema.refuse(
            parameter,
            "is traced, but a scalar must be known when JAX compiles. Mark it static (static_argnames), "
            f"or make it an array: In<T> in C++ and {parameter.name}[] in the rule.",
        )
    return schema.scalar(parameter, value)


def _differentiable(operator: Operator, scalars: Sequence[Any]) -> Callable[..., Any]:
    schema = operator.schema

    @jax.custom_vjp  # type: ignore[untyped-decorator]
    def function(*arrays: Any) -> Any:
        shapes = operator.shapes.outputs(schema.in_order([tuple(array.shape) for array in arrays], scalars))
        results = _ffi_call(operator, arrays, scalars, shapes)
        return tuple(_varying_over(_varying_axes(arrays[0]), result) for result in results)

    def forward(*arrays: Any) -> Any:
        outputs = function(*arrays)
        return outputs, (arrays, outputs)

    def backward(saved: Any, grads: Sequence[Any]) -> Any:
        arrays, outputs = saved
        # An integer's gradient has a dtype of JAX's own, which no kernel takes.
        grads = [
            jnp.zeros_like(y) if g.dtype == jax.dtypes.float0 else g
            for g, y in zip(grads, outputs, strict=True)
        ]
        return tuple(operator.gradients(grads, outputs, schema.in_order(arrays, scalars)))

    function.defvjp(forward, backward)
    return function  # type: ignore[no-any-return]


def _ffi_call(
    operator: Operator, arrays: Sequence[Any], scalars: Sequence[Any], shapes: Sequence[Any]
) -> Any:
    schema, dtypes = operator.schema, [array.dtype.name for array in arrays]
    kernels = schema.kernels_for(dtypes)
    for kernel in kernels.values():
        schema.require_fit(kernel, schema.in_order(arrays, scalars))
    # XLA never lets go of a name, so each build has its own.
    target = ".".join([operator.request.name, schema.name, *dtypes, operator.library.digest[:16]])
    if target not in _registered:
        for device, kernel in kernels.items():
            handler = jax.ffi.pycapsule(ctypes.cast(kernel.xla_handler, ctypes.CFUNCTYPE(None)))
            jax.ffi.register_ffi_target(target, handler, platform=_PLATFORMS[device])
        _registered.add(target)
    changed = [schema.arrays.index(parameter) for parameter in schema.changed]
    results = [jax.ShapeDtypeStruct(arrays[index].shape, arrays[index].dtype) for index in changed]
    for parameter, shape in zip(schema.outputs, shapes, strict=True):
        dtype = jnp.dtype(next(iter(kernels.values())).dtypes[parameter.position])
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            schema.refuse(
                parameter, f"is {dtype}, which JAX has only with jax_enable_x64. Set that, or use 32 bits."
            )
        results.append(jax.ShapeDtypeStruct(shape, dtype))
    # The handler gets them in the order of their names, each of 8 bytes.
    attributes = {
        f"s{p.position:02}_{p.name}": np.float64(value)
        if p.kind is float
        else np.int64(abi.scalar_bits(value))
        for p, value in zip(schema.scalars, scalars, strict=True)
    }
    aliases = {argument: result for result, argument in enumerate(changed)}
    # A kernel may do what it likes with "...", so only a loop is sure to map it rightly.
    call = jax.ffi.ffi_call(
        target, results, vmap_method="sequential", has_side_effect=not results, input_output_aliases=aliases
    )
    return call(
        _on_a_served_device.bind(arrays[0], schema=schema, dtypes=tuple(dtypes)), *arrays[1:], **attributes
    )
