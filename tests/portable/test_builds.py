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
from opkiln._portable import Adapter, abi
from opkiln._portable.notation import RuleError
from opkiln._portable.schema import read_schemas
from opkiln._portable.shapes import ShapeRule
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


def shift(by, rule="shift(x[n]) -> y[n]"):
    return f"""{HEAD}
        template <class T> void shift(In<T> x, Out<T> y) {{ for (int64_t i = 0; i < y.size(); ++i) y[i] = x[i] + {by}; }}
        OPKILN_OP("{rule}", shift<float>);
    """


def registration(rule, *signatures, place="a.cpp:3", device="cpu"):
    """What the header would say of kernels such as "i:float32 s:int8 o:float32"."""
    kernels = []
    for signature in signatures:
        kernel = object.__new__(abi.Kernel)
        roles, kernel.dtypes = zip(*(word.split(":") for word in signature.split()), strict=True)
        kernel.roles, kernel.device, kernel.place = "".join(roles), device, place
        kernels.append(kernel)
    return abi.Registration(rule, place, kernels, ())


@pytest.mark.parametrize(
    ("rule", "problem", "pointed"),
    [
        ("f(x[n], k -> y[n]", "was never closed", "("),
        ("f(x[n] k) -> y[n]", "invalid syntax", "x["),
        ("f x[n], k -> y[n]", "invalid syntax", "x["),
        ("x[n], k -> y[n]", "must start with the operator's name", "x["),
        ("f(x[n], k) ->", "invalid syntax", ""),
        ("f(x[n], k) \u2192 y[n]", "has no meaning here", "\u2192"),
        ("f(x(n), k) -> y[n]", "shape in square brackets", "x("),
        ("f(in[n], k) -> y[n]", "keyword of Python", "in"),
        ("f(x[..., ...], k) -> y[]", "only one '...'", "x["),
        ("f(x[n], x) -> y[n]", "named twice", "x)"),
        ("f(x[n], k) ->  y[n ** 2]", "give the shape with @ext.shape", "n **"),
        ("f(x[n], k) -> y[-1]", "whole numbers", "-1"),
        ("f(x[n], k) -> y[m]", "no input gives the 'm' of y[m]", "y[m]"),
        ("f(x[n], k) -> y[...]", "no input gives the '...'", "y["),
        ("f(x[2 * n], k) -> y[2]", "no input gives the 'n'", "x["),
        ("f(x[n], k) -> y[x]", "'x' is no integer", "y["),
        ("f(x[n], k) -> x[n]", "'x' is an input too", "x[n]"),
        ("f(x[n], k=n) -> y[n]", "a default must be", "n)"),
        ("f(x[n], k=300) -> y[n]", "'k' has the default 300", "k="),
        ("f(x[n], k=0.5) -> y[n]", "'k' has the default 0.5", "k="),
        ("f(x[n]) -> y[n]", "takes 3 parameter(s): (In<float32>, int8, Out<float32>)", "f("),
        ("f(x[n], k[n]) -> y[n]", "'k' has a shape, and so needs In<T>", "k["),
        ("f(x[n], k, y[n])", "'y' is an input, and outputs come last", "y["),
        ("f(x[n]) -> (k, y[n])", "'k' is an output, and so needs Out<T>", "k,"),
    ],
)
def test_a_wrong_rule_is_pointed_at(rule, problem, pointed):
    with pytest.raises((opkiln.LoadError, RuleError), match=re.escape(problem)) as raised:
        ShapeRule(read_schemas([registration(rule, "i:float32 s:int8 o:float32")])["f"]).require_complete()

    column = getattr(raised.value, "column", None) or str(raised.value).splitlines()[-1].find("^") - 2
    assert rule[max(0, column) :].startswith(pointed)


def test_kernels_of_one_name_must_agree():
    rule, floats = "f(x[n]) -> y[n]", "i:float32 o:float32"
    for second, problem in [
        (registration("f(x[n]) -> y[2]", "i:int8 o:int8", place="b.cpp:9"), "a.cpp:3 gives f the rule"),
        (
            registration(rule, floats, place="b.cpp:9"),
            "two kernels take float32 on cpu, at a.cpp:3 and b.cpp:9",
        ),
        (registration(rule, "m:int8 o:int8", place="b.cpp:9"), "is In<float32> in the first kernel"),
        (registration(rule, "i:float32 o:int8", place="b.cpp:9", device="cuda"), "give different dtypes"),
    ]:
        with pytest.raises(opkiln.LoadError, match=f"^b.cpp:9: .*{re.escape(problem)}"):
            read_schemas([second, registration(rule, floats)])


def test_a_listed_in_out_array_is_returned_in_its_place():
    schema = read_schemas([registration(" f( x[n],\n y[n] )->(z[ ], y)", "m:int8 m:int8 o:int8")])["f"]

    assert schema.returned("xyz") == ("x", "z", "y")


def test_mistakes_in_a_real_source_name_its_line(project):
    project.write("a.cpp", shift(1, "shift(x[n]) -> y[m]"))
    with pytest.raises(
        opkiln.LoadError, match=r"a\.cpp:5: in OPKILN_OP, no input gives the 'm'.*\n.*\n {17}\^"
    ):
        project.extension("wrong", "a.cpp", framework="portable").load()

    project.write("a.cpp", f'{HEAD}void f(float *x) {{}}\nOPKILN_OP("f(x)", f);')
    with pytest.raises(opkiln.BuildError, match=r"a\.cpp:4: error: .*must be opkiln::In<T>"):
        project.extension("wrong", "a.cpp", framework="portable").load()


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

    project.write("a.cpp", shift(3, "shift(z[n]) -> y[n]"))
    with pytest.raises(
        opkiln.LoadError, match=r"(?s)schema of torch.ops.edited.shift has changed.*now: shift\(Tensor z"
    ):
        ext.load()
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
    found = list(abi.registrations(ctypes.CDLL(ext.build()).opkiln_operators_v1))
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


def test_the_header_has_the_layout_of_xlas_own_and_no_warnings(project):
    fields = {
        "Frame CallFrame": "extension=extension_start api context=ctx arguments=args results=rets attributes=attrs",
        "Buffers Args": "count=size items=args",
        "Attributes Attrs": "count=size items=attrs",
        "Buffer Buffer": "data rank dims",
        "Scalar Scalar": "value",
        "Metadata Metadata": "version=api_version traits",
        "Extension Metadata_Extension": "type=extension_base.type metadata",
        "NewError Error_Create_Args": "message code=errc",
        "OldError Error_Destroy_Args": "error",
        "Query Stream_Get_Args": "context=ctx answer=stream",
        "Query ThreadPool_NumThreads_Args": "context=ctx answer=num_threads",
        "Task ThreadPool_Schedule_Args": "context=ctx task data",
        "Api Api": "create_error=XLA_FFI_Error_Create destroy_error=XLA_FFI_Error_Destroy get_stream=XLA_FFI_Stream_Get "
        "schedule=XLA_FFI_ThreadPool_Schedule count_threads=XLA_FFI_ThreadPool_NumThreads",
    }
    checks = [
        f"static_assert(offsetof(opkiln::detail::xla::{types.split()[0]}, {pair.split('=')[0]}) == "
        f"offsetof(XLA_FFI_{types.split()[1]}, {pair.split('=')[-1]}));\n"
        for types, pairs in fields.items()
        for pair in pairs.split()
    ]
    source = project.write(
        "a.cpp", f'#include "{KERNELS}"\n#include <xla/ffi/api/c_api.h>\n{"".join(checks)}'
    )

    for compiler, standard, more in (("g++", "17", ["-fpermissive"]), (clang(), "20", [])):
        words = [
            "-fsyntax-only",
            f"-std=c++{standard}",
            "-Wall",
            "-Wextra",
            "-Wshadow",
            "-Wconversion",
            *more,
        ]
        done = subprocess.run(
            [
                compiler,
                *words,
                "-Wno-unused-parameter",
                f"-I{Adapter.folder}",
                "-isystem",
                jax.ffi.include_dir(),
                source,
            ],
            capture_output=True,
            text=True,
        )
        assert (done.returncode, re.findall(r".*include/opkiln.*warning.*", done.stderr)) == (0, []), (
            done.stderr
        )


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
