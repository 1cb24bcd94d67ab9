"""OPKILN_DEBUG on the CPU, and `opkiln run --sanitize`."""

import subprocess

import numpy as np
import pytest

from tests.portable.test_calls import Framework
from tests.support import program

MISTAKES = """#include <opkiln/op.h>
    using namespace opkiln;
    void at(In<float> x, StridedIn<float> view, List<In<float>> more, int how, int64_t i, int64_t j, Out<float> y) {
      y[0] = how == 0 ? x[i] : how == 1 ? x(i, j) : how == 2 ? view(i, j) : more[0][i];
    }
    OPKILN_OP("at(x, view, more, how, i, j) -> y[]", at);
    template <class T> void skip(In<T> x, int64_t skipped, Out<T> y) {
      for (int64_t i = 0; i < x.size(); ++i) if (i != skipped) y[i] = x[i];
    }
    OPKILN_OP("skip(x[...], skipped) -> y[...]", skip<float>, skip<uint8_t>, skip<half>);
    void sum(In<float> x, Out<float> total) { for (float each : x) total[0] += each; }
    OPKILN_OP("sum(x) -> total[]", sum);
"""


@pytest.fixture
def ext(shared_project, monkeypatch):
    monkeypatch.setenv("OPKILN_DEBUG", "1")
    shared_project.write("a.cpp", MISTAKES)
    return shared_project.extension("mistakes", ["a.cpp"], framework="portable")


@pytest.mark.parametrize("name", ["numpy", "torch", "jax", "paddle"])
def test_an_index_out_of_bounds_is_named(ext, name):
    x = Framework(name).ones(2, 3, 4)
    wrong = {
        (0, 24, 0): "24 of 'x' is out of bounds: it has 24 element",
        (0, -1, 0): "-1 of 'x'",
        (1, 0, 4): "4 of 'x' is out of bounds: its axis 2 has the size 4",
        (1, 6, 0): "6 of 'x'",
        (2, 0, 4): "4 of 'view'",
        (3, 24, 0): "24 of 'more'",
    }

    for place, message in wrong.items():
        with pytest.raises(Exception, match=f"at: index {message}"):
            float(ext.ops.at(x, x, [x], *place))
    assert [float(ext.ops.at(x, x, [x], how, 5, 3)) for how in range(4)] == [1] * 4


@pytest.mark.parametrize(("dtype", "pattern"), [("float32", 0), ("uint8", 0xA5), ("float16", 0xFF)])
def test_an_unwritten_output_is_named_and_a_value_like_the_pattern_is_not(ext, dtype, pattern):
    x = np.full(6 * np.dtype(dtype).itemsize, pattern, np.uint8).view(dtype).reshape(2, 3)

    assert ext.ops.skip(x, -1).tobytes() == x.tobytes()
    with pytest.raises(RuntimeError, match=r"skip: output 'y' is unwritten at index \[1, 2\]"):
        ext.ops.skip(x, 5)


def test_an_output_that_is_added_to_is_named(ext):
    with pytest.raises(RuntimeError, match=r"sum: output 'total' .* is read there before it is written"):
        ext.ops.sum(np.float32([1, 2]))


def test_gdb_finds_the_source_from_any_folder_and_a_plain_build_is_another(ext, shared_project, monkeypatch):
    debugged = ext.build()
    monkeypatch.delenv("OPKILN_DEBUG")
    plain = ext.build()

    def listing(path):
        argv = [program("gdb"), "-batch", "-nx", "-ex", "list a.cpp:11,11", path]
        return subprocess.run(argv, cwd="/", capture_output=True, text=True, check=False).stdout

    assert "total[0] += each" in listing(debugged) and not listing(plain)


@pytest.mark.parametrize("family", ["gcc", "clang"])
def test_run_sanitize_builds_survives_an_exception_and_reports_the_line(project, family):
    project.use(family)
    project.write(
        "a.cu",
        """#include <opkiln/op.h>
        __global__ void fill(float *y) { __syncthreads(); y[threadIdx.x] = 1; }
        void f(opkiln::In<float> x, int more, opkiln::Out<float> y) {
          OPKILN_CHECK(more != -1, "refused");
          y[0] = 1 << (more < 0 ? 40 + more : 0);
          fill<<<1, x.size() + (more > 0)>>>(y.data());
        }
        OPKILN_OP("f(x[n], more) -> y[n]", f);""",
    )
    project.write(
        "main.py",
        """import sys, opkiln, numpy
        f = opkiln.load("f", ["a.cu"], framework="portable").f
        x = numpy.ones(600, "float32")
        try: f(x, -1)
        except RuntimeError as error: print(error, f(x, 0).sum(), flush=True)
        f(x, int(sys.argv[1]))""".replace("\n        ", "\n"),
    )

    fine, overrun, shift = (
        project.command("run", "--sanitize", "main.py", more, OPKILN_EMULATE=1) for more in (0, 1, -2)
    )

    assert fine.returncode == 0 and "refused" in fine.stdout and "600.0" in fine.stdout, fine.stderr
    assert overrun.returncode and "heap-buffer-overflow" in overrun.stderr and "a.cu:2" in overrun.stderr
    assert shift.returncode and "a.cu:5" in shift.stderr and "shift exponent 38" in shift.stderr


def test_each_framework_runs_under_the_sanitizers(project):
    project.write("a.cpp", MISTAKES)
    project.write(
        "main.py",
        """
        import jax.numpy, opkiln, paddle, torch
        skip = opkiln.load("mistakes", ["a.cpp"], framework="portable").skip
        print([float(skip(library.ones([1]), -1)[0]) for library in (torch, jax.numpy, paddle)])
        """,
    )

    done = project.command("run", "--sanitize", "main.py")

    assert done.stdout.strip() == "[1.0, 1.0, 1.0]", done.stderr[-3000:]
