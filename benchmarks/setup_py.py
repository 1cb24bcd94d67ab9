"""torch-scatter's own setup.py with stock BuildExtension and under `opkiln run`; a prebuilt load beside a warm one."""

import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from benchmarks.common import environment, heading, measure, show
from tests import corpus

TIMED_LOAD = (
    "import time; start = time.perf_counter(); import opkiln; "
    "ext = opkiln.Extension.from_file({!r}, 'bench'); ext.load(); seconds = time.perf_counter() - start; "
    "assert ext.status().origin == {!r}; print(seconds)"
)


def build(scratch, copy, *prefix):
    root = corpus.sources("torch-scatter", copy_to=scratch / copy)
    variables = environment(scratch, FORCE_ONLY_CPU="1", PATH=corpus.path_without_nvcc())
    start = time.perf_counter()
    argv = [sys.executable, *prefix, "setup.py", "build_ext", "--inplace"]
    subprocess.run(argv, cwd=root, env=variables, check=True, capture_output=True)
    return time.perf_counter() - start


def setup_script(scratch):
    heading("torch-scatter's setup.py", "torch")
    # torch keeps nothing outside the checkout, so its second build from a fresh copy is its first again.
    stock = build(scratch, "stock")
    show("first build", "s", stock, build(scratch, "first", "-m", "opkiln", "run"), 2)
    show("second build, from a fresh copy", "s", stock, build(scratch, "second", "-m", "opkiln", "run"), 10)


def prebuilt(scratch):
    def run(*words):
        subprocess.run(
            [sys.executable, "-m", *words],
            cwd=scratch,
            env=environment(scratch),
            check=True,
            capture_output=True,
        )

    run("opkiln", "init", "bench", "--framework", "torch")
    run("pip", "wheel", "--no-deps", "--no-build-isolation", "./bench")
    run("opkiln", "build", "bench")
    with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
        wheel.extractall(scratch / "site")
    time.sleep(2)  # younger files are hashed at every load
    loads = [TIMED_LOAD.format("bench/src/bench", "cache"), TIMED_LOAD.format("site/bench", "prebuilt")]
    runs = [[measure(f"import torch; {load}", scratch) * 1e3 for load in loads] for _ in range(9)]
    heading("a torch operator from opkiln.toml", "cache")
    show("new process: import and load, prebuilt", "ms", *map(statistics.median, zip(*runs, strict=True)), 1)


if __name__ == "__main__":
    for benchmark in (prebuilt, setup_script):
        with tempfile.TemporaryDirectory() as scratch:
            benchmark(Path(scratch))
