"""Real packages, unchanged."""

import shutil

import pytest

import opkiln
from tests import corpus, cuda_packages


def test_torchsorts_kernel_gives_the_right_ranks(project):
    import torch

    root = corpus.sources("torchsort")
    ops = opkiln.load("isotonic", ["torchsort/isotonic_cpu.cpp"], framework="torch", root=root, openmp=True)

    # A soft rank is the values less their isotonic regression on the ranks.
    values, order = (torch.tensor([[8.0, 0, 5, 3]]) / 1e-2).sort(descending=True)
    ranks = (values - ops.isotonic_l2(values - torch.arange(4.0, 0, -1))).gather(1, order.argsort())
    assert ranks.tolist() == [[4, 1, 3, 2]]
    assert project.compiled() == ["isotonic_cpu.cpp", "opkiln_support.ii"]


@pytest.mark.corpus
def test_deepspeeds_cpu_adam_steps_like_adamw_under_run(project):
    deepspeed, needs = cuda_packages.deepspeed()
    project.write(
        "train.py",
        """
        import torch
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        torch.manual_seed(0)
        ours = torch.nn.Parameter(torch.randn(1000))
        theirs = torch.nn.Parameter(ours.detach().clone())
        optimizers = DeepSpeedCPUAdam([ours], lr=0.1, weight_decay=0.01), torch.optim.AdamW([theirs], lr=0.1)
        for _ in range(5):
            ours.grad = torch.randn(1000)
            theirs.grad = ours.grad.clone()
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close(ours, theirs)
        print("steps agree")
        """,
    )

    for expected in (["cpu_adam.cpp", "cpu_adam_impl.cpp", *["opkiln_support.ii"] * 2], []):
        done = project.command(
            "run", "train.py", PYTHONPATH=f"{deepspeed}:{needs}", PATH=corpus.path_without_nvcc()
        )
        assert done.returncode == 0 and "steps agree" in done.stdout, done.stderr
        assert project.compiled() == expected


SCATTERS_LIKE_TORCH = """
    import torch
    ops = opkiln.load("scatter", framework="torch", root={root!r}, **{fields!r})
    values, index = torch.randn(3, 40, generator=torch.manual_seed(0)), torch.arange(40).remainder(7).expand(3, 40)
    for name, reduction in dict(sum="sum", mul="prod", mean="mean", min="amin", max="amax").items():
        result = getattr(ops, f"scatter_{{name}}")(values, index, 1, None, 7)
        expected = torch.zeros(3, 7).scatter_reduce(1, index, values, reduction, include_self=False)
        print(torch.allclose(result[0] if name in ("min", "max") else result, expected))
"""


@pytest.mark.corpus
def test_torch_scatters_operators_agree_with_scatter_reduce(project):
    sources = ["csrc/scatter.cpp", "csrc/cpu/scatter_cpu.cpp"]
    fields = {"sources": sources, "defines": {"WITH_PYTHON": 1}, "cflags": ["-O0"]}

    printed = project.run(
        SCATTERS_LIKE_TORCH.format(root=str(corpus.sources("torch-scatter")), fields=fields)
    )

    assert printed.split() == ["True"] * 5
    assert project.compiled() == ["scatter.cpp", "scatter_cpu.cpp"]


@pytest.mark.corpus
def test_torch_scatter_builds_through_its_own_cmakelists(project):
    root = corpus.sources("torch-scatter", copy_to=project.folder / "torch-scatter")
    lists = root / "CMakeLists.txt"
    # It asks for C++14, in which torch's headers no longer compile.
    lists.write_text(lists.read_text().replace("CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"))
    cmake = {"target": "torchscatter", "options": {"WITH_PYTHON": False, "CMAKE_BUILD_TYPE": "None"}}

    printed = project.run(SCATTERS_LIKE_TORCH.format(root=str(root), fields={"cmake": cmake}))

    assert printed.split() == ["True"] * 5


def install_under_run(project, package):
    """Through the package's own setup.py, unchanged."""
    root, site = corpus.sources(package, copy_to=project.folder / package), project.folder / "site"
    install = ["install", "--no-build-isolation", "--no-deps", "--target", site, root]
    done = project.command("run", "-m", "pip", *install, PATH=corpus.path_without_nvcc(), FORCE_ONLY_CPU=1)
    assert done.returncode == 0, done.stdout + done.stderr
    assert project.cached("libraries/*")
    return root, site


@pytest.mark.corpus
def test_torchsort_builds_from_its_setup_py_and_passes_its_own_tests(project):
    root, site = install_under_run(project, "torchsort")
    shutil.copytree(root / "tests", project.root / "tests")
    # One test compares with a package that is not on the index.
    project.write("fast_soft_sort.py", "class pytorch_ops:\n    soft_rank = soft_sort = None")

    printed = project.run(
        "import sys, pytest; sys.modules['opkiln'] = None; sys.exit(pytest.main(['-q', '-k', 'not original']))",
        PYTHONPATH=site,
    )

    assert " passed" in printed.splitlines()[-1]


@pytest.mark.corpus
def test_torch_scatter_builds_from_its_setup_py(project):
    _, site = install_under_run(project, "torch-scatter")

    # Its sdist has no tests, so this calls one operator of each library.
    printed = project.run(
        """
        import sys; sys.modules["opkiln"] = None
        import torch, torch_scatter
        values = torch.tensor([[2, 0, 1, 4, 3]])
        print(*(part.tolist() for part in torch_scatter.scatter_max(values, torch.tensor([[4, 5, 4, 2, 3]]))))
        print(torch_scatter.segment_coo(values[0], torch.tensor([0, 0, 1, 1, 1])).tolist())
        print(torch_scatter.segment_csr(values[0], torch.tensor([0, 3, 5])).tolist())
        """,
        PYTHONPATH=site,
    )

    assert printed.splitlines() == ["[[0, 0, 4, 3, 2, 0]] [[5, 5, 3, 4, 0, 1]]", "[2, 8]", "[3, 7]"]


@pytest.mark.corpus
def test_celerite2s_handlers_solve_like_numpy(project):
    options = {
        "SKBUILD_PROJECT_NAME": "celerite2",
        "SKBUILD_PROJECT_VERSION": "0.3.3",
        "CMAKE_BUILD_TYPE": "Debug",
    }
    options["CMAKE_CXX_FLAGS_DEBUG"] = "-O0"  # optimising Eigen takes minutes
    cmake = {"source_dir": str(corpus.sources("celerite2")), "target": "xla_ops", "options": options}

    printed = project.run(
        f"""
        import jax, numpy as np
        jax.config.update("jax_enable_x64", True)
        ops = opkiln.load("celerite", framework="jax", cmake={cmake!r})
        n, random = 30, np.random.default_rng(0)
        t, y = np.sort(random.uniform(0, 10, n)), random.normal(size=(n, 1))
        c, a, u, v = np.array([0.7]), np.full(n, 2.5), np.full((n, 1), 2.0), np.ones((n, 1))
        def shapes(*listed):
            return [jax.ShapeDtypeStruct(shape, "float64") for shape in listed]
        @jax.jit
        def solve(y):
            d, w, _ = ops.factor(shapes((n,), (n, 1), (n, 1, 1)))(t, c, a, u, v)
            z, _ = ops.solve_lower(shapes((n, 1), (n, 1, 1)))(t, c, u, w, y)
            return ops.solve_upper(shapes((n, 1), (n, 1, 1)))(t, c, u, w, z / d[:, None])[0]
        dense = 2 * np.exp(-0.7 * abs(t[:, None] - t)) + 0.5 * np.eye(n)
        print(abs(solve(y) - np.linalg.solve(dense, y)).max())
        """
    )

    assert float(printed) < 1e-10


@pytest.mark.corpus
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", cuda_packages.PROGRAMS)
def test_a_package_built_under_run_has_the_symbols_and_kernels_that_torch_gives_it(name):
    built = cuda_packages.build(name, "-m", "opkiln", "run")

    assert "left to torch" not in built.said and " again unsliced" not in built.said
    assert built.contents == cuda_packages.contents_by_torch(name)
    assert any(line.startswith("kernel ") for line in built.contents) == (name != "cpu_adam")
