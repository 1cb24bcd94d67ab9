"""OPKILN_EMULATE: what runs, what is refused, and that an emulated library is never taken for a real one."""

import ctypes
import itertools
import platform
import re
import runpy
import subprocess

import numpy as np
import pytest

import opkiln
from opkiln import _emulator
from opkiln._emulator.rewrite import rewrite
from tests.emulator import checks
from tests.portable import examples
from tests.portable.test_calls import Framework
from tests.portable.test_examples import PRINTED
from tests.support import program

FRAMEWORKS = ("numpy", "torch", "jax", "paddle")
NUMBERS = itertools.count()


@pytest.fixture(autouse=True)
def emulated(request, monkeypatch):
    request.getfixturevalue("project" if "project" in request.fixturenames else "shared_project")
    monkeypatch.setenv("OPKILN_EMULATE", "1")
    monkeypatch.setenv("CUDACXX", "/no/toolkit/is/needed")


def kernels(project, bodies, launch="1, 64", head=""):
    """Gives an operator for each body. The nth is on line n + 2, unless `head` has a newline."""
    lines = [
        f"__global__ void k_{name}(Out<int> y) {{ [[maybe_unused]] const int at = threadIdx.x; {body} }} "
        f"void {name}(In<int> x, Out<int> y) {{ k_{name}<<<{launch}>>>(y); }} "
        f'OPKILN_OP("{name}(x[n]) -> y[64]", {name});'
        for name, body in bodies.items()
    ]
    project.write(
        "k.cu", "\n".join(["#include <opkiln/op.h>", f"using opkiln::In, opkiln::Out; {head}", *lines])
    )
    return project.extension(f"k{next(NUMBERS)}", ["k.cu"], framework="portable").load()


def faults_of(ops):
    found = {}
    for name in dir(ops):
        try:
            found[name] = getattr(ops, name)(np.int32([0])).tolist()
        except opkiln.OpkilnError as error:
            found[name] = re.sub(r"\S*/k\.cu", "k.cu", str(error))
    return found


@pytest.mark.parametrize(("family", "debug"), [("gcc", "0"), ("gcc", "1"), ("clang", "1")])
def test_each_feature_gives_what_cuda_defines(project, monkeypatch, family, debug):
    project.use(family)
    monkeypatch.setenv("OPKILN_DEBUG", debug)
    ops = checks.extension().ops

    for name in checks.CASES:
        checks.check(ops, name)


def test_those_features_are_real_cuda(project, monkeypatch):
    monkeypatch.setenv("OPKILN_EMULATE", "0")
    monkeypatch.setenv("OPKILN_DEBUG", "1")
    monkeypatch.setenv("CUDACXX", program("nvcc"))

    ops = checks.extension(cuda_archs="8.0").ops

    assert [kernel.device for kernel in ops.warps._operator.schema.kernels.all] == ["cuda"]


@pytest.mark.parametrize("name", sorted(PRINTED))
def test_each_examples_cuda_kernels_agree_with_its_reference(shared_project, monkeypatch, capsys, name):
    monkeypatch.setenv("OPKILN_DEBUG", "1")
    ops = runpy.run_path(str(examples.FOLDER / name / f"{name}.py"), run_name="__main__")["ext"].ops

    assert capsys.readouterr().out.strip() == PRINTED[name]
    for framework in FRAMEWORKS:
        examples.CHECKS[name](ops, Framework(framework).make)
    assert all(k.is_emulated for each in dir(ops) for k in getattr(ops, each)._operator.schema.kernels.all)


def test_an_emulated_kernel_comes_before_the_cpus_and_only_with_the_setting(project, monkeypatch):
    text = """#include <opkiln/op.h>
        template <class T> void f(opkiln::In<T>, opkiln::Out<int> y) { y[0] = WHO; }
        OPKILN_OP("f(x) -> y[]", f<float>"""
    project.write("a.cpp", text.replace("WHO", "1") + ", f<double>);")
    project.write("a.cu", text.replace("WHO", "2") + ");")

    def results():
        f = project.extension("both", ["a.cpp", "a.cu"], framework="portable", cuda="optional").ops.f
        return [int(f(np.ones(1, dtype))) for dtype in ("float32", "float64")]

    assert results() == [2, 1]
    monkeypatch.delenv("OPKILN_EMULATE")
    monkeypatch.delenv("CUDACXX")
    assert results() == [1, 1]


def test_a_launch_that_a_gpu_would_refuse_is_refused(project):
    launches = {
        "0, 1": "no size may be 0",
        "1, 1025": "1024 threads",
        "1, dim3(1, 1, 65)": "64 in z",
        "dim3(1, 65536), 1": "65535 in y and z",
        "1, 65": "__launch_bounds__",
        "1, 1, 49153": "48 KB",
    }
    cases = "".join(f"if (n == {n}) k<<<{launch}>>>();" for n, launch in enumerate(launches))
    project.write(
        "k.cu",
        "#include <opkiln/op.h>\n__global__ void __launch_bounds__(64) k() {}\n"
        f'void f(opkiln::In<int>, int n) {{ {cases} }} OPKILN_OP("f(x, n)", f);',
    )
    f = project.extension("k", ["k.cu"], framework="portable").ops.f

    for n, reason in enumerate(launches.values()):
        with pytest.raises(opkiln.OpkilnError, match=rf"f: invalid .*k\.cu:3 launches .*{reason}"):
            f(np.int32([0]), n)
    assert f(np.int32([0]), 99) is None


def test_a_fault_in_a_kernel_ends_the_call_and_not_the_process(project, capfd):
    bodies = {
        "asserts": "assert(at != 33);",
        "traps": "if (at == 2) __trap();",
        "hoards": "__shared__ int much[20000]; much[at] = 1;",
        "leaves_itself_out": "y[at] = __shfl_sync(1, at, 0);",
        "prints": 'y[at] = 7; if (at == 9) printf("thread %d\\n", at);',
        "overflows": "y[at] = at * 1e9f;",
    }

    found = faults_of(kernels(project, bodies))

    assert found["asserts"] == (
        "asserts: k.cu:3: the assertion `at != 33` has failed, in block (0, 0, 0), thread (33, 0, 0)"
    )
    assert "k.cu:4: the kernel called __trap()" in found["traps"]
    assert "more shared memory than a GPU gives it" in found["hoards"]
    assert "k.cu:6: the mask 0x00000001 leaves out lane 1" in found["leaves_itself_out"]
    assert "k.cu:8: a float is converted to an integer that cannot hold it" in found["overflows"]
    assert found["prints"] == [7] * 64 and capfd.readouterr().out == "thread 9\n"


@pytest.mark.parametrize("family", ["gcc", "clang"])
def test_debugging_finds_what_a_gpu_leaves_undefined(project, monkeypatch, family):
    project.use(family)
    monkeypatch.setenv("OPKILN_DEBUG", "1")
    share = "__shared__ int s[64]; s[at] = at;"
    bodies = {
        "races": f"{share} y[at] = s[63 - at];",
        "races_in_a_warp": f"{share} y[at] = s[at ^ 1];",
        "races_after": f"{share} __syncthreads(); y[at] = s[63 - at]; s[at] = 0;",
        "diverges": "y[at] = 0; if (at < 40) __syncthreads();",
        "reads_an_absent_lane": "y[at] = 0; if (at < 16) y[at] = __shfl_down_sync(0xffff, at, 1);",
        "names_an_absent_lane": "y[at] = 0; if (at % 2) __syncwarp(); __syncthreads();",
        "overruns": "y[at + 1] = 0;",
        "overruns_shared": "extern __shared__ int d[]; y[at] = d[at] = 0;",
        "counts_too_early": f"{share} y[at] = atomicAdd(s, 1);",
        "overruns_static": "__shared__ int s[32]; s[at] = y[at] = 0;",
        "returns_in_a_helper": "y[at] = 1; wait(at);",
        "shares_a_flag": "__shared__ volatile int flag; flag = 1; y[at] = flag;",
        "is_right": f"{share} __syncwarp(); const int mine = s[at ^ 1]; __syncthreads(); y[at] = s[0] + mine;",
    }

    head = "__device__ void wait(int at) { if (at > 9) return; __syncthreads(); }"

    found = faults_of(kernels(project, bodies, "1, 64, 128", head))

    where = r", in block \(0, 0, 0\), thread \(\d+, 0, 0\)$"
    for line, name in enumerate(list(bodies)[:3], 3):
        assert re.search(
            rf"k.cu:{line}: race on shared memory: .* at k.cu:{line} by thread.*{where}", found[name]
        )
    assert re.search(f"k.cu:6: divergent barrier.*{where}", found["diverges"])
    assert "k.cu:7: a shuffle with the mask 0x0000ffff reads lane 16" in found["reads_an_absent_lane"]
    assert "k.cu:8: the mask 0xffffffff names a lane that does not come" in found["names_an_absent_lane"]
    assert found["overruns"].startswith("overruns: index 64 of 'y' is out of bounds")
    assert "k.cu:10: byte 128 of dynamic shared memory is out of bounds" in found["overruns_shared"]
    assert "race on shared memory" in found["counts_too_early"]
    assert "an index is out of its array's bounds" in found["overruns_static"]
    assert found["returns_in_a_helper"] == found["shares_a_flag"] == [1] * 64
    assert found["is_right"] == [at ^ 1 for at in range(64)]


@pytest.mark.parametrize(
    ("head", "body", "message"),
    [
        ("", 'asm volatile("membar.gl;");', r"k\.cu:3.*inline PTX cannot be emulated"),
        ("\n#include <mma.h>", "", r"k\.cu:3.*<mma\.h> cannot be emulated"),
        ("\n#include <cublas_v2.h>", "", r"k\.cu:3.*<cublas_v2\.h> cannot be emulated"),
        (
            "\n#include <cooperative_groups.h>",
            "cooperative_groups::this_grid().sync();",
            r"k\.cu:4.*whole grid",
        ),
    ],
)
def test_what_cannot_be_emulated_is_refused_with_its_line(shared_project, head, body, message):
    with pytest.raises(opkiln.BuildError, match=message):
        kernels(shared_project, {"f": body}, head=head)


def test_a_ctypes_extension_is_emulated_and_its_library_is_not_taken_for_a_real_one(project):
    project.write(
        "a.cu",
        """__global__ void twice(int *x) { assert(*x >= 0); x[threadIdx.x] *= 2; }
        extern "C" void run(int *x) { twice<<<1, 2>>>(x); }""",
    )
    ext = project.extension("plain", ["a.cu"], libraries=["cudart"])
    numbers = (ctypes.c_int * 2)(3, 4)

    ext.ops.run(numbers)

    assert list(numbers) == [6, 8] and dir(ext.ops) == ["run"]
    with pytest.raises(opkiln.OpkilnError, match=r"run: .*a\.cu:1: the assertion"):
        ext.ops.run((ctypes.c_int * 2)(-1, 0))
    elsewhere = f"opkiln.Extension('copy', framework='ctypes', library={str(ext.build())!r}).load()"
    assert "built with OPKILN_EMULATE=1" in project.fail(elsewhere, OPKILN_EMULATE=None)


@pytest.mark.parametrize("family", ["gcc", "clang"])
def test_what_a_cpu_would_do_otherwise_is_emulated_or_a_fault(project, family):
    project.use(family)
    head = "__device__ int active() { return __popc(__activemask()); }"
    bodies = {
        "shifts": "y[at] = (1u << at) - 1;",
        "divides": "y[at] = 7 / at;",
        "follows_null": "y[at] = *(at ? y.data() : nullptr);",
        "misaligns": "*(float4 *)(y.data() + 1) = *(float4 *)(y.data() + 8);" * (family == "gcc")
        + "((float4 *)(y.data() + 1))->x = 0;",
        "branches": "if (at % 4) y[at] = active(); else y[at] = active(); if (at == 9) active(); y[at] += 100 * active();",
        "reads_unwritten": "__shared__ alignas(32) int s[64]; y[at] = s[at];",
    }

    found = faults_of(kernels(project, bodies, head=head))

    assert "k.cu:3: a shift by" in found["shifts"] and found["shifts"].endswith("thread (32, 0, 0)")
    assert "k.cu:4: an integer is divided by zero" in found["divides"]
    assert "k.cu:5: a null pointer" in found["follows_null"] and "k.cu:6: misaligned" in found["misaligns"]
    assert found["branches"] == [3208, 3224, 3224, 3224] * 16 and found["reads_unwritten"] == [-1] * 64


def test_it_runs_on_the_other_kind_of_cpu(project):
    other = "x86_64" if platform.machine() == "aarch64" else "aarch64"
    compiler = program(f"{other}-linux-gnu-g++")
    source = project.write(
        "a.cu",
        """__global__ void sum(double *total) {
          __shared__ double parts[2];
          double own = threadIdx.x + 0.5;
          for (int by = 16; by; by /= 2) own += __shfl_xor_sync(~0u, own, by);
          if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = own;
          __syncthreads();
          if (!threadIdx.x) atomicAdd(total, parts[0] + parts[1]);
        }
        int main() { double total = 0; sum<<<100, 64>>>(&total); printf("%g", total); }""",
    )
    flags = ["-O2", "-w", *_emulator.host_flags()]
    text = subprocess.check_output(
        [compiler, *flags, *_emulator.gpu_source_flags([]), "-E", "-xc++", source], text=True
    )
    rewritten, output = project.write("a.ii", rewrite(text).text), project.root / "a"
    subprocess.run(
        [compiler, *flags, "-static", rewritten, _emulator.RUNTIME_SOURCE, "-o", output], check=True
    )

    assert subprocess.check_output([program(f"qemu-{other}"), output], text=True) == "204800"
