"""The scan of a selective state space model. It shows an optional input, saved states and scratch memory."""

import opkiln

ext = opkiln.Extension(
    "selective_scan",
    ["selective_scan.cpp", "selective_scan.cu"],
    framework="portable",
    cuda="optional",
    cudaflags=["--extended-lambda"],
)


@ext.vjp("scan", saves=["u", "delta", "A", "B", "C", "h0", "h"])
def scan_gradients(grads, outputs, *inputs):
    _, states = outputs
    du, ddelta, dA, *others = ext.ops.scan_backward(grads[0], states, *inputs)
    return du, ddelta, dA[None].sum(tuple(range(dA.ndim - 1))), *others


if __name__ == "__main__":
    import torch

    u, ones = torch.ones(1, 3, 1, requires_grad=True), torch.ones(1, 3, 1)
    y = ext.ops.scan(u, ones, torch.tensor([[0.5]]).log(), ones, ones)
    y.sum().backward()
    print(y.flatten().tolist(), u.grad.flatten().tolist())
