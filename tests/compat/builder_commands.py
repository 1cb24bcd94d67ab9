"""`builder_commands.py torch|opkiln` builds each declaration, and leaves the compilers' arguments in NAME.log."""

import contextlib
import os
import sys
from unittest import mock

import setuptools

if sys.argv[1] == "opkiln":
    from opkiln.compat.torch import patch

    patch()

from torch.utils import cpp_extension as builder


def load(*sources, **options):
    return lambda name: builder.load(name, list(sources), is_python_module=False, **options)


def setup(kind, *sources, **options):
    def build(name):
        extension = getattr(builder, kind)(name, list(sources), **options)
        commands = {"build_ext": builder.BuildExtension}
        setuptools.setup(
            name=name, ext_modules=[extension], cmdclass=commands, script_args=["-q", "build_ext", "-i"]
        )

    return build


def changed(build, variables=(), **attributes):
    def build_with_changes(name):
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.multiple(builder, IS_LINUX=True, **attributes),
        ):
            build(name)

    return build_with_changes


HERE = os.getcwd()
DECLARATIONS = {
    "flags": load("a.cpp", "b.c", "s.S", extra_cflags=["-O2 -DA=1", "-std=c++17"], extra_ldflags=["-lm", "-Wl,-z,now"], extra_include_paths=["include"]),
    "cuda": load("a.cpp", "k.cu", extra_cuda_cflags=["-O1", "--use_fast_math", "-Xptxas -O2"], extra_ldflags=["-lcudart"]),
    "changed": changed(
        load("k.cu"),
        {"TORCH_CUDA_ARCH_LIST": "Ada", "CC": f"{HERE}/bin/cc", "CUDA_INC_PATH": f"{HERE}/include"},
        COMMON_NVCC_FLAGS=["--expt-extended-lambda"],
        CUDA_HOME=f"{HERE}/other",
    ),
    "chosen": changed(
        load("k.cu", extra_cuda_cflags=["-gencode", "arch=compute_90,code=sm_90", "-std=c++17"]),
        {"PYTORCH_NVCC": f"{HERE}/other/bin/nvcc -DWRAPPED", "NVCC_CCBIN": f"{HERE}/bin/c++"},
    ),
    "module": setup(
        "CppExtension", "a.cpp", "b.c", define_macros=[("A", "1"), ("B", None)], undef_macros=["NDEBUG"], include_dirs=[f"{HERE}/include"],
        extra_compile_args=["-O1", "-fopenmp"], libraries=["m"], extra_link_args=["-ldl", "-s"], py_limited_api=True,
    ),
    "linked": setup("CUDAExtension", "a.cpp", "k.cu", dlink=True, extra_compile_args={"cxx": ["-O1"], "nvcc": ["-dc", "-O2"]}),
}  # fmt: skip

for name, build in DECLARATIONS.items():
    os.environ["COMMANDS"] = f"{HERE}/{name}.{sys.argv[1]}.log"
    with (
        contextlib.suppress(OSError) if sys.argv[1] == "torch" else contextlib.nullcontext()
    ):  # nothing was linked
        build(name)
