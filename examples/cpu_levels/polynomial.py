"""One kernel for several CPU levels. The best that this CPU runs is built and loaded."""

import ctypes

import numpy as np

import opkiln

LEVELS = ["x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", "armv8-a", "armv8.2-a+sve"]
ext = opkiln.Extension("polynomial", ["polynomial.c"], framework="ctypes", cpu_variants=LEVELS)


@ext.on_load
def set_types(ops):
    array = np.ctypeslib.ndpointer(np.float32, flags="C")
    ops.polynomial.argtypes, ops.polynomial.restype = [array, array, ctypes.c_long], None


if __name__ == "__main__":
    x, y = np.float32([0, 1, 2]), np.empty(3, np.float32)
    ext.ops.polynomial(x, y, len(x))
    print(y.tolist())
