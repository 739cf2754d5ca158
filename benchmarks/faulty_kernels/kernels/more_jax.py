"""One more kernel in JAX. It has the fault in its docstring only if `faulty` is true."""

import jax
import jax.numpy as jnp

from benchmarks.faulty_kernels.pairs import normal, pair


@pair(
    "values",
    reference=lambda scores, is_visible: jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf), axis=-1),
    friendly=lambda: (jnp.asarray(normal(16, 16)), jnp.tri(16, dtype=bool)),
    revealing=lambda op: op(jnp.asarray(normal(16, 16)) - 20000, jnp.tri(16, dtype=bool)),
)
def masked_softmax(scores, is_visible, *, faulty):
    """Hidden scores become -10,000 and not -Inf, so they win over real scores that are lower still.

    https://github.com/flashinfer-ai/flashinfer/pull/4401
    """
    scores = jnp.where(is_visible, scores, -1e4 if faulty else -jnp.inf)
    powers = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers * (1 / powers.sum(axis=-1, keepdims=True))
