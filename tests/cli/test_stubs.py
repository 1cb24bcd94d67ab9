"""`opkiln stubs`, as mypy and pyright see its file."""

import pickle
import re
import shutil
import subprocess
import sys

import pytest

import opkiln
from tests.support import REPOSITORY

DECLARATIONS = """
    import opkiln
    kinds = opkiln.Extension("kinds", ["portable_kinds.cpp"], framework="portable", cflags=["-O0"])
    mixed = opkiln.Extension("mixed", ["mixed.cpp"], framework="torch", cflags=["-O0"])
    powers = opkiln.Extension("powers", ["power.cpp"], framework="paddle")
"""
MIXED = """
    #include <pybind11/pybind11.h>
    #include <torch/library.h>
    struct Own {};
    TORCH_LIBRARY(mixed, m) {
      m.def("pick(Tensor self, int[] at, *, ScalarType? dtype=None) -> (Tensor, int)");
      m.def("pick.one(Tensor self, int at) -> Tensor");
    }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
      pybind11::class_<Own>(m, "Own");
      m.def("repeat", [](const char *word, int times) { return std::string(word); }, pybind11::arg("word"), pybind11::arg("times") = 2);
      m.def("str", [](Own) { return "own"; });
    }
"""
USES = """
    import numpy, opkiln, paddle, torch
    from opkiln_types import KindsOps, MixedOps, PowersOps
    kinds: opkiln.Extension[KindsOps] = opkiln.Extension("kinds", framework="portable")
    mixed: opkiln.Extension[MixedOps] = opkiln.Extension.from_file(".", "mixed")
    powers = opkiln.Extension[PowersOps]("powers", framework="paddle")
    def use(x: torch.Tensor, y: paddle.Tensor) -> None:
        kinds.ops.affine(x, None, b=x, shift=2).backward()
        kinds.ops.sum_all([numpy.ones(2)]).astype(int)
        kept, count, _ = kinds.load().select.padded(x, 0.5)
        mixed.ops.pick(x, [1], dtype=torch.int8)[1].bit_length()
        mixed.ops.pick(x, 1).backward()
        mixed.ops.repeat("a", times=3).upper()
        mixed.ops.str(mixed.ops.Own()).upper()
        powers.ops.power_and_slope(y, exponent=2.0)
        opkiln.load("untyped").anything(1)
        kinds.ops.afine(x)  # wrong
        kinds.ops.affine(x, bias=x)  # wrong
        kinds.ops.cube(x, "two")  # wrong
        kinds.ops.cube(x).astype(int)  # wrong
        mixed.ops.pick(x, "1")  # wrong
        mixed.ops.repeat(3)  # wrong
        powers.ops.power_and_slope(y)  # wrong
        opkiln.Extension("a", framework="portabel")  # wrong
"""


@pytest.fixture(scope="module")
def project(shared_project):
    for source in ("tests/portable/portable_kinds.cpp", "examples/paddle/power.cpp"):
        shutil.copy(REPOSITORY / source, shared_project.root)
    shared_project.write("mixed.cpp", MIXED)
    shared_project.write("main.py", DECLARATIONS)
    done = shared_project.command("stubs", "main.py")
    assert "opkiln.Extension[KindsOps]" in done.stdout, done.stderr
    return shared_project


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_a_checker_finds_exactly_the_wrong_lines(project, checker):
    lines = project.write("uses.py", USES).read_text().splitlines()
    options = {"mypy": ["--check-untyped-defs"], "pyright": ["--pythonpath", sys.executable]}[checker]

    done = subprocess.run(
        [sys.executable, "-m", checker, *options, "uses.py", "opkiln_types.py"],
        cwd=project.root, capture_output=True, text=True, check=False,
    )  # fmt: skip

    wrong = {("uses", str(number)) for number, line in enumerate(lines, 1) if line.endswith("# wrong")}
    assert set(re.findall(r"(\w+)\.py:(\d+)[:\d -]+error", done.stdout)) == wrong, done.stdout + done.stderr


def test_the_file_imports_no_framework_and_a_package_is_marked_as_typed(project):
    assert project.run("import opkiln_types, sys; print('torch' in sys.modules)") == "False"
    project.command("init", "made", "--framework", "portable")
    package = project.root / "made/src/made"

    assert "from .opkiln_types import MadeOps" in project.command("stubs", "made").stdout
    assert (package / "py.typed").exists() and "def square(x: Array) -> Array" in (
        package / "opkiln_types.py"
    ).read_text()
    (package / "opkiln_types.py").write_text("mine")
    assert "was not written by this command" in project.command("stubs", "made").stderr


def test_a_type_argument_changes_nothing_at_run_time():
    typed = opkiln.Extension[int]("a", "a.c", framework="ctypes")

    assert pickle.loads(pickle.dumps(typed)) == opkiln.Extension("a", "a.c", framework="ctypes")
