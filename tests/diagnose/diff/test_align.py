"""`optrace diff` pairs each call with the same call of the other run."""

import threading

import numpy as np
import pytest

import optrace
from diff_support import ORIGINS, PROGRAM, START, adding, called, capture, found, layer_of, network, stale
from support import cli, python, rows, write


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("ours", "theirs"), [((), (1,)), ((0, 5), ()), ((4,), (1, 2))])
def test_extra_calls_of_the_same_op_and_shape_do_not_shift_the_rest(ours, theirs, dtype):
    capture("a", network, extra=ours)
    capture("b", network, {3: stale}, extra=theirs, dtype=dtype)
    lines = rows("diff", "a", "b", status=1)
    (cause,) = [row for row in lines if row["status"] in ORIGINS]
    assert (layer_of(cause["a"]), layer_of(cause["b"])) == (3, 3)
    statuses = [row["status"] for row in lines]
    assert (statuses.count("only_a"), statuses.count("only_b")) == (len(ours), len(theirs))


def test_an_extra_call_alone_is_a_difference():
    capture("a", network)
    capture("b", network, extra=(2,))
    assert "Only in B:\n  matmul #" in cli("diff", "a", "b", status=1).stdout
    assert rows("diff", "a", "b", "--ops", "tanh") == []


def test_threads_are_lined_up_whichever_runs_first():
    def program(order, faults):
        for sign in order:
            options = {"faults": faults if sign < 0 else None, "start": sign * START}
            thread = threading.Thread(target=capture, args=(folder, network), kwargs=options)
            thread.start()
            thread.join()
            capture(folder, called(adding(1), START))

    folder = "a"
    program((1, -1), None)
    folder = "b"
    program((-1, 1), {2: stale})
    assert found() == [("cause", "matmul"), *[("inherited", op) for op in ("tanh", "matmul") * 4][:7]]


def test_each_rank_is_compared_with_its_own():
    write("program.py", PROGRAM)
    for folder, ranks in (("a", (0, 1)), ("b", (1, 0))):
        for rank in ranks:
            factor = 3 if (folder, rank) == ("b", 1) else 2
            python("program.py", GEN_CASE=2, GEN_CASE_DIR=folder, GEN_CASE_RUN=folder, RANK=rank, FACTOR=factor)
    lines = rows("diff", "a", "b", status=1)
    assert [(row["status"], row["rank"]) for row in lines] == [("cause", 1), ("inherited", 1)]


@pytest.mark.parametrize("sizes", [(3, 40), (2, 3), (40, 40)])
def test_calls_that_changed_places_are_paired_with_themselves(sizes):
    """Autograd adds up gradients in another order once autocast has put casts between them."""
    add = optrace.op("add")(lambda x: x + 1)
    cast = optrace.op("cast")(lambda x: x.copy())
    generator = np.random.default_rng(0)
    first, second = (generator.normal(size=size) for size in sizes)
    with optrace.capture(2, dir="a"):
        add(first)
        add(second)
        add(START)
    with optrace.capture(2, dir="b"):
        add(second.astype(np.float32))
        add(first.astype(np.float32))
        add(START)
        cast(first)
    assert [row["status"] for row in rows("diff", "a", "b", status=1) if row["status"] != "close"] == ["only_b"]
