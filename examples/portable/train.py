"""Trains one small model in PyTorch and in JAX. Both get RMSNorm and its gradient from one library."""

import time

import jax
import numpy as np
import torch

import opkiln

ext = opkiln.Extension("norm", ["rms_norm.cpp"], framework="portable")


@ext.vjp("rms_norm")
def rms_norm_gradients(grads, outputs, x, w, eps):
    return ext.ops.rms_norm_backward(grads[0], x, w, eps)


def loss(parameters, x, target):
    first, gain, second = parameters
    return ((ext.ops.rms_norm(x @ first, gain) @ second - target) ** 2).mean()


def train_in_torch(parameters, x, target, steps, rate):
    parameters = [torch.tensor(array, requires_grad=True) for array in parameters]
    for _ in range(steps):
        value = loss(parameters, torch.from_numpy(x), torch.from_numpy(target))
        gradients = torch.autograd.grad(value, parameters)
        parameters = [
            (p - rate * g).detach().requires_grad_() for p, g in zip(parameters, gradients, strict=True)
        ]
        yield value.item()


def train_in_jax(parameters, x, target, steps, rate):
    loss_and_gradients = jax.jit(jax.value_and_grad(loss))
    for _ in range(steps):
        value, gradients = loss_and_gradients(parameters, x, target)
        parameters = [p - rate * g for p, g in zip(parameters, gradients, strict=True)]
        yield value.item()


start = time.perf_counter()
ext.load()
print(f"rms_norm.cpp: ready in {time.perf_counter() - start:.3f} s, from {ext.status().origin}")

random = np.random.default_rng(0)
x, mixing, first, second = (
    random.standard_normal(shape, np.float32) for shape in ((256, 8), (8, 2), (8, 16), (16, 2))
)
target = x / np.linalg.norm(x, axis=1, keepdims=True) @ mixing
for name, train in (("torch", train_in_torch), ("jax", train_in_jax)):
    losses = list(train([first, np.ones(16, np.float32), second / 4], x, target, steps=200, rate=0.1))
    print(f"{name}: the loss falls from {losses[0]:.2f} to {losses[-1]:.2f}")
