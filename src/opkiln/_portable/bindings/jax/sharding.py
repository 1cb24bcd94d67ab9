"""Keeps a call's arrays sharded along their `*`, for each of JAX's three kinds of mesh axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from opkiln._portable import abi, batches
from opkiln._portable.bindings.jax.ffi import Call

_Spec = list[Any]
"""For each axis of an array, the mesh axes that it is split over, or None."""


def varying_axes(array: Any) -> frozenset[Any]:
    """Returns the shard_map axes along which an array differs. An FFI call's results would count as replicated."""
    described = jax.typeof(array)
    return frozenset(described.mat.varying if hasattr(described, "mat") else described.vma)


def varying_over(axes: frozenset[Any], array: Any) -> Any:
    missing = tuple(axes - varying_axes(array))
    if missing and not hasattr(jax.lax, "pcast"):  # before JAX 0.8.2
        return jax.lax.pvary(array, missing)
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def with_explicit_axes(call: Call, function: Callable[..., list[Any]], operands: Sequence[Any]) -> list[Any]:
    """Calls a function. Where the operands' types say how they are sharded, it gives the results' types too."""
    avals = list(map(jax.typeof, operands))
    mesh = next((aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return function(*operands)
    _, results = _specs(call, mesh, [aval.shape for aval in avals], [aval.sharding.spec for aval in avals])
    shardings = [NamedSharding(mesh, PartitionSpec(*spec)) for spec in results]
    return list(jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(*operands))


def partitioned(call: Call, run: Callable[..., list[Any]], whole: Any) -> Callable[..., Any] | None:
    """Returns `run` as a function that XLA's partitioner asks how to split, or None where nothing is split."""
    is_manual = jax.sharding.get_abstract_mesh().manual_axes
    has_plain_shapes = all(isinstance(size, int) for aval in whole.in_avals for size in aval.shape)
    if jax.device_count() == 1 or is_manual or not (call.places and whole.out_avals and has_plain_shapes):
        return None

    def shardings(mesh: Any, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, Any]:
        given = [getattr(operand.sharding, "spec", ()) for operand in operands]
        wished = getattr(getattr(results[-1], "sharding", None), "spec", ())
        specs = _specs(call, mesh, [operand.shape for operand in operands], given, wished)
        inputs, outputs = ([NamedSharding(mesh, PartitionSpec(*spec)) for spec in side] for side in specs)
        return outputs, tuple(inputs)

    function = custom_partitioning(run)
    rule, whole_axes = _rule(call, whole)
    function.def_partition(
        lambda mesh, operands, results: (mesh, run, *shardings(mesh, operands, results)),
        infer_sharding_from_operands=lambda mesh, operands, results: shardings(mesh, operands, results)[0],
        sharding_rule=rule,
        need_replication_factors=whole_axes,
    )
    return function  # type: ignore[no-any-return]


def may_call_back(call: Call, context: Any) -> bool:
    """Tells whether a program may hold `partitioned`, with which it is neither exported nor found in JAX's cache.

    An operator that cannot be split would get only its message from that.
    """
    is_cached = jax.config.jax_compilation_cache_dir and call.operator.shapes.obstacle_to_splitting()
    return not context.module_context.lowering_parameters.for_export and not is_cached


def _specs(
    call: Call, mesh: Any, shapes: Sequence[Any], given: Sequence[Any], wished: Any = ()
) -> tuple[list[_Spec], list[_Spec]]:
    """Returns how the operands and the results of a call are split, given how its operands and last result are now."""
    places, obstacle = call.places, call.operator.shapes.obstacle_to_splitting()
    given = [[*spec, *[None] * (len(shape) - len(spec))] for spec, shape in zip(given, shapes, strict=True)]
    operands: list[_Spec] = [[None] * len(shape) for shape in shapes]
    owners, batch = call.owners_of_results(), list[Any]()
    for group in [] if obstacle else batches.groups(places):
        spans = {index: batches.axes_of(places[index][0], len(shapes[index])) for index in group}
        batch, used = [None] * max(map(len, spans.values())), set[str]()
        offers = [
            (at, given[index][axis], shapes[index][axis])
            for index, axes in spans.items()
            for at, axis in enumerate(axes, len(batch) - len(axes))
        ]
        if call.operator.schema.results:
            sizes = {at: size for at, _, size in offers}
            offers += [
                (at, names, sizes[at]) for at, names in enumerate(wished[owners[-1].star :][: len(batch)])
            ]
        for at, names, size in offers:
            listed = (names,) if isinstance(names, str) else names or ()
            # A part that is padded would give the kernel numbers that nobody wrote.
            if (
                listed
                and not batch[at]
                and used.isdisjoint(listed)
                and not size % math.prod(map(mesh.shape.get, listed))
            ):
                batch[at] = names
                used.update(listed)
        for index, axes in spans.items():
            operands[index][axes.start : axes.stop] = batch[len(batch) - len(axes) :]
    for (parameter, _), spec in zip(places, given, strict=False):
        batches.say_if_gathered(
            parameter, len(spec), [axis for axis, names in enumerate(spec) if names], obstacle
        )
    changed = [
        spec for (parameter, _), spec in zip(places, operands, strict=False) if parameter.role == abi.IN_OUT
    ]
    outputs = [[] if obstacle else [*[None] * (owner.star or 0), *batch] for owner in owners[len(changed) :]]
    return operands, [*changed, *outputs]


def _rule(call: Call, whole: Any) -> tuple[str, tuple[str, ...]]:
    """Returns how shardings pass through the call, in the notation of Shardy, and the factors that stay whole."""
    can_split = not call.operator.shapes.obstacle_to_splitting()
    groups = {index: number for number, group in enumerate(batches.groups(call.places)) for index in group}
    changed = [index for index, (parameter, _) in enumerate(call.places) if parameter.role == abi.IN_OUT]
    operands = [(parameter, groups.get(index)) for index, (parameter, _) in enumerate(call.places)]
    results = [
        *(operands[index] for index in changed),
        *((p, 0) for p in call.owners_of_results()[len(changed) :]),
    ]
    whole_axes: list[str] = []

    def factors(ndim: int, parameter: Any = None, group: int | None = None) -> str:
        axes, names = batches.axes_of(parameter, ndim) if parameter and can_split else range(0), []
        for axis in range(ndim):
            names.append(f"b{group}_{axis - axes.start}" if axis in axes else f"w{len(whole_axes)}")
            whole_axes.extend(names[-1:] * (axis not in axes))
        return " ".join(names)

    sides = [
        ", ".join(
            factors(aval.ndim, *(owners[index] if index < len(owners) else ()))
            for index, aval in enumerate(avals)
        )
        for avals, owners in ((whole.in_avals, operands), (whole.out_avals, results))
    ]
    return " -> ".join(sides), tuple(whole_axes)
