"""Builds a PyTorch operator at first use. Run it twice to see a cold and a warm load."""

import time

import torch

import opkiln

ext = opkiln.Extension("softsign", ["softsign.cpp"], framework="torch")

start = time.perf_counter()
y = ext.ops.softsign(torch.tensor([-3.0, 0.0, 1.0]))
print(f"{y} from the {ext.status().origin} after {time.perf_counter() - start:.3f} s")
