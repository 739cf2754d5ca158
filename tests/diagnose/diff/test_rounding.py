"""`optrace diff` does not take rounding for a fault."""

import numpy as np

import optrace
from diff_support import START, blamed, capture, layer_of, network, stale
from support import cli, rows


def test_a_port_to_half_precision_is_blamed_only_for_its_fault():
    capture("a", network)
    capture("b", network, {4: stale}, dtype=np.float16)
    assert [layer_of(row["b"]) for row in blamed()] == [4]


def test_drift_blames_nothing_and_names_the_call_that_adds_most():
    def program(x):
        for name, power in (("gentle", 1), ("steep", 7), ("mild", 1.1)):
            x = optrace.op(name)(lambda x, power: np.abs(x) ** power)(x, power)

    capture("a", program, START)
    capture("b", program, START * (1 + 1e-9))
    assert blamed("--criteria", "diff1=2e-9") == []
    assert "The error grows most at steep #" in cli("diff", "a", "b", "--criteria", "diff1=2e-9", status=1).stdout


def test_a_repeated_call_is_judged_by_what_has_been_learnt_about_rounding():
    def program(dtype):
        is_positive = optrace.op("is_positive")(lambda x: x > 0)
        x = START.astype(dtype)
        is_positive(x.astype(np.float32))  # Nothing has shown yet that the runs round differently.
        is_positive(optrace.op("widen")(lambda x: x.astype(np.float32))(x))

    capture("a", program, np.float32)
    capture("b", program, np.float16)
    assert [row["b"]["call"] for row in blamed()] == [rows("log", "b")[0]["call"]]
