"""The example's vectorised kernel at each CPU level that this machine runs, beside the baseline."""

import os
import runpy
import tempfile
import timeit

import numpy as np

from benchmarks.common import heading, show
from tests.support import REPOSITORY

if __name__ == "__main__":
    example = runpy.run_path(str(REPOSITORY / "examples/cpu_levels/polynomial.py"))
    x = np.random.default_rng(0).random(100_000, np.float32)
    y = np.empty_like(x)
    times = {}
    with tempfile.TemporaryDirectory() as os.environ["OPKILN_CACHE_DIR"]:
        for index, level in enumerate(example["LEVELS"]):
            sibling = example["ext"].specialize(str(index), cpu_variants=[level])
            if level.startswith("x86") == (os.uname().machine == "x86_64") and sibling.status():
                sibling.on_load(example["set_types"])
                kernel = sibling.ops.polynomial
                times[level] = (
                    min(timeit.repeat(lambda k=kernel: k(x, y, len(x)), number=20, repeat=50)) / 20 * 1e6
                )
    baseline, *others = times
    heading("a polynomial over 100,000 floats", baseline)
    for level in others:
        show(level, "us", times[baseline], times[level], 0.97)
