"""Operators under every transform and pair of transforms, beside the same function in the framework's operations."""

import contextlib
import gc
import itertools
import signal
import weakref

import hypothesis
import hypothesis.extra.numpy as arrays
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import opkiln
from tests.portable.portable_transforms import ext, ops
from tests.portable.test_calls import Framework, import_paddle, raises
from tests.portable.test_kinds import few, gradients_of, same, whole_floats

X, W = np.array([[0.5, -1, 0.25], [0.75, 0.5, -0.5]]), np.array([1.5, -0.5, 2])
# Each takes an x of the shape (2, 3) and a w of (3,). The second of a pair gets the framework's module too.
FUNCTIONS = {
    "broadcast": (lambda x, w: ops.mul(x[:, :1], w), lambda m, x, w: x[:, :1] * w),
    "saved output": (lambda x, w: ops.exp(x * w), lambda m, x, w: m.exp(x * w)),
    "Saved<T>": (lambda x, w: ops.norm(x, w), lambda m, x, w: x * w / ((x * x).sum(1)[:, None] + 0.5) ** 0.5),
    "last batch": (lambda x, w: ops.weigh(x.T, w, w[0]) ** 2, lambda m, x, w: (x @ w + w[0]) ** 2),
    "list": (lambda x, w: ops.dot_all([x, x[0] * x[1]], w), lambda m, x, w: (x + x[0] * x[1]) @ w),
    "no star": (lambda x, w: ops.mul_whole(x * w, x), lambda m, x, w: x * w * x),
}  # fmt: skip
NAMES = ["grad", "vjp", "jvp", "jacrev", "jacfwd", "vmap of x", "vmap of w", "vmap of both"]
NESTINGS = [
    *((name,) for name in (*NAMES, "hessian")),
    *itertools.product(NAMES, NAMES),
    ("vmap of x", "hessian"), ("hessian", "vmap of both"), ("jvp", "jvp", "jvp"), ("grad", "jvp", "grad"), ("jvp", "grad", "grad"),
]  # fmt: skip


@pytest.fixture(scope="module", autouse=True)
def loaded(shared_project):
    with jax.enable_x64():
        yield ext.load()


@pytest.fixture(scope="module", params=["numpy", "torch", "jax", "paddle"])
def framework(request):
    return Framework(request.param)


def transformed(transforms, module, nesting, f):
    """Gives a function of x and w again. Each derivative is with respect to both."""

    def joined(parts):
        return module.concatenate([part.reshape(-1) for part in jax.tree.leaves(parts)])

    def apply(name, f):
        return {
            "grad": lambda x, w: joined(
                transforms.grad(lambda x, w: module.sin(f(x, w)).sum(), (0, 1))(x, w)
            ),
            "vjp": lambda x, w: joined((lambda y, back: back(y))(*transforms.vjp(f, x, w))),
            "jvp": lambda x, w: transforms.jvp(f, (x, w), (x * x, w + 1))[1],
            "jacrev": lambda x, w: joined(transforms.jacrev(f, (0, 1))(x, w)),
            "jacfwd": lambda x, w: joined(transforms.jacfwd(f, (0, 1))(x, w)),
            "hessian": lambda x, w: joined(transforms.hessian(f, (0, 1))(x, w)),
            "vmap of x": lambda x, w: transforms.vmap(f, (1, None))(module.stack([x, x * x], 1), w),
            "vmap of w": lambda x, w: transforms.vmap(f, (None, 0))(x, module.stack([w, -w])),
            "vmap of both": lambda x, w: transforms.vmap(f, (0, 1))(
                module.stack([x, -x]), module.stack([w, w * w], 1)
            ),
        }[name]

    for name in reversed(nesting):
        f = apply(name, f)
    return f


def pair_in(framework, name, nesting):
    transforms, module = (torch.func, torch) if framework == "torch" else (jax, jax.numpy)
    ours, reference = FUNCTIONS[name]
    return [transformed(transforms, module, nesting, f) for f in (ours, lambda x, w: reference(module, x, w))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_torchs_transforms_agree_in_every_nesting(name):
    x, w = torch.tensor(X), torch.tensor(W)
    for nesting in NESTINGS:
        torch.testing.assert_close(*(f(x, w) for f in pair_in("torch", name, nesting)), msg=str(nesting))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_torchs_transforms_agree_when_compiled(name):
    x, w = torch.tensor(X), torch.tensor(W)
    ours, _ = FUNCTIONS[name]
    func = torch.func
    nestings = {
        "grad": func.grad(lambda x, w: ours(x, w).sin().sum(), 1),
        "jvp": lambda x, w: func.jvp(ours, (x, w), (x * x, w + 1))[1],
        "vmap of jacrev": lambda x, w: func.vmap(func.jacrev(ours), (0, None))(torch.stack([x, -x]), w),
        "jacfwd": func.jacfwd(ours, 1),
        "hessian": func.hessian(ours),
    }
    for nesting, f in nestings.items():
        torch.compiler.reset()
        torch.testing.assert_close(
            torch.compile(f, backend="aot_eager", fullgraph=True)(x, w), f(x, w), msg=nesting
        )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jaxs_transforms_agree_in_every_nesting(name):
    x, w = jax.numpy.asarray(X), jax.numpy.asarray(W)
    expected = [pair_in("torch", name, nesting)[1](torch.tensor(X), torch.tensor(W)) for nesting in NESTINGS]
    functions = [pair_in("jax", name, nesting)[0] for nesting in NESTINGS]

    # One program compiles sooner than many.
    for found, wanted, nesting in zip(
        jax.jit(lambda x, w: [f(x, w) for f in functions])(x, w), expected, NESTINGS, strict=True
    ):
        np.testing.assert_allclose(found, wanted, 1e-9, 1e-9, err_msg=str(nesting))
    for index in range(list(FUNCTIONS).index(name), len(NESTINGS), 12):
        np.testing.assert_allclose(
            functions[index](x, w), expected[index], 1e-9, 1e-9, err_msg=str(NESTINGS[index])
        )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_torchs_own_checks_of_derivatives_pass(name):
    inputs = [torch.tensor(array, requires_grad=True) for array in (X, W)]
    batched = name != "list"  # torch's old batches have no lists

    assert torch.autograd.gradcheck(
        FUNCTIONS[name][0], inputs, check_forward_ad=True, check_batched_grad=batched
    )
    assert torch.autograd.gradgradcheck(FUNCTIONS[name][0], inputs, check_fwd_over_rev=True)


def test_jax_differentiates_through_scan_and_checkpoint():
    def looped(f):
        return lambda x, w: jax.lax.scan(lambda y, _: (jax.checkpoint(f)(y, w), None), x, length=2)[0].sum()

    ours, reference = FUNCTIONS["Saved<T>"]
    for transform in (jax.grad, jax.hessian, lambda f: jax.jacrev(jax.grad(f))):
        np.testing.assert_allclose(
            *(transform(looped(f))(X, W) for f in (ours, lambda x, w: reference(None, x, w)))
        )


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_a_transform_without_its_formula_raises(library):
    transforms, module = (torch.func, torch) if library == "torch" else (jax, jax.numpy)
    x, w = module.asarray(X), module.asarray(W)

    def run(operator, *nesting):
        return transformed(transforms, module, nesting, operator)(x, w)

    for operator, works, fails, message in [
        (ops.only_vjp, [("grad", "grad")], [("jvp",), ("hessian",), ("grad", "jvp")], "only_vjp has no forward-mode derivative. Give it one with @ext.jvp('only_vjp')"),
        (ops.only_jvp, [("jvp", "jvp")], [("grad",), ("hessian",)], "only_jvp has no gradient"),
        (ops.first_order_norm, [("jacrev",), ("jacfwd",)], [("hessian",), ("jvp", "jvp")], "passes through it. Return its tangent from @ext.jvp too"),
        (ops.first_order_norm, [("vmap of x", "grad")], [("grad", "grad"), ("grad", "jvp")], "passes through it. Use its item of `grads` in @ext.vjp too"),
    ]:  # fmt: skip
        for nesting in works:
            whole = ops.norm if operator is ops.first_order_norm else ops.mul
            np.testing.assert_allclose(run(operator, *nesting), run(whole, *nesting))
        for nesting in fails:
            with raises(message):
                run(operator, *nesting)


def test_a_dual_tensor_in_a_backward_pass_needs_the_tangent_of_a_saved_output():
    x, w = torch.tensor(X, requires_grad=True), torch.tensor(W)
    with forward_ad.dual_level():
        y = ops.first_order_norm(forward_ad.make_dual(x, torch.ones_like(x)), w)
        with raises("Return its tangent from @ext.jvp too"):
            torch.autograd.grad(y.sum(), x)


@few
@hypothesis.given(
    st.data(), arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=3)
)
def test_stars_broadcast_as_numpys_arrays_do(framework, data, shapes):
    a, b = (data.draw(whole_floats(shape)) for shape in shapes.input_shapes)
    x, w = np.stack([a, 2 * a]), np.float32([1, 10])

    for dtype in ("float32", "float64"):  # the second takes a view
        same(ops.mul(framework.make(a.astype(dtype)), framework.make(b.astype(dtype))), (a * b).astype(dtype))
    same(ops.weigh(*map(framework.make, (x, w, b))), 21 * a + b)
    if framework.name != "numpy" and (a * b).size:
        found = gradients_of(framework, ops.weigh, x, w, b)
        expected = gradients_of(Framework("torch"), lambda x, w, b: x[0] * w[0] + x[1] * w[1] + b, x, w, b)
        assert [gradient.tolist() for gradient in found] == [gradient.tolist() for gradient in expected]


def test_stars_that_do_not_broadcast_are_refused(framework):
    with raises(
        "mul: argument 'b' has the shape (4, 2), and its * is (4, 2), which does not broadcast with the (3,) of 'a'"
    ):
        ops.mul(framework.ones(3), framework.ones(4, 2))
    with raises(
        "add_all: item 0 of argument 'ys' has the shape (1,), but is changed in place, so it cannot be broadcast to (2,)"
    ):
        ops.add_all([framework.ones(2)], [framework.ones(1)])
    with raises("weigh: argument 'x' has the shape (), but x[n, *] needs at least 1 dimension(s)"):
        ops.weigh(framework.ones(), framework.ones(1), framework.ones(2))
    found = ops.add_all([framework.ones(), framework.floats(1, 2)], [framework.ones(3), framework.ones(1, 2)])
    assert [y.tolist() for y in found] == [[2, 2, 2], [[2, 3]]]


@pytest.mark.parametrize("framework", ["torch", "jax"], indirect=True)
def test_vmap_is_one_call_if_the_rule_allows_it(framework):
    vmap, x, w = (
        torch.vmap if framework.name == "torch" else jax.vmap,
        framework.ones(5, 4, 3),
        framework.ones(3),
    )

    def calls(function, *arguments):
        ops.count_calls(np.ones(1, np.float32))
        jax.block_until_ready(function(*arguments))
        return ops.count_calls(np.ones(1, np.float32)).item()

    assert calls(vmap(vmap(ops.norm, (0, None)), (1, None)), x, w) == calls(vmap(ops.mul, (2, 0)), x, w) == 1
    assert (
        calls(
            vmap(ops.add_all),
            [x, w[:, None].T.repeat(5, 1) if framework.name == "torch" else x],
            [x + 0, x + 0],
        )
        == 1
    )
    assert calls(vmap(ops.norm), x, x[:, 0]) == calls(vmap(ops.mul_whole), x, x) == 5
    assert vmap(ops.total)(x).tolist() == [12] * 5
    for add in (ops.add_all, ops.add_all_whole):
        (y,) = vmap(add, (None, 1))([w], [framework.floats([1, 2], [3, 4], [5, 6])])
        assert y.tolist() == [[2, 4, 6], [3, 5, 7]]


def test_only_what_saves_lists_is_kept():
    x, w = torch.ones(2, 3, requires_grad=True), torch.ones(3)
    y = torch.nn.ReLU(inplace=True)(ops.norm(x, w))
    y.sum().backward()

    given = x * 2
    y, memory = ops.exp(given), weakref.ref(given.untyped_storage())
    del given
    gc.collect()
    assert memory() is None and y.sum().backward() is None
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tuple(tensor.shape)) or tensor, lambda tensor: tensor
    ):
        ops.norm(x, w)
    assert saved == [(2, 3), (3,), (2,)]


@pytest.mark.parametrize("framework", ["torch", "jax", "paddle"], indirect=True)
def test_a_stand_in_has_shape_and_dtype_and_says_what_else_needs(framework):
    ext.vjp("total", saves=[])(lambda grads, outputs, x: (grads[0] * framework.ones(*x.shape) * x.ndim,))
    assert gradients_of(framework, ops.total, np.ones((1, 2), np.float32))[0].tolist() == [[2, 2]]

    for use in (
        lambda g, x: g * x,
        lambda g, x: x.sum(),
        lambda g, x: ops.mul(g, x),
        lambda g, x: ops.exp(x),
        lambda g, x: x[0],
    ):
        ext.vjp("total", saves=["sum"])(lambda grads, outputs, x, use=use: (use(grads[0], x),))
        with pytest.raises(
            Exception, match=r"uses 'x', of which only shape and dtype were kept\. Add 'x' to saves=|Unsaved"
        ):
            gradients_of(framework, ops.total, np.ones(2, np.float32))
    with pytest.raises(
        opkiln.LoadError, match=r"saves 'sun', which is no input or output.*Did you mean 'sum'"
    ):
        ext.vjp("total", saves=["sun"])(print)
    with pytest.raises(opkiln.DeclarationError, match="'saves' must be a list of names"):
        ext.vjp("total", saves="x")


def test_a_wrong_jvp_is_explained():
    for wrong, message in (
        (lambda t, y, x: t[0], "returned a Tensor"),
        (lambda t, y, x: t, r"has the shape \(\), but @ext.jvp gave it a tangent of \(2,\)"),
    ):
        ext.jvp("total")(wrong)
        with pytest.raises(opkiln.OpkilnError, match=message):
            torch.func.jvp(ops.total, (torch.ones(2),), (torch.ones(2),))
    with pytest.raises(opkiln.LoadError, match="is for an operator with an InOut<T>"):
        ext.jvp("add_all")(print)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_casts_only_where_no_kernel_takes_the_types(compiled):
    def model(narrow, wide):
        with torch.autocast("cpu", torch.bfloat16):
            return (
                ops.mul(narrow, wide),
                ops.mul(wide, wide),
                ops.mul_wide(narrow, wide),
                ops.norm(narrow, wide, 0.25),
            )

    narrow, wide = (
        torch.ones(2, dtype=torch.bfloat16, requires_grad=True),
        torch.full([2], 3.0, requires_grad=True),
    )
    found = (torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model)(narrow, wide)
    gradients = torch.autograd.grad(found[0].sum() + found[2].sum(), (narrow, wide))

    assert [y.dtype for y in found] == [torch.bfloat16, *[torch.float32] * 3]
    assert [(g.dtype, g.tolist()) for g in gradients] == [(torch.bfloat16, [6, 6]), (torch.float32, [2, 2])]
    with raises("mul: argument 'b' is float32, but must be bfloat16"):
        ops.mul(narrow, wide)
    with torch.autocast("cpu"), torch.no_grad():
        assert ops.mul(narrow, wide).dtype == torch.ops.transforms.mul(narrow, wide).dtype == torch.bfloat16
        with raises("add_all: item 0 of argument 'ys' is bfloat16"):
            ops.add_all([wide], [narrow])


def test_a_program_may_still_bring_its_own_rules():
    torch.library.register_vmap("transforms::total", lambda info, dims, x: (x.sum(1), 0))
    torch.library.register_autocast("transforms::total", "cpu", torch.float32)

    assert torch.vmap(ops.total)(torch.ones(2, 3, dtype=torch.int8)).tolist() == [3, 3]


def test_the_short_way_is_not_taken_where_torch_is_watching():
    x, name = torch.ones(2), "transforms::mul"

    with torch.profiler.profile() as profile:
        ops.mul(x, x)
    assert name in {event.name for event in profile.events()}
    assert name in str(torch.jit.trace(lambda x: ops.mul(x, x), x).graph)
    assert (
        "transforms.mul.default"
        in torch.fx.experimental.proxy_tensor.make_fx(lambda x: ops.mul(x, x))(x).code
    )
    assert "transforms.mul.default" in torch.fx.symbolic_trace(lambda x: ops.mul(x, x)).code
    x = torch.tensor([2.0], requires_grad=True)
    (slopes,) = torch.autograd.grad(
        ops.exp(x * 0) * ops.mul(x, x) * x, x, torch.ones(3, 1), create_graph=True, is_grads_batched=True
    )
    assert torch.autograd.grad(slopes.sum(), x)[0].item() == 3 * 6 * 2


@pytest.mark.parametrize("full_graph", [True, False])
def test_paddles_to_static_gives_the_dynamic_results_and_gradients(full_graph):
    from tests.portable.portable_kinds import ops as kinds

    paddle = import_paddle()
    kinds.ramp(0, device=paddle.CPUPlace())  # to_static would follow the load step by step

    def model(x, w):
        (changed,) = ops.add_all([w.detach()], [x.detach() * 2])
        kept, _ = kinds.select(x)
        y = (
            ops.mul(ops.norm(x, w), w)
            + ops.exp(x)
            + ops.weigh(x.T, w, w[0]).sum()
            + kinds.affine(x, None, by=2.0)
        )
        return y.sum() + kept.sum(), changed, kept, kinds.ramp(x.shape[0], device=paddle.CPUPlace())

    specs = [paddle.static.InputSpec([None, 3]), paddle.static.InputSpec([3])] if full_graph else None
    static = paddle.jit.to_static(model, input_spec=specs, full_graph=full_graph)
    for x in (X, np.concatenate([X, -X])):
        outcomes = []
        for function in (static, model):
            inputs = [paddle.to_tensor(array, "float32", stop_gradient=False) for array in (x, W)]
            results = function(*inputs)
            results[0].backward()
            outcomes.append([y.numpy() for y in (*results, *(tensor.grad for tensor in inputs))])
        for found, expected in zip(*outcomes, strict=True):
            np.testing.assert_allclose(found, expected, 1e-5, strict=True)
    with raises("argument 'w' has the shape"):
        paddle.jit.to_static(model, full_graph=full_graph)(paddle.ones([2, 1]), paddle.ones([1, 1]))


def test_a_static_program_of_paddles_may_pass_a_tensor_twice_or_turn_gradients_off():
    paddle = import_paddle()

    def model(x):
        with paddle.no_grad():
            constant = ops.mul(x, x)
        return (ops.mul(x, x) * constant).sum()

    x = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    paddle.jit.to_static(model, full_graph=True)(x).backward()

    assert x.grad.tolist() == [2, 16]


def test_torch_broadcasts_on_a_thread_of_its_own():
    ext.load()
    code = (
        f"def forked(a, b):\n  return torch.jit.wait(torch.jit.fork(torch.ops.{ext.name}.mul_wide, a, b))\n"
    )
    a, b = torch.rand(4, 5, 3), torch.rand(3)
    ops.mul_wide(a, b)

    assert torch.equal(torch.jit.CompilationUnit(code).forked(a, b), a * b)


def test_the_limit_of_dimensions_is_that_of_the_kernel_that_is_chosen():
    deep = torch.ones([2] * 10)

    assert torch.equal(ops.mul(deep, deep), deep)
    with raises("mul: argument 'b' has 10 dimensions, but a strided array may have 8"):
        ops.mul(deep.double(), deep.double())


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_moment_of_a_broadcast_arrives():
    a, b = torch.rand(4, 5, 3), torch.rand(3)
    ops.mul(a, b)
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for attempt in range(100):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001 + attempt / 1e5)
                for _ in range(10**5):
                    with contextlib.suppress(RuntimeError):
                        ops.mul(a, b)
    finally:
        signal.signal(signal.SIGVTALRM, before)
