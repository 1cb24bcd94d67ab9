"""An operator with a CUDA kernel that is left out where CUDA is not to be had."""

import torch

import opkiln

ext = opkiln.Extension("axpy", ["axpy.cpp", "axpy.cu"], framework="torch", cuda="optional")

x = torch.arange(3.0, device="cuda" if torch.cuda.is_available() else "cpu")
print(ext.ops.axpy(2, x, x).tolist(), x.device.type)
