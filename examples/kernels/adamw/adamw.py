"""One AdamW step for all of a model's tensors. It shows lists of arrays, and scalars that change at each call."""

import opkiln

# The flag lets the compiler take many square roots at once.
ext = opkiln.Extension(
    "adamw", ["adamw.cpp", "adamw.cu"], framework="portable", cuda="optional", cflags=["-fno-math-errno"]
)

if __name__ == "__main__":
    import jax

    @jax.jit
    def train(params, m, v, t, lr):
        grads = jax.grad(lambda params: sum(((p - 3) ** 2).sum() for p in params))(params)
        return ext.ops.step(params, grads, m, v, t, lr, weight_decay=0)

    params = m = v = [jax.numpy.zeros(2), jax.numpy.zeros((2, 2))]
    for t in range(1, 201):
        params, m, v = train(params, m, v, t, lr=0.5 * (1 - t / 200))
    print([round(p.mean().item(), 2) for p in params])
