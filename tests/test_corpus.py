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
