"""Trains the model of train.py with its batch in four parts: on four processes in PyTorch, and four devices in JAX."""

import tempfile

import jax
import torch
from torch.distributed import destroy_process_group, init_device_mesh, init_process_group
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from train import problem, report, train_in_jax, train_in_torch

PARTS, STEPS = 4, 200


def in_torch(rank, folder):
    torch.set_num_threads(1)
    init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=PARTS)
    mesh, (parameters, *data) = init_device_mesh("cpu", (PARTS,)), jax.tree.map(torch.tensor, problem())
    parameters = [distribute_tensor(p, mesh, [Replicate()]) for p in parameters]
    data = [distribute_tensor(array, mesh, [Shard(0)]) for array in data]
    losses = [value.full_tensor() for value in train_in_torch(parameters, *data, STEPS)]
    if rank == 0:
        report("torch", losses)
    destroy_process_group()


def in_jax():
    jax.config.update("jax_num_cpu_devices", PARTS)
    mesh, (parameters, *data) = jax.sharding.Mesh(jax.devices("cpu"), ["batch"]), problem()
    data = jax.device_put(data, jax.NamedSharding(mesh, jax.P("batch")))
    report("jax", list(train_in_jax(parameters, *data, STEPS)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(in_torch, (folder,), PARTS)
    in_jax()
