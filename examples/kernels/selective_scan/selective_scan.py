"""The scan of a selective state space model. It shows an optional input, saved states and scratch memory."""

import opkiln

ext = opkiln.Extension(
    "selective_scan",
    ["selective_scan.cpp", "selective_scan.cu"],
    framework="portable",
    cuda="optional",
    cudaflags=["--extended-lambda"],
)


@ext.vjp("scan")
def scan_gradients(grads, outputs, *inputs):
    _, states = outputs
    return ext.ops.scan_backward(grads[0], states, *inputs)


if __name__ == "__main__":
    import torch

    u, ones = torch.ones(1, 3, 1, requires_grad=True), torch.ones(1, 3, 1)
    y = ext.ops.scan(u, ones, torch.tensor([[0.5]]).log(), ones, ones)
    y.sum().backward()
    print(y.flatten().tolist(), u.grad.flatten().tolist())
