"""opkiln beside torch.utils.cpp_extension.load, with the same compiler ($CXX) and flags.

python -m benchmarks.torch_load [CASE...]
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import environment, heading, measure, show
from tests import corpus

TEN_LINES = """
#include <torch/extension.h>

torch::Tensor shifted(torch::Tensor x, double by) {
  auto y = torch::empty_like(x);
  const float *in = x.data_ptr<float>();
  float *out = y.data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) out[i] = in[i] * in[i] + by;
  return y;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("shifted", &shifted); }
"""
MANY_FILES = 10
WARM_RUNS = 9
CALL_RUNS = 3


class Case(NamedTuple):
    package: str | None
    sources: list[str]
    flags: list[str]
    function: str
    arguments: str
    """In terms of `n`, the size."""
    is_module: bool = True
    with_clang: bool = False
    """Whether to time a rebuild with clang too."""


CASES = {
    "ten-lines": Case(None, ["ten.cpp"], ["-O3"], "ops.shifted", "torch.rand(n), 1.0"),
    "torchsort": Case(
        "torchsort",
        ["torchsort/isotonic_cpu.cpp"],
        ["-O3", "-fopenmp", "-ffast-math"],
        "ops.isotonic_l2",
        "torch.rand(1, n),",
        with_clang=True,
    ),
    "torch-scatter": Case(
        "torch-scatter",
        ["csrc/scatter.cpp", "csrc/cpu/scatter_cpu.cpp"],
        ["-O3", "-fopenmp", "-DWITH_PYTHON", "-Wno-sign-compare"],
        "torch.ops.torch_scatter.scatter_max",
        "torch.rand(n), torch.arange(n) % 7, 0, None, 7",
        is_module=False,
    ),
}


# Only their first build is timed, and once, since torch takes minutes.
PROJECTS = {
    "ten-files": CASES["ten-lines"]._replace(sources=[f"part{number}.cpp" for number in range(MANY_FILES)]),
    "all-of-torch-scatter": CASES["torch-scatter"]._replace(
        sources=[
            "csrc/version.cpp",
            *(f"csrc/{name}.cpp" for name in ("scatter", "segment_coo", "segment_csr")),
            *(f"csrc/cpu/{name}_cpu.cpp" for name in ("scatter", "segment_coo", "segment_csr")),
        ]
    ),
}


def write_sources(root, names):
    """The ten-line operator in each file, and the bindings of all in the first."""
    operator, _, binding = TEN_LINES.partition("PYBIND11_MODULE")
    others = [f"shifted{number}" for number in range(1, len(names))]
    declarations = "".join(f"torch::Tensor {name}(torch::Tensor, double);\n" for name in others)
    bindings = "".join(f'm.def("{name}", &{name}); ' for name in others)
    (root / names[0]).write_text(
        f"{operator}{declarations}PYBIND11_MODULE{binding.replace('}', bindings + '}')}"
    )
    for file, name in zip(names[1:], others, strict=True):
        (root / file).write_text(operator.replace("shifted", name))


def program(case, loader, calls):
    load = {
        "torch": "from torch.utils.cpp_extension import load; "
        f"ops = load('bench', {case.sources}, extra_cflags={case.flags}, is_python_module={case.is_module})",
        "opkiln": f"import opkiln; ops = opkiln.load('bench', {case.sources}, framework='torch', cflags={case.flags})",
    }[loader]
    return f"""
        import json, resource, time, timeit, torch
        start = time.perf_counter()
        {load}
        figures = {{"seconds": time.perf_counter() - start}}
        figures["memory"] = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        torch.set_num_threads(1)
        torch.manual_seed(0)
        for name, n, number in (("call", 2, 2000), ("kernel", 100_000, 10)) if {calls} else ():
            function, arguments = {case.function}, ({case.arguments})
            figures[name] = min(timeit.repeat(lambda: function(*arguments), number=number, repeat=30)) / number
        print(json.dumps(figures))
    """


def compare(name, case, scratch):
    root = scratch / "project"
    if case.package:
        corpus.sources(case.package, copy_to=root)
    else:
        root.mkdir()
        write_sources(root, case.sources)

    def once(loader, calls=False, cold=False, **variables):
        if cold:
            shutil.rmtree(scratch / loader, ignore_errors=True)
        return measure(program(case, loader, calls), scratch, root, **variables)

    def both(runs=1, calls=False, cold=False, **variables):
        """The two loaders take turns, so that they share whatever else the machine is doing."""
        rounds = [[once(who, calls, cold, **variables) for who in ("torch", "opkiln")] for _ in range(runs)]
        return list(zip(*rounds, strict=True))

    def pick(figures, key, summary=statistics.median, scale=1):
        return [summary([run[key] for run in runs]) * scale for runs in figures]

    def rebuild(title, target, **variables):
        warm = [sys.executable, "-m", "opkiln", "warm", "--recent"]
        subprocess.run(warm, env=environment(scratch, **variables), check=True, capture_output=True)
        with open(root / case.sources[-1], "a") as source:
            source.write(f"\nint edited{source.tell()}() {{ return 1; }}\n")
        show(title, "s", *pick(both(**variables), "seconds"), target)

    heading(name, "torch")
    if name in PROJECTS:
        target = 4 if len(case.sources) >= MANY_FILES else 3
        show("first build, every cache empty", "s", *pick(both(cold=True), "seconds"), target)
        return
    first = both(cold=True)
    show("first build, every cache empty", "s", *pick(first, "seconds"), 3)
    show("peak memory of a compile", "GiB", *pick(first, "memory"), 1)
    rebuild("rebuild after an edit, headers precompiled", 8)
    show("new process: import the loader and load", "ms", *pick(both(WARM_RUNS), "seconds", scale=1e3), 20)
    timed = both(CALL_RUNS, calls=True)
    # Equal code differs by a few percent from run to run.
    show("a call on two elements", "us", *pick(timed, "call", min, 1e6), 0.97)
    show("the kernel on 100,000 elements", "us", *pick(timed, "kernel", min, 1e6), 0.97)
    if case.with_clang and (clang := shutil.which("clang++-19") or shutil.which("clang++")):
        # torch needs no first build here: it compiles the one source either way.
        once("opkiln", CXX=clang)
        rebuild("the rebuild with clang", 8, CXX=clang)


if __name__ == "__main__":
    known = CASES | PROJECTS
    for name in sys.argv[1:] or known:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, known[name], Path(scratch))
