"""One wheel for every later torch, the check for that, and saved models."""

import json
import subprocess

import pytest

from tests import corpus
from tests.installers import build
from tests.packaging.test_backends import SQUARE
from tests.packaging.test_wheels import USE, declare, unpack
from tests.support import finish, python_module, write

STABLE = """
    #include <torch/csrc/stable/library.h>
    #include <torch/csrc/stable/ops.h>
    #include <torch/csrc/stable/tensor.h>
    using torch::stable::Tensor;
    Tensor twice(const Tensor &x) {
      Tensor y = torch::stable::empty_like(x);
      for (int64_t i = 0; i < x.numel(); ++i) y.mutable_data_ptr<float>()[i] = 2 * x.const_data_ptr<float>()[i];
      return y;
    }
    STABLE_TORCH_LIBRARY(fused, m) { m.def("twice(Tensor x) -> Tensor"); }
    STABLE_TORCH_LIBRARY_IMPL(fused, CPU, m) { m.impl("twice", TORCH_BOX(&twice)); }
"""
OLD = "int aoti_torch_device_type_cpu(void);\nint old(void) { return aoti_torch_device_type_cpu(); }"
NEW = "int torch_tag_core(void);\nint new(void) { return torch_tag_core(); }"
TIED = "namespace at { int get_num_threads(); }\nint tied() { return at::get_num_threads(); }"
TWICE = "import mypkg, torch; print(mypkg.ext.ops.twice(torch.ones(2)).tolist(), mypkg.ext.status().origin, torch.__version__)"


@pytest.fixture(scope="module")
def wheel(shared_project):
    declare(shared_project)
    toml = "[extensions.fused]\nframework = 'torch'\nsources = ['a.cpp']\ncflags = ['-O0']\n"
    shared_project.write(
        "src/mypkg/opkiln.toml", toml + "defines = { TORCH_TARGET_VERSION = '0x020a000000000000' }"
    )
    shared_project.write("src/mypkg/a.cpp", STABLE)
    made, stderr = build(shared_project, PYTHONPATH=corpus.cuda_torch(), OPKILN_PREBUILD="all")
    assert made, stderr
    return made


def test_a_wheel_built_beside_one_torch_serves_another(project, wheel):
    site = unpack(project, wheel)

    printed = [
        project.run(TWICE, cwd=site, OPKILN_JIT=0, PYTHONPATH=path) for path in (None, corpus.cuda_torch())
    ]

    assert "-py3-none-" in wheel.name and len(set(printed)) == 2
    assert all(line.startswith("[2.0, 2.0] prebuilt") for line in printed)
    done = project.command("audit", wheel, "--stable-abi", "2.10")
    assert (
        done.returncode == 0
        and "uses only torch's stable ABI, and runs on torch 2.10 and later" in done.stdout
    )
    assert "runs on torch 2.10 and later" in project.command("audit", wheel).stdout


def test_the_newest_symbol_decides_the_oldest_torch(project):
    declare(project, framework="torch", source=f"{OLD}\n{NEW}")
    site = unpack(project, wheel := build(project)[0])
    assert json.loads(next(site.rglob("prebuilt.json")).read_text())["record"]["facts"] == {"torch": ">=2.12"}

    write(project.folder / "older/torch/version.py", "__version__ = '2.11.0'").with_name(
        "__init__.py"
    ).touch()
    said = project.command("explain", "mypkg", cwd=site, PYTHONPATH=project.folder / "older").stdout
    assert "built for torch 2.12 or later, but 2.11.0 is installed" in said
    done = project.command("audit", wheel, "--stable-abi", "2.11")
    assert done.returncode == 1 and "  torch_tag_core\n" in done.stdout and "aoti_torch" not in done.stdout
    assert "-DTORCH_TARGET_VERSION=0x020b000000000000" in done.stdout
    assert project.command("audit", wheel, "--stable-abi").returncode == 0


def test_audit_names_the_symbols_and_sources_that_tie_a_library(project):
    declare(project, framework="torch", source=OLD)
    project.write("src/mypkg/opkiln.toml", "[extensions.fused]\nframework = 'torch'\nsources = ['csrc/*.c*']")
    project.write("src/mypkg/csrc/tied.cpp", TIED)
    wheel = build(project)[0]
    (project.root / "objects").mkdir()
    sources = sorted(project.root.glob("src/mypkg/csrc/*.c*"))
    subprocess.run(["gcc", "-c", *sources], cwd=project.root / "objects", check=True)

    for file, source in (
        (wheel, "csrc/tied.cpp"),
        (*project.cached("libraries/*/*.so"), "csrc/tied.cpp"),
        ("objects", "tied.cpp"),
    ):
        done = project.command("audit", file, "--stable-abi")
        assert done.returncode == 1
        assert (
            f"tied to one version of torch by 1 symbol(s), used in {source}:\n  at::get_num_threads()\n"
            in done.stdout
        )

    assert not json.loads(project.command("audit", wheel, "--stable-abi", "--json").stdout)["stable"]
    assert "torch2.1" in next(unpack(project, wheel).rglob("*.so")).parent.name
    assert ">=" not in next(unpack(project, wheel).rglob("prebuilt.json")).read_text()
    assert "calls torch. Name the folder" in project.command("audit", "src", "--stable-abi").stderr
    assert project.command("audit", wheel, "--stable-abi", "new").returncode == 2
    subprocess.run(["gcc", "-flto", "-c", sources[-1]], cwd=project.root / "objects", check=True)
    assert "tied.o is compiled with -flto" in project.command("audit", "objects", "--stable-abi").stderr


def test_a_function_that_torch_only_bundles_ties_a_library_too(project):
    project.write(
        "a.c", f"{OLD}\nint cpuinfo_initialize(void), sgemm_(void);\nint f(void) {{ return sgemm_(); }}"
    )

    done = project.command(
        "audit", project.extension("a", ["a.c"], framework="torch").build(), "--stable-abi"
    )

    assert done.returncode == 1 and "  sgemm_\n" in done.stdout


def test_a_saved_model_opens_in_a_new_process_once_its_extension_is_loaded(project, wheel):
    site = unpack(project, wheel)
    save = """
        import mypkg, torch
        mypkg.ext.load()
        torch.library.register_fake("fused::twice")(lambda x: torch.empty_like(x))
        class Model(torch.nn.Module):
            def forward(self, x): return mypkg.ext.ops.twice(x)
        torch.export.save(torch.export.export(Model(), (torch.ones(2),)), "model.pt2")
    """
    project.run(save, cwd=site)
    use = "import torch; print(torch.export.load('model.pt2').module()(torch.ones(2)).tolist())"

    assert finish(project.start(f"import mypkg; {use}", cwd=site)).returncode == 1
    assert project.run(f"import mypkg, torch; mypkg.ext.load(); {use}", cwd=site) == "[2.0, 2.0]"


def test_a_torch_extension_with_an_entry_point_may_be_loaded_before_torch(project):
    hook = "[project.entry-points.'torch.backends']\nmypkg = 'mypkg:ext.load'"
    versioned = (
        'PyObject *m = PyModule_Create(&module); PyModule_AddStringConstant(m, "__version__", "2"); return m;'
    )
    source = python_module("fused", 7).replace("return PyModule_Create(&module);", versioned)
    declare(project, framework="torch", source=source, hook=hook)
    site = unpack(project, build(project)[0])

    assert project.run(f"{USE}; print(mypkg.ext.ops.__version__)", cwd=site) == "7 prebuilt\n2"


def test_an_entry_point_has_torch_load_the_operators_of_a_saved_model(project):
    declare(project, hook="[project.entry-points.'torch.backends']\nmypkg = 'mypkg:ext.load'")
    project.write("src/mypkg/opkiln.toml", "[extensions.fused]\nframework = 'portable'\nsources = ['a.cpp']")
    project.write("src/mypkg/a.cpp", SQUARE)
    site = unpack(project, build(project)[0])
    save = """
        import mypkg, torch
        class Model(torch.nn.Module):
            def forward(self, x): return mypkg.ext.ops.square(x)
        torch.export.save(torch.export.export(Model(), (torch.ones(2).double(),)), "model.pt2")
    """
    project.run(save, cwd=site)
    use = (
        "import torch; print(torch.export.load('model.pt2').module()(torch.tensor([2, 3]).double()).tolist())"
    )

    assert project.run(use, cwd=site) == "[4.0, 9.0]"
