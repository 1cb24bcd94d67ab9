"""Checks each of examples/kernels against a reference. `make` turns a NumPy array into one of a framework and device."""

import runpy

import ml_dtypes
import numpy as np
import torch

from tests.support import REPOSITORY

FOLDER = REPOSITORY / "examples/kernels"


def extension(name):
    return runpy.run_path(str(FOLDER / name / f"{name}.py"))["ext"]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.reshape(found.tolist(), tuple(found.shape)), expected, tolerance, tolerance)


def kv_cache(ops, make):
    expected, new = normal(2, 2, 3, 9, 130), normal(2, 2, 4, 3, 130)
    cache, k, v = make(expected.copy()), *(make(x).swapaxes(1, 2) for x in new)
    expected[:, :, :, 5:9] = new.transpose(1, 0, 3, 2, 4)

    keys, values = ops.append(k, v, cache[:, 0], cache[:, 1], 5)

    close(keys, expected[:, 0])
    close(values, expected[:, 1])


def adamw(ops, make):
    shapes = [(), (0,), (70_000,), *((n, 3) for n in range(70))]
    expected = [torch.tensor(normal(*shape), requires_grad=True) for shape in shapes]
    optimizer = torch.optim.AdamW(expected, betas=(0.8, 0.9))
    params, m, v = ([make(normal(*shape) * np.float32(n)) for shape in shapes] for n in (1, 0, 0))
    for t, lr in enumerate((0.1, 0.05, 0.02), 1):
        for param in expected:
            param.grad = param.detach().sin()
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        params, m, v = ops.step(params, [make(p.grad.numpy()) for p in expected], m, v, t, lr, (0.8, 0.9))

    for found, param in zip(params, expected, strict=True):
        close(found, param.detach())


def scan_in_torch(u, delta, A, B, C, h):
    steps = []
    for t in range(u.shape[1]):
        h = (delta[:, t, :, None] * A).exp() * h + (delta * u)[:, t, :, None] * B[:, t, None]
        steps.append(h)
    return (torch.stack(steps, 1) * C[:, :, None]).sum(3), torch.stack(steps, 1)


def selective_scan(ops, make):
    inputs = [
        normal(2, 5, 70),
        abs(normal(2, 5, 71)[..., 1:]),
        -abs(normal(70, 3)),
        *normal(2, 2, 5, 3),
        normal(2, 70, 3),
    ]
    tensors, dy = [torch.tensor(x, requires_grad=True) for x in inputs], normal(1, 2, 5, 70)[0]
    y, states = scan_in_torch(*tensors)

    close(ops.scan(*map(make, inputs)), y.detach(), 1e-4)
    close(ops.scan(*map(make, inputs[:5])), scan_in_torch(*tensors[:5], 0)[0].detach(), 1e-4)
    found = ops.scan_backward(*map(make, (dy, states.detach().numpy(), *inputs)))
    for gradient, expected in zip(
        (*found[:2], found[2].sum(0), *found[3:]),
        torch.autograd.grad(y, tensors, torch.tensor(dy)),
        strict=True,
    ):
        close(gradient, expected, 1e-3)


def nms(ops, make):
    corners, scores = normal(700, 2) * 3, normal(700).round(1)
    boxes, expected = np.concatenate([corners, corners + 2], 1), []
    for index in np.argsort(-scores, kind="stable"):
        shared = (2 - abs(corners[expected] - corners[index])).clip(0).prod(1)
        expected += [index] * bool((shared / (8 - shared) <= 0.3).all())

    keep, count = ops.nms.padded(make(boxes), make(scores), 0.3, out_dtype="int32")

    assert ops.nms(make(boxes), make(scores), 0.3).tolist() == expected and 20 < len(expected) < 600
    assert (keep.tolist(), count.tolist()) == (expected + [0] * (700 - len(expected)), len(expected))
    assert ops.nms(make(boxes[:0]), make(scores[:0])).tolist() == []


def bias_act(ops, make):
    x, bias = normal(3, 70, 300), normal(300)
    for act in ("relu", "gelu", "silu"):
        close(
            ops.bias_act(make(x), make(bias), act), getattr(torch.nn.functional, act)(torch.tensor(x + bias))
        )
    close(
        ops.bias_act(make(x[0, 0].astype(np.float16))), torch.nn.functional.gelu(torch.tensor(x[0, 0])), 2e-3
    )


def pool(ops, make):
    x = normal(2, 3, 17, 20)
    for mode, reference in enumerate((torch.nn.functional.max_pool2d, torch.nn.functional.avg_pool2d)):
        close(ops.pool(make(x), (3, 2), [2, 3], mode), reference(torch.tensor(x), (3, 2), (2, 3)))
    assert tuple(ops.pool(make(x[0, 0]), (30, 2), (2, 2)).shape) == (0, 10)


def quantize(ops, make):
    x = normal(2, 3, 100)
    x[0, 0] = 0
    for name in ("float8_e4m3fn", "float8_e5m2"):
        greatest = abs(x).max(2) / np.float32(ml_dtypes.finfo(name).max)
        unit = np.where(greatest > 0, greatest, np.float32(1))

        q, scale = ops.quantize(make(x), out_dtype=name)

        close(scale, unit)
        close(
            q.float() if hasattr(q, "float") else q.astype("float32"),
            (x / unit[..., None]).astype(name).astype("f4"),
        )


CHECKS = {check.__name__: check for check in (kv_cache, adamw, selective_scan, nms, bias_act, pool, quantize)}
