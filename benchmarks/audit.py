"""`opkiln audit` of an extension against libtorch, beside `ldd -r | c++filt`."""

import compileall
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import opkiln
from benchmarks.common import environment, heading, measure, show

RUNS = 15
SOURCE = Path(__file__).resolve().parent.parent / "examples" / "quickstart" / "softsign.cpp"
TORCH = Path(importlib.util.find_spec("torch").origin).parent / "lib"
STALE = "namespace at::_ops { struct add_Tensor { static void call(int); }; }\nauto *p = at::_ops::add_Tensor::call;\n"


def build(scratch):
    """A sound extension, and the same with one call that this torch does not have."""
    Path(scratch, "stale.cpp").write_text(STALE)
    shutil.copy(SOURCE, scratch)
    code = f"""
        import json, opkiln
        sources = [{SOURCE.name!r}], [{SOURCE.name!r}, "stale.cpp"]
        print(json.dumps([str(opkiln.Extension("ext", each, framework="torch").build()) for each in sources]))
    """
    return measure(code, scratch, OPKILN_CACHE_SIZE="900M")


def run_audit(library, expected, variables):
    """Seconds, and megabytes at the peak."""
    start = time.perf_counter()
    argv = [sys.executable, "-m", "opkiln", "audit", library]
    process = subprocess.Popen(argv, env=variables, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == expected
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def run_ldd(library, variables):
    start = time.perf_counter()
    variables = variables | {"LD_LIBRARY_PATH": str(TORCH)}
    with subprocess.Popen(["ldd", "-r", library], env=variables, stdout=subprocess.PIPE) as ldd:
        done = subprocess.run(["c++filt"], stdin=ldd.stdout, capture_output=True, check=True)
    assert str(TORCH).encode() in done.stdout
    return time.perf_counter() - start


def forget_torch():
    """Takes torch's libraries out of the page cache, as far as no process has them mapped."""
    for path in TORCH.glob("*.so*"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main():
    compileall.compile_dir(os.path.dirname(opkiln.__file__), quiet=1)  # as pip does when it installs
    with tempfile.TemporaryDirectory() as scratch:
        variables = environment(scratch)
        cases = list(zip(("that loads", "with a stale symbol"), build(scratch), (0, 1), strict=True))
        heading("first audit of an extension", "limit")
        for case, library, status in cases:
            forget_torch()
            seconds, megabytes = run_audit(library, status, variables)
            show(f"{case}, time", "s", 2, seconds, 1)
            show(f"{case}, memory", "MB", 300, megabytes, 1)
        heading(f"later audits, median of {RUNS}", "ldd -r")
        for case, library, status in cases:
            pairs = [
                (run_ldd(library, variables), run_audit(library, status, variables)[0]) for _ in range(RUNS)
            ]
            peer, ours = map(statistics.median, zip(*pairs, strict=True))
            show(case, "ms", peer * 1000, ours * 1000, 0.333)


if __name__ == "__main__":
    main()
