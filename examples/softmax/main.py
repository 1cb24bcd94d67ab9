"""A CUDA kernel. With OPKILN_EMULATE=1 it runs on the CPU, and needs neither a GPU nor a toolkit."""

import os
import time

import torch

import opkiln

ext = opkiln.Extension("softmax", ["softmax.cu"], framework="portable")

if __name__ == "__main__":
    x = torch.randn(1024, 300, device="cpu" if os.environ.get("OPKILN_EMULATE") == "1" else "cuda")
    ext.load()
    start = time.perf_counter()
    agrees = torch.allclose(ext.ops.softmax(x), x.softmax(-1))
    print(f"softmax.cu: 1024 blocks of 128 threads ran on {x.device} in {time.perf_counter() - start:.3f} s")
    print(f"it agrees with torch: {agrees}")
