"""Every route to a derivative gives the true one or raises."""

import functools
import math
import re
import types

import jax
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import opkiln
from opkiln._portable.bindings.torch import entry
from opkiln._portable.bindings.torch.fingerprint import fingerprint
from tests.portable.portable_edges import ext, ops
from tests.portable.test_calls import import_paddle, raises
from tests.support import REPOSITORY

X = torch.tensor([1.0, 2.0, 4.0])
REFUSAL = "has no gradient|there is no gradient|is not implemented|forward AD|no forward-mode derivative"

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


@pytest.fixture(scope="module", autouse=True)
def loaded(shared_project):
    return ext.load()


def loss(f):
    return lambda x: (f(x) * x).sum()


def backward(f, order=1):
    x = X.clone().requires_grad_()
    y = f(x) * x
    for _ in range(order):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=order > 1)
    return y


def dual(f):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(X, X))).tangent


def compiled(f, backend):
    torch.compiler.reset()
    return torch.compile(lambda x: f(x) + x, backend=backend)


def exported(f):
    class Model(torch.nn.Module):
        def forward(self, x):
            return f(x) + x

    return torch.export.export(Model(), (X,)).module()


def into_zeros(square_into):
    def square(x):
        square_into(x, y := torch.zeros_like(x))
        return y

    return square


REVERSE = {
    "backward": backward,
    "double backward": lambda f: backward(f, 2),
    "grad of grad": lambda f: grad(lambda x: grad(loss(f))(x).sum())(X),
    "grad round an inner grad": lambda f: grad(lambda x: grad(lambda y: (f(x) * y).sum())(X).sum())(X),
    "backward of grad": lambda f: backward(grad(loss(f))),
    "jacrev": lambda f: jacrev(f)(X),
    "vmap of grad": lambda f: vmap(grad(loss(f)))(X),
    "compiled backward": lambda f: backward(compiled(f, "aot_eager")),
    "compiled grad": lambda f: compiled(grad(loss(f)), "aot_eager")(X),
    "exported backward": lambda f: backward(exported(f)),
}
FORWARD = {
    "dual": dual,
    "jvp round an inner jvp": lambda f: jvp(lambda x: jvp(lambda y: f(x) * y, (X,), (X,))[1], (X,), (X,)),
    "jacfwd round an inner grad": lambda f: jacfwd(lambda x: grad(lambda y: (f(x) * y).sum())(X))(X),
    "hessian": lambda f: hessian(loss(f))(X),
    "dual into compiled code": lambda f: dual(compiled(f, "aot_eager")),
    "compiled jvp": lambda f: compiled(lambda x: jvp(f, (x,), (x,))[1], "eager")(X),
    "dual into an export": lambda f: dual(exported(f)),
}


@pytest.mark.parametrize("route", REVERSE)
def test_reverse_mode_is_true_with_a_vjp_and_raises_without(route):
    expected = REVERSE[route](lambda x: x * x)

    for square in (ops.square, torch.ops.edges.square):
        torch.testing.assert_close(REVERSE[route](square), expected)
    for square in (ops.bare, torch.ops.edges.raw, into_zeros(torch.ops.edges.square_into)):
        with pytest.raises(RuntimeError, match=REFUSAL):
            REVERSE[route](square)


@pytest.mark.parametrize("route", FORWARD)
def test_forward_mode_raises(route):
    for square in (ops.square, torch.ops.edges.raw, into_zeros(torch.ops.edges.square_into)):
        with pytest.raises(RuntimeError, match=REFUSAL):
            FORWARD[route](square)


def test_the_same_holds_where_torchs_own_refusal_is_out_of_reach(shared_project, monkeypatch):
    monkeypatch.setattr(entry, "_FALLBACK", ["no_such_symbol"])
    source = """#include <opkiln/op.h>
        template <class Y> void f(opkiln::In<float> x, Y y) { for (int i = 0; i < 3; ++i) y[i] = x[i] * x[i]; }
        OPKILN_OP("square(x[3]) -> y[3]", f<opkiln::Out<float>>);
        OPKILN_OP("square_into(x[3], y[3])", f<opkiln::InOut<float>>);"""
    opkiln.load_inline("in_python", source, framework="portable", cflags=["-O0"])

    for square in (torch.ops.in_python.square, into_zeros(torch.ops.in_python.square_into)):
        assert square(X).tolist() == [1, 4, 16]
        for route in (backward, dual, FORWARD["jvp round an inner jvp"], REVERSE["grad round an inner grad"]):
            with pytest.raises(RuntimeError, match=REFUSAL):
                route(square)


def test_a_second_derivative_passes_through_a_saved_output():
    expected = (2 / X**3).tolist()
    paddle = import_paddle()
    x = paddle.to_tensor(X.numpy(), stop_gradient=False)
    (slope,) = paddle.grad(ops.inverse(x).sum(), x, create_graph=True)

    assert paddle.grad(slope.sum(), x)[0].tolist() == expected
    assert vmap(grad(grad(ops.inverse)))(X).tolist() == expected
    assert jax.vmap(jax.grad(jax.grad(ops.inverse)))(X.numpy()).tolist() == expected


def test_a_transform_hears_of_a_change_in_place():
    def changes_a_factor(x):
        product = x * (factor := torch.ones(3))
        ops.square_into(torch.zeros(3), factor)
        return product.sum()

    with raises("inplace operation"):
        grad(changes_a_factor)(X)


def test_a_scalar_that_is_being_differentiated_is_refused():
    paddle, problem = import_paddle(), "argument 'value' is a tensor that may be differentiated"

    for route in (backward, dual, FORWARD["jvp round an inner jvp"], REVERSE["grad round an inner grad"]):
        with raises(problem):
            route(lambda x: ops.echo_real(X, x[0]))
    with raises(problem):
        ops.echo_real(paddle.ones([1]), paddle.to_tensor(2.0, stop_gradient=False))
    with torch.no_grad():
        assert ops.echo_real(X, torch.tensor(2.0, requires_grad=True)) == 2


def test_jax_is_true_or_raises_when_nested_linearized_or_exported():
    x = X.numpy()

    def through_export(f):
        unchecked = re.findall(r"custom_call @([\w.]+)", jax.jit(f).lower(x).as_text())
        checks = [jax.export.DisabledSafetyCheck.custom_call(name) for name in unchecked]
        return jax.export.export(jax.jit(f), disabled_checks=checks)(x).call

    reverse = [
        lambda f: jax.grad(lambda x: jax.grad(lambda y: (f(x) * y).sum())(x).sum())(x),
        lambda f: jax.grad(loss(through_export(f)))(x),
        lambda f: jax.grad(loss(jax.checkpoint(f)))(x),
    ]
    forward = [
        lambda f: jax.jvp(jax.jit(f), (x,), (x,)),
        lambda f: jax.linearize(f, x)[1](x),
        lambda f: jax.jacfwd(lambda x: jax.grad(lambda y: (f(x) * y).sum())(x))(x),
        lambda f: jax.hessian(loss(f))(x),
    ]

    for route in reverse:
        assert route(ops.square).tolist() == route(lambda x: x * x).tolist()
    for square in (ops.square, ops.bare, lambda x: ops.square_into(x, np.zeros(3, np.float32))):
        for route in forward if square is ops.square else forward + reverse:
            with pytest.raises(Exception, match=f"{REFUSAL}|forward-mode autodiff"):
                route(square)


def key_of(source):
    """Gives the key of an operator whose vjp is the `vjp` of this source."""
    scope = {"functools": functools, "math": math, "torch": torch, "types": types, "ext": ext}
    exec(source.replace("; ", "\n"), scope)
    operator = ops.raw._operator
    operator.vjp = scope["vjp"]
    try:
        return fingerprint(operator, [ops.square._operator, ops.bare._operator])
    finally:
        operator.vjp = None


@pytest.mark.parametrize(
    ("source", "one", "other"),
    [
        ("vjp = lambda x: x.ndim in {%s, 'a'}", 2, 3),
        ("k = %s; helper = lambda: k; vjp = lambda x: [helper() for _ in x]", 1, 1.0),
        ("vjp = (lambda k: lambda x: k)(%s)", 0.0, -0.0),
        ("vjp = functools.partial(lambda x, k: k, k=(torch.%s,))", "half", "float"),
        ("m = types.ModuleType('m'); m.k = %s; vjp = lambda x: m.k", 2, 3),
        ("helper = lambda: 0; helper.k = %s; vjp = lambda x: helper.k", 2, 3),
        ("f = torch.%s; vjp = lambda x: f(x) * math.sqrt(len(x))", "sin", "cos"),
        ("f = ext.ops.%s; vjp = lambda x: f(ext.ops.square(x))", "square", "bare"),
        ("f, g = lambda: 1, lambda: 2; all_ = (f, g, %s); vjp = lambda x: all_[2]()", "f", "g"),
    ],
)
def test_the_key_of_compiled_code_follows_what_a_formula_reads(source, one, other):
    assert key_of(source % one) == key_of(source % one) != key_of(source % other)


@pytest.mark.parametrize(
    "source",
    [
        "k = [2]; vjp = lambda x: k[0]",
        "k = {2}; vjp = lambda x: 2 in k",
        "k = types.SimpleNamespace(k=2); vjp = lambda x: k.k",
        "k = torch.ones(1); vjp = lambda x: k",
        "k = functools.cache(lambda: 2); vjp = lambda x: k()",
        "class K:;   def vjp(self, x): return self.k; vjp = K().vjp",
        "def vjp(x):;   import settings;   return settings.k",
        "import os; vjp = lambda x: os.getenv('K')",
        "vjp = lambda x: open('k').read()",
        "vjp = lambda x: getattr(torch, 'k')",
        "vjp = lambda x: torch.distributed.get_world_size()",
        "vjp = lambda x: torch.ops.other.k(x)",
        "vjp = lambda x: defined_later",
    ],
)
def test_the_key_misses_where_it_cannot_follow(source):
    assert key_of(source) != key_of(source)


def test_torchs_cache_on_disk_gives_no_old_gradient_for_a_value_in_a_list(shared_project, tmp_path):
    code = """
        import torch
        from tests.portable.portable_edges import ext, ops
        times = [0]

        @ext.vjp("square")
        def repeated(grads, outputs, x):
            found = ops.bare(grads[0])  # only portable operators, so that inductor has no C++ to compile
            for _ in range(times[0]):
                found = ops.bare(found)
            return (found,)

        for times[0] in (0, 1):
            torch.compiler.reset()
            x = torch.ones(1, requires_grad=True)
            torch.compile(lambda x: ops.square(x))(x).backward(torch.full([1], 2.0))
            print(x.grad.item())
    """

    assert shared_project.run(code, cwd=REPOSITORY, TORCHINDUCTOR_CACHE_DIR=tmp_path) == "4.0\n16.0"
