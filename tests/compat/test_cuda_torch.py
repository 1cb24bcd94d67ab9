"""Beside a real CUDA build of torch. No GPU is needed to compile, link and import."""

import itertools
import json
import os
import re
import shutil
import sys

import pytest

from opkiln._gpu.cuda import nvcc
from tests import corpus
from tests.gpu.test_cuda import dumped, machine, no_nvcc, without_a_toolkit  # noqa: F401
from tests.installers import PYPROJECT, build
from tests.packaging.test_wheels import unpack
from tests.support import REPOSITORY, finish, program

USES_LIBRARIES = """
    #include <cublas_v2.h>
    #include <cudnn.h>
    #include <cusparse.h>
    #include <nccl.h>
    extern "C" int versions() {
      int blas = 0, nccl = 0, runtime = 0;
      cublasGetProperty(MAJOR_VERSION, &blas), ncclGetVersion(&nccl), cudaRuntimeGetVersion(&runtime);
      return blas * 100 + cudnnGetVersion() / 10000 * 10 + nccl / 10000;
    }
"""
# Each pattern matches arguments that only one of the two builders has, on purpose.
INTENDED = (
    r"-M.*|-[ox]\b.*|-c .*|.*\.o|--objdir-as-tempdir|--frandom-seed.*",  # its own outputs, the same in every build
    r"(-Xcompiler )?-f(file-prefix-map=.*|no-gnu-unique|no-canonical-system-headers)",  # see docs/cache.md
    r"-I .*/extras",
    r"-DOPKILN_WITH_CUDA",
    r"-[IL] (.*/(nvidia|trees)/.*|/usr/local/cuda.*|.*/(toolkit|other)/.*)",  # the toolkit's folders
    r"-I .*/(include/python3\.\d+|\.venv/include)",  # torch also names one that a virtual environment lacks
    r"-Wl,--(trace|verbose)|-lm|-lcudadevrt",
)


@pytest.fixture(autouse=True)
def beside_cuda_torch(project, monkeypatch):
    for name in ("CUDA_HOME", "CUDA_PATH", "CUDACXX", "CC", "CXX"):
        monkeypatch.delenv(name, raising=False)
        project.environment.pop(name, None)
    project.environment |= {"PYTHONPATH": str(corpus.cuda_torch()), "TORCH_CUDA_ARCH_LIST": "8.0"}


def arguments_in(log):
    """For each source, and for each link, the program and its arguments in one spelling."""
    found = {}
    for name, *words in map(json.loads, log.read_text().splitlines()):
        if (
            "-o" not in words
            or {"-E", "--dryrun"} & {*words}
            or "/tmpxft" in str(words)
            or "cudafe" in str(words)
            or "link.stub" in str(words)
        ):
            continue
        text = (
            "\0".join(words)
            .replace("--compiler-options", "-Xcompiler")
            .replace("-l:libcudart.so.13", "-lcudart")
        )
        text = re.sub(
            r"(^|\0)-(isystem|I|L)\0?", lambda match: f"{match[1]}-{match[2].replace('isystem', 'I')} ", text
        )
        text = re.sub(r"-c\0(?=.*-c\0)", "", text)  # torch gives it twice
        text = re.sub(r"(^|\0)(-X\w+|-M[TF]|-ccbin|-gencode|--param|-[cox])\0", r"\1\2 ", text).replace(
            "'", ""
        )
        plain = text.split("\0")
        step = next(
            (os.path.basename(word) for word in plain if word.startswith("-c ")),
            "-dlink" if "-dlink" in plain else "link",
        )
        found[step] = [
            name,
            *(word for word in plain if not any(re.fullmatch(pattern, word) for pattern in INTENDED)),
        ]
    return found


def test_the_commands_are_torchs(project):
    program("ninja")
    for name in ("a.cpp", "b.c", "s.S", "k.cu", "include/empty.h"):
        project.write(name, "")
    toolkit = nvcc.Installation("", os.path.dirname(os.path.dirname(real_nvcc())), (), (), (), (), {})
    (project.folder / "toolkit").mkdir()
    whole = (
        nvcc.with_nvvm(toolkit, f"{project.folder}/toolkit") or real_nvcc()
    )  # or opkiln would go round the wrapper
    for name, real in {
        "bin/cc": "gcc",
        "bin/c++": "g++",
        "toolkit/bin/nvcc": whole,
        "other/bin/nvcc": whole,
    }.items():
        script = f"""
            #!{sys.executable} -IS
            import json, os, sys
            with open(os.environ["COMMANDS"], "a") as log:
                print(json.dumps([{name!r}, *sys.argv[1:]]), file=log)
            if "-o" in sys.argv and ".torch." in log.name:
                sys.exit(open(sys.argv[sys.argv.index("-o") + 1], "w").close())
            os.execv({program(real)!r}, [{program(real)!r}, *sys.argv[1:]])
        """
        project.write(name, script).chmod(0o755)
    variables = {
        "CXX": project.root / "bin/c++",
        "CUDA_HOME": project.root / "toolkit",
        "TORCH_NO_COMPILER_WRAPPER": 1,
        "OPKILN_FAST_HEADERS": 0,  # the steps of a fast build come from these same commands
    }

    for builder in ("torch", "opkiln"):
        argv = [sys.executable, REPOSITORY / "tests/compat/builder_commands.py", builder]
        done = finish(project.spawn(argv, TORCH_EXTENSIONS_DIR=project.folder / "torch", **variables))
        assert done.returncode == 0 and "left to torch" not in done.stderr, done.stderr

    differences = {}
    for log in sorted(project.root.glob("*.torch.log")):
        theirs, ours = arguments_in(log), arguments_in(log.with_name(log.name.replace(".torch.", ".opkiln.")))
        assert theirs.keys() == ours.keys() and len(ours) >= 2, log
        for step, words in ours.items():
            # torch leaves nvcc its default host, and gives its device link flags that only a compile reads.
            moot = r"-ccbin .*/c\+\+" + r"|-D.*|--expt.*" * (step == "-dlink")
            # For a link, setuptools repeats the compile's flags, and has no run path of Python's own.
            # opkiln links the OpenMP runtime of a source that is compiled for it.
            moot += r"|-(D.*|O3|g|W[a-z-]+|fwrapv|fopenmp|Wl,-rpath,.*)" * (step == "link")
            if differing := {
                word for word in meaning(words) ^ meaning(theirs[step]) if not re.fullmatch(moot, word)
            }:
                differences[log.name, step] = {
                    word: "ours" if word in words else "torch's" for word in differing
                }
    assert differences == {}, differences
    assert len(list(project.root.glob("*.torch.log"))) == 6


def meaning(words):
    """Of several levels or standards the last counts, and the order of the user's libraries matters."""
    last = {mark: word for word in words for mark in ("-O", "-std") if word.startswith(mark)}
    libraries = dict.fromkeys(word for word in words if word in ("-lc10", "-ldl"))
    order = (f"{first} before {second}" for first, second in itertools.pairwise(libraries))
    return {*(word for word in words if not word.startswith(("-O", "-std"))), *last.values(), *order}


def test_what_opkiln_would_build_otherwise_is_left_to_torch(project):
    program("ninja")
    project.write("k.cu", "__global__ void kernel() {}")
    project.write("a.cpp", 'extern "C" int f() { return V; }')
    project.write(
        "main.py",
        """
        import ctypes, functools, setuptools, torch
        from torch.utils import cpp_extension as builder
        from unittest import mock

        def build(name, command, *sources, kind=builder.CppExtension):
            extension = kind(name, list(sources))
            command = command.with_options(no_python_abi_suffix=True)
            setuptools.setup(name=name, ext_modules=[extension], cmdclass={"build_ext": command}, script_args=["-q", "build_ext", "-i"])
            return f"./{name}.so"

        write = builder._write_ninja_file
        @functools.wraps(write)
        def for_another_gpu(**options):
            options["cflags"] = [*options["cflags"], "-DV=1"]
            options["cuda_post_cflags"] = [flag.replace("_80", "_90") for flag in options["cuda_post_cflags"] or ()]
            write(**options)
        with mock.patch.object(builder, "_write_ninja_file", for_another_gpu):
            build("replaced", builder.BuildExtension, "k.cu", kind=builder.CUDAExtension)
            print(ctypes.CDLL(builder.load("jit", ["a.cpp"], is_python_module=False)).f())

        class Wrapping(builder.BuildExtension):
            def build_extension(self, extension):
                compile = self.compiler.compile
                self.compiler.compile = lambda *sources, macros, **rest: compile(*sources, macros=[("V", "2 + sizeof(TORCH_API_INCLUDE_EXTENSION_H)")], **rest)
                super().build_extension(extension)
        print(ctypes.CDLL(build("wrapped", Wrapping, "a.cpp")).f())

        with mock.patch.object(torch.version, "hip", "7.0"), mock.patch.object(builder, "IS_HIP_EXTENSION", False):
            print(ctypes.CDLL(builder.load("rocm", ["a.cpp"], ["-DV=3"], with_cuda=True, is_python_module=False)).f())
        """,
    )

    done = project.command("run", "main.py", CUDA_HOME=os.path.dirname(os.path.dirname(real_nvcc())))

    assert re.findall(r"(?m)^\d$", done.stdout) == ["1", "6", "3"], done.stderr
    assert dumped(project.root / "replaced.so") == {"sm_90"} and not project.cached("libraries/*")
    assert re.findall(r"opkiln: (\w+) is left to torch's own builder: .* (\S+)", done.stderr) == [
        ("replaced", "_write_ninja_file"),
        ("jit", "_write_ninja_file"),
        ("wrapped", "compile"),
        ("rocm", "ROCm"),
    ]


def real_nvcc():
    from opkiln._gpu.cuda.places import Place

    return f"{Place('PATH', 'nvcc', program('nvcc')).home()}/bin/nvcc"


def test_patching_asks_nothing_of_cuda_and_serves_the_private_loader(project, machine):  # noqa: F811
    project.write("k.cu", '__global__ void kernel() {}\nextern "C" int f() { return 5; }')
    code = """
        import ctypes, sys, torch, opkiln.compat.torch
        asked, torch.cuda.is_available = [], lambda: asked.append(1)
        opkiln.compat.torch.patch()
        print(asked)
        from torch.utils.cpp_extension import CUDAExtension, _jit_compile
        print(CUDAExtension("k", ["k.cu"]).include_dirs[-1].endswith("nvidia/cu13/include"))
        options = dict(with_cuda=None, is_python_module=False, is_standalone=False)
        try:  # as for a torch from before SYCL
            _jit_compile("k", ["k.cu"], None, None, None, None, "out", False, **options)
        except TypeError as error:
            print("_jit_compile() missing" in str(error))
        print(ctypes.CDLL(_jit_compile("k", ["k.cu"], None, None, None, None, None, "out", False, with_sycl=None, **options)).f())
    """

    assert project.run(code, **machine(80, 86), TORCH_CUDA_ARCH_LIST=None).split() == [
        "[]",
        "True",
        "True",
        "5",
    ]
    assert dumped(project.root / "out/k.so") == {"sm_80", "sm_86", "compute_86"}


@pytest.mark.parametrize("toolkit", ["wheels", "system"])
def test_the_wheels_libraries_compile_link_and_load(project, toolkit):
    project.write("uses.cpp", USES_LIBRARIES)
    code = """
        fields = dict(cuda="required", libraries=["cublas", "cudnn", "nccl"], ldflags=["-lcudart"])
        print(opkiln.load("uses", ["uses.cpp"], framework="ctypes", **fields).versions())
    """.replace("\n        ", "\n")
    variables = no_nvcc() if toolkit == "wheels" else {"CUDACXX": program("nvcc")}

    assert project.run(without_a_toolkit(code), **variables) == "1392"


def test_a_prebuilt_library_finds_the_wheels_libraries(project):
    project.write("pyproject.toml", PYPROJECT)
    project.write("mypkg/__init__.py", "")
    project.write("mypkg/uses.cpp", USES_LIBRARIES)
    fields = 'framework = "ctypes", sources = ["uses.cpp"], cuda = "required", libraries = ["cublas", "cudnn", "nccl"]'
    project.write("mypkg/opkiln.toml", f"extensions.uses = {{ {fields} }}")
    site = unpack(project, build(project, OPKILN_PREBUILD="all", **no_nvcc())[0])
    code = (
        "ext = opkiln.Extension.from_package('mypkg', 'uses'); print(ext.ops.versions(), ext.status().origin)"
    )

    assert project.run(code, cwd=site, OPKILN_JIT=0) == "1392 prebuilt"


def test_cmake_finds_torch_with_the_wheels_alone(project):
    project.write(
        "a.cpp",
        "#include <c10/cuda/CUDAFunctions.h>\n#include <cusparse.h>\nvoid *count = (void *)c10::cuda::device_count;",
    )
    project.write(
        "CMakeLists.txt",
        """
        cmake_minimum_required(VERSION 3.20)
        project(a CXX)
        set(CMAKE_CXX_STANDARD 20)
        find_package(Torch REQUIRED)
        add_library(a SHARED a.cpp)
        target_link_libraries(a PRIVATE torch)
        """,
    )
    code = "print(opkiln.load('a', framework='torch', cuda='required', cmake={'target': 'a'}))"

    done = finish(project.start(without_a_toolkit(code), **no_nvcc(), OPKILN_VERBOSE=1))

    assert done.stdout == "<operators of 'a': >\n", done.stderr
    assert not any("/usr/local/cuda" in path.read_text() for path in project.cached("trees/*/*/build.ninja"))


def test_a_cu_file_with_atens_cuda_headers_is_sliced_at_the_first_try(project):
    shutil.copytree(corpus.cuda_torch() / "nvidia/cu13/include", project.folder / "outside")
    project.write("wide.h", "struct uint128_t { static constexpr int native = 1; };")
    project.write(
        "k.cu",
        """
        #include <ATen/ATen.h>
        #include <ATen/cuda/CUDAContext.h>
        #include "wide.h"
        #ifndef TORCH_CHECK_ARG
        #define TORCH_CHECK_ARG(condition, number) TORCH_CHECK(condition)
        #endif
        __global__ void kernel(at::Half *p) { *p = uint128_t::native; }
        void launch(at::Tensor x) { kernel<<<1, 1, 0, at::cuda::getCurrentCUDAStream()>>>(x.data_ptr<at::Half>()); }
        """,
    )
    code = "import opkiln.compat.torch as compat; print(compat.load('k', 'k.cu', is_python_module=False, verbose=True))"

    done = finish(project.start(code, CUDA_INC_PATH=project.folder / "outside", CUDACXX=program("nvcc")))

    assert done.stderr.count("/cicc ") == 1 and "--device" in done.stderr and " again" not in done.stderr
    assert dumped(done.stdout.strip()) == {"sm_80"}
