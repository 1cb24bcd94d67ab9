"""A Paddle operator with an attribute, two outputs and a gradient, under to_static."""

import paddle

import opkiln

ext = opkiln.Extension("powers", ["power.cpp"], framework="paddle")


def cube(x):
    y, _slope = ext.ops.power_and_slope(x, exponent=3.0)
    return y


if __name__ == "__main__":
    x = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    y = paddle.jit.to_static(cube, full_graph=True)(x)
    y.sum().backward()
    print(y.tolist(), x.grad.tolist())
