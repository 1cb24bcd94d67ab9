"""Appends tokens to a cache of keys and values. It shows arrays that are changed in place, and views."""

import opkiln

ext = opkiln.Extension("kv_cache", ["kv_cache.cpp", "kv_cache.cu"], framework="portable", cuda="optional")

if __name__ == "__main__":
    import torch

    cache = torch.zeros(1, 2, 4, 3, 8)  # batch, keys or values, heads, tokens, width
    k, v = torch.ones(1, 4, 1, 8), torch.full((1, 4, 1, 8), 2.0)
    ext.ops.append(k, v, cache[:, 0], cache[:, 1], at=1)
    print(cache[0, :, 0, :, 0].tolist())
