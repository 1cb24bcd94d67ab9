"""Runs an operator on the local parts of DTensors, which stay sharded along their `*`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from opkiln._portable import abi, batches
from opkiln._portable.bindings.torch.fake import ARITHMETIC, as_results, as_returned
from opkiln._portable.kernels import Place
from opkiln._portable.operators import Operator


@torch.no_grad()  # type: ignore[untyped-decorator]
def run_on_parts(
    operator: Operator, overload: Any, padded: bool, arguments: Sequence[Any], numbers: Sequence[Any]
) -> Any:
    """`numbers` are the arguments with each integer as a number, in whatever form `overload` takes it."""
    schema, obstacle = operator.schema, operator.shapes.obstacle_to_splitting()
    places, tensors = schema.places_in(arguments), schema.arrays_in(arguments)
    mesh = next(tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
    for (parameter, item), tensor in zip(places, tensors, strict=True):
        if not isinstance(tensor, DTensor) or tensor.device_mesh != mesh:
            parameter.refuse("must be a DTensor on the mesh of the others. See distribute_tensor.", item)
    shapes = dict(
        zip(
            schema.outputs,
            operator.shapes.outputs(numbers, [tuple(x.shape) for x in tensors], ARITHMETIC),
            strict=True,
        )
    )
    placements, batch = [[Replicate()] * mesh.ndim for _ in tensors], list[int | None]([None] * mesh.ndim)
    for group in [] if obstacle else batches.groups(places):
        batch = _share_batch(places, tensors, group, placements)
    for (parameter, _), tensor in zip(places, tensors, strict=True):
        if parameter.role == abi.IN_OUT and any(each.is_partial() for each in tensor.placements):
            parameter.refuse("is Partial, so it cannot be changed in place. Redistribute it first.")
        sharded = [each.dim for each in tensor.placements if hasattr(each, "dim")]
        batches.say_if_gathered(parameter, tensor.ndim, sharded, obstacle)
    moved = [
        x if list(x.placements) == kept else x.redistribute(mesh, kept)
        for x, kept in zip(tensors, placements, strict=True)
    ]
    parts = as_results(overload(*schema.with_arrays(arguments, [_local(x) for x in moved])))
    for (parameter, _), tensor, content in zip(places, tensors, moved, strict=True):
        if parameter.role == abi.IN_OUT and content is not tensor:
            _local(tensor).copy_(_local(content.redistribute(mesh, tensor.placements)))
    if obstacle:
        return as_returned([DTensor.from_local(part, mesh, [Replicate()] * mesh.ndim) for part in parts])
    results = []
    for parameter, part in zip(schema.results, parts, strict=True):
        shape, axes = torch.Size(shapes[parameter]), batches.axes_of(parameter, part.ndim)
        split = [Replicate() if back is None else Shard(axes[-back]) for back in batch]
        results.append(DTensor.from_local(part, mesh, split, shape=shape, stride=_dense_strides(shape)))
    return as_returned(results)


def _share_batch(
    places: Sequence[Place], tensors: Sequence[Any], group: Sequence[int], placements: list[list[Any]]
) -> list[int | None]:
    """Shards a group's tensors as the first of them is that has its `*` sharded, for each axis of the mesh.

    Returns which axis of the `*` that is, counted from its end.
    """
    spans = {index: batches.axes_of(places[index][0], tensors[index].ndim) for index in group}
    is_one, batch = ARITHMETIC["is_one"], []
    for along in range(len(placements[0])):
        offers = (
            axes.stop - each.dim
            for index, axes in sorted(spans.items(), key=lambda pair: places[pair[0]][0].role != abi.IN_OUT)
            if type(each := tensors[index].placements[along]) is Shard
            and each.dim in axes
            and not is_one(tensors[index].shape[each.dim])
        )
        batch.append(back := next(offers, None))
        for index, axes in spans.items():
            if back and back <= len(axes) and not is_one(tensors[index].shape[axes[-back]]):
                placements[index][along] = Shard(axes[-back])
    return batch


def _local(tensor: Any) -> Any:
    part = tensor.to_local()
    return part.wait() if hasattr(part, "wait") else part


def _dense_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * torch.sym_max(size, 1))
    return tuple(strides[: len(shape)])
