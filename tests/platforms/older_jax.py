"""A pytest plugin that gives an older JAX the names which the tests, but not opkiln, take from a later one."""

import jax
import jax.experimental
import jax.export

if not hasattr(jax, "enable_x64"):
    jax.enable_x64 = jax.experimental.enable_x64
