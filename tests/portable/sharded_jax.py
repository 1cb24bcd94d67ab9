"""Run by test_sharding.py with four devices. Its argument is the type of the mesh's axes."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from tests.portable.portable_transforms import ops

mesh = jax.make_mesh((2, 2), ("i", "j"), (getattr(jax.sharding.AxisType, sys.argv[1]),) * 2)
random = np.random.default_rng(0)
X, W, B = (random.standard_normal(shape, np.float32) for shape in ((4, 6, 2), (2,), (6, 1)))


def put(array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def norm(x, w):
    return x * w / ((x * x).sum(-1)[..., None] + 0.5) ** 0.5


def check(ours, reference, arguments, spec, gathers=False):
    plain = jax.tree.map(np.asarray, arguments)
    expected = reference(*plain)
    for function in (ours, jax.jit(ours)):
        found = function(*arguments)
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5)
        assert gathers or found.sharding.is_equivalent_to(NamedSharding(mesh, P(*spec)), found.ndim), (
            found.sharding
        )
    text = jax.jit(ours).lower(*arguments).compile().as_text()
    assert ("all-gather" in text) == gathers, text


def gradient(f, argument):
    return jax.grad(lambda *arguments: jnp.sin(f(*arguments)).sum(), argument)


with jax.set_mesh(mesh):
    x, w = put(X, "i", "j"), put(W)
    check(ops.norm, norm, (x, w), ("i", "j"))
    check(ops.norm, norm, (put(X, ("i", "j")), w), (("i", "j"),))
    check(ops.mul, jnp.multiply, (x, put(B, "j")), ("i", "j"))
    check(ops.mul, jnp.multiply, (put(X), put(B, "j")), (None, "j"))
    check(ops.weigh, lambda x, w: (x * w[:, None, None]).sum(0), (put(X.T, None, "i", "j"), w), ("i", "j"))
    check(jax.vmap(ops.norm, (0, None)), norm, (x, w), ("i", "j"))
    check(lambda x, y: ops.add_all([x, y], [x, y])[1], lambda x, y: 2 * y, (x, put(B, "i")), ("i",))
    check(gradient(ops.norm, 0), gradient(norm, 0), (x, w), ("i", "j"))
    check(gradient(ops.norm, 1), gradient(norm, 1), (x, w), ())
    check(gradient(ops.mul, 1), gradient(jnp.multiply, 1), (x, put(B, "j")), ("j",))
    check(*(jax.vmap(gradient(f, 0), (0, None)) for f in (ops.norm, norm)), (x, w), ("i", "j"))
    check(*(lambda x, w, f=f: jax.jvp(f, (x, w), (x, w))[1] for f in (ops.norm, norm)), (x, w), ("i", "j"))
    inside = jax.shard_map(ops.norm, in_specs=(P("i", "j"), P()), out_specs=P("i", "j"))
    check(gradient(inside, 1), gradient(norm, 1), (x, w), ())
    check(ops.mul_whole, jnp.multiply, (put(X), put(X)), ())
    print("nothing has been gathered", file=sys.stderr)
    for _ in range(2):
        check(ops.mul_whole, jnp.multiply, (x, put(X)), (), gathers=True)
    check(gradient(ops.mul_whole, 0), gradient(jnp.multiply, 0), (x, x), (), gathers=True)
    check(ops.norm, norm, (put(X, None, None, "i"), w), (), gathers=True)
    check(ops.total, jnp.sum, (x,), (), gathers=True)
check(ops.norm, norm, (x, w), ("i", "j"))
for name, operator in (("mul", ops.mul), ("mul_whole", ops.mul_whole)):
    target = f"transforms.{name}.float32.float32.{operator._operator.library.digest[:16]}"
    exported = jax.export.export(
        jax.jit(operator), disabled_checks=[jax.export.DisabledSafetyCheck.custom_call(target)]
    )
    np.testing.assert_allclose(exported(x, x).call(x, x), X * X)
