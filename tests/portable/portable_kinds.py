"""The extension of portable_kinds.cpp. One test runs the others again, with SANITIZE set."""

import os

import opkiln

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
flags = ["-O0", *SANITIZERS * ("SANITIZE" in os.environ)]
ext = opkiln.Extension("kinds", ["portable_kinds.cpp"], framework="portable", cflags=flags)
ops = ext.ops


@ext.vjp("affine")
def affine_gradients(grads, outputs, x, w, b, by, shift):
    grad = grads[0] * (1 if by is None else by)
    return (
        grad * (1 if w is None else w),
        *((y * grad).reshape([-1, x.shape[-1]]).sum(0) for y in (x, 1)),
    )


@ext.vjp("sum_all")
def sum_all_gradients(grads, outputs, xs):
    return ([2 * x * grads[0] for x in xs],)


@ext.vjp("cube")
def cube_gradients(grads, outputs, x, by):
    (_, grad), (square, _) = grads, outputs
    return (3 * by * square * grad,)


@ext.vjp("select")
def select_gradients(grads, outputs, x, limit, claim):
    _, where, _ = outputs
    columns = (x[0] * 0 + 1).cumsum(0) - 1
    is_from = where.reshape([-1, 1]) == (columns.astype(where.dtype) if hasattr(x, "astype") else columns)
    return (2 * x * (grads[0] @ (is_from.astype(x.dtype) if hasattr(x, "astype") else is_from.float())),)
