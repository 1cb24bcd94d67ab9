"""A plain C function, and a sibling that is compiled with another constant."""

import ctypes

import opkiln

cubes = opkiln.Extension("power", ["power.c"], framework="ctypes", defines={"EXPONENT": 3})
squares = cubes.specialize("squares", defines={"EXPONENT": 2})


@cubes.on_load
@squares.on_load
def set_types(ops):
    ops.power.argtypes, ops.power.restype = [ctypes.c_double], ctypes.c_double


if __name__ == "__main__":
    print([cubes.ops.power(x) for x in (1, 2)], [3 * squares.ops.power(x) for x in (1, 2)])
