"""`optrace.stress` gives one verdict on all the families."""

import os

import numpy as np
import pytest

import optrace
from stress_support import calls_made, normal, stress
from support import record


def double(x):
    return 2 * x


def test_a_right_kernel_passes_and_the_notes_say_what_was_not_tried():
    verdict = stress(double, lambda x: x + x, normal(4, 8))
    assert isinstance(verdict, optrace.Verdict)
    assert verdict
    assert [note.partition(":")[0] for note in verdict.notes] == ["ignored", "grad"]


def test_the_same_seed_gives_the_same_tries_in_the_same_order():
    def tries(seed):
        calls = calls_made(double, normal(4, 8), only="values,layout", seed=seed)
        return [(x.shape, x.tobytes()) for (x,) in calls]

    assert tries(seed=1) == tries(seed=1) != tries(seed=2)


def test_a_kernel_that_raises_has_a_limit_and_no_fault():
    def kernel(x):
        if not x.flags.c_contiguous:
            raise ValueError("x must be contiguous")
        return 2 * x

    verdict = stress(double, kernel, normal(4, 8), only="layout")
    assert verdict
    assert "it refuses x transposed: ValueError: x must be contiguous" in verdict.notes[0]


def test_a_recorded_call_that_fails_is_reported_as_that():
    verdict = optrace.stress(record(double, normal(4, 8)), lambda x: 3 * x, ref=double)
    assert verdict.status == "fail"
    assert "a recorded call fails too" in verdict.reason


def test_a_fault_leaves_the_callers_output_alone(capfd):
    assert not stress(double, lambda x: 2 * x.clip(-9, 9), normal(4, 8), only="values")
    os.write(1, b"still heard")
    assert capfd.readouterr().out == "still heard"


@pytest.mark.parametrize(
    "x",
    [
        np.zeros((0, 4), np.float32),
        np.array(2.5),
        normal(4, 6) * 1j,
        normal(4, 6)[::-1],
        np.arange(9, dtype=np.uint64)[::-1],
    ],
    ids=["empty", "no axes", "complex", "reversed", "unsigned"],
)
def test_unusual_recorded_tensors_pass(x):
    assert stress(double, lambda x: x + x, x, only="layout,values,repeat")


def test_with_no_time_nothing_passes():
    assert stress(double, double, normal(4, 8), budget=0).status == "skipped"


def test_jax_arrays_get_other_values():
    jnp = pytest.importorskip("jax.numpy")

    def softplus(x):
        return jnp.logaddexp(x, 0)

    verdict = stress(softplus, lambda x: jnp.log1p(jnp.exp(x)), jnp.asarray(normal(8)), only="values,layout")
    assert "needs values of about 100 in x" in verdict.reason
    assert "layout: not tried: its framework has no strides" in verdict.notes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "size"}, "did you mean"),
        ({"only": []}, "no family"),
        ({"budget": np.nan}, "budget"),
        ({"seed": -1}, "seed"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(optrace.UsageError, match=message):
        optrace.stress(record(double, normal(4)), double, **options)
