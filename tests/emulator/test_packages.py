"""The kernels of real packages, unchanged and emulated, against those packages' results on the CPU."""

import ctypes
import re
import runpy
from pathlib import Path

import pytest
import torch
from scipy.cluster.vq import vq
from torch import zeros, zeros_like
from torch.testing import assert_close

import opkiln
from tests import corpus, cuda_packages

pytestmark = [pytest.mark.corpus, pytest.mark.parametrize("debug", ["0", "1"])]

LAUNCHER = """
    #define STANDALONE_TORCH_HEADER
    #include <c10/util/BFloat16.h>
    #include <c10/util/Half.h>
    #include <ATen/cuda/detail/TensorInfo.cuh>
    // In place of those of torch's headers that need Thrust.
    #define gpuAtomicAdd atomicAdd
    namespace at { using c10::BFloat16, c10::Half; }
    namespace torch {
      struct RestrictPtrTraits;
      template <class T, int, class> struct PackedTensorAccessor32 {
        struct Row { T *data; T &operator[](int at) const { return data[at]; } };
        T *data; int step;
        Row operator[](int row) const { return {data + row * step}; }
      };
    }
    using Indices = at::cuda::detail::TensorInfo<int64_t, int>;

    // A number, or a tensor's address, rank, two sizes and two strides.
    using Argument = const double[6];
    template <class T> T take(Argument &a) {
      int sizes[MAX_TENSORINFO_DIMS] = {int(a[2]), int(a[3])}, steps[MAX_TENSORINFO_DIMS] = {int(a[4]), int(a[5])};
      if constexpr (std::is_same_v<T, Indices>) return T((int64_t *)uintptr_t(a[0]), a[1], sizes, steps);
      else if constexpr (std::is_class_v<T>) return T{(float *)uintptr_t(a[0]), steps[0]};
      else if constexpr (std::is_pointer_v<T>) return T(uintptr_t(a[0]));
      else return T(a[0]);
    }
    template <class... T> void launch(void (*kernel)(T...), const int *n, Argument *next) {
      const std::tuple<T...> all{take<T>(*next++)...};
      std::apply([=](T... each) { kernel<<<dim3(n[0], n[1], n[2]), dim3(n[3], n[4]), n[5]>>>(each...); }, all);
    }
"""


def device_code(path):
    """A file without its functions for the host, which need a CUDA build of torch. Lines keep their numbers."""
    text = re.sub(r'(?m)^#include (<(ATen|c10|torch|curand).*|"(?!Common)\w+\.h")', "", path.read_text())
    parts = [
        part
        if re.search("__global__|__device__", part) and "curand" not in part
        else re.sub(r"(?m)^(?!} // namespace).*", "", part)
        for part in re.split(r"(?m)(?<=^}\n)", text)
    ]
    return f'#undef THREADS\n#undef BLOCKS\n#line 1 "{path}"\n{"".join(parts)}\n'


@pytest.fixture
def emulate(shared_project, monkeypatch, debug):
    """Gives a function that builds some kernels. Each is then called as `kernel(grid, block, shared)(...)`."""

    def build(paths, kernels, include_dirs=()):
        name = re.match(r"\w+", kernels[0])[0]
        launchers = [
            f'extern "C" void k{n}(int *n, void *a) {{ launch({kernel}, n, (Argument *)a); }}\n'
            for n, kernel in enumerate(re.sub(r"^[\w:]+", r"\g<0>_kernel", each) for each in kernels)
        ]
        shared_project.write("torch/torch.h", "")
        shared_project.write("launcher.cuh", LAUNCHER)
        parts = ['#include "launcher.cuh"\n', *map(device_code, paths), *launchers]
        shared_project.write(f"{name}.cu", "".join(parts))
        folders = [
            shared_project.root,
            paths[0].parent,
            *include_dirs,
            Path(torch.__file__).parent / "include",
        ]
        with monkeypatch.context() as patch:
            patch.setenv("OPKILN_EMULATE", "1")
            patch.setenv("OPKILN_DEBUG", debug)
            fields = {"include_dirs": folders, "cudaflags": ["-std=c++20"]}
            ops = shared_project.extension(f"{name}{debug}", [f"{name}.cu"], **fields).load()
        return [launcher_of(getattr(ops, f"k{n}")) for n in range(len(kernels))]

    torch.manual_seed(0)
    return build


def launcher_of(function):
    def described(x):
        if not torch.is_tensor(x):
            return (x or 0,)
        assert x.is_contiguous()
        return x.data_ptr(), x.ndim, *(*x.shape, 0)[:2], *(*x.stride(), 0)[:2]

    def configure(grid, block, shared=0):
        grid, block = ((*n, 1, 1) if isinstance(n, tuple) else (n, 1, 1) for n in (grid, block))
        sizes = (ctypes.c_int * 6)(*grid[:3], *block[:2], shared)
        return lambda *given: function(sizes, (ctypes.c_double * 6 * len(given))(*map(described, given)))

    return configure


@pytest.fixture(scope="module")
def cpu(shared_project):
    """The operators for the CPU of three packages, as one source, so that torch's headers are read once."""
    cluster, scatter = ("fps", "grid", "knn", "radius", "rw"), ("scatter", "segment_coo", "segment_csr")
    paths = [corpus.sources("torchsort") / "torchsort/isotonic_cpu.cpp"]
    for package, names in (("torch-cluster", cluster), ("torch-scatter", scatter)):
        paths += [corpus.sources(package) / f"csrc/cpu/{name}_cpu.cpp" for name in names]
    names = (*cluster[:4], "random_walk", *scatter, "gather_coo", "gather_csr")
    lines = [f'#include "{path}"' for path in paths]
    lines += ["TORCH_LIBRARY(packages, m) {", *(f'm.def("{name}", {name}_cpu);' for name in names), "}"]
    shared_project.write("cpu.cpp", "\n".join(lines))
    return shared_project.extension("packages", ["cpu.cpp"], framework="torch", cflags=["-O0"]).load()


def longs(*shape, fill=0):
    return torch.full(shape, fill)


def test_torch_cluster(cpu, emulate, debug):
    folder, names = corpus.sources("torch-cluster") / "csrc/cuda", ("fps", "grid", "knn", "radius", "nearest")
    fps, grid, knn, radius, nearest, walk = emulate(
        [folder / f"{name}_cuda.cu" for name in (*names, "rw")],
        [*(f"{name}<float>" for name in names), "uniform_sampling"],
    )
    ops, x, y = torch.ops.packages, torch.rand(1500, 3), torch.rand(40, 3)
    x_ptr, y_ptr = torch.tensor([0, 700, 1500]), torch.tensor([0, 15, 40])

    arguments = x, x_ptr, x_ptr // 4, longs(2), torch.full([1500], 5e4), (found := longs(375)), 3
    if debug == "1":  # between two barriers, a thread reads the element that its neighbour writes
        with pytest.raises(opkiln.OpkilnError, match=r"fps_cuda\.cu:5\d: race on shared memory"):
            fps(2, 256)(*arguments)
    else:
        fps(2, 256)(*arguments)
        assert_close(found, ops.fps(x, x_ptr, torch.tensor(0.25), False))
    box = torch.tensor([0.1, 0.2, 0.3]), x.amin(0), x.amax(0)
    grid(2, 1024)(x, *box, found := longs(1500), 3, 1500)
    assert_close(found, ops.grid(x, *box))
    knn(1, 256)(x, y, x_ptr, y_ptr, *(found := longs(2, 200)), 5, 1500, 40, 3, 2, False)
    assert_close(found, ops.knn(x, y, x_ptr, y_ptr, 5, 1))
    radius(1, 256)(x, y, x_ptr, y_ptr, *(found := longs(2, 40 * 64, fill=-1)), 0.2**2, 1500, 40, 3, 2, 64)
    assert found.T[found[0] >= 0].tolist() == sorted(ops.radius(x, y, x_ptr, y_ptr, 0.2, 64, 1).T.tolist())
    nearest(40, 1024)(y, x, y_ptr[::2].clone(), x_ptr[::2].clone(), found := longs(40), 1, 3)
    assert found.tolist() == vq(y, x)[0].tolist()  # which is what the package calls for the CPU
    graph = torch.randint(200, [51]).sort()[0], torch.randint(50, [200]), torch.arange(50)
    chance = torch.rand(50, 6, generator=torch.Generator().set_state(torch.get_rng_state())).T.contiguous()
    walk(1, 1024)(*graph, chance, nodes := longs(7, 50), edges := longs(6, 50), 6, 50)
    assert_close((nodes.T, edges.T), ops.random_walk(*graph, 6, 1.0, 1.0))


def test_torch_scatter(cpu, emulate, debug):
    folder, reductions = corpus.sources("torch-scatter") / "csrc/cuda", {"sum": 0.0, "mul": 1.0, "max": -9.0}
    plain = ["scatter_arg", "segment_coo_arg", "segment_coo_arg_broadcast", "gather_coo"]
    plain += ["gather_coo_broadcast", "gather_csr_broadcast"]
    reducing = ["scatter<float, R>", "segment_csr<float, R, 32>", "segment_csr_broadcast<float, R>"]
    reducing += ["segment_coo<float, R, true>", "segment_coo_broadcast<float, R, 4>"]
    scatter_arg, coo_arg, wide_coo_arg, from_coo, wide_from_coo, wide_from_csr, from_csr, *rest = emulate(
        [folder / f"{name}_cuda.cu" for name in ("scatter", "segment_csr", "segment_coo")],
        [*(f"{name}<float>" for name in plain), "gather_csr<float, 4>"]
        + [each.replace("R", name.upper()) for name in reductions for each in reducing],
    )
    # In a warp that is not full, segment_coo fetches an absent lane's value and drops it. Debugging reports that.
    ops, rows, count, width = torch.ops.packages, 1024 if debug == "1" else 1000, 20, 5
    wide, mixed = torch.rand(rows, width) + 0.55, torch.randint(count, [rows, width])
    x, index = wide[:, 0].clone(), mixed[:, 0].sort()[0]
    ptr = torch.searchsorted(index, torch.arange(count + 1))

    def outputs(start, *shape):
        return torch.full((count, *shape), start), longs(count, *shape, fill=rows)

    def agree(found, expected):
        assert_close(found if name == "max" else found[0], expected if name == "max" else expected[0])

    for n, (name, start) in enumerate(reductions.items()):
        scatter, csr, wide_csr, coo, wide_coo = rest[5 * n : 5 * n + 5]
        scatter(20, 256)(wide, mixed, (found := outputs(start, width))[0], rows, width, count, wide.numel())
        scatter_arg(20, 256)(wide, mixed, *found, rows, width, count, wide.numel())
        agree(found, ops.scatter(wide, mixed, 0, None, count, name))
        csr(3, 256)(x, ptr, *(found := outputs(start)), count, rows)
        agree(found, ops.segment_csr(x, ptr, None, name))
        wide_csr(1, 256)(wide, ptr, *(found := outputs(start, width)), count, width, rows)
        agree(found, ops.segment_csr(wide, ptr, None, name))
        coo(4, 256)(x, index, (found := outputs(start))[0], rows, count)
        coo_arg(4, 256)(x, index, *found, rows, count)
        agree(found, ops.segment_coo(x, index, None, count, name))
        wide_coo(32, (32, 8))(wide, index, (found := outputs(start, width))[0], rows, width, count)
        wide_coo_arg(20, 256)(wide, index, *found, rows, width, count)
        agree(found, ops.segment_coo(wide, index, None, count, name))
    for kernel, reference, source, where, sizes in (
        (from_csr, ops.gather_csr, x, ptr, (count, rows)),
        (wide_from_csr, ops.gather_csr, wide, ptr, (count, width, rows)),
        (from_coo, ops.gather_coo, x, index, (rows, count)),
        (wide_from_coo, ops.gather_coo, wide, index, (rows, width, count)),
    ):
        kernel(20, 256)(source[:count], where, found := zeros_like(source), *sizes)
        assert_close(found, reference(source[:count], where, None))


def test_torchsort(cpu, emulate):
    l2, kl, l2_backward, kl_backward = emulate(
        [corpus.sources("torchsort") / "torchsort/isotonic_cuda.cu"],
        [f"isotonic_{name}<float>" for name in ("l2", "kl", "l2_backward", "kl_backward")],
    )
    y, w, gradient = torch.randn(3, 1100, 12)
    y = y - torch.arange(12) / 3

    for name, forward, backward, given in (("l2", l2, l2_backward, [y]), ("kl", kl, kl_backward, [y, w])):
        forward(2, 1024)(*given, solution := zeros_like(y), *zeros(3, *y.shape), 12, 1100)
        assert_close(solution, getattr(cpu, f"isotonic_{name}")(*given))
        backward(2, 1024)(y, solution, gradient, found := zeros_like(y), zeros_like(y), 12, 1100)
        assert_close(found, getattr(cpu, f"isotonic_{name}_backward")(y, solution, gradient))


def gradients(results, inputs):
    """Gives random gradients of the results, and those of the inputs that follow from them."""
    seeds = [torch.randn(each.shape) for each in results]
    return seeds, list(torch.autograd.grad(results, inputs, seeds, retain_graph=True))


def test_gsplat(emulate, tmp_path):
    folder = cuda_packages.gsplat(tmp_path)[0][0] / "gsplat/cuda"
    files = ["SphericalHarmonicsCUDA", "QuatScaleToCovarCUDA", "ProjectionEWA3DGSFused", "IntersectTile"]
    pairs = ["spherical_harmonics", "quat_scale_to_covar_preci", "projection_ewa_3dgs_fused"]
    harmonics, harmonics_back, covariance, covariance_back, project, project_back, tiles, offsets, *rest = (
        emulate(
            [
                folder / f"csrc/{name}.cu"
                for name in (*files, "RasterizeToPixels3DGSFwd", "RasterizeToPixels3DGSBwd")
            ],
            [f"gsplat::{name}_{way}<float>" for name in pairs for way in ("fwd", "bwd")]
            + ["gsplat::intersect_tile<float>", "gsplat::intersect_offset"]
            + [f"gsplat::rasterize_to_pixels_3dgs_{way}<3, float>" for way in ("fwd", "bwd")],
            [folder / "include", folder / "csrc/third_party/glm"],
        )
    )
    reference, n, near = runpy.run_path(folder / "_torch_impl.py"), 300, {"rtol": 1e-3, "atol": 1e-3}

    def check(kernel, arguments, expected, *after):
        kernel(*arguments, *(found := [torch.zeros(e.shape, dtype=e.dtype) for e in expected]), *after)
        assert_close(found, list(expected), **near)

    inputs = [torch.randn(n, *shape, requires_grad=True) for shape in ([25, 3], [3])]
    results, given = [reference["_spherical_harmonics"](4, *inputs[::-1])], (n, 25, 4, *inputs[::-1], None)
    seeds, expected = gradients(results, inputs)
    check(harmonics(4, 256), given, results)
    check(harmonics_back(4, 256), (*given, *seeds), expected)

    inputs = [torch.randn(n, 4).requires_grad_(), (torch.rand(n, 3) + 0.5).requires_grad_()]
    results = reference["_quat_scale_to_covar_preci"](*inputs)
    seeds, expected = gradients(results, inputs)
    check(covariance(2, 256), (n, *inputs, False), results)
    check(covariance_back(2, 256), (n, *inputs, False, *seeds), expected)

    means, covars = torch.randn(n, 3) / 2 + torch.tensor([0, 0, 6]), results[0].detach() / 9
    views, lens = torch.eye(4).repeat(2, 1, 1), torch.tensor([[[40.0, 0, 16], [0, 40, 16], [0, 0, 1]]] * 2)
    views[1, :3, 3] = 0.2
    inputs = [means.requires_grad_(), views.requires_grad_()]
    radii, *results, _ = reference["_fully_fused_projection"](means, covars, views, lens, 32, 32)
    upper = covars.flatten(1)[:, [0, 1, 2, 4, 5, 8]]
    seeds, expected = gradients(results, inputs)
    scene, camera = (1, 2, n, means, upper, None, None), (views, lens, 32, 32, 0.3)
    check(project(3, 256), (*scene, None, *camera, 0.01, 1e10, 0, 0), [radii, *results], None)
    found, given = [zeros(n, 3), zeros(2, 4, 4)], (*scene, *camera, 0, radii, results[2], None, *seeds, None)
    project_back(3, 256)(*given, found[0], zeros_like(upper), None, None, found[1])
    assert_close(found, expected, **near)

    radii, centres, depths, conics = (each[:1].detach().contiguous() for each in (radii, *results))
    counts, keys, ids = reference["_isect_tiles"](centres, radii, depths, 16, 2, 2, sort=False)
    given = False, 1, n, 0, None, None, centres, radii, depths
    check(tiles(2, 256), (*given, None, 16, 2, 2, 3, 1), [counts.int()], None, None)
    tiles(2, 256)(
        *given, counts.cumsum(1), 16, 2, 2, 3, 1, None, *(found := [zeros_like(keys), zeros_like(ids)])
    )
    assert_close(found, [keys, ids])
    keys, ids = keys.sort()[0], ids[keys.argsort()]
    starts = reference["_isect_offset_encode"](keys, 1, 2, 2)
    check(offsets(5, 256), (len(keys), keys, 1, 4, 3), [starts])

    # The package's reference for these two needs a GPU, so this one is ours. No pixel gets opaque.
    inputs = [each.requires_grad_() for each in (centres, conics, torch.rand(n, 3), torch.rand(n) / 40)]
    order = depths[0].argsort()
    dy, dx = (centres[0, :, [1, 0]] - torch.cartesian_prod(*[torch.arange(32) + 0.5] * 2)[:, None]).unbind(2)
    alpha = inputs[3] * (-(torch.stack([dx * dx / 2, dx * dy, dy * dy / 2], 2) * conics).sum(2)).exp()
    alpha = (alpha * (alpha >= 1 / 255))[:, order]
    weights = alpha * (1 - alpha).cumprod(1) / (1 - alpha)
    results, last = [weights @ inputs[2][order], weights.sum(1)], zeros(1024, dtype=torch.int32)
    seeds, expected = gradients(results, inputs)
    given = 1, n, len(ids), False, *inputs, None, None, 32, 32, 16, 2, 2, starts, ids
    check(rest[0]((1, 2, 2), (16, 16), 256 * 28), given, results, last)
    check(rest[1]((1, 2, 2), (16, 16), 256 * 40), (*given, results[1], last, *seeds, None), expected)
