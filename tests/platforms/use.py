"""Uses the installed package of this folder with one framework: `python use.py torch`. It runs on any platform."""

import importlib
import sys

import everywhere
import numpy as np

name = sys.argv[1]
framework = importlib.import_module(name)
make = (
    framework.tensor
    if name == "torch"
    else importlib.import_module("jax.numpy").asarray
    if name == "jax"
    else np.asarray
)
ops = everywhere.norm.ops
x, w = make(np.ones((5000, 2), np.float32)), make(np.float32([2, 3]))


def error_of(function, *arguments):
    try:
        function(*arguments).tolist()
    except Exception as error:
        return str(error)
    return ""


for scale in [ops.scale, *([framework.ops.norm.scale] if name == "torch" else [])]:
    assert scale(x, w).tolist() == [[2, 3]] * 5000
    assert scale(x, w, w).tolist() == [[4, 6]] * 5000
    assert f"limit is -1 for {10000 << 32}" in error_of(scale, x, w, None, -1.0)
    assert "thrown in a thread" in error_of(scale, x, w, None, 1.0)
    assert "'w'" in error_of(scale, x, w[:1])
assert ops.positives([w, -w, w], "+", 5).tolist() == [0, 2]
if name == "torch":
    ops.scale(x, w.requires_grad_()).sum().backward()
    assert w.grad.tolist() == [5000, 5000]
if name == "jax":
    assert framework.jit(framework.grad(lambda w: ops.scale(x, w).sum()))(w).tolist() == [5000, 5000]
print(everywhere.norm.status().origin, everywhere.levels.ops.has_vectors())
