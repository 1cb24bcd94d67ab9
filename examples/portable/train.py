"""Trains one small model in PyTorch and in JAX. Both get RMSNorm and its gradient from one library."""

import time

import jax
import numpy as np
import torch

import opkiln

ext = opkiln.Extension("norm", ["rms_norm.cpp"], framework="portable")


@ext.vjp("rms_norm", saves=["x", "w", "scale"])
def rms_norm_gradients(grads, outputs, x, w, eps):
    dy, scale = grads[0], outputs[1]
    dw = (dy * x * scale[..., None])[None].sum(tuple(range(x.ndim)))
    return ext.ops.rms_norm_backward(dy, x, w, scale), dw


def problem():
    """Returns the parameters to start from, the inputs and the targets."""
    random = np.random.default_rng(0)
    x, mixing, first, second = (
        random.standard_normal(shape, np.float32) for shape in ((256, 8), (8, 2), (8, 16), (16, 2))
    )
    return (
        [first, np.ones(16, np.float32), second / 4],
        x,
        x / np.linalg.norm(x, axis=1, keepdims=True) @ mixing,
    )


def loss(parameters, x, target):
    first, gain, second = parameters
    return ((ext.ops.rms_norm(x @ first, gain) @ second - target) ** 2).mean()


def train_in_torch(parameters, x, target, steps, rate=0.1):
    for _ in range(steps):
        value = loss([p.requires_grad_() for p in parameters], x, target)
        gradients = torch.autograd.grad(value, parameters)
        parameters = [(p - rate * g).detach() for p, g in zip(parameters, gradients, strict=True)]
        yield value


def train_in_jax(parameters, x, target, steps, rate=0.1):
    loss_and_gradients = jax.jit(jax.value_and_grad(loss))
    for _ in range(steps):
        value, gradients = loss_and_gradients(parameters, x, target)
        parameters = [p - rate * g for p, g in zip(parameters, gradients, strict=True)]
        yield value.block_until_ready()


def report(name, losses):
    print(f"{name}: the loss falls from {losses[0].item():.2f} to {losses[-1].item():.2f}")


if __name__ == "__main__":
    start = time.perf_counter()
    ext.load()
    print(f"rms_norm.cpp: ready in {time.perf_counter() - start:.3f} s, from {ext.status().origin}")
    report("torch", list(train_in_torch(*jax.tree.map(torch.tensor, problem()), steps=200)))
    report("jax", list(train_in_jax(*problem(), steps=200)))
