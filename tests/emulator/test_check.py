"""opkiln.testing.check finds planted bugs, and passes the examples."""

import re
import runpy

import numpy as np
import pytest
import torch

import opkiln
from opkiln.testing import check
from tests.portable import examples
from tests.portable.examples import normal
from tests.portable.test_calls import import_paddle
from tests.support import REPOSITORY

ext = opkiln.Extension("planted", ["planted.cpp", "planted.cu"], framework="portable", cuda="optional")
ext.vjp("right")(lambda grads, outputs, x: (2 * grads[0],))
ext.jvp("right")(lambda tangents, outputs, x: (2 * tangents[0],))
ext.vjp("wrong_vjp")(lambda grads, outputs, x: (2.2 * grads[0],))
ext.jvp("wrong_jvp")(lambda tangents, outputs, x: (2.01 * tangents[0],))
ext.vjp("vjp_for_torch_only")(lambda grads, outputs, x: (grads[0].mul(2),))

X = np.float32([1, -2, 3, 4])
# What is reported, and the shape of the smallest call that shows it.
PLANTED = {
    "skips_the_tail": (r"output 'y' is unwritten at index \[0\]", [1]),
    "overruns": ("memory beside output 'y' is written to", [1]),
    "copies_one_more": ("memory beside output 'y' is written to", [1]),
    "reads_past": ("y.*(unwritten|with other bytes around its arrays)", [1]),
    "changes_its_input": ("argument 'x' is changed, but it is no InOut", [1]),
    "ignores_strides": (r"y\[1\] is .* for views", [2]),
    "crashes_when_empty": (r"CPU kernel ended the process \((Illegal|Trace)", [0]),
    "loses_precision": ("but the reference gives", [1]),
    "has_a_short_index": (r"y\[256\] is .* but the reference gives", [257]),
    "keeps_state": ("the same call again", [1]),
    "mixes_rows": (r"a \* promises", [3, 3]),
    "wrong_vjp": ("its vjp for argument 'x' is wrong in torch", [1]),
    "wrong_jvp": ("its jvp for argument 'x' is wrong in torch", [1]),
    "vjp_for_torch_only": ("its vjp raises in jax", [1]),
    "one_block": ("emulated CUDA kernel.*a block may have 1024 threads", [1031]),
    "cuda_differs": ("in its emulated CUDA kernel.*but its CPU kernel gives", [7]),
    "races": (r"planted\.cu:18: race on shared memory", [2]),
}


@pytest.fixture(autouse=True)
def without_a_toolkit(shared_project, monkeypatch):
    import_paddle()
    monkeypatch.setenv("CUDACXX", "/no/toolkit/is/needed")


@pytest.mark.parametrize("name", PLANTED)
def test_it_finds_a_planted_bug_and_gives_the_smallest_call(name):
    message, shape = PLANTED[name]
    reference = None if name in ("crashes_when_empty", "mixes_rows") else lambda x: 2 * x

    with pytest.raises(AssertionError, match=rf"^{name}: .*{message}") as caught:
        check(getattr(ext.ops, name), X, reference=reference, frameworks=["torch", "jax"])

    assert list(caught.value.arguments[0].shape) == shape
    assert re.search(rf"x = float\d+{re.escape(str(shape))}", str(caught.value))


def test_it_passes_a_right_operator_and_gives_the_reference_the_examples_kind_of_array():
    seen = set()

    check(ext.ops.right, torch.tensor(X), reference=lambda x: seen.add((x.dtype, x.numel())) or x.mul(2))

    assert seen >= {(dtype, size) for dtype in (torch.float32, torch.float64) for size in (0, 1, 7, 66_001)}


def test_it_tries_numbers_of_one_sign_and_allows_for_terms_that_cancel():
    check(ext.ops.sum, np.linspace(-1, 1, 8, dtype=np.float32), reference=np.sum, frameworks=[])
    with pytest.raises(AssertionError, match="but the reference gives -"):
        check(ext.ops.largest, np.linspace(-1, 1, 9, dtype=np.float32), reference=np.max, frameworks=[])


def test_an_author_says_which_inputs_are_valid():
    example, options = (X, np.int32([3, 0])), {"reference": lambda x, at: x[at], "frameworks": []}

    with pytest.raises(AssertionError, match=r"(?s)index \d of 'x' is out of bounds.*say so with valid="):
        check(ext.ops.take, *example, **options)
    check(ext.ops.take, *example, valid=lambda x, at: (at < len(x)).all(), **options)
    check(ext.ops.take, *example, valid=lambda x, at: len(x) > 0 and (x, at % len(x)), **options)
    with pytest.raises(opkiln.DeclarationError, match="'valid' must return"):
        check(ext.ops.take, *example, valid=lambda x, at: None)
    with pytest.raises(opkiln.DeclarationError, match="needs a portable operator"):
        check(np.square, X)


EXAMPLES = {
    "kv_cache": ("append", [*normal(2, 2, 3, 4), *normal(2, 2, 5, 4), 1]),
    "adamw": ("step", [*([abs(normal(3)), abs(normal(2, 2))] for _ in range(4)), 1, 0.1]),
    "selective_scan": (
        "scan",
        [normal(2, 3, 2), abs(normal(2, 3, 2)), -abs(normal(2, 4)), *normal(2, 2, 3, 4), normal(2, 2, 4)],
    ),
    "nms": ("nms", [np.float32([[0, 0, 4, 4], [0, 1, 4, 5], [8, 8, 9, 9]]), normal(3)]),
    "bias_act": ("bias_act", [normal(2, 5), normal(5)]),
    "pool": ("pool", [normal(2, 5, 6), (2, 3), (2, 1)]),
    "quantize": ("quantize", [normal(2, 5)]),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_passes_each_example(name):
    operator, arguments = EXAMPLES[name]

    assert check(getattr(examples.extension(name).ops, operator), *arguments) is None


def test_it_passes_the_example_with_a_saved_output():
    ops = runpy.run_path(str(REPOSITORY / "examples/portable/train.py"))["ext"].ops

    def reference(x, w, eps):
        return x / np.sqrt((x**2).sum(-1, keepdims=True) / max(len(w), 1) + eps) * w

    assert check(ops.rms_norm, normal(2, 5), normal(5), reference=reference) is None
