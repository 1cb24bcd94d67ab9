"""Quantizes each row to 8-bit floats. It shows those types, and the choice of an output's type."""

import opkiln

ext = opkiln.Extension("quantize", ["quantize.cpp", "quantize.cu"], framework="portable", cuda="optional")

if __name__ == "__main__":
    import torch

    q, scale = ext.ops.quantize(torch.tensor([[1.0, -3.5, 7.0]]), out_dtype=torch.float8_e5m2)
    print(q.dtype, (q.float() * scale).tolist())
