"""An XLA FFI handler under jit, vmap and a custom gradient."""

import jax
import numpy as np

import opkiln

ext = opkiln.Extension("powers", ["power.cpp"], framework="jax")


def power(x, exponent):
    call = ext.ops.power(jax.ShapeDtypeStruct(x.shape, x.dtype), vmap_method="broadcast_all")
    return call(x, exponent=np.float32(exponent))


@jax.custom_vjp
def cube(x):
    return power(x, 3)


cube.defvjp(lambda x: (cube(x), x), lambda x, grad: (3 * power(x, 2) * grad,))

if __name__ == "__main__":
    y, grad = jax.jit(jax.vmap(jax.value_and_grad(cube)))(np.float32([1, 2]))
    print(y.tolist(), grad.tolist())
