"""Pooling over the last two axes. It shows lists of integers, an enum, and a shape that is worked out from them."""

import enum

import opkiln

ext = opkiln.Extension("pool", ["pool.cpp", "pool.cu"], framework="portable", cuda="optional")


class Mode(enum.IntEnum):
    MAX = 0
    MEAN = 1


if __name__ == "__main__":
    import numpy as np

    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    print([ext.ops.pool(x, (2, 2), (2, 2), mode).tolist() for mode in Mode])
