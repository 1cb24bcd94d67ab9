"""Real packages, unchanged."""

import pytest

import opkiln
from tests import corpus


def test_torchsorts_kernel_gives_the_right_ranks(project):
    import torch

    root = corpus.sources("torchsort")
    ops = opkiln.load("isotonic", ["torchsort/isotonic_cpu.cpp"], framework="torch", root=root, openmp=True)

    # A soft rank is the values less their isotonic regression on the ranks.
    values, order = (torch.tensor([[8.0, 0, 5, 3]]) / 1e-2).sort(descending=True)
    ranks = (values - ops.isotonic_l2(values - torch.arange(4.0, 0, -1))).gather(1, order.argsort())
    assert ranks.tolist() == [[4, 1, 3, 2]]
    assert project.compiled() == ["isotonic_cpu.cpp"]


@pytest.mark.corpus
def test_deepspeeds_cpu_adam_steps_like_adamw_under_run(project):
    deepspeed = corpus.installed(
        "deepspeed", "deepspeed==0.20.3", options=["--no-deps", "--no-build-isolation"]
    )
    needs = corpus.installed(
        "deepspeed-needs", "einops", "hjson", "msgpack", "py-cpuinfo", "pydantic", "tqdm"
    )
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

    for expected in (["cpu_adam.cpp", "cpu_adam_impl.cpp"], []):
        done = project.command(
            "run", "train.py", PYTHONPATH=f"{deepspeed}:{needs}", PATH=corpus.path_without_nvcc()
        )
        assert done.returncode == 0 and "steps agree" in done.stdout, done.stderr
        assert project.compiled() == expected


def test_torch_scatters_operators_agree_with_scatter_reduce(project):
    import torch

    sources = ["csrc/scatter.cpp", "csrc/cpu/scatter_cpu.cpp"]
    root = corpus.sources("torch-scatter")
    ops = opkiln.load(
        "scatter", sources, framework="torch", root=root, defines={"WITH_PYTHON": 1}, cflags=["-O0"]
    )

    assert_scatters_like_torch(torch, ops)
    assert project.compiled() == ["scatter.cpp", "scatter_cpu.cpp"]


@pytest.mark.corpus
def test_torch_scatter_builds_through_its_own_cmakelists(project):
    import torch

    root = corpus.sources("torch-scatter", copy_to=project.folder / "torch-scatter")
    lists = root / "CMakeLists.txt"
    # It asks for C++14, in which torch's headers no longer compile.
    lists.write_text(lists.read_text().replace("CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"))
    cmake = {"target": "torchscatter", "options": {"WITH_PYTHON": False, "CMAKE_BUILD_TYPE": "None"}}

    assert_scatters_like_torch(torch, opkiln.load("scatter", framework="torch", root=root, cmake=cmake))


def assert_scatters_like_torch(torch, ops):
    generator = torch.Generator().manual_seed(0)
    values, index = torch.randn(3, 40, generator=generator), torch.arange(40).remainder(7).expand(3, 40)
    for name, reduction in {
        "sum": "sum",
        "mul": "prod",
        "mean": "mean",
        "min": "amin",
        "max": "amax",
    }.items():
        result = getattr(ops, f"scatter_{name}")(values, index, 1, None, 7)
        expected = torch.zeros(3, 7).scatter_reduce(1, index, values, reduction, include_self=False)
        torch.testing.assert_close(result[0] if name in ("min", "max") else result, expected)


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
