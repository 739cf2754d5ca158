"""Turning capture on for a process or for a block."""

import threading

import pytest

import optrace
from recording_support import double
from support import python, write


def test_a_block_covers_its_own_thread_and_set_mode_covers_all():
    def in_a_thread(value):
        thread = threading.Thread(target=double, args=[value])
        thread.start()
        thread.join()

    with optrace.capture(2):
        in_a_thread(1)
        double(2)
        with optrace.capture(0):
            double(3)
            with optrace.capture(2):
                double(4)
    assert sorted(case.result() for case in optrace.load()) == [4, 8]
    program = """
        import optrace, threading
        double = optrace.op("double")(lambda x: 2 * x)
        stop = optrace.op("stop")(lambda: optrace.set_mode(0))
        optrace.set_mode(2)
        (thread := threading.Thread(target=double, args=[5])).start()
        thread.join(), stop(), double(6)
    """
    python(write("program.py", program), GEN_CASE_DIR="whole")
    assert [(case.op, case.result()) for case in optrace.load("whole")] == [("double", 10), ("stop", None)]


def test_the_same_mistake_in_an_argument_raises():
    for mistake in (
        lambda: optrace.set_mode(7),
        lambda: optrace.capture("2"),
        lambda: optrace.capture(1, hooks=["tf"]),
    ):
        with pytest.raises(optrace.UsageError):
            mistake()
    with pytest.raises(optrace.UsageError, match="did you mean weight"):
        optrace.op(args={"wieght": optrace.Arg()})(lambda weight: None)
