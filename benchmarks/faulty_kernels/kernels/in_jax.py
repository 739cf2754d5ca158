"""Kernels in JAX. Each docstring describes the fault, which the kernel has only if `faulty` is true."""

import jax
import jax.numpy as jnp

from benchmarks.faulty_kernels.pairs import normal, pair, require


@pair(
    "ignored",
    reference=lambda cache, rows: cache[rows],
    friendly=lambda: (jnp.asarray(normal(64, 32)), jnp.array([3, 41, 17, 8])),
    revealing=lambda op: op(jnp.asarray(normal(8, 4)).at[7].set(jnp.nan), jnp.array([3, 1])),
)
def gather_rows(cache, rows, *, faulty):
    """Rows are chosen by multiplying with a one-hot matrix, so a NaN in any other row reaches the result."""
    require(((rows >= 0) & (rows < len(cache))).all(), "a row is out of range")
    is_chosen = (rows[:, None] == jnp.arange(len(cache)))[..., None]
    terms = is_chosen * cache if faulty else jnp.where(is_chosen, cache, 0)
    return terms.sum(axis=1)


@pair(
    "grad",
    reference=lambda x: jnp.logaddexp(x, 0),
    friendly=lambda: (jnp.asarray(normal(16, 64)),),
    revealing=lambda op: jax.grad(lambda x: op(x).sum())(jnp.array([1.0, 100.0])),
    flags=("--grad",),  # A JAX call does not say whether it needs gradients.
)
def softplus(x, *, faulty):
    """The backward pass computes exp(x) / (1 + exp(x)), which is Inf / Inf for inputs over 88."""

    def backward(x, incoming):
        slope = jnp.exp(x) / (1 + jnp.exp(x)) if faulty else jax.nn.sigmoid(x)
        return (incoming * slope,)

    function = jax.custom_vjp(lambda x: jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x))))
    function.defvjp(lambda x: (function(x), x), backward)
    return function(x)
