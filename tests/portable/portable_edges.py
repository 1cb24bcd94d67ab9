"""The extension of portable_edges.cpp, which other processes import too."""

import opkiln

ext = opkiln.Extension("edges", ["portable_edges.cpp"], framework="portable", cflags=["-O0"])
ops = ext.ops


@ext.vjp("square")
def square_gradients(grads, outputs, x):
    return (2 * x * grads[0],)


@ext.vjp("inverse")
def inverse_gradients(grads, outputs, x):
    return (-ops.square(outputs[0]) * grads[0],)


@ext.vjp("digits")
def digits_gradients(grads, outputs, x, value, sign):
    return (x * 0 + (ops.digits(x * 0 + 1, value, sign) * grads[0]).sum(),)
