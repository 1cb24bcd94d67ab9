"""Kernels that really launch. They need a GPU, nvcc, and CUDA builds of torch and JAX."""

import shutil
import sys

import pytest

import opkiln
from opkiln._gpu.cuda import devices
from tests.fast_headers.library import write_library
from tests.installers import PYPROJECT, build
from tests.packaging.test_wheels import unpack
from tests.portable import examples
from tests.portable.test_builds import ON_THE_GPU, WITH_WORKSPACE, shift
from tests.support import REPOSITORY, clang, output_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not devices.visible(), reason="no GPU is visible")]

LAUNCH = """
    #ifdef SPLIT
    __device__ int part();
    #else
    __device__ int part() { return 7; }
    #endif
    __global__ void kernel(int *p) { *p = part(); }
    extern "C" int launch() {
      int *device, result = 0;
      cudaMalloc(&device, sizeof(int));
      kernel<<<1, 1>>>(device);
      if (cudaError_t error = cudaGetLastError()) return -error;
      cudaMemcpy(&result, device, sizeof(int), cudaMemcpyDeviceToHost);
      return result;
    }
"""
LOAD = (
    "ext = opkiln.Extension('k', ['k.cu'], framework='ctypes'); print(ext.ops.launch(), ext.status().origin)"
)
TORCH_KERNEL = """
    __global__ void kernel(float *x) { x[threadIdx.x] += STEP; }
    torch::Tensor bump(torch::Tensor x) { kernel<<<1, x.numel()>>>(x.data_ptr<float>()); return x; }
"""


@pytest.fixture(autouse=True)
def kernel(project, monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    project.write("k.cu", LAUNCH)


def own():
    return "{}.{}".format(*devices.visible()[0])


def test_the_visible_gpu_is_found_without_a_context_so_a_fork_can_still_launch(project):
    code = """
        import os
        ext = opkiln.Extension('k', ['k.cu'], framework='ctypes')
        ext.load()
        if os.fork() == 0:
            os._exit(ext.ops.launch())
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        import torch
        from opkiln._gpu.cuda import devices as gpu
        print(gpu.visible()[0] == torch.cuda.get_device_capability())
    """

    assert project.run(code).split() == ["7", "True"]


def test_a_library_from_a_login_node_launches_with_no_compile(project):
    project.run(
        "opkiln.Extension('k', ['k.cu'], framework='ctypes').build()",
        CUDA_VISIBLE_DEVICES="",
        TORCH_CUDA_ARCH_LIST=f"7.5 {own()}",
    )

    assert project.run(LOAD, OPKILN_JIT=0) == "7 cache"


@pytest.mark.parametrize(
    "archs", ["7.5", "compute_75", "8.0", "8.6+PTX", "9.0", "9.0a", "compute_90a", "10.0f", "12.0+PTX"]
)
def test_a_library_is_accepted_exactly_when_it_launches(project, archs):
    extension = project.extension("k", ["k.cu"], cuda_archs=archs)

    launched = project.run(f"import ctypes; print(ctypes.CDLL({str(extension.build())!r}).launch())") == "7"

    assert extension.status().available == launched
    if not launched:
        with pytest.raises(opkiln.LoadError, match="none of it runs on this"):
            extension.load()


def test_relocatable_device_code_launches_and_an_edit_takes_effect(project):
    extension = project.extension("k", ["*.cu"], cudaflags=["-rdc=true"], defines={"SPLIT": 1})

    for value in (8, 9):
        project.write("part.cu", f"__device__ int part() {{ return {value}; }}")
        assert extension.load().launch() == value


def test_a_cmake_project_launches(project):
    project.write(
        "CMakeLists.txt", "cmake_minimum_required(VERSION 3.18)\nproject(k CUDA)\nadd_library(k SHARED k.cu)"
    )

    assert project.extension("k", cmake={"target": "k"}, cuda="required").ops.launch() == 7


def test_a_wheel_of_the_torch_example_launches_as_prebuilt(project):
    shutil.copytree(REPOSITORY / "examples/cuda", project.root / "mypkg")
    assert output_of(project.spawn([sys.executable, "mypkg/main.py"])) == "[0.0, 3.0, 6.0] cuda"
    project.write("pyproject.toml", PYPROJECT)
    project.write("mypkg/__init__.py", "")
    project.write(
        "mypkg/opkiln.toml",
        f"[extensions.axpy]\nframework = 'torch'\nsources = ['axpy.c*']\ncuda_archs = '{own()}'",
    )

    site = unpack(project, build(project, OPKILN_PREBUILD="all")[0])

    code = "import torch; x = torch.ones(1).cuda(); print(opkiln.Extension.from_package('mypkg', 'axpy').ops.axpy(2, x, x).item())"
    assert project.run(code, cwd=site, OPKILN_JIT=0) == "3.0"


def test_torchs_load_inline_launches(project):
    code = f"""
        import torch
        from opkiln.compat.torch import load_inline
        module = load_inline("bump", "torch::Tensor bump(torch::Tensor);", {TORCH_KERNEL!r}, functions="bump", extra_cuda_cflags=["-DSTEP=2 -O2"])
        print(module.bump(torch.ones(2).cuda()).tolist())
    """

    assert project.run(code) == "[3.0, 3.0]"


def test_an_unchanged_setup_py_with_a_device_link_launches(project):
    project.write("part.cu", "__device__ float step() { return 4; }")
    binding = 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("bump", bump); }'
    project.write(
        "bump.cu",
        f"#include <torch/extension.h>\n__device__ float step();\n#define STEP step()\n{TORCH_KERNEL}{binding}",
    )
    project.write(
        "setup.py",
        """
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension
        extension = CUDAExtension("bump", ["bump.cu", "part.cu"], dlink=True, extra_compile_args={"cxx": [], "nvcc": ["-rdc=true"]})
        setup(name="bump", ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
        """,
    )

    done = project.command("run", "setup.py", "build_ext", "--inplace")

    assert done.returncode == 0, done.stderr
    assert project.run("import torch, bump; print(bump.bump(torch.ones(1).cuda()).item())") == "5.0"


def test_a_jax_handler_launches_under_jit(project):
    project.write(
        "twice.cu",
        """
        #include "xla/ffi/api/ffi.h"
        namespace ffi = xla::ffi;
        __global__ void kernel(const float *x, float *y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }
        ffi::Error Twice(cudaStream_t stream, ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y) {
          kernel<<<1, x.element_count(), 0, stream>>>(x.typed_data(), y->typed_data());
          return ffi::Error::Success();
        }
        XLA_FFI_DEFINE_HANDLER_SYMBOL(twice_cuda, Twice, ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>()
                                                             .Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>());
        """,
    )
    code = """
        import jax
        ops = opkiln.load("twice", ["twice.cu"], framework="jax")
        y = jax.jit(lambda x: ops.twice(jax.ShapeDtypeStruct(x.shape, x.dtype))(x))(jax.numpy.arange(3.0))
        print(y.tolist(), y.device.platform)
    """

    assert project.run(code, XLA_PYTHON_CLIENT_PREALLOCATE="false") == "[0.0, 2.0, 4.0] gpu"


def test_a_portable_operator_runs_on_each_frameworks_current_stream(project):
    project.write("a.cpp", shift(1))
    project.write("b.cu", ON_THE_GPU)
    code = """
        import jax, torch
        shift = opkiln.load('shifts', ['a.cpp', 'b.cu'], framework='portable').shift
        print(shift(torch.zeros(1)).item(), shift(torch.zeros(4, device='cuda', dtype=torch.half)[::2]).sum().item())
        print(jax.jit(shift)(jax.numpy.zeros(1)).item(), shift(jax.device_put(jax.numpy.zeros(1), jax.devices('cpu')[0])).item())
        # Capturing fails for a launch on any other stream.
        x, graph = torch.zeros(1, device='cuda'), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = shift(x)
        x.fill_(5)
        graph.replay()
        print(y.item())
        for size in (13, 14):
            try:
                shift(torch.zeros(size, device='cuda'))
            except RuntimeError as error:
                print(str(error).split()[1])
    """

    printed = project.run(code, XLA_PYTHON_CLIENT_PREALLOCATE="false")

    assert printed.split() == ["1.0", "4.0", "2.0", "1.0", "7.0", "unlucky", "invalid"]


@pytest.mark.parametrize("compiler", ["nvcc", "clang"])
def test_a_sliced_source_launches_after_each_edit_to_its_kernel(project, monkeypatch, compiler):
    if compiler == "clang":
        monkeypatch.setenv("CUDACXX", clang())
    extension = project.extension("k", ["k.cu"], **write_library(project))

    for value in (2, 3):
        project.write(
            "k.cu", "#include <big/all.h>\n" + LAUNCH.replace("return 7", f"return square({value})")
        )
        assert extension.load().launch() == value * value


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("name", examples.CHECKS)
def test_each_portable_example_agrees_with_its_reference(project, name, framework):
    code = f"""
        import {framework}
        from tests.portable import examples
        make = lambda x: {"torch.tensor(x).cuda()" if framework == "torch" else "jax.device_put(x, jax.devices('gpu')[0])"}
        examples.{name}(examples.extension("{name}").ops, make)
        print("agrees")
    """

    assert project.run(code, cwd=REPOSITORY, XLA_PYTHON_CLIENT_PREALLOCATE="false") == "agrees"


def test_a_portable_operator_gets_a_workspace_a_count_and_a_traced_scalar_on_the_gpu(project):
    project.write("a.cu", WITH_WORKSPACE)
    code = """
        import jax, torch
        ramp = opkiln.load("ramps", "a.cu", framework="portable").ramp
        print(ramp(300, 2.0, device=torch.device("cuda"))[-1].item())
        y, count = jax.jit(lambda step: ramp.padded(300, step, device=jax.devices("gpu")[0]))(3.0)
        print(y[-2:].tolist(), count.item())
    """

    assert project.run(code, XLA_PYTHON_CLIENT_PREALLOCATE="false") == "596.0\n[894.0, 0.0] 299"


def test_the_emulator_gives_what_the_device_gives(project):
    code = """
        import torch
        from tests.emulator import checks
        ops, make = checks.extension().ops, lambda x: torch.tensor(x, device="%s")
        print([checks.check(ops, name, make) for name in checks.CASES])
    """

    on_device = project.run(code % "cuda", cwd=REPOSITORY)

    assert on_device == project.run(code % "cpu", cwd=REPOSITORY, OPKILN_EMULATE=1)
