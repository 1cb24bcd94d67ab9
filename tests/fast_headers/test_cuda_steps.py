"""CUDA sources that are compiled as steps, with the real toolkits."""

import re

import pytest

import opkiln
import opkiln._cli
from opkiln._gpu.cuda.places import Place
from tests.contents import device_code, exported_symbols, kernels
from tests.fast_headers.library import write_library
from tests.gpu.test_cuda import dumped
from tests.support import clang, program

SOURCE = """
    int first = 1;  // nvcc names anonymous namespaces after the first definition outside system headers
    #include <big/all.h>
    __constant__ float scale = 2;
    namespace {{ __global__ void kernel(float *p) {{ *p = square(*p) * scale + {kernel} + counter; }} }}
    void launch(float *p) {{ kernel<<<1, 1>>>(p), fill<<<1, 1>>>(p); }}
    extern "C" int answer() {{ return big::twice({host}); }}
"""


@pytest.fixture
def project(shared_project, monkeypatch, capfd):
    for name, value in {"CXX": "g++", "CUDACXX": program("nvcc"), "OPKILN_VERBOSE": "1"}.items():
        monkeypatch.setenv(name, value)
    shared_project.fields, shared_project.said = write_library(shared_project), lambda: capfd.readouterr().err
    return shared_project


def declare(project, name, kernel=1, host=1, archs="8.0", **fields):
    source = project.write(f"{name}.cu", SOURCE.format(kernel=kernel, host=host))
    return project.extension(name, [source], cuda_archs=archs, **project.fields, **fields)


def use_clang(monkeypatch):
    monkeypatch.setenv("CUDACXX", clang())
    # clang 19 reads no newer toolkit.
    monkeypatch.setenv("CUDA_HOME", Place("PATH", "nvcc", program("nvcc-12")).home())


def steps(project):
    """The slow steps that have run since this was last asked."""
    said = project.said()
    assert " again" not in said
    found = re.findall(r"(?m)^(?:opkiln: )?\S*\b(cicc|ptxas|cudafe\+\+) | -c \S*/(host)\.cpp", said)
    return sorted(map("".join, found))


@pytest.mark.parametrize(
    ("nvcc", "flags"),
    [("nvcc", []), ("nvcc", ["-lineinfo", "--use_fast_math"]), ("nvcc", ["-rdc=true"]), ("nvcc-12", [])],
)
def test_the_device_code_is_plain_nvccs_byte_for_byte(project, monkeypatch, nvcc, flags):
    monkeypatch.setenv("CUDACXX", program(nvcc))
    extension = declare(project, f"same{len(nvcc)}{len(flags)}", archs="8.0 9.0+PTX", cudaflags=flags)
    sliced = extension.build()
    assert steps(project) == ["cicc", "cicc", "cudafe++", "host", "ptxas", "ptxas"]
    assert extension.load().answer() == 2

    monkeypatch.setenv("OPKILN_FAST_HEADERS", "0")
    whole = extension.build()

    assert steps(project) == [] and whole != sliced
    assert device_code(sliced) == device_code(whole) != b""
    assert exported_symbols(sliced) == exported_symbols(whole)


def test_each_change_runs_only_the_steps_that_it_concerns(project):
    declare(project, "edits").build()
    assert steps(project) == ["cicc", "cudafe++", "host", "ptxas"]

    declare(project, "edits", kernel=2).build()
    assert steps(project) == ["cicc", "ptxas"]

    assert declare(project, "edits", kernel=2, host=2).load().answer() == 4
    assert steps(project) == ["cicc", "cudafe++", "host"]

    library = declare(project, "edits", kernel=2, host=2, archs="8.0 9.0").build()
    assert steps(project) == ["cicc", "ptxas"] and dumped(library) == {"sm_80", "sm_90"}


@pytest.mark.parametrize("side", ["kernel", "host"])
def test_a_typo_costs_one_compile_and_names_its_line(project, side):
    with pytest.raises(
        opkiln.BuildError, match=rf'^\S*typo\.cu\({4 if side == "kernel" else 6}\): error.*"oops"'
    ):
        declare(project, "typo", **{side: "oops"}).build()

    assert steps(project).count("cicc") == 1


def test_a_slice_that_fails_is_compiled_whole_and_that_is_remembered(project):
    assert declare(project, "guess", host="big::total(other::Item())").load().answer() == 10
    assert "guess.cu again unsliced" in project.said()

    assert declare(project, "guess", host="big::total(other::Item()) + 1").load().answer() == 12
    assert steps(project).count("host") == 1


@pytest.mark.parametrize("archs", ["8.0", "compute_80"])
@pytest.mark.parametrize(
    ("statement", "suffices"),
    [
        ("new (p) int(7)", True),
        ("*p = Cell().get()", True),
        ("*p = early()", False),
    ],
)
def test_a_function_that_another_declaration_gives_to_the_gpu_keeps_its_code(
    project, monkeypatch, archs, statement, suffices
):
    text = f"""
        #include <new>
        #include <big/all.h>
        __global__ void kernel(int *p) {{ {statement}; }}
    """
    name = f"declared_{archs[0]}{len(statement)}"
    extension = project.extension(
        name, [project.write(f"{name}.cu", text)], cuda_archs=archs, **project.fields
    )

    sliced = extension.build()

    assert ("again unsliced" not in project.said()) == suffices
    monkeypatch.setenv("OPKILN_FAST_HEADERS", "0")
    assert device_code(sliced) == device_code(extension.build())


def test_a_function_that_another_declaration_gives_to_the_host_keeps_its_code(project):
    text = """
        #include <big/all.h>
        __host__ __device__ int seven();
        __device__ int seven() { return 7; }
        extern "C" int answer() { return seven(); }
    """
    project.write("both.cu", text)
    load = f"opkiln.load('both', ['both.cu'], framework='ctypes', cuda_archs='8.0', **{project.fields})"

    assert project.run(f"import signal; ops = {load}; signal.alarm(5); print(ops.answer())").strip() == "7"


@pytest.mark.parametrize("compiler", ["nvcc", "clang"])
def test_a_kernel_that_earlier_library_code_instantiates_is_there(project, monkeypatch, compiler):
    if compiler == "clang":
        use_clang(monkeypatch)
    text = "#define LATER\n#include <big/all.h>\nvoid launch(double *p) { fill_doubles(p); }"
    source = project.write("later.cu", text)

    library = project.extension("later", [source], cuda_archs="8.0", **project.fields).build()

    assert [line.split()[1] for line in kernels(library)] == ["_ZfillIdEvPT_"]


def test_a_source_with_an_extended_lambda_is_sliced(project, monkeypatch):
    text = """
        #include <big/all.h>
        template <class F> __global__ void apply(F f) { f(); }
        void launch(double *p) { apply<<<1, 1>>>([=] __device__ { *p = 3; }); }
    """
    fields = {"cuda_archs": "8.0", "cudaflags": ["--extended-lambda"], **project.fields}
    extension = project.extension("closure", [project.write("closure.cu", text)], **fields)

    sliced = extension.build()

    assert steps(project) == ["cicc", "cudafe++", "host", "ptxas"]
    monkeypatch.setenv("OPKILN_FAST_HEADERS", "0")
    assert device_code(sliced) == device_code(extension.build())


def test_the_front_ends_agree_on_the_name_of_an_anonymous_namespace(project):
    text = """
        #ifdef __CUDA_ARCH__
        int first = 1;
        #endif
        namespace { __global__ void kernel() {} }
        void launch() { kernel<<<1, 1>>>(); }
    """

    library = project.extension("named", [project.write("named.cu", text)], cuda_archs="compute_80").build()

    assert steps(project) == ["cicc", "cicc", "cudafe++", "host"]
    assert len(set(re.findall(rb"_GLOBAL__N__\w+?kernel", library.read_bytes()))) == 1


def test_a_flag_that_changes_the_steps_gets_plain_nvcc(project):
    assert declare(project, "kept", cudaflags=["--keep"]).load().answer() == 2
    assert re.search(r"(?m)nvcc .* --keep .* -c \S*kept.cu -MD", project.said())


def test_clang_compiles_both_sides_with_precompiled_heads(project, monkeypatch):
    use_clang(monkeypatch)
    monkeypatch.setenv("OPKILN_CACHE_SIZE", "5G")
    first = declare(project, "clang", archs="8.0+PTX")
    assert first.load().answer() == 2 and dumped(first.build()) == {"sm_80", "compute_80"}
    assert steps(project) == ["ptxas"]
    assert opkiln._cli.main(["warm", "--recent"]) == 0
    project.said()

    edited = declare(project, "clang", kernel=5, host=2, archs="8.0+PTX")

    assert edited.load().answer() == 4 and project.said().count("-include-pch") == 2
    code = device_code(edited.build())
    library = declare(project, "clang", kernel=6, host=2, archs="8.0+PTX").build()
    assert project.said().count("-include-pch") == 1 and device_code(library) != code
    assert b"__cudaRegisterFunction" in library.read_bytes()
    with pytest.raises(opkiln.BuildError, match=r"^\S*clang\.cu:4:.*oops"):
        declare(project, "clang", kernel="oops", archs="8.0+PTX").build()
    with pytest.raises(opkiln.UnavailableError, match="relocatable"):
        declare(project, "clang", cudaflags=["-rdc=true"]).build()
