"""Everything up to a kernel's launch, with the real nvcc. Only the GPUs are made up."""

import ctypes
import json
import os
import re
import shutil
import subprocess

import psutil
import pytest

import opkiln
from opkiln._base.settings import read_settings
from opkiln._builder.runner import share_out
from opkiln._gpu.cuda import devices, places
from opkiln._gpu.cuda.fitness import runs_on
from opkiln._gpu.cuda.selection import CudaSelection
from opkiln._platform import resources
from opkiln._spec.architectures import gpu_codes
from opkiln._spec.request import Request
from opkiln._target import find_framework
from tests import corpus
from tests.contents import cuobjdump
from tests.frameworks.test_frameworks import HANDLER
from tests.installers import PYPROJECT, build
from tests.packaging.test_wheels import shipped, unpack
from tests.support import finish, program, write
from tests.torch_builds import needs_cpu_build

KERNEL = '#include "value.h"\n__global__ void kernel(int *p) { *p = VALUE; }\nextern "C" int on_device() { return VALUE; }'
HOST = 'extern "C" int has_cuda() {\n#ifdef OPKILN_WITH_CUDA\nreturn 1;\n#endif\nreturn 0; }'
NVML = """
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    static int number(const char *name, long index) { return atoi(getenv(name) + 4 * index); }
    int nvmlInit_v2(void) { return 0; }
    int nvmlShutdown(void) { return 0; }
    int nvmlDeviceGetCount_v2(int *count) { *count = (strlen(getenv("GPUS")) + 1) / 4; return 0; }
    int nvmlDeviceGetHandleByIndex_v2(int index, long *handle) { *handle = index; return 0; }
    int nvmlDeviceGetUUID(long handle, char *text, int size) { snprintf(text, size, "GPU-%ldabc", handle); return 0; }
    int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
      *major = number("GPUS", handle) / 10, *minor = number("GPUS", handle) % 10;
      return 0;
    }
    int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = number("DRIVER", 0); return 0; }
"""
LOAD = "ext = opkiln.Extension('k', ['k.cu'], framework='ctypes'); print(ext.ops.on_device(), ext.status().origin)"


def pip_toolkit():
    return corpus.installed("cuda-toolkit", *corpus.cuda_extra(), "cuda-toolkit==13.0.*")


@pytest.fixture(scope="module")
def nvcc():
    return shutil.which("nvcc") or str(pip_toolkit() / "nvidia/cu13/bin/nvcc")


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """Variables that give a process these GPUs, in the order of their bus."""
    folder = tmp_path_factory.mktemp("nvml")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", write(folder / "a.c", NVML), "-o", folder / "libnvidia-ml.so.1"],
        check=True,
    )

    def with_gpus(*gpus, driver=99000):
        return {"LD_LIBRARY_PATH": folder, "GPUS": " ".join(f"{gpu:3}" for gpu in gpus), "DRIVER": driver}

    return with_gpus


@pytest.fixture(autouse=True)
def sources(project, nvcc, monkeypatch):
    for name in ("CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    project.environment |= {"CXX": "g++", "CUDACXX": project.wrapper("nvcc", nvcc)}
    for name in ("CXX", "CUDACXX"):
        monkeypatch.setenv(name, project.environment[name])
    project.write("k.cu", KERNEL)
    project.write("value.h", "#define VALUE 1")
    project.write("host.cpp", HOST)


def compiled(project):
    return [
        name for name in project.compiled() if name != "x.cu"
    ]  # the dry run that asks nvcc for its folders


def dumped(path):
    listing = subprocess.run(
        [cuobjdump(), "--all-fatbin", "--list-elf", "--list-ptx", path], capture_output=True, text=True
    ).stdout
    return {
        f"{'sm' if kind == 'cubin' else 'compute'}_{number}"
        for number, kind in re.findall(r"sm_(\w+)\.(cubin|ptx)", listing)
    }


def record_of(path):
    return json.loads(path.with_name("record.json").read_text())


def without_a_toolkit(code):
    return f"import opkiln._gpu.cuda.places as t; t.USUAL_HOME = '/nowhere'\n{code}"


def no_nvcc():
    return {"CUDACXX": None, "PATH": corpus.path_without_nvcc(), "CONDA_PREFIX": None}


def test_cuda_sources_are_cached_tracked_and_their_errors_lead(project):
    extension = project.extension("k", ["*.c*"], cuda_archs="8.0")
    assert (extension.ops.on_device(), extension.ops.has_cuda()) == (1, 1)

    project.write("value.h", "#define VALUE 2")
    assert extension.load().on_device() == extension.load().on_device() == 2
    assert compiled(project) == ["k.cu", "k.cu"]

    project.write("k.cu", "__global__ void kernel(int *p) { *p = oops; }")
    with pytest.raises(opkiln.BuildError, match=r'^\S+k\.cu\(1\): error: identifier "oops"'):
        extension.load()


def test_defines_and_paths_stay_text_although_nvcc_uses_a_shell(project):
    root = project.folder / "a b,c#'é"
    write(root / "in,c/value.h", "#define VALUE 3")
    write(root / "k.cu", KERNEL + '\nextern "C" const char *text() { return TEXT __FILE__; }')
    text = "a,b $HOME `id` 'c'"

    ops = project.extension(
        "odd", ["k.cu"], root=root, include_dirs=["in,c"], defines={"TEXT": f'"{text}"'}, cuda_archs=[8.0]
    ).load()

    ops.text.restype = ctypes.c_char_p
    assert (ops.on_device(), ops.text().decode()) == (3, text + "./k.cu")
    write(project.folder / "$(id)/k.cu", "")
    with pytest.raises(opkiln.UnavailableError, match="nvcc hands paths to a shell"):
        project.extension("odd", ["k.cu"], root=project.folder / "$(id)", cuda_archs="8.0").load()


def test_inline_code_and_relocatable_device_code(project):
    code = '__device__ int part();\n__global__ void kernel(int *p) { *p = part(); }\nextern "C" int f() { return 4; }'
    project.write("part.cu", "__device__ int part() { return 1; }")
    fields = {"framework": "ctypes", "root": project.root, "sources": ["part.cu"], "cuda_archs": ["8.0"]}

    assert opkiln.load_inline("linked", HOST, cuda_code=code, cudaflags=["-rdc=true"], **fields).f() == 4


def test_the_architectures_asked_for_are_in_the_binary_and_in_its_record(project, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    path = project.extension("k", ["k.cu"], cuda_archs="8.0,sm_90a; 10.0f 8.6+PTX").build()

    assert record_of(path)["cuda"]["codes"] == ["sm_80", "compute_86", "sm_86", "sm_90a", "sm_100f"]
    assert {code.rstrip("f") for code in dumped(path)} == {"sm_80", "compute_86", "sm_86", "sm_90a", "sm_100"}
    assert dumped(project.extension("k", ["k.cu"]).build()) == {"sm_75"}
    assert dumped(
        project.extension("k", ["k.cu"], cudaflags=["-gencode", "arch=compute_89,code=sm_89"]).build()
    ) == {"sm_89"}


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("8.0 8.6;9.0+PTX", ("sm_80", "sm_86", "compute_90", "sm_90")),
        ("Ampere,hopper", ("sm_80", "compute_86", "sm_86", "compute_90", "sm_90")),
        ("sm_90a compute_120 10.0f 90", ("sm_90", "sm_90a", "sm_100f", "compute_120")),
        (" native; ", ()),
    ],
)
def test_architectures_are_read_in_every_spelling(text, codes):
    assert gpu_codes([text]) == codes


@pytest.mark.parametrize(
    ("code", "gpus"),
    [
        ("sm_80", [80, 86]),
        ("sm_86", [86]),
        ("compute_86", [86, 90, 100, 103, 120]),
        ("sm_90a", [90]),
        ("compute_90a", [90]),
        ("sm_100f", [100, 103]),
        ("compute_100f", [100, 103]),
    ],
)
def test_which_code_runs_where(code, gpus):
    assert [gpu for gpu in (75, 80, 86, 90, 100, 103, 120) if runs_on(code, divmod(gpu, 10))] == gpus


@pytest.mark.parametrize(
    ("capability", "code"),
    [((10, 0), "sm_100"), ((10, 3), "sm_100"), ((11, 0), "compute_100"), ((12, 1), "sm_120")],
)
def test_a_gpu_that_nvcc_does_not_know_gets_the_nearest_code_that_runs(monkeypatch, capability, code):
    monkeypatch.setattr(devices, "visible", lambda: (capability,))
    cuda = CudaSelection(Request("k", "ctypes", "/"), find_framework("ctypes"))

    assert cuda.codes_to_build((90, 100, 120), "12.8") == (code,) and runs_on(code, capability)


def test_a_mig_slice_may_be_of_a_b300(monkeypatch):
    monkeypatch.setattr(devices, "_query_driver", lambda: ([("GPU-a", (8, 6)), ("GPU-b", (10, 3))], None))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-c")

    assert devices.visible() == ((10, 3),)


def test_a_wrong_architecture_is_named_before_any_compile(project, monkeypatch):
    with pytest.raises(
        opkiln.DeclarationError, match=r"'cuda_archs' has 'H100', which is no GPU architecture"
    ):
        project.extension("k", ["k.cu"], cuda_archs="H100")
    for wrong in ("3.5", "8.0a"):
        with pytest.raises(opkiln.UnavailableError, match=r"cannot build for sm_(35|80a)\. It offers .*9\.0"):
            project.extension("k", ["k.cu"], cuda_archs=wrong).load()
        assert "cannot build for" in project.extension("k", ["k.cu"], cuda_archs=wrong).status().reasons[0]
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0 fast")
    with pytest.raises(opkiln.DeclarationError, match="TORCH_CUDA_ARCH_LIST has 'fast'"):
        project.extension("k", ["k.cu"]).load()
    assert compiled(project) == []


def test_with_no_gpu_and_no_list_a_stated_default_is_built(project, machine):
    done = finish(project.start(LOAD, **machine()))

    assert "sees no GPU and lists no architectures, so it is built for sm_75, sm_80, sm_90" in done.stderr
    assert project.run(LOAD, **machine(86, 121)) == "1 cache"


def test_a_login_nodes_library_serves_what_it_can_and_no_more(project, machine):
    assert project.run(LOAD, **machine(), TORCH_CUDA_ARCH_LIST="8.0;9.0") == "1 build"

    for gpus in ([90], [86, 90]):
        assert project.run(without_a_toolkit(LOAD), **machine(*gpus), **no_nvcc()) == "1 cache"
    assert project.run(LOAD, **machine(90), TORCH_CUDA_ARCH_LIST="9.0") == "1 cache"
    assert project.run(LOAD, **machine(75, 90), CUDA_VISIBLE_DEVICES="GPU-1") == "1 cache"
    assert (
        project.run(LOAD, **machine(75, 90), CUDA_VISIBLE_DEVICES="1,9,0", CUDA_DEVICE_ORDER="PCI_BUS_ID")
        == "1 cache"
    )
    message = project.fail(LOAD, **machine(75), OPKILN_JIT=0)
    assert "has code for sm_80, sm_90, and none of it runs on this sm_75 GPU" in message
    assert "LoadError" in project.fail(LOAD, **machine(75), TORCH_CUDA_ARCH_LIST="9.0")
    assert "the driver supports only 11.8" in project.fail(LOAD, **machine(90, driver=11080), OPKILN_JIT=0)
    assert compiled(project) == ["k.cu"]

    assert project.run(LOAD, **machine(75)) == "1 build"
    assert project.run(LOAD, **machine(90)) == "1 cache"


def test_without_cuda_optional_builds_the_rest_and_required_says_why_at_first_use(project):
    code = """
import opkiln
declare = lambda cuda: opkiln.Extension("k", ["host.cpp", "*.cu"], framework="ctypes", cuda=cuda, cuda_archs="8.0")
print(declare("optional").ops.has_cuda(), declare("off").ops.has_cuda())
required = declare("required")
print(required.status().reasons)
required.load()
"""
    done = finish(project.start(without_a_toolkit(code), CUDA_HOME="/nowhere/cuda", **no_nvcc()))

    assert done.stdout.startswith("0 0\n") and "no CUDA toolkit was found" in done.stdout
    assert "UnavailableError: CUDA_HOME is /nowhere/cuda, but there is no nvcc there." in done.stderr
    assert project.run(code).startswith("1 0\n()")


@pytest.mark.parametrize("framework", [pytest.param("torch", marks=needs_cpu_build), "jax", "paddle"])
def test_a_framework_without_cuda_leaves_it_out_or_says_so(project, framework):
    def declare(cuda):
        return project.extension("k", ["host.cpp", "k.cu"], framework=framework, cuda=cuda)

    assert record_of(declare("optional").build())["cuda"] is None
    assert re.match(
        rf"extension 'k' needs CUDA, but (this )?{framework}", declare(None).status().reasons[0], re.I
    )
    with pytest.raises(opkiln.UnavailableError, match="needs CUDA"):
        declare("required").load()


def test_a_cmake_project_is_told_of_cuda(project):
    project.write(
        "CMakeLists.txt",
        """
        cmake_minimum_required(VERSION 3.18)
        project(k CXX)
        add_library(k SHARED host.cpp)
        if(OPKILN_WITH_CUDA)
          enable_language(CUDA)
          target_sources(k PRIVATE k.cu)
        endif()
        """,
    )
    extension = project.extension("k", cmake={"target": "k"}, cuda="optional", cuda_archs="8.0+PTX")

    assert (extension.ops.has_cuda(), extension.ops.on_device()) == (1, 1)
    assert dumped(extension.build()) == {"sm_80", "compute_80"}
    project.write("value.h", "#define VALUE 2")
    assert extension.load().on_device() == 2
    assert extension.specialize("cpu", cuda="off").ops.has_cuda() == 0


def test_a_wheel_has_a_library_with_and_one_without_optional_cuda(project, machine):
    project.write("pyproject.toml", PYPROJECT)
    project.write("mypkg/__init__.py", "")
    project.write("mypkg/handler.cu", HANDLER.format(minor=1, value=0))
    for name in ("k.cu", "value.h", "host.cpp"):
        shutil.move(project.root / name, project.root / "mypkg")
    project.write(
        "mypkg/opkiln.toml",
        """
        [extensions]
        k = { framework = "ctypes", sources = ["host.cpp", "k.cu"], cuda = "optional", cuda_archs = ["9.0"] }
        for_jax = { framework = "jax", sources = ["handler.cu"], cuda_archs = ["9.0"] }
        """,
    )
    copy = shutil.copytree(project.root, project.folder / "copy")
    wheel = build(project, OPKILN_PREBUILD="all")[0]
    assert shipped(wheel) == ["for_jax", "k", "k"]
    assert (
        build(project, root=copy, OPKILN_CACHE_DIR=project.folder / "other")[0].read_bytes()
        == wheel.read_bytes()
    )
    site = unpack(project, wheel)
    code = without_a_toolkit("print(opkiln.Extension.from_package('mypkg', 'k').ops.has_cuda())")

    assert project.run(code, cwd=site, **machine(90), **no_nvcc()) == "1"

    done = finish(project.start(code, cwd=site, **machine(80), **no_nvcc()))
    assert done.stdout == "0\n" and "is loaded without its CUDA part" in done.stderr
    assert not project.cache.exists()

    project.write("mypkg/k.cu", "oops")
    assert shipped(build(project, OPKILN_FRAMEWORKS="none")[0]) == ["k"]


def test_the_pip_toolkit_alone_builds_in_an_environment_of_its_own(project, machine):
    from tests.installers import Environment

    environment = Environment(project, project.folder)
    (site,) = environment.folder.glob("lib/*/site-packages")
    (site / "nvidia").symlink_to(pip_toolkit() / "nvidia")
    (site / "opkiln").symlink_to(os.path.dirname(opkiln.__file__))
    (site / "psutil").symlink_to(os.path.dirname(psutil.__file__))
    code = without_a_toolkit(f"import opkiln, os; os.chdir({str(project.root)!r}); {LOAD}")

    done = finish(environment.start(code, OPKILN_VERBOSE=1, **machine(90), **no_nvcc()))

    assert done.stdout == "1 build\n", done.stderr
    assert f"{site}/nvidia/cu13/bin/nvcc " in done.stderr and "/usr/local/cuda" not in done.stderr


def test_the_toolkit_that_matches_the_framework_is_preferred_and_another_major_is_refused(
    project, monkeypatch, caplog
):
    def fake(name, version):
        write(project.folder / name / "include/cuda_runtime_api.h", f"#define CUDART_VERSION  {version}")
        write(project.folder / name / "bin/nvcc", "").chmod(0o755)
        return project.folder / name

    conda, on_path = fake("conda", 12080), fake("on_path", 13020)
    monkeypatch.delenv("CUDACXX")
    monkeypatch.setenv("CUDA_PATH", "/nowhere")
    monkeypatch.setenv("CONDA_PREFIX", str(conda))
    monkeypatch.setenv("PATH", str(on_path / "bin"))

    assert [places.find_toolkit("torch", wanted)[1] for wanted in ("12.6", "13.0", None)] == list(
        map(str, (conda, on_path, conda))
    )
    assert "CUDA_PATH is /nowhere, but there is no nvcc there. Using" in caplog.text

    monkeypatch.setenv("CUDA_HOME", str(conda))
    with pytest.raises(
        opkiln.UnavailableError,
        match=r"is of CUDA 12\.8, but torch is built for CUDA 13\.0\. Set CUDA_HOME to a 13\.x",
    ):
        places.find_toolkit("torch", "13.0")[0].require()


def test_a_host_compiler_that_nvcc_rejects_is_an_error_before_any_compile(project, monkeypatch):
    monkeypatch.setenv("CXX", project.wrapper("future", "g++ -U__GNUC__ -D__GNUC__=99"))

    with pytest.raises(
        opkiln.UnavailableError, match=r"takes gcc up to version \d+, but .*Set CXX to an older"
    ):
        project.extension("k", ["k.cu", "host.cpp"], cuda_archs="8.0").load()

    assert compiled(project) == []


@pytest.mark.parametrize(
    ("gigabytes", "files", "architectures", "expected"),
    [
        (1000, 2, 5, (2, 5)),
        (1000, 40, 5, (16, 1)),
        (24, 2, 5, (2, 3)),
        (24, 40, 5, (6, 1)),
        (24, 40, 0, (12, 1)),
        (1, 9, 9, (1, 1)),
    ],
)
def test_jobs_and_threads_are_sized_together(monkeypatch, gigabytes, files, architectures, expected):
    monkeypatch.setattr(resources, "cores", lambda: 16)
    monkeypatch.setattr(resources, "free_memory", lambda: gigabytes * 2**30)

    assert share_out(read_settings(), 2**31, files, architectures) == expected


def test_a_frameworks_own_list_of_architectures_comes_before_torchs(monkeypatch):
    from opkiln._frameworks import paddle
    from opkiln._gpu.cuda.selection import CudaSelection
    from opkiln._spec.request import Request

    monkeypatch.setattr(paddle.Adapter, "lacks_cuda", lambda self: None)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    assert CudaSelection(Request("k", "paddle", "/"), paddle.Adapter()).listed == ("sm_80",)

    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", "9.0")
    assert CudaSelection(Request("k", "paddle", "/"), paddle.Adapter()).listed == ("sm_90",)


def test_without_a_cu_file_no_architecture_is_chosen_or_warned_of(project, caplog):
    assert project.answer(3, cuda="optional").ops.answer() == 3
    assert "TORCH_CUDA_ARCH_LIST" not in caplog.text


def test_an_older_compiler_serves_nvcc_where_the_default_is_too_new(project, monkeypatch, caplog):
    project.wrapper("c++", f"{shutil.which('g++')} -U__GNUC__ -D__GNUC__=99")
    project.wrapper("g++-15", shutil.which("g++"))
    monkeypatch.setenv("PATH", f"{project.folder}/bin:{os.environ['PATH']}")
    extension = project.extension("older", ["k.cu"], cuda_archs="8.0")

    monkeypatch.setenv("CXX", "c++")
    with pytest.raises(opkiln.UnavailableError, match=r"NVCC_CCBIN=g\+\+-15 gives it to nvcc alone"):
        extension.load()
    with monkeypatch.context() as remedy:
        remedy.setenv("NVCC_CCBIN", "g++-15")
        assert extension.load().on_device() == 1

    monkeypatch.delenv("CXX")
    assert extension.load().on_device() == 1 and "are compiled with g++-15" in caplog.text
    assert project.extension("older", ["k.cu"], cuda_archs="8.0").status().origin == "cache"


@pytest.mark.parametrize(("variable", "together"), [("OPKILN_JOBS", False), ("MAX_JOBS", True)])
def test_a_users_own_threads_count_against_the_pool(project, monkeypatch, variable, together):
    monkeypatch.setenv(variable, "2")
    monkeypatch.setenv("OPKILN_FAST_HEADERS", "0")  # nvcc's steps have no threads of their own
    project.write("other.cu", "")
    project.before_each_compile(
        "case $source in */k.cu|*/other.cu) mkdir first && { sleep 0.7; rmdir first; } || touch together;; esac"
    )

    project.extension("k", ["*.cu"], cuda_archs="8.0 9.0", cudaflags=["--threads", "2"]).build()

    assert (project.root / "together").exists() == together


@pytest.mark.parametrize("flags", [["-dlto"], ["-gencode=arch=compute_80,code=lto_80"]])
def test_device_code_is_optimized_at_link(project, flags):
    project.write(
        "k.cu",
        '__device__ int part();\n__global__ void kernel(int *p) { *p = part(); }\nextern "C" int f() { return 4; }',
    )
    project.write("part.cu", "__device__ int part() { return 1; }")
    extension = project.extension("lto", ["*.cu"], cuda_archs="8.0", cudaflags=["-rdc=true", *flags])

    assert extension.ops.f() == 4 and "sm_80" in dumped(extension.build())


@pytest.mark.parametrize("flaw", ["partial", "mixed"])
def test_a_flawed_set_of_wheels_is_passed_over_or_explained(project, flaw):
    site = shutil.copytree(pip_toolkit(), project.folder / "site")
    if flaw == "partial":
        shutil.rmtree(site / "nvidia/cu13/include/nv")
    else:
        next(site.glob("nvidia_nvvm-*")).rename(site / "nvidia_nvvm-13.5.1.dist-info")
    problem = {"partial": "lack nvidia-cuda-cccl", "mixed": "nvidia-nvvm 13.5"}[flaw]
    variables = {"PYTHONPATH": site, "TORCH_CUDA_ARCH_LIST": "8.0"}

    said = project.fail(without_a_toolkit(LOAD), **variables, **no_nvcc())
    assert problem in said and "pip install 'cuda-toolkit[nvcc,cccl]==13.0.*'" in said
    doctor = project.command("doctor", "--json", **variables)
    assert [row["state"] for row in json.loads(doctor.stdout)["checks"] if row["name"] == "pip"] == [
        "problem"
    ]

    done = finish(project.start(LOAD, **variables, CUDACXX=None))
    assert done.stdout == "1 build\n" and problem in done.stderr


def test_cuda_12_builds_and_loads(project):
    project.write(
        "k.cu", f"#include <cuda_runtime.h>\n{KERNEL}".replace("return VALUE", "return CUDART_VERSION / 1000")
    )

    assert project.run(LOAD, CUDACXX=program("nvcc-12"), TORCH_CUDA_ARCH_LIST="7.0") == "12 build"
