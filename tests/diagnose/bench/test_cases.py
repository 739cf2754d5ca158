"""`optrace bench`. Kernels sleep where a time is needed, so only lower bounds are asserted of it."""

import numpy as np
import pytest

import optrace
from support import cli, hand_written, record, rows, write

X = np.arange(1, 9, dtype=np.float32)


def bench(source, *flags, status=0):
    return rows("bench", "--impl", write("kernel.py", source), "--seconds", 0, *flags, status=status)


def called(**counts):
    """Each op is called so often, on each of two inputs."""
    with optrace.capture(2, dir="."):
        for name, count in counts.items():
            negate = optrace.op(name)(lambda x: -x)
            for x in [X, X[:4]] * count:
                negate(x)


def test_the_op_that_costs_most_in_all_comes_first():
    called(rare=1, common=2000)
    source = "import time\ndef rare(x): time.sleep(0.01); return -x\ndef common(x): time.sleep(0.001); return -x"
    found = bench(source)
    assert [(row["op"], row["calls"], row["status"]) for row in found] == [
        *[("common", 2000, "pass")] * 2,
        *[("rare", 1, "pass")] * 2,
    ]
    for row in found:
        assert row["total"] == pytest.approx(row["calls"] * row["median"])
        assert row["median"] >= {"rare": 0.01, "common": 0.001}[row["op"]]
        assert (row["samples"], row["spread"] >= 0, row["speedup"]) == (5, True, None)
    table = cli("bench", "--impl", "kernel.py", "--seconds", 0).stdout.splitlines()
    assert table[1].split()[:3] == ["common", "2", "4,000"]
    assert [row["op"] for row in bench(source, "--ops", "rare")] == ["rare"] * 2


def test_a_speed_up_is_given_only_for_a_right_result():
    called(right=1, wrong=1)
    write("reference.py", "import time\ndef right(x): time.sleep(0.005); return -x\nwrong = right")
    found = bench("def right(x): return -x\ndef wrong(x): return x", "--ref", "reference.py", status=1)
    for row in found:
        assert row["ref_median"] >= 0.005
        expected = ("pass", pytest.approx(row["ref_median"] / row["median"]))
        assert (row["status"], row["speedup"]) == (expected if row["op"] == "right" else ("fail", None))


def test_an_in_place_op_gets_fresh_inputs_for_each_call():
    def double(x):
        x *= 2

    (row,) = bench("def double(x):\n assert x[0] == 1\n x *= 2", record(double, X.copy()).path)
    assert (row["status"], row["samples"]) == ("pass", 5)


def test_a_list_that_the_op_consumes_is_fresh_too():
    case = record(optrace.op("last")(lambda xs: xs[-1] + 1), [X])
    (row,) = bench("def last(xs): return xs.pop() + 1", case.path)
    assert (row["status"], row["samples"]) == ("pass", 5)


def test_a_crash_or_an_error_costs_only_its_own_cases():
    called(crashes=1, tires=1, works=1, absent=1)
    source = """
    import ctypes, itertools
    calls = itertools.count()
    def crashes(x): ctypes.string_at(0)
    def tires(x): return -x if next(calls) < 4 else 1 / 0
    def works(x): print("noise"); return -x
    """
    found = {(row["op"], row["status"], row["median"] is not None) for row in bench(source, status=1)}
    assert found == {
        ("works", "pass", True),
        ("crashes", "crash", False),
        ("tires", "error", False),
        ("absent", "skipped", False),
    }


def test_timing_nothing_is_no_success():
    (row,) = bench("def f(): pass", hand_written(world_size=2), status=2)
    assert (row["status"], "collective" in row["reason"]) == ("skipped", True)


def test_compiled_work_is_waited_for_and_donated_inputs_are_renewed():
    jax = pytest.importorskip("jax")
    case = record(optrace.op("f")(lambda x: -x), jax.numpy.asarray(X))
    source = """
    import jax, time
    def slowly(x): time.sleep(0.01); return -x
    f = jax.jit(lambda x: jax.pure_callback(slowly, jax.ShapeDtypeStruct(x.shape, x.dtype), x), donate_argnums=0)
    """
    for flags in ((), ("--compile", "--device", "cpu")):
        (row,) = bench(source, case.path, *flags)
        assert (row["status"], row["median"] >= 0.01) == ("pass", True)


def test_shapes_and_the_rate_of_bytes_are_shown():
    def accumulate(total, rows):
        total += rows.sum(axis=0)
        return total[:2], -rows

    case = record(accumulate, X.copy(), np.tile(X, (3, 1)))
    source = "def accumulate(total, rows):\n total += rows.sum(axis=0)\n return total[:2], -rows"
    (row,) = bench(source, case.path)
    assert row["shapes"] == {"total": [8], "rows": [3, 8]}
    read_and_written = 2 * 4 * (8 + 24)  # The first result is only a view.
    assert row["gb_per_s"] == pytest.approx(read_and_written / row["median"] / 1e9)
    table = cli("bench", case.path, "--impl", "kernel.py", "--seconds", 0).stdout
    assert "GB/s" in table and " 8 3x8 " in table
