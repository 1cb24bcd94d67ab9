"""Portable operators: rules, edits, the header itself, CUDA and wheels."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import opkiln
from opkiln._platform.linux.elf import ElfFile
from opkiln._portable import abi
from tests.installers import PYPROJECT, Environment, make_wheelhouse
from tests.support import clang, missing, program

HEAD = "#include <opkiln/op.h>\nusing opkiln::In, opkiln::Out, opkiln::InOut;\n"
KERNELS = Path(__file__).with_name("portable_kernels.cpp")
ON_THE_GPU = f"""{HEAD}
    #include <cuda_fp16.h>
    template <class T> __global__ void on_device(In<T> x, Out<T> y) {{
      const int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
      if (i < x.size()) y[i] = float(x[i]) + 2;
    }}
    template <class T> void shift(In<T> x, Out<T> y) {{
      OPKILN_CHECK(x.size() != 13, "unlucky");
      on_device<<<(x.size() + 255) / 256, x.size() == 14 ? 5000 : 256, 0, opkiln::stream()>>>(x, y);
    }}
    OPKILN_OP("shift(x[n]) -> y[n]", shift<float>, shift<__half>, shift<opkiln::bfloat16>);
"""
WITH_WORKSPACE = f"""{HEAD}
    __global__ void fill(float *steps, float step) {{ steps[threadIdx.x] = step * threadIdx.x; }}
    __global__ void copy(const float *steps, Out<float> y) {{ y(threadIdx.x) = steps[threadIdx.x]; }}
    void ramp(int64_t n, float step, Out<float> y) {{
      opkiln::Workspace<float> steps(n);
      fill<<<1, n, 0, opkiln::stream()>>>(steps.data(), step);
      copy<<<1, n - 1, 0, opkiln::stream()>>>(steps.data(), y);
      y.resize(n - 1);
    }}
    OPKILN_OP("ramp(n, step) -> y[<=n]", ramp);
"""


def shift(by, rule="shift(x[n]) -> y[n]"):
    return f"""{HEAD}
        template <class T> void shift(In<T> x, Out<T> y) {{ for (int64_t i = 0; i < y.size(); ++i) y[i] = x[i] + {by}; }}
        OPKILN_OP("{rule}", shift<float>);
    """


def test_mistakes_in_a_real_source_name_its_line(project):
    project.write("a.cpp", shift(1, "shift(x[n]) -> y[m]"))
    with pytest.raises(
        opkiln.LoadError, match=r"a\.cpp:5: in OPKILN_OP, no input gives the 'm'.*\n.*\n {17}\^"
    ):
        project.extension("wrong", "a.cpp", framework="portable").load()


@pytest.mark.parametrize("compiler", ["gcc", "clang", "nvcc"])
def test_a_parameter_of_a_wrong_type_is_named(project, compiler):
    source = "a.cu" if compiler == "nvcc" and program("nvcc") else "a.cpp"
    project.use("clang" if compiler == "clang" else "gcc")
    cases = [
        ("In<float>, float *", '"f(x[n]," " bias)"', r"parameter 2 of f, 'bias', is float ?\*"),
        (
            "opkiln::List<int>, Out<long double>",
            '"f(k) -> y[]"',
            "parameter 1 of f, 'k', is opkiln::List<int>",
        ),
        (
            "InOut<int>, opkiln::Optional<Out<int>>",
            "rule",
            "parameter 2 of the kernel is opkiln::Optional<opkiln::Out<int",
        ),
    ]
    for types, rule, message in cases[: 1 if compiler == "nvcc" else None]:
        project.write(source, f'{HEAD}const char *rule = ""; void f({types}) {{}}\nOPKILN_OP({rule}, f);')
        with pytest.raises(opkiln.BuildError, match=rf"{source}:4: error: {message}.*must be opkiln::In<T>"):
            project.extension("wrong", source, framework="portable", cuda_archs="9.0").load()


def test_mistakes_in_formulas_are_explained_and_can_be_corrected(project):
    ext = project.extension(
        "formulas", project.write("a.cpp", shift(1, "shift(x) -> y")), framework="portable"
    )
    ext.vjp("shfit")(print)
    with pytest.raises(opkiln.LoadError, match=r"names no operator of it\. Did you mean 'shift'"):
        ext.load()
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"output 'y' has no shape in the rule.*@ext.shape\('shift'\)"):
        ext.ops.shift(x)
    for wrong, message in ((lambda x: x, r"returned \(2,\)"), (lambda x: 1 / 0, "raised ZeroDivisionError")):
        ext.shape("shift")(wrong)
        with pytest.raises(RuntimeError, match=f"shift: its @ext.shape function {message}"):
            ext.ops.shift(x)
    ext.shape("shift")(lambda x: (x,))
    for wrong, message in (
        (lambda g, y, x: g[0], "returned a Tensor"),
        (lambda g, y, x: (g[0][:1],), r"of \(1,\)"),
    ):
        ext.vjp("shift")(wrong)
        with pytest.raises(opkiln.OpkilnError, match=message):
            ext.ops.shift(x).sum().backward()
    for factor in (2, 3):
        ext.vjp("shift")(lambda g, y, x, factor=factor: (g[0] * factor,))
        assert torch.autograd.grad(ext.ops.shift(x).sum(), x)[0].tolist() == [factor] * 2
        assert jax.grad(lambda x: ext.ops.shift(x).sum())(np.ones(2, np.float32)).tolist() == [factor] * 2
    with pytest.raises(opkiln.DeclarationError, match="is for framework='portable'"):
        project.answer().vjp("answer")


def test_an_edit_reaches_every_framework_in_the_same_process(project):
    ext = project.extension("edited", "a.cpp", framework="portable")
    compiled = torch.compile(lambda x: ext.ops.shift(x), backend="eager", fullgraph=True)
    earlier = {}
    for by in (1, 2, 1):
        project.write("a.cpp", shift(by))
        function = earlier[by] = ext.load().shift

        assert function(np.zeros(1, np.float32)) == function(jax.numpy.zeros(1)) == by
        assert (
            function(torch.zeros(1))
            == torch.ops.edited.shift(torch.zeros(1))
            == compiled(torch.zeros(1))
            == by
        )
        assert {by: old(torch.zeros(1)).item() for by, old in earlier.items()} == {by: by for by in earlier}
    assert project.compiled() == ["a.cpp"] * 2

    project.write("other/a.cpp", shift(4))
    with pytest.raises(opkiln.LoadError, match=f"belongs to extension 'edited' of {project.root}."):
        project.extension("edited", "a.cpp", framework="portable", root=project.root / "other").load()
    assert torch.ops.edited.shift(torch.zeros(1)) == 1


def test_compiled_code_and_torchs_cache_on_disk_follow_an_edit_of_gradient_dtype_or_shape(project):
    project.write(
        "a.cpp",
        f"""{HEAD}
        #include "edited.h"
        void f(In<float>, In<float>, In<float>, Out<TYPE> y) {{ for (auto &value : y) value = 3; }}
        OPKILN_OP("f(x[n], a[n], b[n]) -> y[" SIZE "]", f);
        void pick(In<float> x, In<TYPE>, Out<float> y) {{ y[0] = x[0]; }}
        OPKILN_OP("pick(x[n], unused) -> y[n]", pick);
        void positive(In<float> x) {{ OPKILN_CHECK(x[0] > 0); }}
        OPKILN_OP("positive(x[n])", positive);
        """,
    )
    code = """
        import pathlib, torch
        from torch._dynamo.utils import counters
        ext = opkiln.Extension("cached", "a.cpp", framework="portable")
        compiled = torch.compile(lambda x, a, b: torch.ops.cached.f(x, a, b))
        a, b = torch.tensor([2.0]), torch.tensor([5.0])
        for dtype, size, choice in (("float", "n", 0), ("float", "n", 1), ("double", "2 * n", 1), ("float", "n", 0)):
            pathlib.Path("edited.h").write_text(f'#define TYPE {dtype}\\n#define SIZE "{size}"')
            ext.load()
            ext.vjp("f")(lambda grads, outputs, x, *others: (ext.ops.pick(others[choice], grads[0]), None, None))
            x = torch.ones(1, requires_grad=True)
            y = compiled(x, a, b)
            y.sum().backward()
            print(y.tolist(), x.grad.item())
        print(counters["aot_autograd"]["autograd_cache_hit"])
        try:
            torch.compile(lambda x: (torch.ops.cached.positive(x), x)[1])(-a)
        except RuntimeError as error:
            print(str(error).partition(" (")[0])
    """

    printed = project.run(code, TORCHINDUCTOR_CACHE_DIR=project.folder / "inductor")

    assert printed.splitlines() == [
        "[3.0] 2.0",
        "[3.0] 5.0",
        "[3.0, 3.0] 5.0",
        "[3.0] 2.0",
        "1",
        "positive: a check failed",
    ]


def test_sources_add_dtypes_and_a_gpu_kernel_to_one_name_and_link_to_no_framework(project):
    program("nvcc")
    project.write("a.cpp", shift(1))
    project.write("b.cpp", shift(1).replace("shift<float>", "shift<double>"))
    project.write("c.cu", ON_THE_GPU)
    ext = project.extension(
        "several", "*.c*", framework="portable", cuda_archs="9.0", cflags=["-O0"], cudaflags=["-O0"]
    )

    assert [ext.ops.shift(np.zeros(1, dtype)).item() for dtype in ("float32", "float64")] == [1, 1]
    for make in (torch.tensor, jax.numpy.asarray, np.asarray):
        with pytest.raises(
            RuntimeError, match="'x' is on cpu, but for float16 there is only a kernel for cuda"
        ):
            ext.ops.shift(make(np.zeros(1, np.float16)))
    found = list(abi.registrations(ctypes.CDLL(ext.build()).opkiln_operators_v2, 2))
    assert sorted((k.device, k.dtypes[0]) for r in found for k in r.kernels) == [
        ("cpu", "float32"), ("cpu", "float64"), ("cuda", "bfloat16"), ("cuda", "float16"), ("cuda", "float32"),
    ]  # fmt: skip
    with ElfFile(str(ext.build())) as library:
        assert all(
            re.match(r"ld-linux|lib(c|m|stdc\+\+|gcc_s|dl|rt|pthread)\.", name) for name in library.needed()
        )
        assert not [symbol for symbol in library.imports() if re.search("Py|torch|XLA", symbol.name)]
        # Both files have a `shift<float>`.
        assert len([s for s in library.static_symbols() if re.fullmatch(r"_Z5shiftIf\w+", s.name)]) == 2


@pytest.mark.parametrize("compiler", ["nvcc", "clang"])
def test_arrays_are_indexed_in_registers_on_the_gpu(project, monkeypatch, compiler):
    monkeypatch.setenv("CUDACXX", program("nvcc") if compiler == "nvcc" else clang())
    project.write(
        "a.cu",
        WITH_WORKSPACE
        + """__global__ void each(opkiln::StridedIn<float> x, opkiln::Optional<In<float>> w, Out<float> y) {
          const int i = threadIdx.x;
          y(i, 1, 2) = x(i, 3) + x[i] + x.shape(1) + x.stride(-1) + y.stride(0) + y.shape(i) + (w ? w->shape(0) : 0);
          y.resize(i);
        }""",
    )
    ext = project.extension(
        f"by_{compiler}",
        "a.cu",
        framework="portable",
        cuda_archs="compute_80",
        cudaflags=["--no-compress"] * (compiler == "nvcc"),
    )

    with pytest.raises(RuntimeError, match="argument 'device' is cpu, but there is only a kernel for cuda"):
        ext.ops.ramp(2, 1.0, device="cpu")
    if compiler == "nvcc":
        library = ext.build().read_bytes()
        assert b".entry _Z4each" in library and b".local" not in library


def test_every_entry_is_clean_under_the_address_and_undefined_behaviour_sanitizers(project):
    project.use("gcc")
    shutil.copy(KERNELS, project.root)
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    declare = f"ext = opkiln.Extension('k', '{KERNELS.name}', framework='portable', cflags={flags})"
    project.run(f"{declare}; ext.build()")
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    code = f"""
        import jax, numpy as np, torch
        {declare}
        ext.shape("head")(lambda x: ((x[0] // 2,),))
        ops, failures = ext.ops, 0
        for make in (np.asarray, torch.tensor, jax.numpy.asarray):
            def ones(*shape, dtype="float32"):
                return make(np.ones(shape, dtype))
            x = ones(6)
            results = [ops.add(ones(*s, dtype=d), ones(*s, dtype=d)) for s in ((), (0,), (3, 2)) for d in ("bool", "float16", "complex64")]
            results += [ops.add(x[::2], x[1::2]), *ops.scaled(ones(2, 6), x, 2, True), ops.head(x), ops.repeat(x, 3), ops.threads(x)]
            results += [*ops.sizes(ones(4, 3, 1), ones(3, 3, 2), 2), *ops.reverse_into(x, x), *ops.reverse_into(x[:3], x[::2])]
            results += [ops.to_half(make(np.float32([1e-30, 1e-7, 1e9, np.nan]))), ops.widen(ones(2, dtype="float16"))]
            print(sum(len(str(result.tolist())) for result in results))
            for wrong in (lambda: ops.threads(x, 5), lambda: ops.scaled(x, x, 13)[0], lambda: ops.scaled(x, x, 14)[0], lambda: ops.add(x, x[1:]), lambda: ops.sizes(ones(), x, 0)):
                try:
                    wrong().tolist()
                except RuntimeError:
                    failures += 1
        print(failures)
    """

    *sums, failures = project.run(
        code, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0", OMP_NUM_THREADS=3
    ).split()

    assert (len(sums), failures) == (3, "15")


def another_python():
    names = (f"python3.{minor}" for minor in range(11, 16) if minor != sys.version_info.minor)
    paths = (shutil.which(name, path=folder) for name in names for folder in os.get_exec_path())
    # A version manager's stand-in may lead nowhere.
    working = (
        path for path in paths if path and not subprocess.run([path, "-V"], capture_output=True).returncode
    )
    return next(working, None) or missing("a second version of Python (python3.N on the PATH)")


def test_one_wheel_is_built_with_no_framework_and_runs_under_two_pythons(project):
    project.write("pyproject.toml", PYPROJECT)
    project.write(
        "src/mypkg/__init__.py", "import opkiln\next = opkiln.Extension.from_package(__name__, 'shifts')"
    )
    project.write("src/mypkg/opkiln.toml", "[extensions.shifts]\nframework = 'portable'\nsources = ['a.cpp']")
    project.write("src/mypkg/a.cpp", shift(5))
    wheelhouse = make_wheelhouse(project)
    wheel = Environment(project, wheelhouse).build_in_isolation(project.root)
    assert re.fullmatch(r"mypkg-1\.0-py3-none-linux_\w+\.whl", wheel.name)
    assert project.compiled() == ["a.cpp"]

    for python in (sys.executable, another_python()):
        environment = Environment(project, wheelhouse, python)
        environment.add_numpy()
        assert environment.install("uv", wheel).returncode == 0
        code = "import mypkg, numpy; print(mypkg.ext.ops.shift(numpy.ones(1, 'float32')), mypkg.ext.status().origin)"
        assert (
            environment.run(code, OPKILN_JIT=0, OPKILN_CACHE_DIR=project.folder / "empty") == "[6.] prebuilt"
        )


def test_a_kernel_keeps_an_interrupt_for_python_and_each_part_may_have_a_workspace(project):
    text = f"""{HEAD}#include <csignal>
        void f(In<float> x, bool interrupts, Out<float> y) {{
          if (interrupts) std::raise(SIGINT);
          opkiln::parallel_for(0, x.size(), 1, [&](int64_t first, int64_t last) {{
            opkiln::Workspace<float> own(1);
            for (int64_t i = first; i < last; ++i) y[i] = (*own.data() = x[i]) + 1;
          }});
        }}
        OPKILN_OP("f(x[n], interrupts) -> y[n]", f);"""
    project.write("a.cpp", text)
    f, x = project.extension("interrupted", "a.cpp", framework="portable").ops.f, np.zeros(9, np.float32)

    assert f(x, False).tolist() == [1] * 9
    with pytest.raises(KeyboardInterrupt):
        list(f(x, True))


def test_jax_has_a_target_for_each_pair_of_kernels_that_an_absent_array_leaves_open(project):
    text = f"""{HEAD}template <class B> void k(In<float>, opkiln::Optional<In<B>>, Out<float>) {{}}
        OPKILN_OP("k(x[n], b[n]=None) -> y[n]", KERNELS);"""
    project.write("a.cpp", text.replace("KERNELS", "k<float>"))
    project.write("a.cu", text.replace("KERNELS", "k<opkiln::half>, k<float>"))
    program("nvcc")
    k = project.extension("absent", ["a.cpp", "a.cu"], framework="portable", cuda_archs="9.0").ops.k
    x = jax.numpy.ones(3)

    programs = [jax.jit(k).trace(*a).lower(lowering_platforms=("cuda",)).as_text() for a in ([x], [x, x])]

    assert ["float16" in program for program in programs] == [True, False]
