"""A call that differs in any way from the many before it is recorded as it would be on its own."""

import itertools
import shutil
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import optrace
from support import rows

EVENT_LOG = "events.jsonl"
REPEATS = 300


@optrace.op
def kernel(x, y):
    return results.pop()(x, y)


results = []  # the function that makes the next call's result


def call(x, y, make_result=np.add):
    results.append(make_result)
    with suppress(ZeroDivisionError):
        kernel(x, y)


def repeat(x, y, make_result=np.add):
    for _ in range(REPEATS):
        call(x, y, make_result)


def logged_calls(folder, mode):
    return rows("log", Path(folder, EVENT_LOG) if mode == 3 else folder)


def without_addresses(row):
    tensors = [{name: value for name, value in tensor.items() if name != "address"} for tensor in row["tensors"]]
    return row["id"], row["status"], tensors


BUFFER = np.ones(8)
X, Y = BUFFER[:4], BUFFER[4:]
OTHER_CALLS = {
    "a repeat": (X, Y),
    "one input twice": (X, X),
    "overlapping inputs": (X, BUFFER[2:6]),
    "an input as the result": (X, Y, lambda x, y: y),
    "a view as the result": (X, Y, lambda x, y: BUFFER[2:6]),
    "another shape": (X, Y, lambda x, y: np.ones(5)),
    "two results": (X, Y, lambda x, y: (x + y, x - y)),
    "a number": (X, Y, lambda x, y: 123456),
    "an exception": (X, Y, lambda x, y: 1 / 0),
}


@pytest.mark.parametrize("mode", [1, 3])
def test_a_call_after_many_repeats_is_recorded_as_it_is_alone(mode, monkeypatch):
    for folder, run_before in (("alone", lambda x, y: None), ("after", repeat)):
        monkeypatch.setenv("GEN_CASE_LOG", f"{folder}/{EVENT_LOG}")
        for arguments in OTHER_CALLS.values():
            with optrace.capture(mode, dir=folder):
                run_before(X, Y)
                call(*arguments)
    alone = [without_addresses(row) for row in logged_calls("alone", mode)]
    after = [without_addresses(row) for row in logged_calls("after", mode)]
    assert after == list(itertools.chain.from_iterable([alone[0]] * REPEATS + [other] for other in alone))
    assert mode == 3 or len({case_id for case_id, _, _ in alone}) == len(OTHER_CALLS)


def test_a_change_of_the_frameworks_settings_makes_a_new_case():
    torch = pytest.importorskip("torch")
    x, y = torch.ones(4), torch.ones(4)
    with optrace.capture(1):
        for is_enabled in (True, False):
            with torch.set_grad_enabled(is_enabled):
                for _ in range(5):
                    call(x, y, torch.add)
    assert [row["calls"] for row in rows("ls")] == [5, 5]


def test_each_repeat_has_its_own_line_and_addresses():
    arrays = [np.ones(4) for _ in range(6)]
    outputs = []
    add = optrace.op("add")(lambda x: x + 1)
    with optrace.capture(1):
        for x in arrays[:3]:
            outputs.append(add(x))
        for x in arrays[3:]:
            outputs.append(add(x))
    logged = rows("log")
    addresses = [[int(tensor["address"], 16) for tensor in row["tensors"]] for row in logged]
    assert addresses == [[x.ctypes.data, y.ctypes.data] for x, y in zip(arrays, outputs, strict=True)]
    lines = [int(row["site"].rpartition(":")[2]) for row in logged]
    assert [line - lines[0] for line in lines] == [0, 0, 0, 2, 2, 2]


@pytest.mark.parametrize("folder", ["gen_case", "gen_case/kernel"])
def test_a_case_that_is_deleted_after_many_repeats_is_written_by_the_next_call(folder):
    with optrace.capture(1):
        repeat(X, Y)
        shutil.rmtree(folder)
        call(X, Y)
    assert [row["calls"] for row in rows("ls")] == [1 if folder == "gen_case" else REPEATS + 1]


def test_a_log_that_is_emptied_after_many_repeats_is_begun_again_and_reported():
    with optrace.capture(1):
        repeat(X, Y)
        next(Path("gen_case").glob("calls-*")).write_bytes(b"")
        time.sleep(0.002)  # The log's size is checked once a millisecond, and all the repeats may take less than that.
        repeat(X, Y)
    assert [row["status"] for row in rows("log", status=2)][-1] == "ok"


@pytest.mark.parametrize("mode", [1, 3])
def test_one_line_that_takes_turns_between_kinds_of_call_logs_each_as_it_is(mode, monkeypatch):
    monkeypatch.setenv("GEN_CASE_LOG", f"gen_case/{EVENT_LOG}")
    kinds = [(X, Y), (X, X), (X[:2], Y[:2])]
    with optrace.capture(mode):
        for x, y in kinds * 3 + kinds[:1] * 3 + kinds:
            call(x, y)
    logged = [without_addresses(row) for row in logged_calls("gen_case", mode)]
    firsts = logged[:3]
    assert logged == firsts * 3 + firsts[:1] * 3 + firsts
    assert [len(tensors) for _, _, tensors in firsts] == [3, 2, 3]


TUPLES = {
    "a repeat": lambda x, y: (x + y, None, x - y),
    "an input in it": lambda x, y: (x + y, None, y),
    "one result twice": lambda x, y: (total := x + y, None, total),
    "views of one result": lambda x, y: ((both := np.ones(6))[:4], None, both[2:]),
    "a tensor for None": lambda x, y: (x + y, x * y, x - y),
    "another dtype": lambda x, y: (x + y, None, x > y),
    "a list": lambda x, y: [x + y, None, x - y],
}


@pytest.mark.parametrize("stats", [False, True])
@pytest.mark.parametrize("mode", [1, 3])
def test_a_result_after_many_repeated_tuples_is_recorded_as_it_is_alone(mode, stats, monkeypatch):
    for folder, repeats_first in (("alone", False), ("after", True)):
        monkeypatch.setenv("GEN_CASE_LOG", f"{folder}/{EVENT_LOG}")
        for make_result in TUPLES.values():
            with optrace.capture(mode, dir=folder, stats=stats):
                if repeats_first:
                    repeat(X, Y, TUPLES["a repeat"])
                call(X, Y, make_result)
    alone = [(without_addresses(row), row.get("stats")) for row in logged_calls("alone", mode)]
    after = [(without_addresses(row), row.get("stats")) for row in logged_calls("after", mode)]
    assert after == list(itertools.chain.from_iterable([alone[0]] * REPEATS + [other] for other in alone))
    assert bool(alone[0][1]) == stats
