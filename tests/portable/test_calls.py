"""One library of portable operators, called from each framework."""

import logging
import os
import pickle
import re
from pathlib import Path
from unittest import mock

import hypothesis
import hypothesis.extra.numpy as arrays
import hypothesis.strategies as st
import jax
import jax.test_util
import ml_dtypes
import numpy as np
import pytest
import torch

import opkiln
from tests.support import REPOSITORY

ext = opkiln.Extension("kernels", ["portable_kernels.cpp"], framework="portable")
ops = ext.ops
quick = hypothesis.settings(max_examples=150, derandomize=True, deadline=None, database=None)
DTYPES = ["float32", "float64", "float16", "bool", "int8", "uint8", "int16", "int32", "int64", "complex64"]


@ext.vjp("scaled")
def scaled_gradients(grads, outputs, x, w, by, negate):
    assert [type(grads), len(grads), type(outputs), len(outputs)] == [tuple, 2, tuple, 2]
    grad = grads[0] * (-by if negate else by)
    return 2 * x * w * grad, (x * x * grad).reshape([-1, w.shape[0]]).sum(0)


@ext.shape("head")
def head_shape(x):
    return ((max(x) // 2,),)


@pytest.fixture(scope="module", autouse=True)
def loaded(shared_project):
    with jax.enable_x64():
        yield ext.load()


def import_paddle():
    level = logging.root.level
    with mock.patch.dict(os.environ):  # it sets both
        import paddle
    logging.root.setLevel(level)
    return paddle


class Framework:
    def __init__(self, name):
        self.name = name
        self.make = {"numpy": np.asarray, "torch": torch.as_tensor, "jax": jax.numpy.asarray}.get(name) or (
            import_paddle().to_tensor
        )

    def floats(self, *values):
        return self.make(np.array(values, np.float32))

    def ones(self, *shape, dtype="float32"):
        return self.make(np.ones(shape, dtype))


@pytest.fixture(scope="module", params=["numpy", "torch", "jax", "paddle"])
def framework(request):
    return Framework(request.param)


def raises(text):
    return pytest.raises(RuntimeError, match=re.escape(text))


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_gives_numpys_result_in_the_callers_kind(framework, dtype):
    a, b = (np.arange(start, start + 6).reshape(2, 3).astype(dtype) for start in (0, 3))

    found = ops.add(framework.make(a), framework.make(b))

    assert type(found) is type(framework.make(a))
    np.testing.assert_array_equal(np.asarray(found), a + b, strict=True)


def test_bfloat16_works_everywhere(framework):
    x = framework.floats(1.5, 3.0 + 2**-10)

    narrow = ops.to_bfloat16(x)

    assert str(narrow.dtype).endswith("bfloat16")
    assert ops.widen(ops.add(narrow, narrow)).tolist() == [3, 6]


@pytest.mark.parametrize(("dtype", "narrow"), [(np.float16, "to_half"), (ml_dtypes.bfloat16, "to_bfloat16")])
def test_16_bit_floats_convert_as_numpy_does_at_every_value_and_tie(dtype, narrow):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = (wide[:-1] / 2 + wide[1:] / 2).view(np.uint32)
        cases = np.concatenate([wide.view(np.uint32), ties - 1, ties, ties + 1]).view(np.float32)
        cases = np.append(cases, np.float32([65519.996, 65520, 3.4e38]))
        expected = cases.astype(dtype).astype(np.float32)

    np.testing.assert_array_equal(ops.widen(every), wide)
    np.testing.assert_array_equal(ops.widen(getattr(ops, narrow)(cases)), expected)


def test_scalars_defaults_names_and_several_outputs(framework):
    x, w = framework.floats([1, 2]), framework.floats(3, 4)

    y, count = ops.scaled(x, w)

    assert (y.tolist(), count.tolist(), tuple(count.shape)) == ([[3, 16]], 202, ())
    assert ops.scaled(w=w, x=x, negate=True, by=np.float32(2))[0].tolist() == [[-6, -32]]
    assert np.signbit(np.asarray(ops.scaled(x, w, -0.0)[0])).all()
    assert not np.signbit(np.asarray(ops.scaled(x, w, 0.0)[0])).any()
    assert ops.repeat(w, 2).tolist() == [3, 4, 3, 4]
    assert ops.head(framework.floats(1, 2, 3, 4)).tolist() == [1, 2]
    with pytest.raises(TypeError, match=r"scaled\(x.*lacks its argument 'w'"):
        ops.scaled(x)
    with pytest.raises(TypeError, match="unexpected 'bye'"):
        ops.scaled(x, w, bye=2)


def test_empty_and_zero_dimensional_arrays(framework):
    assert tuple(ops.add(framework.ones(2, 0), framework.ones(2, 0)).shape) == (2, 0)
    assert ops.add(framework.ones(), framework.ones()).tolist() == 2
    assert ops.repeat(framework.ones(0), 3).tolist() == []


def test_a_dense_input_is_not_copied(framework):
    x = framework.ones(100)
    address = {"numpy": lambda: x.ctypes.data, "jax": lambda: x.unsafe_buffer_pointer()}.get(framework.name)

    assert np.asarray(ops.address(x)).view(np.uint64) == (address or x.data_ptr)()


def test_wrong_arguments_are_named_with_their_operator(framework):
    x, w = framework.ones(2, 3), framework.ones(3)

    with raises("scaled: argument 'x' is int32, but must be float32 or float64."):
        ops.scaled(framework.ones(3, dtype="int32"), w)
    with raises("scaled: argument 'w' is float64, but must be float32, when 'x' is float32."):
        ops.scaled(x, framework.ones(3, dtype="float64"))
    with raises("scaled: argument 'x' has the shape (), but x[..., d] needs at least 1 dimension(s)."):
        ops.scaled(framework.ones(), w)
    with raises("scaled: argument 'w' has the shape (2, 3), but w[d] needs 1 dimension(s)."):
        ops.scaled(x, x)
    with raises("scaled: argument 'w' has the shape (2,), but w[d] must be (3,), where d = 3 in 'x'."):
        ops.scaled(x, framework.ones(2))
    with raises("repeat: argument 'times' is 40000, but its C++ type holds only -32768 to 32767."):
        ops.repeat(w, 40000)
    with raises("repeat: output 'y' cannot have the shape (-3,), where n = 3 in 'x' and times = -1."):
        ops.repeat(w, -1)
    for wrong, name in (((x, [1.0] * 3), "w"), ((x, w, "2"), "by")):
        with pytest.raises(RuntimeError, match=f"(?s)scaled.*'{name}'"):
            ops.scaled(*wrong)
    with pytest.raises(RuntimeError, match=r"(?s)repeat.*'times'"):
        ops.repeat(w, 1.5)


def test_arrays_of_two_frameworks_or_of_none_are_refused():
    for x, w in ((np.ones(1), torch.ones(1)), (jax.numpy.ones(1), torch.ones(1)), ([1.0], [1.0])):
        with pytest.raises(RuntimeError, match=r"(?s)scaled.*'x'"):
            ops.scaled(x, w)


@pytest.mark.parametrize(
    ("by", "message"),
    [
        (13, "scaled: by is 13, 100% unlucky (expected by != 13, at "),
        (14, "scaled: it threw a C++ exception"),
        (15, "scaled: std::bad_exception"),
        (16, "scaled: shape(5) of an array with 1 dimension(s)"),
    ],
)
def test_a_cxx_exception_is_a_python_one(framework, by, message):
    with raises(message):
        ops.scaled(framework.ones(3), framework.ones(3), by)[0].tolist()


def test_an_in_out_array_is_changed_and_returned_even_if_strided_or_also_an_input(framework):
    y = framework.floats(7, 8, 9)
    changed, old = ops.reverse_into(framework.floats(1, 2, 3), y)
    assert (changed.tolist(), old.tolist()) == ([3, 2, 1], 7)
    assert y.tolist() == [7, 8, 9] if framework.name == "jax" else changed is y

    assert ops.reverse_into(changed, changed)[0].tolist() == [1, 2, 3]

    whole = framework.floats(0, 0, 0, 0)
    assert ops.reverse_into(framework.floats(1, 2), whole[::2])[0].tolist() == [2, 1]
    assert whole.tolist() == ([0] * 4 if framework.name == "jax" else [2, 0, 1, 0])


@quick
@hypothesis.given(st.data(), st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, min_side=0, max_side=4))
def test_any_view_is_read_as_numpy_reads_it(data, dtype, shape):
    base = data.draw(arrays.arrays("int8", shape, elements=st.integers(0, 50), fill=st.nothing())).astype(
        dtype
    )
    order = data.draw(st.permutations(range(len(shape))))
    index = (*(slice(data.draw(st.integers(0, 2)), None, data.draw(st.integers(1, 2))) for _ in shape), ...)
    a = base.transpose(order)[index]
    swapped = a.astype(a.dtype.newbyteorder())
    unaligned = np.frombuffer(b"\0" + a.tobytes(), dtype, offset=1).reshape(a.shape)

    for b in (a, np.flip(a), swapped, unaligned, np.broadcast_to(np.ones((), dtype), a.shape)):
        np.testing.assert_array_equal(ops.add(a, b), a + b)
    tensor = torch.from_numpy(base).permute(order)[index]
    np.testing.assert_array_equal(
        ops.add(tensor, tensor.new_ones(()).expand(a.shape)), a + np.ones((), dtype)
    )
    if base.size:
        view = import_paddle().to_tensor(base).transpose(order)[index]
        np.testing.assert_array_equal(ops.add(view, view).numpy(), a + a)


@quick
@hypothesis.given(st.data(), st.lists(st.integers(0, 4), max_size=4), st.integers(-2, 3) | st.just(200))
def test_the_native_shape_check_agrees_with_pythons_and_with_tracing(data, a, k):
    fitting = [*a[1:-1], max(0, sum(a[-1:]) + k), 2]
    b = data.draw(st.sampled_from([fitting, fitting, fitting[1:], [1, *fitting], [*fitting[:-2], 3, 2]]))

    def outcome(make):
        try:
            return [tuple(result.shape) for result in ops.sizes(make(a), make(b), k)]
        except RuntimeError as error:
            return str(error)

    expected = outcome(lambda shape: np.ones(shape, np.float32))

    assert outcome(torch.ones) == expected
    assert k == 200 or outcome(lambda shape: torch.ones(shape, device="meta")) == expected
    if not isinstance(expected, str):
        assert expected == [(*a[1:-1], (a[0] - k) // a[-1]), (2 * a[0], a[-1] // k)]


def test_lazy_and_odd_arrays_are_read_rightly_or_refused():
    z = torch.tensor([1 + 2j])
    assert ops.add(z.conj(), z.conj()).tolist() == [2 - 4j]
    assert ops.add(z.conj().imag, z.imag * 2).tolist() == [2]
    unaligned = torch.frombuffer(bytearray(b"\0" + np.float32(3).tobytes()), dtype=torch.float32, offset=1)
    assert ops.address(unaligned).numpy().view(np.uint64) % 4 == 0
    with raises("add: argument 'b' is not dense"):
        ops.add(torch.ones(2), torch.ones(2).to_sparse())
    with raises("add: argument 'b' is on meta, but 'a' is on cpu"):
        ops.add(torch.ones(2), torch.ones(2, device="meta"))
    with raises("reverse_into: argument 'y' has elements that share memory"):
        ops.reverse_into(torch.ones(2), torch.ones(1).expand(2))
    with raises("reverse_into: argument 'y' is read-only"):
        ops.reverse_into(np.ones(1, np.float32), np.frombuffer(bytes(4), np.float32))
    with raises("reverse_into: argument 'y' has elements that share memory"):
        ops.reverse_into(
            np.ones(2, np.float32), np.lib.stride_tricks.as_strided(np.ones(1, np.float32), [2], [0])
        )
    with raises("add: argument 'a' has a mask"):
        ops.add(np.ma.ones(2), np.ones(2))


def test_parallel_for_keeps_to_the_frameworks_thread_count(framework, monkeypatch):
    x, before = framework.ones(8), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            monkeypatch.setenv("OMP_NUM_THREADS", str(count))
            used = len(set(ops.threads(x).tolist()))
            cores = len(os.sched_getaffinity(0))  # the size of XLA's pool
            assert min(2, cores) <= used <= cores if framework.name == "jax" else used == count
            for index in (0, 7):
                with raises("threads: a check failed (expected i != fail_at"):
                    ops.threads(x, index).tolist()
    finally:
        torch.set_num_threads(before)


def test_one_vjp_agrees_with_finite_differences_in_each_framework():
    x, w = np.random.default_rng(0).normal(size=(2, 3)), np.array([1.0, 2.0, -3.0])

    def function(x, w):
        return ops.scaled(x, w, 1.5, True)[0]

    tensors = [torch.tensor(array, requires_grad=True) for array in (x, w)]
    assert torch.autograd.gradcheck(function, tensors)
    assert torch.autograd.gradgradcheck(function, tensors)
    jax.test_util.check_grads(jax.jit(function), (x, w), order=2, modes=["rev"])

    paddle, step = import_paddle(), np.eye(3) * 1e-6
    for stop_x in (False, True):
        in_paddle = paddle.to_tensor(x, stop_gradient=stop_x), paddle.to_tensor(w, stop_gradient=False)
        function(*in_paddle).sum().backward()
        slopes = [(function(x, w + h) - function(x, w - h)).sum() / 2e-6 for h in step]
        np.testing.assert_allclose(in_paddle[1].grad.numpy(), slopes, rtol=1e-6)
        if not stop_x:
            slopes = sum(function(x + h, w) - function(x - h, w) for h in step) / 2e-6
            np.testing.assert_allclose(in_paddle[0].grad.numpy(), slopes, rtol=1e-6)


def test_without_a_vjp_a_gradient_is_an_error_and_not_zero():
    paddle, advice = import_paddle(), "repeat has no gradient. Give it one with @ext.vjp('repeat')"

    with raises(advice):
        ops.repeat(torch.ones(2, requires_grad=True), 2).sum().backward()
    with raises(advice):
        jax.grad(lambda x: ops.repeat(x, 2).sum())(np.ones(2, np.float32))
    with pytest.raises(Exception, match=re.escape(advice)):
        ops.repeat(paddle.to_tensor([1.0], stop_gradient=False), 2).sum().backward()


def test_forward_mode_is_an_error_and_not_zero():
    x = torch.ones(2)
    with raises("add has no forward-mode derivative"):
        torch.func.jacfwd(lambda x: ops.add(x, x))(x)

    assert torch.func.jvp(lambda y: y * ops.add(x, x), (x,), (x,))[1].tolist() == [2, 2]


def test_a_paddle_gradient_notices_a_saved_tensor_that_has_changed():
    paddle = import_paddle()
    w = paddle.ones([2])
    total = ops.scaled(paddle.to_tensor([1.0, 2.0], stop_gradient=False), w)[0].sum()
    w.scale_(10)

    with pytest.raises(Exception, match="argument 'w' was changed by an inplace operation"):
        total.backward()


def test_a_second_backward_in_paddle_is_right_or_an_error_but_no_crash():
    paddle = import_paddle()
    x = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    total = ops.scaled(x, paddle.ones([2]))[0].sum()

    for options in ({"create_graph": True}, {"retain_graph": True}):
        assert paddle.grad(total, x, **options)[0].tolist() == [2, 4]
    with pytest.raises(Exception, match="only once"):
        total.backward()


def test_gradients_are_right_under_shard_map(shared_project):
    code = """
        import jax, numpy as np
        from jax.sharding import PartitionSpec as P
        from tests.portable.test_calls import ops
        mesh, x, w = jax.sharding.Mesh(jax.devices("cpu"), ("i",)), np.float32([[1, 2], [3, 4]]), np.float32([5, 6])
        for function in (lambda x, w: ops.scaled(x, w)[0], lambda x, w: x * x * w):
            sharded = jax.shard_map(function, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))
            print([g.tolist() for g in jax.grad(lambda x, w: sharded(x, w).sum(), (0, 1))(x, w)])
    """

    found, expected = shared_project.run(code, cwd=REPOSITORY, JAX_NUM_CPU_DEVICES=2).splitlines()

    assert found == expected


def test_autograd_hears_of_a_change_in_place():
    paddle = import_paddle()
    for make in (
        lambda: torch.ones(2, requires_grad=True),
        lambda: paddle.to_tensor([1.0, 1.0], stop_gradient=False),
    ):
        factor = make().detach()
        product = (make() * factor).sum()
        ops.reverse_into(factor + 1, factor)
        with pytest.raises(Exception, match=r"inplace operation"):
            product.backward()
        with raises("reverse_into: argument 'y' is changed in place, so there is no gradient"):
            ops.reverse_into(make(), factor)


def test_they_are_dispatcher_operators_that_pass_opcheck():
    x, w = torch.rand(2, 3, requires_grad=True), torch.rand(3, requires_grad=True)
    cases = {
        "scaled": (x, w, 2.0),
        "repeat": (torch.rand(3), 2),
        "head": (torch.rand(4),),
        "reverse_into": (torch.rand(3), torch.rand(3)),
    }

    for name, arguments in cases.items():
        assert set(torch.library.opcheck(getattr(torch.ops.kernels, name), arguments).values()) == {"SUCCESS"}


def model(x, w):
    y, _ = ops.scaled(x, w, by=2.0)
    state, _ = ops.reverse_into(w.detach(), torch.zeros_like(w))
    return y * state, ops.repeat(state, x.shape[0])


def test_torch_compile_makes_one_graph_for_every_size():
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)

    counts = set()
    for rows, width in ((2, 3), (5, 4), (7, 9)):
        x, w = torch.rand(rows, width, requires_grad=True), torch.rand(width)
        found, expected = compiled(x, w), model(x, w)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y[0].sum(), x) for y in (found, expected)))
        counts.add(counter.frame_count)
    assert len(counts) == 1  # torch 2.10 compiles the first call twice, to make the float a constant


def test_torch_export_keeps_the_name_and_a_dynamic_size():
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return model(x, w)

    rows = torch.export.Dim("rows")
    program = torch.export.export(
        Model(), (torch.rand(2, 3), torch.rand(3)), dynamic_shapes=({0: rows}, None)
    )

    assert "torch.ops.kernels.scaled.default" in program.graph_module.code
    x, w = torch.rand(6, 3), torch.rand(3)
    torch.testing.assert_close(program.module()(x, w), model(x, w))


def test_the_first_use_may_be_inside_torch_compile_and_torch_may_come_after_the_load(shared_project):
    code = f"""
        early, late = (opkiln.Extension("kernels", ["portable_kernels.cpp"], framework="portable", root={str(Path(__file__).parent)!r}) for _ in "ab")
        add = early.ops.add
        import sys
        print({{"torch", "jax", "paddle", "numpy"}} & set(sys.modules))
        import torch
        from torch._dynamo.testing import CompileCounter
        # A float makes torch start its trace again.
        for function in (lambda x, by: add(x, x) * by, lambda x, by: late.ops.scaled(x, x, by)[0]):
            compiled = torch.compile(function, backend=(counter := CompileCounter()), fullgraph=True, dynamic=True)
            for x in (torch.full([2], 3.0), torch.full([5], 3.0)):
                assert (y := compiled(x, 1.0)).equal(function(x, 1.0))
            print(y[0].item(), counter.frame_count)
    """

    assert shared_project.run(code).split() == ["set()", "6.0", "1", "27.0", "1"]


def test_jax_makes_a_real_custom_call_under_jit_vmap_and_grad():
    x, w = np.arange(6.0).reshape(2, 3), np.arange(3.0)

    def loss(x, w):
        return ops.scaled(x, w, 2.0)[0].sum()

    function = jax.jit(jax.vmap(jax.value_and_grad(loss), in_axes=(0, None)))
    values, gradients = function(x, w)

    np.testing.assert_allclose(values, (2 * x * x * w).sum(1))
    np.testing.assert_allclose(gradients, 4 * x * w)
    text = function.lower(x, w).as_text()
    assert "custom_call @kernels.scaled.float64.float64." in text
    assert "callback" not in text
    # Each row is an operand of its own, although the rule would take the batch as "...".
    assert jax.vmap(lambda row: ops.scaled(row, w)[1])(x).tolist() == [103, 103]
    with raises("repeat: argument 'times' is traced, but it is a size"):
        jax.jit(ops.repeat)(np.ones(2, np.float32), 2)


def test_an_extension_is_pickled_with_its_formulas():
    assert pickle.loads(pickle.dumps(ext))._handle.callbacks == ext._handle.callbacks != {}
