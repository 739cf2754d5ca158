"""A hang after a kernel has returned ends soon, and counts against the kernel only if the kernel caused it."""

import pytest

import optrace
from stress_support import normal, stress_rows, write_kernel
from support import write

# A corrupted heap hangs whichever code next needs the damaged part. This stands in for that, at a chosen place.
DAMAGE = """
import sys, time

def hang_in_next_call_of(part_of_path):
    def hang(frame, event, argument):
        if event == "call" and part_of_path in f"{frame.f_code.co_filename}:{frame.f_code.co_name}":
            time.sleep(3600)
    sys.setprofile(hang)
"""
OPTIONS = ("--ref", "reference.py", "--only", "layout", "--timeout", 2)


@pytest.fixture(autouse=True)
def recorded_call():
    write("damage.py", DAMAGE)
    write("reference.py", "def double(x): return 2 * x")
    with optrace.capture(2, dir="."):
        optrace.op("double")(lambda x: 2 * x)(normal(1, 1, 2))


def damaging_function(place, condition):
    return f"""
        from damage import hang_in_next_call_of
        def double(x):
            if {condition}:
                hang_in_next_call_of({place!r})
            return 2 * x
    """


@pytest.mark.parametrize(
    ("place", "condition", "words"),
    [
        ("replay/checking/judging", "True", "a recorded call fails too: left its process hanging"),
        ("reference.py", "x.strides[-1] == 8", "needs x stepped: left its process hanging"),
        ("connection.py:recv", "x.strides[-1] == 8", "only after other calls"),
    ],
    ids=["in judging", "in the reference", "between jobs"],
)
def test_a_hang_after_the_kernel_has_returned_is_its_fault(place, condition, words):
    write_kernel(damaging_function(place, condition))
    row = stress_rows(*OPTIONS, status=1)["layout"]
    assert row["status"] == "crash"
    assert words in row["reason"]


def test_a_hang_that_the_reference_causes_is_no_fault():
    write("reference.py", "import time\ndef double(x): return time.sleep(3600) if x.strides[-1] == 8 else 2 * x")
    write_kernel("def double(x): return x + x")
    assert stress_rows(*OPTIONS)["layout"]["status"] == "pass"


def test_a_hang_that_does_not_come_again_is_named_and_fails_only_strict():
    condition = "x.strides[-1] == 8 and not os.path.exists('hung') and open('hung', 'w')"
    write_kernel(damaging_function("replay/checking/", condition))
    row = stress_rows(*OPTIONS, "--strict", status=1)["layout"]
    assert row["status"] == "pass"
    assert "not confirmed" in row["reason"]
