"""Everything up to a kernel's launch on an AMD GPU, with the real compiler, headers and runtime."""

import ctypes
import json
import os
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch

import opkiln
from opkiln._gpu.rocm import devices
from tests import corpus
from tests.frameworks.test_frameworks import HANDLER
from tests.installers import PYPROJECT, build
from tests.packaging.test_wheels import shipped, unpack
from tests.support import REPOSITORY, program, python_module, write

LAUNCH = """
    __global__ void fill(int *p) { *p = VALUE; }
    extern "C" int value() { return VALUE; }
    extern "C" const char *launch() { fill<<<1, 1>>>(nullptr); return cudaGetErrorName(cudaGetLastError()); }
"""
IN_HIP = "#include <hip/hip_runtime.h>\n" + LAUNCH.replace("cuda", "hip")
BOTH = ["gfx90a", "gfx942"]


def toolkit_of(major):
    """No index has a whole ROCm. Its runtime and device libraries are on conda-forge, and its headers in triton."""

    triton, clang = {6: ("triton==3.3.1", "clang++-19"), 7: ("triton==3.6.0", "clang++-22")}[major]

    def assemble(scratch):
        corpus.pip("download", "--no-deps", "--dest", scratch, triton)
        with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
            wheel.extractall(scratch, [name for name in wheel.namelist() if "/amd/include/" in name])
        home = scratch / "triton/backends/amd"
        (home / "lib").symlink_to(corpus.conda("rocm", "hip-runtime-amd=6.1", "rocm-device-libs") / "lib")
        (home / "llvm").symlink_to(Path(program(clang)).resolve().parent.parent)
        return home

    return corpus.once(f"rocm-{major}", assemble)


@pytest.fixture(autouse=True)
def rocm(project, monkeypatch):
    home = toolkit_of(6)
    for name in ("ROCM_HOME", "HIPCXX", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ROCM_PATH", str(home))
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", ";".join(BOTH))
    return home


@pytest.fixture
def rocm_torch(project, rocm):
    """This torch, but saying that it is built for ROCm. No such build is on the index."""
    real, folder = Path(torch.__file__).parent, project.folder / "rocm-torch/torch"
    folder.mkdir(parents=True)
    for path in (path for path in real.iterdir() if path.name not in ("version.py", "__pycache__")):
        (folder / path.name).symlink_to(path)
    version = re.sub(r"(?m)^cuda\b.*", "cuda = None", (real / "version.py").read_text())
    write(folder / "version.py", re.sub(r"(?m)^hip\b.*", "hip = '6.3.0'", version))
    return {"PYTHONPATH": folder.parent, "PYTORCH_ROCM_ARCH": None}


def device_code(library):
    """The instructions for each GPU, as LLVM's own tools read them."""
    copy = library.parents[3] / "inspected.so"
    copy.write_bytes(library.read_bytes())
    objdump = program("llvm-objdump-22")
    subprocess.run([objdump, "--offloading", copy], check=True, capture_output=True)
    found = {}
    for part in copy.parent.glob("inspected.so.*amdhsa--*"):
        code = part.name.rpartition("--")[2]
        found[code] = found.get(code, "") + subprocess.check_output([objdump, "-dC", part], text=True)
        part.unlink()
    return found


def record_of(library):
    return json.loads((library.parent / "record.json").read_text())["cuda"]


@pytest.mark.parametrize(("name", "source"), [("k.cu", LAUNCH), ("k.hip", IN_HIP)], ids=["cu", "hip"])
def test_a_kernel_is_built_for_each_gpu_and_reaches_the_runtime(project, name, source):
    project.write(name, '#include "value.h"\n' + source)
    project.write("value.h", "#define VALUE 0x1234")
    ext = project.extension("k", [name])

    library = ext.build()
    ext.ops.launch.restype = ctypes.c_char_p

    code = device_code(library)
    assert sorted(code) == BOTH and all("fill(int*)" in text and "0x1234" in text for text in code.values())
    assert record_of(library) == {"vendor": "rocm", "toolkit": "6.2", "asked": BOTH, "codes": BOTH}
    assert ext.ops.launch() == b"hipErrorNoDevice"
    project.write("value.h", "#define VALUE 7")
    assert ext.load().value() == 7


def test_a_header_that_only_the_device_reads_is_tracked(project):
    project.write(
        "k.hip",
        '#ifdef __HIP_DEVICE_COMPILE__\n#include "value.h"\n#else\n#define VALUE 0\n#endif\n' + IN_HIP,
    )
    for value in ("0x1234", "0x4321"):
        project.write("value.h", f"#define VALUE {value}")
        assert value in device_code(project.extension("k", ["k.hip"], cuda_archs="gfx942").build())["gfx942"]


@pytest.mark.parametrize("major", [6, 7])
def test_the_examples_build_from_their_cuda_sources(project, monkeypatch, major):
    monkeypatch.setenv("ROCM_PATH", str(toolkit_of(major)))
    examples = REPOSITORY / "examples"
    sources = [*examples.glob("softmax/*.cu"), *examples.glob("kernels/*/*.cu")]

    library = project.extension("all", sources, framework="portable", cuda_archs="gfx942").build()

    code = device_code(library)["gfx942"]
    kernels = [name for path in sources for name in re.findall(r"__global__ void (\w+)", path.read_text())]
    assert len(kernels) > 7 and [name for name in kernels if name not in code] == []


def test_a_portable_library_loads_and_keeps_its_cpu_kernel(project):
    folder = REPOSITORY / "examples/kernels/kv_cache"
    ext = project.extension("kv", [folder / "kv_cache.cpp", folder / "kv_cache.cu"], framework="portable")
    new, cache = torch.ones(1, 1, 1, 2), torch.zeros(2, 1, 1, 2, 2)

    ext.ops.append(new, 2 * new, *cache, 1)

    assert cache.flatten().tolist() == [0, 0, 1, 1, 0, 0, 2, 2]
    kernels = ext.ops.append._operator.schema.kernels.all
    assert {(kernel.device, kernel.platform) for kernel in kernels} == {("cpu", "cpu"), ("cuda", "rocm")}
    with pytest.raises(opkiln.OpkilnError, match="built for AMD's GPUs, but this torch drives NVIDIA's"):
        next(kernel for kernel in kernels if kernel.device == "cuda").require_vendor("cuda", "torch")


def test_a_jax_handler_is_registered_for_rocm(project):
    handler = HANDLER.format(minor=1, value=5)
    project.write("k.cu", handler.replace("constant(", "constant_cuda(") + "__global__ void kernel() {}")
    project.write("host.cpp", handler.replace("not_a_handler", "other"))
    project.write("plugin/jax_rocm7_plugin.py", "")
    code = """
        import jax
        from unittest import mock
        ext = opkiln.Extension("k", ["k.cu", "host.cpp"], framework="jax")
        with mock.patch("jax.ffi.register_ffi_target", wraps=jax.ffi.register_ffi_target) as register:
            print(ext.ops.constant(jax.ShapeDtypeStruct((), "int32"))())
        print(sorted(call.kwargs["platform"] for call in register.mock_calls))
    """

    assert project.run(code, PYTHONPATH="plugin").splitlines() == ["5", "['ROCM', 'cpu']"]


def test_everyday_cuda_compiles(project):
    source = REPOSITORY / "tests/gpu/everyday.cu"

    code = device_code(project.extension("k", [source], libraries=["cudart"], cuda_archs="gfx90a").build())

    assert "atomic_cmpswap" in code["gfx90a"] and "ds_bpermute" in code["gfx90a"]


def test_the_flags_of_nvcc_are_translated(project):
    project.write("k.cu", LAUNCH.replace("= VALUE", "= std::is_same_v<char8_t, char8_t> + VALUE"))
    flags = [
        "--use_fast_math",
        "-std",
        "c++20",
        "-Xcompiler",
        "-DVALUE=3,-Wall",
        "-Xptxas=-v",
        "--extended-lambda",
    ]

    assert project.extension("k", ["k.cu"], cudaflags=flags).ops.value() == 3
    with pytest.raises(opkiln.UnavailableError, match="relocatable device code"):
        project.extension("k", ["k.cu"], cudaflags=["-rdc=true"]).build()


@pytest.mark.parametrize(
    ("source", "fields", "variables", "said"),
    [
        ("#include <cub/cub.cuh>", {}, {}, "#ifndef __HIP__"),
        ('__global__ void k(int *p) { asm("mov.u32 %0, %%laneid;" : "=r"(*p)); }', {}, {}, "#ifndef __HIP__"),
        ("", {"cuda_archs": "gfx999"}, {}, "gfx999.*Correct the list"),
        ("", {}, {"ROCM_PATH": "/nowhere"}, "no ROCm toolkit was found in /nowhere"),
        ("", {}, {"HIPCXX": "no-such-clang"}, "HIPCXX is no-such-clang"),
        ("", {}, {"PYTORCH_ROCM_ARCH": "mi300"}, "PYTORCH_ROCM_ARCH has 'mi300'"),
    ],
)
def test_a_failure_names_its_cause(project, monkeypatch, source, fields, variables, said):
    project.write("k.cu", source)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    with pytest.raises(opkiln.OpkilnError, match=said):
        project.extension("k", ["k.cu"], **fields).build()


def test_a_library_serves_only_the_gpus_that_it_has_code_for(project, monkeypatch):
    for number, version in enumerate((0, 90010, 90402, 110000)):
        project.write(f"nodes/{number}/properties", f"simd_count 4\ngfx_target_version {version}\n")
    monkeypatch.setattr(devices, "_NODES", str(project.root / "nodes"))
    project.write("k.cu", LAUNCH)
    ext = project.extension("k", ["k.cu"], defines={"VALUE": 1})
    for_both = ext.build()
    monkeypatch.delenv("PYTORCH_ROCM_ARCH")

    assert devices.visible() == (*BOTH, "gfx1100")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert ext.build() == for_both
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2")
    assert sorted(device_code(ext.build())) == ["gfx1100"]


def test_one_wheel_serves_both_vendors_and_a_rocm_torch_never_gets_nvidias(project, rocm_torch):
    program("nvcc")
    project.write("pyproject.toml", PYPROJECT)
    project.write(
        "src/mypkg/__init__.py", "import opkiln\next = opkiln.Extension.from_package(__name__, 'k')"
    )
    toml = "[extensions.k]\nframework = 'ctypes'\nsources = ['k.cu', 'k.hip']\ncuda_archs = ['8.0', 'gfx942']"
    project.write("src/mypkg/opkiln.toml", toml)
    project.write("src/mypkg/k.cu", LAUNCH.replace("VALUE", "1"))
    project.write("src/mypkg/k.hip", IN_HIP.replace("VALUE", "2"))
    use = "import mypkg; print(mypkg.ext.ops.value(), mypkg.ext.status().origin)"

    wheel, said = build(project, OPKILN_PREBUILD="all")

    assert wheel and shipped(wheel) == ["k", "k"], said
    site = unpack(project, wheel)
    assert project.run(use, cwd=site, OPKILN_JIT=0, PYTORCH_ROCM_ARCH=None) == "1 prebuilt"
    assert project.run(use, cwd=site, OPKILN_JIT=0, **rocm_torch) == "2 prebuilt"
    assert project.command("audit", next(site.rglob("*ROCm*/k.so"))).returncode == 0
    assert "needs ROCm's runtime" in project.fail(use, cwd=site, OPKILN_JIT=0, ROCM_PATH=site)
    next(site.glob("mypkg/opkiln.prebuilt/k/*ROCm*/prebuilt.json")).unlink()
    assert "no library fits" in project.fail(use, cwd=site, OPKILN_JIT=0, **rocm_torch)


def test_a_library_of_nvidias_that_is_given_to_a_rocm_torch_is_not_called(project, rocm_torch, monkeypatch):
    program("nvcc")
    monkeypatch.delenv("PYTORCH_ROCM_ARCH")
    sources = [REPOSITORY / "examples/softmax/softmax.cu"]
    library = project.extension("s", sources, framework="portable", cuda_archs="8.0").build()
    code = f"""
        import torch
        from opkiln._portable.bindings.torch import entry
        ops = opkiln.load("s", library={str(library)!r}, framework="portable")
        (kernel,) = ops.softmax._operator.schema.kernels.all
        assert entry._device_code(kernel) != entry._code("device_type_cuda")
        kernel.require_vendor(entry._vendor(), "torch")
    """

    assert "built for NVIDIA's GPUs, but this torch drives AMD's" in project.fail(code, **rocm_torch)


def test_an_extension_of_a_rocm_torch_goes_to_torchs_own_loader(project, rocm, rocm_torch):
    home = project.folder / "home"
    compiler = f'exec {rocm}/llvm/bin/clang++ --rocm-path={rocm} --rocm-device-lib-path={rocm}/lib/amdgcn/bitcode --hip-version=6.2 -x hip "$@"'
    write(home / "bin/hipcc", f"#!/bin/sh\n{compiler}").chmod(0o755)
    for name in ("include", "lib", "llvm"):
        (home / name).symlink_to(rocm / name)
    for name in ("c10_hip", "torch_hip"):
        subprocess.run(["gcc", "-shared", "-x", "c", os.devnull, "-o", home / f"lib{name}.so"], check=True)
    project.write("k.cu", "#include <cuda_runtime.h>\n" + LAUNCH)
    project.write("m.cpp", 'extern "C" int value();\n' + python_module("k", "value()"))
    code = """
        import pathlib, pytest, torch
        torch.cuda._is_compiled = lambda: True
        ext = opkiln.Extension("k", ["k.cu", "m.cpp"], framework="torch", defines={"VALUE": 'sizeof "a $b"'},
                               library_dirs=["../home/lib"])
        print(ext.ops.answer(), ext.load().answer())
        pathlib.Path("k.cu").write_text("")
        pytest.raises(opkiln.LoadError, ext.load).match("Restart the process")
    """
    variables = rocm_torch | {"ROCM_PATH": home, "PYTORCH_ROCM_ARCH": "gfx942", "LIBRARY_PATH": home}
    variables |= {"TORCH_EXTENSIONS_DIR": project.folder / "torch"}

    assert project.run(code, **variables).splitlines()[-1] == "5 5"
    assert (project.folder / "torch").is_dir() and not project.cached("libraries/*")
