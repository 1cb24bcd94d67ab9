"""Each kind of parameter, in each framework, against NumPy."""

import enum
import inspect
import pickle
import pydoc
import re
import struct
import subprocess
import sys
from pathlib import Path

import hypothesis
import hypothesis.extra.numpy as arrays
import hypothesis.strategies as st
import jax
import ml_dtypes
import numpy as np
import pytest
import torch

from tests.portable.portable_kinds import ext, ops
from tests.portable.test_calls import Framework, import_paddle, raises
from tests.support import REPOSITORY, finish

# JAX compiles for each new shape.
few = hypothesis.settings(max_examples=25, derandomize=True, deadline=None, database=None)
many = hypothesis.settings(few, max_examples=150)


@pytest.fixture(scope="module", autouse=True)
def loaded(shared_project):
    return ext.load()


@pytest.fixture(scope="module", params=["numpy", "torch", "jax", "paddle"])
def framework(request):
    return Framework(request.param)


def whole_floats(shape):
    return arrays.arrays("int8", shape, elements=st.integers(-9, 9)).map(lambda x: x.astype(np.float32))


def same(found, expected):
    np.testing.assert_array_equal(np.asarray(found), expected, strict=True)


def device_of(framework):
    x = framework.ones(1)
    return x.place if framework.name == "paddle" else x.device


def gradients_of(framework, function, *inputs):
    """Gives the gradients of the sum of what a function returns."""
    if framework.name == "jax":
        return jax.grad(lambda xs: function(*xs).sum())(list(map(jax.numpy.asarray, inputs)))
    if framework.name == "torch":
        tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
        return torch.autograd.grad(function(*tensors).sum(), tensors)
    paddle = import_paddle()
    tensors = [paddle.to_tensor(x, stop_gradient=False) for x in inputs]
    return paddle.grad(function(*tensors).sum(), tensors)


with_gradients = pytest.mark.parametrize("framework", ["torch", "jax", "paddle"], indirect=True)


@few
@hypothesis.given(st.data(), arrays.array_shapes(min_dims=0, max_dims=4, max_side=4))
def test_a_view_is_indexed_as_numpy_indexes_it(framework, data, shape):
    base, order = data.draw(whole_floats(shape)), data.draw(st.permutations(range(len(shape))))
    steps = st.sampled_from([1, 2, -1, -2] if framework.name in ("numpy", "jax") else [1, 2])
    index = (*(slice(None, None, data.draw(steps)) for _ in shape), ...)
    whole = framework.make(base)
    view = (whole.permute(order) if framework.name == "torch" else whole.transpose(order))[index]

    same(ops.gather(view), base.transpose(order)[index])
    same(ops.gather_dense(view), base.transpose(order)[index])


@pytest.mark.parametrize("framework", ["numpy", "torch", "paddle"], indirect=True)
def test_a_view_is_not_copied(framework):
    whole = framework.ones(4, 2, 6)
    x, y = whole[1:, 0, ::2], whole[:3, 1, :5]

    found = np.asarray(ops.addresses(x, y)[1]).view(np.uint64).tolist()

    assert found == [a.ctypes.data if framework.name == "numpy" else a.data_ptr() for a in (x, y)]


def test_views_that_a_kernel_cannot_address_are_copied_and_too_many_axes_are_refused(framework):
    record = np.zeros(3, [("tag", "u1"), ("value", "f4")])
    record["value"] = [1, 2, 3]
    for x in (record["value"], record["value"].astype(">f4")):
        same(ops.gather(x), np.float32([1, 2, 3]))
    same(ops.gather(torch.ones(1).expand(2, 3)), np.ones((2, 3), np.float32))
    assert ops.gather(framework.ones(*[1] * 7, 2)).ndim == 8
    with raises("gather: argument 'x' has 9 dimensions, but a strided array may have 8"):
        ops.gather(framework.ones(*[1] * 9))


@many
@hypothesis.given(st.data(), st.lists(st.integers(1, 3), max_size=2))
def test_views_of_one_array_are_changed_as_if_apart_or_refused(data, shape):
    strides = st.lists(st.integers(0, 8), min_size=len(shape), max_size=len(shape))
    common = data.draw(strides)
    views = [(data.draw(st.just(common) | strides), data.draw(st.integers(0, 12))) for _ in "xyz"]
    x, y, z = (torch.arange(48).as_strided(shape, *view).numpy().ravel() for view in views)
    expected = np.arange(48, dtype=np.float32)
    expected[y], expected[z] = y + x, z + 100 * x

    for convert in (lambda tensor: tensor, torch.Tensor.numpy):
        base = torch.arange(48.0)
        arguments = [convert(base.as_strided(shape, *view)) for view in views]
        if len({*y, *z}) < len(y) + len(z):
            with pytest.raises(RuntimeError, match=r"add_views: argument '[yz]' .*share"):
                ops.add_views(*arguments)
            assert base.tolist() == list(range(48))
        else:
            ops.add_views(*arguments)
            same(base, expected)


@few
@hypothesis.given(st.data(), st.none() | st.integers(-4, 4).map(float), st.none() | st.integers(-128, 127))
def test_each_optional_input_may_be_none(framework, data, by, shift):
    x, w, b = data.draw(whole_floats((2, 3))), *(data.draw(st.none() | whole_floats(3)) for _ in "wb")
    expected = (x * (1 if w is None else w) + (0 if b is None else b)) * (1 if by is None else by) + (
        shift or 0
    )

    same(ops.affine(*(a if a is None else framework.make(a) for a in (x, w, b)), by, shift), expected)


def test_optional_arrays_are_checked_only_when_they_are_given(framework):
    x, two, three = framework.ones(3), framework.ones(2), framework.ones(3)

    assert ops.either(two)[0] is None and ops.either(two)[1].tolist() == 2
    assert [y.tolist() for y in ops.either(b=three)] == [[2, 2, 2], 3]
    assert type(ops.either(device=device_of(framework))[1]) is type(x)
    for call, message in [
        (
            lambda: ops.either(two, x),
            "argument 'b' has the shape (3,), but b[k] must be (2,), where k = 2 in 'a'",
        ),
        (lambda: ops.either(None, x, True)[1].tolist(), "either: the kernel reads an Optional that is None"),
        (lambda: ops.either(), "either: no argument is an array, so name the device"),
        (lambda: ops.affine(x, None, two), "argument 'b' has the shape (2,), but b[d] must be (3,)"),
        (
            lambda: ops.affine(x, framework.ones(3, dtype="int32")),
            "argument 'w' is int32, but must be float32",
        ),
        (lambda: ops.affine(x, None, shift=128), "argument 'shift' is 128, but its C++ type holds only"),
        (lambda: ops.affine(None, x), "affine: argument 'x' must be a"),
    ]:
        with raises(message):
            call()
    with pytest.raises(TypeError, match="lacks its argument 'w'"):
        ops.affine(x)


@few
@hypothesis.given(st.data(), st.lists(st.integers(0, 3), max_size=4), st.sampled_from([list, tuple]))
def test_lists_of_arrays_are_changed_item_by_item(framework, data, lengths, kind):
    xs, ys = ([data.draw(whole_floats((n, 2))) for n in lengths] for _ in "xy")
    w = data.draw(whole_floats(2))
    given = kind(framework.make(y.copy()) for y in ys)

    found = ops.axpy_all(kind(map(framework.make, xs)), given, framework.make(w), 2)

    assert len(found) == len(ys) and (framework.name == "jax" or found is given)
    for changed, x, y in zip(found, xs, ys, strict=True):
        same(changed, y + 2 * x * w)


@pytest.mark.parametrize("framework", ["numpy", "torch", "paddle"], indirect=True)
def test_items_may_be_views_or_inputs_too_but_not_changed_twice(framework):
    a, b, w = framework.floats([1, 2]), framework.floats([10, 0, 20, 0]), framework.ones(2)

    ops.axpy_all([b[:, ::2], a], [a, b[:, ::2]], w)

    assert (a.tolist(), b.tolist()) == ([[11, 22]], [[11, 0, 22, 0]])
    others = [framework.ones(2) for _ in range(200)]
    with raises("clear_all: item 201 of argument 'xs' shares memory with item 0 of 'xs'"):
        ops.clear_all([b, *others, b[:, 1:]])
    ops.clear_all(others)
    assert not any(x.tolist() != [0, 0] for x in others) and ops.clear_all([]) == []


def test_a_wrong_item_is_named(framework):
    x, y, w = framework.ones(1, 2), framework.ones(1, 2), framework.ones(2)
    for xs, ys, message in [
        ([x, x], [y], "argument 'ys' has 1 item(s), but 'xs' has 2"),
        ([x, x], [y, framework.ones(3, 2)], "item 1 of argument 'ys' has the shape (3, 2), but ys[n, d] must be (1, 2), where n = 1 in item 1 of 'xs' and d = 2 in 'w'"),
        ([x, w], [y, framework.ones(1, 2)], "item 1 of argument 'xs' has the shape (2,), but xs[n, d] needs 2 dimension(s)"),
        ([x, framework.ones(1, 2, dtype="int32")], [y, x], "item 1 of argument 'xs' is int32, but must be float32, when item 0 of 'xs' is float32"),
        ([x, 2.0], [y, x], "item 1 of argument 'xs' must be a"),
        ([x, None], [y, x], "item 1 of argument 'xs' must be a"),
        (x, [y], "argument 'xs' must be a list or a tuple"),
    ]:  # fmt: skip
        with raises(f"axpy_all: {message}"):
            ops.axpy_all(xs, ys, w)
    assert y.tolist() == [[1, 1]]


@few
@hypothesis.given(
    st.integers(0, 7),
    st.lists(st.integers(0, 9), min_size=2, max_size=4),
    st.lists(st.integers(-9, 9), max_size=3),
)
def test_lists_of_numbers_reach_the_kernel_and_the_rule(framework, n, sizes, weights):
    y, echo = ops.numbers(framework.ones(n), sizes, tuple(weights), more=sizes[:2] if n % 2 else None)

    same(y, np.full((min(n, sizes[0], 5), max(sizes[1] - n, 0)), 2 if n % 2 else -1, np.float32))
    same(echo, np.float32(weights) * sizes[0])


def test_a_wrong_list_of_numbers_is_named(framework):
    x = framework.ones(2)
    assert ops.numbers(x, [np.int8(2), 0])[1].tolist() == [1, -4]
    for arguments, message in [
        ([[1]], "argument 'sizes' has 1 item(s), but the rule reads sizes[1]"),
        ([[1, 2.5]], "item 1 of argument 'sizes' must be an integer, not float"),
        ([[1, 2**63]], "item 1 of argument 'sizes' is 9223372036854775808, but"),
        ([3], "argument 'sizes' must be a list or a tuple, not int"),
        ([[-1, 2]], "output 'y' cannot have the shape (-1, 0), where n = 2 in 'x' and sizes = (-1, 2)"),
        ([[1, 2], [], [1]], "argument 'more' has 1 item(s), but more[2] must have 2"),
    ]:
        with raises(f"numbers: {message}"):
            ops.numbers(x, *arguments)


@few
@hypothesis.given(
    *[st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=7)] * 2, st.booleans()
)
def test_a_string_arrives_as_utf_8(framework, word, suffix, has_suffix):
    found = ops.spell(framework.ones(1), word, suffix if has_suffix else None, 0)

    assert bytes(found.tolist()).rstrip(b"\0").decode() == word + suffix * has_suffix


def test_strings_and_enums_have_defaults_and_limits(framework):
    x = framework.ones(1)
    word, colour = enum.Enum("Word", {"ONE": "one"}, type=str).ONE, enum.IntEnum("Colour", {"ODD": 7}).ODD

    assert bytes(ops.spell(x).tolist()).replace(b"\0", b"") == b"a -> b, =[]\xc8"
    assert bytes(ops.spell(x, word, colour=colour).tolist()).replace(b"\0", b"") == b"one\x07"
    for named, message in [
        ({"word": b"a"}, "'word' must be a string, not bytes"),
        ({"word": "a\0b"}, "'word' has a zero"),
        ({"suffix": "\ud800"}, "'suffix' has a zero or a lone surrogate"),
        ({"colour": "red"}, "'colour' must be an integer, not str"),
        ({"colour": 256}, "'colour' is 256, but its C++ type holds only 0 to 255"),
    ]:
        with raises(f"spell: argument {message}"):
            ops.spell(x, **named)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_8_bit_floats_convert_as_the_frameworks_do_at_every_value_and_tie(name):
    every = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name))
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = (wide[:-1] / 2 + wide[1:] / 2).view(np.uint32)
        random = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32)
        cases = np.concatenate([wide.view(np.uint32), ties - 1, ties, ties + 1, random]).view(np.float32)
        cases = np.append(cases, np.float32([464, 465, 61439, 61440, np.inf, -np.inf]))
        # Past its range, ml_dtypes gives NaN for this type, and torch the greatest number.
        expected = (cases.clip(-448, 448) if "fn" in name else cases).astype(name).astype(np.float32)

    found = ops.convert(ops.convert(cases, out_dtype=name))

    same(ops.convert(every), wide)
    same(found, expected)
    same(np.signbit(found)[found == 0], np.signbit(expected)[found == 0])
    within = np.abs(cases) <= 464
    same(found[within], torch.tensor(cases[within]).to(getattr(torch, name)).float().numpy())


def test_out_dtype_chooses_and_the_default_is_the_first_that_the_framework_holds(framework):
    x = framework.floats(1.0625, 3)
    module = {"numpy": ml_dtypes, "jax": jax.numpy}.get(framework.name) or sys.modules[framework.name]

    assert str(ops.convert(x).dtype).endswith("float16" if framework.name == "jax" else "float64")
    for dtype in (module.float8_e5m2, "float8_e5m2", np.dtype("float8_e5m2")):
        narrow = ops.convert(x, out_dtype=dtype)
        assert str(narrow.dtype).endswith("float8_e5m2") and ops.convert(narrow).tolist() == [1, 3]
    with raises("convert: argument 'out_dtype' is int8, but must be float64 or float16 or float8_e4m3fn or"):
        ops.convert(x, out_dtype="int8")
    assert framework.name == "jax" or str(ops.convert(x, out_dtype=float).dtype).endswith("float64")
    with raises("convert: argument 'out_dtype' "):
        ops.convert(x, out_dtype=5)
    with pytest.raises(TypeError, match="takes 1 argument"):
        ops.convert(x, "float16")


@few
@hypothesis.given(whole_floats(arrays.array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_saved_and_scratch_outputs_are_not_returned(framework, x):
    same(ops.cube(framework.make(x)), x**3)


def test_a_workspace_that_cannot_be_had_is_an_error(framework):
    for size in (-1, 2**61):
        with raises(f"hoard: cannot allocate a workspace of {size} elements"):
            ops.hoard(framework.ones(1), size).tolist()


@few
@hypothesis.given(whole_floats(st.tuples(st.integers(1, 2), st.integers(0, 4))))
def test_a_bounded_output_has_its_true_length_or_is_padded_with_zeros(framework, x):
    expected = x[:, x[0] > 0] ** 2

    kept, tried = ops.select(framework.make(x))
    padded, count, _ = ops.select.padded(framework.make(x))

    same(kept, expected)
    same(padded, np.pad(expected, [(0, 0), (0, x.shape[1] - expected.shape[1])]))
    assert (tuple(count.shape), count.tolist(), tried.tolist()) == ((), expected.shape[1], x.shape[1])


def test_a_wrong_count_is_an_error(framework):
    for claim, message in [
        (1, "resize(4) of an output with room for 3"),
        (2, "output 'kept' has room for 3, but the kernel's count is -1"),
        (3, "resize() and count() are for an output whose shape has a <="),
    ]:
        with raises(f"select: {message}"):
            ops.select(framework.ones(1, 3), claim=claim)


def test_an_operator_without_input_arrays_takes_a_device(framework):
    device = device_of(framework)

    found = ops.ramp(3, 0.5, out_dtype="float32", device=device)

    assert type(found) is type(framework.ones(1)) and found.tolist() == [0, 0.5, 1]
    assert [y.tolist() for y in ops.ramp.padded(2, device=device)] == [[0, 1], 2]
    if framework.name == "paddle":
        assert type(ops.ramp(1, device=framework.ones(1).device)) is type(found)
    with raises("ramp: no argument is an array, so name the device"):
        jax.jit(lambda step: ops.ramp.padded(3, step))(1.0)
    with raises("ramp: no argument is an array, so name the device"):
        ops.ramp(3)
    with raises("ramp: argument 'device' is 'cuda', which names no framework"):
        ops.ramp(3, device="cuda")
    with raises("ramp: argument 'device' is cuda:1, but there is only a kernel for cpu"):
        ops.ramp(3, device=torch.device("cuda:1"))


@with_gradients
def test_gradients_pass_optional_arrays_lists_and_saved_outputs(framework):
    x, w = np.float32([[1, -2, 3], [4, 5, 6]]), np.float32([2, 3, 4])

    for function, inputs, expected in [
        (lambda x, w: ops.affine(x, w, by=2.0), (x, w), (2 * w + 0 * x, 2 * x.sum(0))),
        (lambda x, b: ops.affine(x, None, b), (x, w), (1 + 0 * x, 2 + 0 * w)),
        (lambda x, w: ops.sum_all([x, w, x]), (x, w), (4 * x, 2 * w)),
        (lambda x: ops.cube(x, 2.0), (x,), (6 * x * x,)),
        (lambda x: ops.select(x)[0], (x,), (2 * x * [1, 0, 1],)),
        (lambda x: ops.select.padded(x)[0], (x,), (2 * x * [1, 0, 1],)),
    ]:
        assert [g.tolist() for g in gradients_of(framework, function, *inputs)] == [
            g.tolist() for g in expected
        ]


def test_a_second_derivative_raises_if_the_vjp_ignores_a_saved_outputs_gradient():
    paddle, problem = (
        import_paddle(),
        "output 'square' is a Saved<T>, and a higher derivative passes through it",
    )
    x = paddle.to_tensor([2.0], stop_gradient=False)

    for second in (
        lambda: torch.func.grad(torch.func.grad(ops.cube))(torch.tensor(2.0)),
        lambda: jax.grad(jax.grad(ops.cube))(2.0 * jax.numpy.ones(())),
        lambda: jax.jit(jax.grad(jax.grad(jax.jit(ops.cube))))(2.0),
        lambda: paddle.grad(paddle.grad(ops.cube(x), x, create_graph=True), x),
    ):
        with pytest.raises(Exception, match=problem):
            second()


def test_jax_traces_every_kind():
    x, w = jax.numpy.asarray([[1.0, -2.0]]), jax.numpy.ones(2)

    @jax.jit
    def everything(x, w):
        return (
            ops.axpy_all([x], [ops.affine(x, None, w)], w),
            ops.numbers(w, [1, 3]),
            ops.spell(x, "a")[0],
            ops.select.padded(x),
            ops.ramp.padded(2, device=jax.devices()[0]),
            jax.vmap(ops.select.padded)(jax.numpy.stack([x, x * x]))[1],
            jax.grad(lambda x: ops.select.padded(x)[0].sum() + jax.checkpoint(ops.cube)(x).sum())(x),
        )

    assert jax.tree.map(lambda y: y.tolist(), everything(x, w)) == (
        [[[3, -3]]], ([[-1]], [0.5, -2]), 97, ([[1, 0]], 1, 2), ([0, 1], 2), [1, 2], [[5, 12]],
    )  # fmt: skip
    with raises(
        "select: output 'kept' has a length that depends on the data, which JAX cannot trace. Call select.padded"
    ):
        jax.jit(ops.select)(x)
    with jax.enable_x64():
        assert (ops.convert(x).dtype, ops.select.padded(x)[1].tolist()) == ("float64", 1)


@pytest.mark.parametrize("wide", [False, True])
def test_scalars_may_be_traced_by_jax(wide):
    x, traces = np.ones(1, np.float32), []
    function = jax.jit(lambda *scalars: (traces.append(None), ops.scalars(x, *scalars))[1])

    with jax.enable_x64(wide):
        for scalars in ((0.1, -5, np.uint32(2**32 - 1), True), (-0.0, 2**31 - 1, np.uint32(3), False)):
            real = scalars[0] if wide else float(np.float32(scalars[0]))
            assert bytes(function(*scalars)) == struct.pack("dqQ?", real, *scalars[1:])
        assert len(traces) == 1
        assert bytes(function(np.float16(2), np.int8(-1), np.uint8(255), True)) == struct.pack(
            "dqQ?", 2, -1, 255, 1
        )
        assert jax.jit(jax.grad(lambda x, by: ops.cube(x, by).sum()))(x, 2.0).tolist() == [6]
        assert jax.vmap(ops.cube, (None, 0))(x, np.float32([1, 2])).tolist() == [[1], [2]]
        for call, message in [
            (lambda: function(1.0, 1.5, np.uint32(1), True), "'whole' must be an integer, not float"),
            (lambda: function(1.0, 1, -1, True), "'seed' is a traced int"),
            (lambda: function(1.0, 1, np.uint32(1), 1), "'flag' must be a bool, not int"),
            (
                lambda: function(x, 1, np.uint32(1), True),
                "'real' must be a scalar, not an array of the shape (1,)",
            ),
            (lambda: jax.jit(ops.numbers)(x, [1, 2]), "item 0 of argument 'sizes' is traced"),
            (
                lambda: jax.grad(lambda by: ops.cube(x, by).sum())(2.0),
                "'by' is a tensor that may be differentiated",
            ),
        ]:
            with raises(message):
                call()
        constant = jax.jit(lambda x: ops.cube(x, jax.lax.stop_gradient(x[0])).sum())
        assert jax.grad(constant)(x).tolist() == [3]


def test_eager_jax_does_not_compile_for_each_float(caplog):
    x = jax.numpy.ones(1)

    with jax.log_compiles():
        for real in (0.1, 0.2, 1e300, -0.0, 0.1):
            assert bytes(ops.scalars(x, real, 0, 0, True))[:8] == struct.pack("d", real)

    assert 1 <= len(re.findall(r"Compiling (jit\()?scalars", caplog.text)) <= 2


def test_signature_and_help_show_the_rule():
    shown = {
        name: str(inspect.signature(getattr(ops, name)))
        for name in ("affine", "axpy_all", "numbers", "spell")
    }

    assert shown == {
        "affine": "(x: Array[..., d], w: Array[d] | None, b: Array[d] | None = None, by: float | None = None, "
        "shift: int | None = None) -> y[..., d]",
        "axpy_all": "(xs: list[Array[n, d]], ys: list[Array[n, d]], w: Array[d], by: float = 1.0) -> ys[n, d]",
        "numbers": "(x: Array[n], sizes: list[int], weights: list[float][k] = (0.5, -2.0), more: list[int][2] | None = None)"
        " -> (y[min(n, sizes[0], 5), max(sizes[1] - n, 0)], echo[k])",
        "spell": "(x: Array, word: str = 'a -> b, =[]', suffix: str | None = None, colour: int = 200) -> bytes[64]",
    }
    assert str(inspect.signature(ops.ramp.padded)) == (
        "(n: int, step: float = 1.0, *, out_dtype=None, device=None) -> (y[<=n], count[])"
    )
    assert "ramp(n, step=1) -> y[<=n]" in pydoc.render_doc(ops.ramp)
    assert pickle.loads(pickle.dumps(ops.ramp.padded)) is ops.ramp.padded is not ops.ramp


def test_all_of_this_is_clean_under_the_address_and_undefined_behaviour_sanitizers(project):
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    words = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-s",
        "-p",
        "no:cacheprovider",
        __file__,
        Path(__file__).with_name("test_transforms.py"),
        "-k",
        "(test_kinds and not sanitizers) or stars",
    ]
    variables = {
        "SANITIZE": 1,
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0",  # Paddle has such a mismatch
        # The sanitizer's dlopen does not search where its caller would.
        "LD_LIBRARY_PATH": Path(import_paddle().__file__).with_name("libs"),
    }

    done = finish(project.spawn(words, cwd=REPOSITORY, CXX="g++", **variables))

    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-4000:] + done.stderr[-4000:]


def test_a_named_gpu_must_be_that_of_the_arrays():
    schema = ops.affine._operator.schema
    places = [(schema.arrays[0], None)]

    assert [schema.kernels.one_device(places, ["cuda:1"], named) for named in ("cuda", "cuda:1")] == [
        "cuda:1"
    ] * 2
    with raises("is on cuda:1, but 'device' is cuda:0"):
        schema.kernels.one_device(places, ["cuda:1"], "cuda:0")
