"""The extension of portable_transforms.cpp, with formulas that suit every framework."""

import opkiln
from tests.portable.portable_kinds import flags

ext = opkiln.Extension("transforms", ["portable_transforms.cpp"], framework="portable", cflags=flags)
ops = ext.ops


def rows(x):
    return x.sum(tuple(range(x.ndim - 1))) if x.ndim > 1 else x


def mul_gradients(grads, outputs, a, b):
    return ops.mul(grads[0], b), ops.mul(a, grads[0])


def mul_tangents(tangents, outputs, a, b):
    return (ops.mul(tangents[0], b) + ops.mul(a, tangents[1]),)


for name in ("mul", "mul_wide", "mul_whole", "only_vjp"):
    ext.vjp(name, saves=["a", "b"])(mul_gradients)
for name in ("mul", "mul_whole", "only_jvp"):
    ext.jvp(name)(mul_tangents)
ext.vjp("exp", saves=["y"])(lambda grads, outputs, x: (ops.mul(grads[0], outputs[0]).reshape(x.shape),))
ext.jvp("exp")(lambda tangents, outputs, x: (tangents[0] * outputs[0],))


@ext.vjp("norm", saves=["x", "w", "scale"])
def norm_gradients(grads, outputs, x, w, eps):
    (dy, dscale), scale = grads, outputs[1][..., None]
    through_scale = ((dy * w * x).sum(-1) + dscale)[..., None]
    return dy * w * scale - through_scale * x * scale**3, rows(dy * x * scale)


@ext.jvp("norm")
def norm_tangents(tangents, outputs, x, w, eps):
    (dx, dw), scale = tangents, outputs[1]
    dscale = -(x * dx).sum(-1) * scale**3
    return (dx * w + x * dw) * scale[..., None] + x * w * dscale[..., None], dscale


ext.vjp("first_order_norm")(lambda grads, *others: norm_gradients((grads[0], 0), *others))
ext.jvp("first_order_norm")(lambda *arguments: norm_tangents(*arguments)[:1])


@ext.vjp("weigh", saves=["x", "w"])
def weigh_gradients(grads, outputs, x, w, bias):
    along = w.reshape([-1, *[1] * grads[0].ndim])
    return along * grads[0], (x * grads[0]).reshape([w.shape[0], -1]).sum(1), grads[0]


@ext.jvp("weigh")
def weigh_tangents(tangents, outputs, x, w, bias):
    dx, dw, dbias = tangents
    return (ops.weigh(dx, w, dbias) + ops.weigh(x, dw),)


@ext.vjp("dot_all")
def dot_all_gradients(grads, outputs, xs, w):
    return [grads[0][..., None] * w for _ in xs], grads[0][..., None] * sum(xs)


@ext.jvp("dot_all")
def dot_all_tangents(tangents, outputs, xs, w):
    return (ops.dot_all(tangents[0], w) + ops.dot_all(xs, tangents[1]),)
