"""Scalars and InOut arrays of odd kinds, and operators as objects."""

import copy
import inspect
import io
import math
import pickle

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import torch

from opkiln._portable.bindings import overlap
from tests.portable.portable_edges import ext, ops
from tests.portable.test_calls import Framework, import_paddle, quick, raises
from tests.support import REPOSITORY

HUGE = 0xFEDC_0002_0003_0005
DIGITS = [0xFEDC, 2, 3, 5]


@pytest.fixture(scope="module", autouse=True)
def loaded(shared_project):
    with jax.enable_x64():
        yield ext.load()


@pytest.fixture(scope="module", params=["numpy", "torch", "jax", "paddle"])
def framework(request):
    return Framework(request.param)


@pytest.fixture(scope="module", params=["numpy", "torch", "paddle"])
def strided(request):
    """Gives a framework's twelve zeros, and a function that views them by shape, strides and offset."""

    def make():
        base = Framework(request.param).floats(*[0] * 12)

        def view(shape, strides, offset=0):
            if request.param == "numpy":
                return np.lib.stride_tricks.as_strided(base[offset:], shape, [4 * step for step in strides])
            return base.as_strided(shape, strides, offset * (4 if request.param == "paddle" else 1))

        return base, view

    return make


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("echo_int", np.float32(2.7), "must be an integer, not float"),
        ("echo_int", torch.tensor(2.7), "must be an integer, not float"),
        ("echo_int", torch.tensor([2]), "must be an integer, not Tensor"),
        ("echo_int", 2**31, "is 2147483648, but its C++ type holds only"),
        ("echo_long", 2**63, "is 9223372036854775808, but"),
        ("echo_long", np.uint64(2**63), "is 9223372036854775808, but"),
        pytest.param("echo_long", -(10**5000), "is over 128 bits long, but", id="long"),
        ("echo_bool", None, "must be a bool, not NoneType"),
        ("echo_bool", 2, "must be a bool, not int"),
        ("echo_bool", 0.5, "must be a bool, not float"),
        ("echo_real", np.complex64(1 + 2j), "must be a real number, not complex"),
        ("echo_real", 1e39, "is 1e+39, but its C++ type holds only -3.402824e+38 to 3.402824e+38"),
        ("echo_real", -1e39, "is -1e+39, but"),
        pytest.param("echo_real", 10**400, "is too large for a double", id="vast"),
        ("digits", -1, "is -1, but its C++ type holds only 0 to 18446744073709551615"),
        ("digits", 2**64, "is 18446744073709551616, but"),
    ],
)
def test_a_scalar_that_would_lose_something_is_refused(framework, name, value, problem):
    with raises(f"{name}: argument 'value' {problem}"):
        getattr(ops, name)(framework.ones(1), value)


def test_a_scalar_that_fits_its_kernel_arrives_whole(framework):
    x, greatest = framework.ones(1), float(np.finfo(np.float32).max)

    for value in (np.int8(-3), torch.tensor(-3), -3):
        assert ops.echo_int(x, value).tolist() == ops.echo_real(x, value).tolist() == -3
    assert ops.echo_long(x, -(2**63)).tolist() == -(2**63)
    assert ops.echo_bool(x, np.True_).tolist() == 1
    assert [ops.echo_real(x, v).tolist() for v in (3.4028235e38, -math.inf)] == [greatest, -math.inf]
    assert math.isnan(ops.echo_real(x, math.nan).tolist())
    assert ops.echo_real(framework.ones(1, dtype="float64"), 1e300).tolist() == 1e300
    assert ops.digits(x, HUGE).tolist() == ops.digits(x, np.uint64(HUGE)).tolist() == DIGITS
    assert ops.digits(x, 2**63, sign=-1).tolist() == [-0x8000, 0, 0, 0]
    assert ops.digits(x, 7).tolist() == [0, 0, 0, 7]
    assert ops.all_ones(x).tolist() == [0xFFFF] * 4


def test_torch_ops_itself_checks_a_scalars_range():
    with raises("digits: argument 'value' is -1"):
        torch.ops.edges.digits(torch.ones(1), -1)
    with raises("echo_real: argument 'value' is 1e+39"):
        torch.ops.edges.echo_real(torch.ones(1), 1e39)


def test_a_huge_scalar_reaches_gradients_and_traced_programs():
    class Model(torch.nn.Module):
        def forward(self, x):
            return ops.digits(x, HUGE)

    x = torch.ones(1, requires_grad=True)
    compiled = torch.compile(Model(), backend="aot_eager", fullgraph=True)
    for model in (Model(), compiled, torch.export.export(Model(), (x,)).module()):
        assert model(x).tolist() == DIGITS
        assert torch.autograd.grad(model(x).sum(), x)[0].item() == sum(DIGITS)
    assert jax.jit(jax.grad(lambda x: ops.digits(x, HUGE).sum()))(np.ones(1, np.float32)) == sum(DIGITS)


def test_compiled_code_checks_scalars_and_takes_one_that_comes_from_data():
    x = torch.ones(1)
    for name, value in (("echo_int", np.float32(2.7)), ("echo_bool", None), ("echo_real", -1e39)):
        with raises(f"{name}: argument 'value'"):
            torch.compile(getattr(ops, name), backend="eager")(x, value)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = torch.compile(lambda n: ops.digits(x, n.item()), backend="aot_eager", fullgraph=True)
        assert compiled(torch.tensor(9)).tolist() == [0, 0, 0, 9]


def test_a_size_that_is_given_as_a_real_scalar_stays_dynamic():
    compiled = torch.compile(
        lambda x: ops.echo_real(x, x.size(0)), backend="eager", fullgraph=True, dynamic=True
    )

    assert [compiled(torch.ones(size)).item() for size in (2, 5)] == [2, 5]


def test_in_out_arrays_that_share_memory_are_refused_and_left_alone(strided):
    base, view = strided()
    apart = view([1], [1], 11)

    for a, b in ((base, base), (base[:3], base[2:]), (base[::2], base[::3]), (view([], []), base[:1])):
        with raises("bump: argument 'b' shares memory with 'a'"):
            ops.bump(a, b)
    for shape, strides in (([2], [0]), ([3, 2], [1, 1]), ([3, 2], [2, 4]), ([2, 2, 2], [2, 3, 5])):
        with raises("bump: argument 'a' has elements that share memory"):
            ops.bump(view(shape, strides), apart)
    assert base.tolist() == [0] * 12


def test_in_out_arrays_that_only_interleave_are_both_changed(strided):
    base, view = strided()
    ops.bump(base[::2], base[1::2])
    assert base.tolist() == [1, 10] * 6

    base, view = strided()
    ops.bump(view([3, 2], [2, 3]), view([], [], 1))
    assert base.tolist() == [1, 10, 1, 1, 1, 1, 0, 1, 0, 0, 0, 0]


def test_jax_returns_each_change_of_one_array_apart():
    x = jax.numpy.zeros(2, "float32")

    for bump in (ops.bump, jax.jit(ops.bump), lambda x, _: jax.jit(lambda x: ops.bump(x + 0, x + 0))(x)):
        assert [y.tolist() for y in (*bump(x, x), x)] == [[1, 1], [10, 10], [0, 0]]
    assert ops.bump(x, np.ones(1, ">f4"))[1].tolist() == [11]


@quick
@hypothesis.given(st.data())
def test_overlap_is_decided_as_by_listing_every_byte(data):
    def draw():
        axes = data.draw(st.lists(st.tuples(st.integers(1, 4), st.integers(-20, 20)), max_size=3))
        shape, strides = [n for n, _ in axes], [step for _, step in axes]
        layout = overlap.Layout(data.draw(st.integers(0, 30)), shape, strides, data.draw(st.integers(1, 4)))
        starts = (layout.address + int(np.dot(index, strides)) for index in np.ndindex(*shape))
        return layout, [start + byte for start in starts for byte in range(layout.itemsize)]

    (one, its_bytes), (other, other_bytes) = draw(), draw()

    assert overlap.overlaps_itself(one) == (len(set(its_bytes)) < len(its_bytes))
    assert overlap.overlap(one, other) == bool(set(its_bytes) & set(other_bytes))


def test_a_zero_dimensional_in_out_array_is_changed_even_if_it_is_an_input_too(framework):
    y = framework.ones()

    changed, first = ops.add_to(y, y)

    assert (changed.tolist(), first.tolist(), y.tolist()) == (2, 1, 1 if framework.name == "jax" else 2)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_lazily_negated_and_conjugated_in_out_tensors_are_changed(mode):
    with mode():
        z, w = torch.tensor([1 + 2j]), torch.tensor([3 + 4j])
        assert ops.add_to(w.conj(), z.conj())[1].item() == 1 - 2j
        assert z.item() == 4 + 6j
        ops.bump(z.conj().imag, w.conj().imag)
        assert (z.item(), w.item()) == (4 + 5j, 3 - 6j)
        torch.ops.edges.bump(z.conj(), w.conj())
        assert (z.item(), w.item()) == (5 + 5j, 13 - 6j)
        with raises("shares memory"):
            ops.bump(z, z.conj())


def test_swapped_unaligned_and_reversed_in_out_arrays_are_changed():
    def unaligned(*shape):
        return np.ndarray(shape, np.float32, bytearray(9), offset=1)

    paddle = import_paddle()
    pairs = [
        (np.zeros(2, ">f4"), np.zeros((), ">f4")),
        (unaligned(2)[::-1], unaligned()),
        (torch.from_numpy(unaligned(2)), torch.from_numpy(unaligned())),
        (paddle.from_dlpack(torch.from_numpy(unaligned(2))), paddle.zeros([])),
    ]

    for a, b in pairs:
        ops.bump(a, b)
        assert (a.tolist(), b.tolist()) == ([1, 1], 10)


def test_a_module_that_keeps_an_operator_is_saved_with_its_gradient(shared_project):
    module, saved = torch.nn.Module(), io.BytesIO()
    module.square = ops.square
    torch.save(module, saved)
    code = f"""
        import io, torch
        square = torch.load(io.BytesIO({saved.getvalue()!r}), weights_only=False).square
        x = torch.tensor(3.0, requires_grad=True)
        print(square(x).item(), torch.autograd.grad(square(x), x)[0].item())
    """

    assert shared_project.run(code, cwd=REPOSITORY) == "9.0 6.0"
    assert pickle.loads(pickle.dumps(ops.square)) is copy.deepcopy(module).square is ops.square


def test_looking_at_an_operator_binds_no_framework():
    ops.raw._operator.forget_bindings()

    assert repr(ops.raw) == "<portable operator raw(x[...]) -> y[...]>"
    assert dict(inspect.getmembers(ops.raw))["__name__"] == "raw"
    assert inspect.getdoc(ops.raw) == "raw(x[...]) -> y[...]"
    assert inspect.signature(ops.raw).parameters
    assert ops.raw._operator.bindings == {}
