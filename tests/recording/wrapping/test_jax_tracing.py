"""Taps, and with `--inside-jit` ops, under `jax.jit` and JAX's other transformations."""

from pathlib import Path

import pytest

import optrace
from recording_support import logged_ops
from support import cli, statuses, write

jax = pytest.importorskip("jax")


def loss(x):
    hidden = optrace.tap("hidden", x * 2)
    optrace.tap("unused", {"next": hidden + 1})
    return (hidden**2).sum()


def values_of(name):
    return sorted(case.result().tolist() for case in optrace.load(ops=name))


def test_with_capture_off_a_tap_compiles_to_nothing():
    x = jax.numpy.ones(2)
    assert str(jax.make_jaxpr(lambda x: optrace.tap("x", x * 2))(x)) == str(jax.make_jaxpr(lambda x: x * 2)(x))


def test_each_run_is_recorded_though_the_function_was_compiled_before_capture():
    compiled = jax.jit(lambda x: loss(x))
    x = jax.numpy.ones(1)
    compiled(x + 2)
    with optrace.capture(2):
        assert [compiled(x), compiled(x + 1)] == [4, 16]
    compiled(x + 3)
    assert values_of("hidden") == [[2], [4]]
    assert logged_ops().count("unused") == 2


def test_a_tap_keeps_the_gradient_and_records_a_whole_batch():
    with optrace.capture(2):
        gradients = jax.jit(jax.vmap(jax.grad(loss)))(jax.numpy.array([[1.0], [2.0]]))
    assert gradients.tolist() == [[8], [16]]
    assert values_of("hidden") == [[[2], [4]]]


def test_taps_keep_their_order_in_a_loop_and_inside_jit_records_outermost_ops():
    program = """
        import jax, optrace

        @optrace.op
        def inner(x): return x + 1

        @optrace.op
        def outer(x, by): return inner(x) * by

        def body(x, _):
            return optrace.tap("after", outer(optrace.tap("before", x), 3)), None

        if __name__ == "__main__":
            jax.jit(lambda x: jax.lax.scan(body, x, length=2))(jax.numpy.ones(2))
    """
    done = cli("run", "--mode", 2, "--inside-jit", write("program.py", program), XLA_FLAGS="")
    assert logged_ops() == ["before", "outer", "after"] * 2
    assert "could not see" not in done.stderr
    assert statuses("--impl", write("mine.py", "def outer(x, by): return x * by + by")) == ["pass"] * 2


def transposed(function, x):
    return jax.linear_transpose(function, x)(x)[0]


def gradient_with_custom_jvp(function, x):
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda primals, tangents: (function(*primals), function(*tangents)))
    return jax.grad(lambda x: custom(x).sum())(x)


def gradient_of_checkpointed_scan(function, x):
    step = jax.checkpoint(lambda carry, _: (jax.numpy.sin(function(carry)), None))
    return jax.grad(lambda x: jax.lax.scan(step, x, length=2)[0].sum())(x)


def batch_of_loop_conditions(function, x):
    return jax.vmap(lambda x: jax.lax.while_loop(lambda y: function(y) < 20, lambda y: y + 1, x))(x)


def reduced(function, x):
    return jax.lax.reduce(x, 0.0, lambda total, item: total + function(item) / 6, (0,))


def sharded(function, x):
    everywhere = jax.sharding.PartitionSpec()
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("devices",))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=everywhere, out_specs=everywhere))(x)


@pytest.mark.parametrize(
    "transform",
    [transposed, gradient_with_custom_jvp, gradient_of_checkpointed_scan, batch_of_loop_conditions, reduced, sharded],
)
def test_a_tap_changes_no_result_of_a_transformation(transform):
    x = jax.numpy.array([1.0, 2.0, 5.0])
    with optrace.capture(2):
        actual = transform(lambda x: optrace.tap("doubled", x * 2) * 3, x)
    assert actual.tolist() == transform(lambda x: x * 2 * 3, x).tolist()


def test_an_exported_function_has_no_taps_and_the_original_keeps_them():
    compiled = jax.jit(lambda x: optrace.tap("doubled", x * 2))
    x = jax.numpy.ones(1)
    with optrace.capture(2):
        assert jax.export.export(compiled)(x).call(x) == 2
        compiled(x + 1)
    assert jax.export.export(compiled)(x).call(x) == 2
    assert values_of("doubled") == [[4]]
    assert "could not see doubled" in next(Path().glob("gen_case/calls-*")).read_text()
