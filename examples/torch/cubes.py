"""A dispatcher operator with a fake and a gradient. Importing this module builds and loads nothing."""

import torch

import opkiln

ext = opkiln.Extension("cubes", ["cube.cpp"], framework="torch")


@ext.on_load
def register(ops):
    torch.library.register_fake("cubes::cube")(lambda x: torch.empty_like(x))
    torch.library.register_autograd(
        "cubes::cube",
        lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )


def cube(x):
    return ext.ops.cube(x)


if __name__ == "__main__":
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    y = torch.compile(cube, fullgraph=True, dynamic=True, backend="aot_eager")(x)
    y.sum().backward()
    print(y.tolist(), x.grad.tolist())
