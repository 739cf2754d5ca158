import pytest

import optrace
from support import record

jax = pytest.importorskip("jax")
jnp = jax.numpy


@optrace.op
def scale(x, by):
    return x * by


@pytest.mark.parametrize(
    "transform", [jax.jit, jax.vmap, lambda f: jax.grad(lambda x: f(x).sum()), lambda f: jax.jit(jax.vmap(f))]
)
def test_tracers_pass_through(transform, capsys):
    x = jnp.arange(3.0)
    plain = transform(lambda x: scale(x, 2))(x)
    with optrace.capture(2):
        assert (transform(lambda x: scale(x, 2))(x) == plain).all()
    (case,) = optrace.load()
    assert "tracer" in case.record.tensors["x"].stored_values.omitted
    assert optrace.check(case, scale, ref=lambda x, by: x + x)
    assert "could not" not in capsys.readouterr().err


def test_a_jitted_op_keeps_its_methods_and_its_donation():
    step = optrace.op(jax.jit(lambda x: x + 1, donate_argnums=0))
    assert step.lower(jnp.ones(3)).as_text()
    for size in (3, 5000):
        x = jnp.ones(size) * 2
        case = record(step, x)
        assert x.is_deleted()
        assert optrace.check(case, step)


def test_weak_types_stay_weak():
    case = record(scale, jnp.ones(3, jnp.bfloat16), jnp.asarray(2.0))
    assert scale(*case.arguments()[0]).dtype == jnp.bfloat16
    assert optrace.check(case, scale, compile=True)


def test_keys_dtypes_and_double_precision():
    def noise(key, x, dtype):
        return x + jax.random.normal(key, x.shape, dtype)

    with jax.enable_x64(True):
        case = record(noise, jax.random.key(3), jnp.ones(4, jnp.float64), jnp.float64)
    assert optrace.check(case, noise, criteria="exact")


def test_the_callers_settings_do_not_reach_the_kernel():
    def kernel(x):
        return x + jax.numpy.ones(2) * (jax.default_matmul_precision.value is None)

    case = record(kernel, jax.numpy.ones(2))
    with jax.enable_x64(True), jax.default_matmul_precision("bfloat16"):
        assert optrace.check(case, kernel)
