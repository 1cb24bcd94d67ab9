"""opkiln beside paddle.utils.cpp_extension.load, on the example operator, with the same flags."""

import statistics
import tempfile
import timeit

import opkiln
from benchmarks.common import heading, measure, show
from tests.support import REPOSITORY

SOURCES = [str(REPOSITORY / "examples/paddle/power.cpp")]
LOADS = (
    f"from paddle.utils.cpp_extension import load; ops = load('bench', {SOURCES}, extra_cxx_cflags=['-O3'])",
    f"import opkiln; ops = opkiln.load('bench', {SOURCES}, framework='paddle')",
)


def seconds(load, scratch):
    code = f"import time, paddle; start = time.perf_counter(); {load}; ops.power_and_slope"
    return measure(f"{code}; print(); print(time.perf_counter() - start)", scratch)


if __name__ == "__main__":
    heading("a Paddle operator", "paddle")
    with tempfile.TemporaryDirectory() as scratch:
        show("first build, every cache empty", "s", *(seconds(load, scratch) for load in LOADS), 3)
        runs = [[seconds(load, scratch) * 1e3 for load in LOADS] for _ in range(5)]
        show(
            "new process: import the loader and load",
            "ms",
            *map(statistics.median, zip(*runs, strict=True)),
            20,
        )
    extension = opkiln.Extension("kernel", ["kernel.c"], framework="ctypes")
    repeated = min(
        timeit.repeat(lambda: extension.specialize("d64", defines={"D": 64}), number=1000, repeat=9)
    )
    print(f"a repeated specialize() takes {repeated * 1e3:.1f} us")
