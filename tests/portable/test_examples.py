"""The kernels that users will copy. tests/gpu launches their CUDA halves with the same checks."""

import runpy

import pytest
import torch

from tests.portable import examples
from tests.portable.test_calls import Framework
from tests.support import program

PRINTED = {
    "kv_cache": "[[0.0, 1.0, 0.0], [0.0, 2.0, 0.0]]",
    "adamw": "[3.0, 3.0]",
    "selective_scan": "[1.0, 1.5, 1.75] [1.75, 1.5, 1.0]",
    "nms": "[1, 2] [1, 2, 0] 2",
    "bias_act": "[[0.0, 3.0], [4.0, 0.0]]",
    "pool": "[[[5.0, 7.0]], [[2.5, 4.5]]]",
    "quantize": "torch.float8_e5m2 [[1.0, -3.5, 7.0]]",
}


@pytest.fixture(autouse=True)
def one_gpu(shared_project, monkeypatch):
    program("nvcc")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")


@pytest.mark.parametrize("name", sorted(folder.name for folder in examples.FOLDER.iterdir()))
def test_it_runs_agrees_with_its_reference_everywhere_and_has_each_kernel_for_cuda_too(name, capsys):
    ops = runpy.run_path(str(examples.FOLDER / name / f"{name}.py"), run_name="__main__")["ext"].ops

    assert capsys.readouterr().out.strip() == PRINTED[name]
    for framework in ("numpy", "torch", "jax", "paddle"):
        examples.CHECKS[name](ops, Framework(framework).make)
    for operator in dir(ops):
        kernels = getattr(ops, operator)._operator.schema.kernels.all
        assert [k.dtypes for k in kernels if k.device == "cpu"] == [
            k.dtypes for k in kernels if k.device == "cuda"
        ]


def test_the_scan_has_its_gradient():
    shapes = [(2, 3, 2), (2, 3, 2), (2, 4), (2, 3, 4), (2, 3, 4), (2, 2, 4)]
    inputs = [
        torch.tensor(examples.normal(*shape), dtype=torch.float64, requires_grad=True) for shape in shapes
    ]
    scan = examples.extension("selective_scan").ops.scan

    assert torch.autograd.gradcheck(scan, inputs) and torch.autograd.gradcheck(scan, inputs[:5])
