"""The lean headers must never give another result than torch's own."""

import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

import opkiln
from opkiln._builder import depfile
from opkiln._fast_headers import bodies
from opkiln._fast_headers.omissions import omissions_in
from opkiln._frameworks.torch.headers import RECIPE
from opkiln._spec.request import Request
from opkiln._target import find_framework
from tests.torch_builds import needs_torch_2_13

MIXTURE = """
#include <stdio.h>
#include "entry.h"

#if TORCH_VERSION_MAJOR >= 2
constexpr int kMajor = TORCH_VERSION_MAJOR;
#else
constexpr int kMajor = -1;
#endif

struct Triple : torch::autograd::Function<Triple> {
  static torch::Tensor forward(torch::autograd::AutogradContext*, torch::Tensor x) { return x * 3; }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext*,
                                                 torch::autograd::variable_list grads) {
    return {grads[0] * 3};
  }
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("major", [] { return kMajor; });
  m.def("reverse", [](std::vector<int> v) { return std::vector<int>(v.rbegin(), v.rend()); });
  m.def("or_seven", [](std::optional<int> v) { return v.value_or(7); });
  m.def("apply", [](std::function<int(int)> f) { return f(2); });
  m.def("conjugate", [](std::complex<double> z) { return std::conj(z); });
  m.def("ones", [](torch::Dtype dtype, torch::Device device) {
    return torch::ones({2}, torch::dtype(dtype).device(device));
  });
  m.def("detached", [](torch::Tensor x) { torch::NoGradGuard guard; return x * 2; });
  m.def("triple", [](torch::Tensor x) { return Triple::apply(x); });
  m.def("magnitude", [](double x) { return abs(x); });
}
"""
TRY_EVERYTHING = """
import torch
ops = opkiln.load("mixture", ["mixture.cpp"], framework="torch", cflags=["-O0"])
x = torch.ones(2, requires_grad=True)
for call in (
    lambda: ops.major() == int(torch.__version__[0]),
    lambda: ops.reverse([1, 2, 3]),
    lambda: (ops.or_seven(None), ops.or_seven(1)),
    lambda: ops.ones(torch.int16, torch.device("cpu")),
    lambda: ops.detached(x).requires_grad,
    lambda: torch.autograd.grad(ops.triple(x).sum(), x)[0],
    lambda: ops.magnitude(-1.5),
    lambda: ops.apply(lambda v: v + 1),
    lambda: ops.conjugate(1 + 2j),
):
    try:
        print(call())
    except TypeError:
        print("TypeError")
"""


def test_lean_and_stock_builds_behave_alike(project):
    project.write("entry.h", "#pragma once\n#include <torch/extension.h>\n")
    project.write("mixture.cpp", MIXTURE)
    lean = project.run(TRY_EVERYTHING)
    assert project.compiled() == ["mixture.cpp"], "the lean headers sufficed at the first try"

    stock = project.run(TRY_EVERYTHING, OPKILN_FAST_HEADERS=0)

    assert project.compiled() == ["mixture.cpp"]
    assert lean == stock
    assert lean.splitlines()[:7] == [
        "True",
        "[3, 2, 1]",
        "(7, 1)",
        "tensor([1, 1], dtype=torch.int16)",
        "False",
        "tensor([3., 3.])",
        "1.5",
    ]


@pytest.mark.corpus
def test_the_nn_library_compiles_at_the_first_try_and_agrees_with_python(project):
    import torch

    project.write(
        "layers.cpp",
        """
        #include <torch/torch.h>
        namespace F = torch::nn::functional;
        torch::Tensor layers(torch::Tensor x) { return F::softmax(torch::nn::ReLU()(x), F::SoftmaxFuncOptions(0)); }
        TORCH_LIBRARY(lean_layers, m) { m.def("layers", layers); }
        """,
    )
    x = torch.tensor([-1.0, 0.5, 2.0])

    ops = project.extension("layers", ["layers.cpp"], framework="torch", cflags=["-O0"]).load()

    torch.testing.assert_close(ops.layers(x), x.relu().softmax(0))
    assert project.compiled() == ["layers.cpp"]


def test_a_typo_costs_one_compile_and_a_left_out_name_gets_the_full_headers_once(project):
    import torch

    def source(expression):
        project.write(
            "rare.cpp",
            f"""
            #include <torch/script.h>
            int64_t rare(int64_t x) {{ return {expression}; }}
            TORCH_LIBRARY(lean_rare, m) {{ m.def("rare", rare); }}
            """,
        )

    extension = project.extension("rare", ["rare.cpp"], framework="torch", cflags=["-O0"])
    source("x + result")
    with pytest.raises(opkiln.BuildError, match=r"^\S*rare.cpp:2:.*result"):
        extension.load()
    assert project.compiled() == ["rare.cpp"]

    source("x + caffe2::serialize::kMinSupportedFileFormatVersion * 0")
    assert extension.load().rare(4) == 4 == torch.ops.lean_rare.rare(4)
    assert project.compiled() == ["rare.cpp", "rare.cpp"]

    # The choice is remembered: the next compile starts with the full headers.
    source("x + caffe2::serialize::kMinSupportedFileFormatVersion * 2")
    project.before_each_compile('case "$*" in *lean/*) echo lean;; *) echo stock;; esac; exit 1')
    with pytest.raises(opkiln.BuildError, match=r"^stock"):
        extension.build()


@pytest.fixture(scope="module", params=["torch/extension.h", "torch/script.h"])
def headers(request, tmp_path_factory):
    """What the lean headers leave out when no name calls for more."""
    folder = tmp_path_factory.mktemp("headers")
    torch = find_framework("torch")
    flags = ["g++", *torch.compile_flags(Request("x", "torch", "/"), "c++", False), "-x", "c++"]
    stock = [f"-isystem{path}" for path in (*torch.include_dirs(), sysconfig.get_path("include"))]
    lean = [f"-isystem{overlay.folder}" for overlay in RECIPE.overlays]
    (folder / "door.h").write_text(f"#include <{request.param}>\n")

    def run(*words):
        return subprocess.run(
            [*flags, *words, "door.h"], cwd=folder, check=True, capture_output=True, text=True
        ).stdout

    bare = set(depfile.parse_rule(run(*lean, *stock, "-M"), str(folder)))
    full_text = run(*stock, "-E", "-dD")
    return request.param, omissions_in(full_text, {*bare, "door.h"}), full_text, bare


def test_an_if_on_any_macro_that_is_left_out_would_be_checked(headers):
    _, left_out, _, _ = headers

    assert len(left_out.macros) > 10
    assert [macro for macro in left_out.macros if not re.match(RECIPE.doubtful_macros, macro)] == []


def test_a_source_that_tests_a_left_out_macro_takes_the_stock_branch(project):
    project.write(
        "branch.cpp",
        """
        #include <torch/script.h>
        #ifndef TC_FORALL_TOKEN_KINDS
        #warning the lean branch
        #endif
        """,
    )
    # What is tested is the second try, so it is cut short.
    project.before_each_compile('case "$*" in *lean/*) ;; *) echo stock; exit 1;; esac')

    with pytest.raises(opkiln.BuildError, match=r"^stock"):
        project.extension("branch", ["branch.cpp"], framework="torch", cflags=["-O0"]).build()


def test_no_standard_header_is_left_out(headers):
    _, _, full_text, bare = headers
    torch = find_framework("torch").folder
    read = set(re.findall(r'(?m)^# \d+ "(/[^"]*)"', full_text))

    assert {path for path in read - bare if not path.startswith(torch)} == set()


def test_every_pybind11_caster_comes_with_pybind11(headers):
    umbrella_header, _, full_text, _ = headers
    pieces = re.split(r'(?m)^# \d+ "([^"]*)".*\n', full_text)
    files = zip(pieces[1::2], pieces[2::2], strict=True)
    with_casters = {
        name.rpartition("/include/")[2] for name, text in files if re.search(r"struct .*type_caster<", text)
    }

    expected = {"torch/csrc/utils/pybind.h"} if umbrella_header == "torch/extension.h" else set()
    assert {name for name in with_casters if not name.startswith("pybind11/")} == expected
    assert {name for name in with_casters if "/detail/" not in name} <= {
        *expected,
        *(f"pybind11/{name}.h" for name in ("cast", "stl", "pybind11", "attr", "typing")),
    }


@needs_torch_2_13
@pytest.mark.parametrize(("header", "functions"), RECIPE.support.functions)
def test_each_function_of_the_support_object_is_found_in_pybind11(header, functions):
    text = Path(find_framework("torch").folder, "include/pybind11", header).read_text()

    assert [name for name in functions if bodies.DEFINING not in bodies.set_apart(text, header, [name])] == []


def test_torch_configures_pybind11_by_no_macro_that_the_support_object_would_miss(headers):
    _, _, full_text, _ = headers
    pieces = re.split(r'(?m)^# \d+ "([^"]*)".*\n', full_text)
    files = zip(pieces[1::2], pieces[2::2], strict=True)

    assert {name for name, text in files if "/pybind11/" not in name and "#define PYBIND11_" in text} == set()
