"""The headers of real libraries, sliced and whole."""

import pytest

import opkiln
from opkiln.compat import torch as compat
from tests import corpus
from tests.contents import contents_of
from tests.support import REPOSITORY, program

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

enum class Mode { fast, exact };

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  py::enum_<Mode>(m, "Mode").value("fast", Mode::fast).value("exact", Mode::exact);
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
    lambda: ops.Mode.exact.value,
    lambda: ops.apply(lambda v: v + 1),
    lambda: ops.conjugate(1 + 2j),
):
    try:
        print(call())
    except TypeError:
        print("TypeError")
"""


CUTE = """
    #include <cute/tensor.hpp>
    #include <cutlass/gemm/device/gemm.h>
    __global__ void transpose(float *from, float *to) {
      using namespace cute;
      copy(make_tensor(from, Shape<_4, _8>{}, LayoutLeft{}), make_tensor(to, Shape<_4, _8>{}, LayoutRight{}));
    }
    using Rows = cutlass::layout::RowMajor;
    extern "C" int multiply(float *a, float *b, float *c, int n) {
      cutlass::gemm::device::Gemm<float, Rows, float, Rows, float, Rows> gemm;
      return int(gemm({{n, n, n}, {a, n}, {b, n}, {c, n}, {c, n}, {1, 0}}));
    }
"""
PRIMITIVES = """
    #include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    #include <cub/cub.cuh>
    #include <cuda/atomic>
    #include <cuda/std/complex>
    #include <cuda/std/optional>
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    #include <thrust/device_vector.h>
    #include <thrust/scan.h>
    #include <thrust/sort.h>
    #include <algorithm>
    #include <cassert>
    #include <cmath>
    #include <cstring>
    #include <functional>
    #include <tuple>
    struct Shape { __device__ virtual float area() const { return 1; } __device__ virtual ~Shape() {} };
    __global__ void mixture(float *p, double *d, long *n, __half *h, __nv_bfloat16 *b) {
      namespace cg = cooperative_groups;
      p[0] = std::exp(p[0]) + std::pow(p[1], 2) + std::abs(p[2]) + std::isnan(p[3]) + std::fmod(p[4], p[5]);
      d[0] = std::sqrt(n[0]) + std::abs(n[1]) + std::max(d[1], d[2]) + std::copysign(d[3], d[4]) + std::abs(d[5]);
      p[1] = cg::reduce(cg::tiled_partition<32>(cg::this_thread_block()), p[1], cg::plus<float>());
      p[2] = abs(exp(cuda::std::complex<float>(p[2], p[3]))) + cuda::std::optional<float>(p[4]).value_or(1);
      p[3] = std::get<1>(std::make_tuple(p[0], p[1])) + float(h[0] * h[1]) + float(b[0] + b[1]);
      cuda::atomic_ref<long>(n[2]).fetch_add(1);
      Shape *shape = new Shape;
      p[4] = shape->area();
      delete shape;
      delete[] new (n) int[n[3]]();
      std::memcpy(p + 8, p + 16, n[4]);
      assert(n[5]);
    }
    void sort(void *scratch, size_t size, long *keys, int *values, int count) {
      cub::DeviceRadixSort::SortPairs(scratch, size, keys, keys + count, values, values + count, count);
      cub::DeviceReduce::Sum(scratch, size, values, values, count);
      thrust::device_vector<float> all(count);
      thrust::sort(all.begin(), all.end(), [] __device__(float a, float b) { return a > b; });
      thrust::inclusive_scan(all.begin(), all.end(), all.begin());
    }
"""
EIGEN = """
    #include <Eigen/Dense>
    extern "C" int solve() {
      Eigen::Matrix2d a;
      a << 2, 1, 1, 3;
      return std::lround(a.llt().solve(Eigen::Vector2d(4, 7)).dot(Eigen::Vector2d(10, 1)));
    }
"""


def sliced_and_whole(extension, monkeypatch, capfd):
    """Builds it both ways, and returns what each library holds."""
    monkeypatch.setenv("OPKILN_VERBOSE", "1")
    sliced = extension.build()
    said = capfd.readouterr().err
    assert "/slicer " in said and " again" not in said and "not sliced" not in said
    monkeypatch.setenv("OPKILN_FAST_HEADERS", "0")
    whole = extension.build()
    monkeypatch.delenv("OPKILN_FAST_HEADERS")
    assert "/slicer " not in capfd.readouterr().err
    return contents_of([sliced]), contents_of([whole])


def test_sliced_and_whole_builds_of_a_torch_extension_behave_alike(project):
    project.write("entry.h", "#pragma once\n#include <torch/extension.h>\n")
    project.write("mixture.cpp", MIXTURE)
    sliced = project.run(TRY_EVERYTHING)
    assert project.compiled() == ["mixture.cpp", "opkiln_support.ii"], "the slice sufficed at the first try"

    whole = project.run(TRY_EVERYTHING, OPKILN_FAST_HEADERS=0)

    assert project.compiled() == ["mixture.cpp"]
    assert sliced == whole
    assert sliced.splitlines()[:8] == [
        "True",
        "[3, 2, 1]",
        "(7, 1)",
        "tensor([1, 1], dtype=torch.int16)",
        "False",
        "tensor([3., 3.])",
        "1.5",
        "1",
    ]
    first, second = (contents_of([library]) for library in project.cached("libraries/*/*.so"))
    assert first == second


def test_inline_sources_are_bound_as_torch_does_and_share_a_support_object(project):
    import torch

    source = 'torch::Tensor twice(torch::Tensor x) { TORCH_CHECK_INDEX(x.dim(), "no axis"); return x * 2; }'
    sources, arguments = [source], {"functions": {"twice": 'Says "two"\nand \\ é'}, "extra_cflags": ["-O1"]}

    module = compat.load_inline("inlined", sources, **arguments)

    assert project.compiled() == ["main.cpp", "opkiln_support.ii"]
    assert module.twice(torch.ones(1)).item() == 2
    assert 'Says "two"\nand \\ é' in module.twice.__doc__
    assert module.__name__ == "inlined"
    assert len(sources) == 1, "the caller's list is left alone"
    with pytest.raises(IndexError, match="no axis"):
        module.twice(torch.tensor(1))
    with pytest.raises(TypeError, match=r"twice\(\): incompatible function arguments"):
        module.twice("text")
    edited = compat.load_inline("inlined", [source.replace("* 2", "* 3")], **arguments)
    assert edited.twice(torch.ones(1)).item() == 3 and project.compiled() == ["main.cpp"]


def test_an_error_inside_a_torch_template_leads_with_the_users_line(project):
    project.use("gcc")
    text = '#include <c10/util/StringUtil.h>\nstruct Opaque {};\nvoid use() { c10::Join(",", Opaque{}); }'
    source = project.write("join.cpp", text)

    with pytest.raises(opkiln.BuildError) as caught:
        project.extension("join", [source], framework="torch", cflags=["-Wfatal-errors"]).build()

    assert str(caught.value).startswith(f"{source}:3: error: 'const struct Opaque' has no member")


@pytest.mark.parametrize("framework", ["paddle", "jax"])
def test_the_examples_of_other_frameworks_export_the_same(project, monkeypatch, capfd, framework):
    sources = list((REPOSITORY / "examples" / framework).glob("*.cpp"))
    extension = project.extension("example", sources, framework=framework, cflags=["-O0"])

    sliced, whole = sliced_and_whole(extension, monkeypatch, capfd)

    assert sliced == whole != set()


@pytest.mark.corpus
def test_torchs_nn_library_compiles_at_the_first_try_and_agrees_with_python(project):
    import torch

    project.write(
        "layers.cpp",
        """
        #include <torch/torch.h>
        namespace F = torch::nn::functional;
        torch::Tensor layers(torch::Tensor x) { return F::softmax(torch::nn::ReLU()(x), F::SoftmaxFuncOptions(0)); }
        TORCH_LIBRARY(sliced_layers, m) { m.def("layers", layers); }
        """,
    )
    x = torch.tensor([-1.0, 0.5, 2.0])

    ops = project.extension("layers", ["layers.cpp"], framework="torch", cflags=["-O0"]).load()

    torch.testing.assert_close(ops.layers(x), x.relu().softmax(0))
    assert project.compiled() == ["layers.cpp"]


@pytest.mark.corpus
def test_eigen_is_sliced_and_solves(project, monkeypatch, capfd):
    folder = corpus.sources("celerite2") / "c++/vendor/eigen"
    extension = project.extension("eigen", [project.write("solve.cpp", EIGEN)], include_dirs=[folder])

    assert extension.load().solve() == 12
    project.write("solve.cpp", EIGEN + "\n")
    sliced, whole = sliced_and_whole(extension, monkeypatch, capfd)

    assert sliced == whole


@pytest.mark.corpus
def test_cutlass_is_sliced_and_gives_the_same_device_code(project, monkeypatch, capfd):
    for name, value in {"CXX": "g++", "CUDACXX": program("nvcc")}.items():
        monkeypatch.setenv(name, value)
    wheel = corpus.installed("cutlass", "nvidia-cutlass==4.2.0.0", options=["--no-deps"])
    extension = project.extension(
        "gemm",
        [project.write("gemm.cu", CUTE)],
        include_dirs=[wheel / "cutlass_library/source/include"],
        cudaflags=["--expt-relaxed-constexpr"],
        cuda_archs="8.0",
    )

    sliced, whole = sliced_and_whole(extension, monkeypatch, capfd)

    assert sliced == whole and any("transpose" in line and line.startswith("kernel") for line in sliced)


@pytest.mark.corpus
@pytest.mark.parametrize("nvcc", ["nvcc", "nvcc-12"])
def test_cub_thrust_and_the_standard_library_give_the_same_device_code(project, monkeypatch, capfd, nvcc):
    for name, value in {"CXX": "g++", "CUDACXX": program(nvcc)}.items():
        monkeypatch.setenv(name, value)
    extension = project.extension(
        "primitives",
        [project.write("primitives.cu", PRIMITIVES)],
        cudaflags=["--expt-relaxed-constexpr", "--extended-lambda"],
        cuda_archs="8.0",
    )

    sliced, whole = sliced_and_whole(extension, monkeypatch, capfd)

    assert sliced == whole and any("Onesweep" in line and line.startswith("kernel") for line in sliced)
