"""A call that misreads other strides is not the cause. The call that made those strides is."""

import numpy as np

import optrace
from diff_support import START, capture
from support import cli, rows


@optrace.op
def flatten(x):
    return x.ravel("K").copy()  # It takes its input to be row-major.


def program(order, consumer=flatten):
    consumer(optrace.op("produce")(lambda x: np.exp(x).copy(order))(START))


def test_the_producer_of_other_strides_is_named():
    capture("a", program, "C")
    capture("b", program, "F")
    found = rows("diff", "a", "b", status=1)
    assert [(row["op"], row["status"]) for row in found] == [("produce", "cause"), ("flatten", "inherited")]
    assert "strides [1, 8]" in found[0]["reason"]
    assert "2 calls: 1 causing a difference, 1 inheriting" in cli("diff", "a", "b", status=1).stdout


def test_other_strides_that_do_no_harm_are_no_difference():
    capture("a", program, "C", optrace.op(np.negative))
    capture("b", program, "F", optrace.op(np.negative))
    assert "The runs agree." in cli("diff", "a", "b").stdout


def test_a_consumer_that_was_replaced_too_stays_the_cause():
    capture("a", program, "C")
    capture("b", program, "F", optrace.op("flatten")(lambda x: -x.flatten()))
    (row,) = rows("diff", "a", "b", status=1)
    assert row["op"] == "flatten" and "other strides, from produce" in row["reason"]
