"""`optrace diff` names the calls that cause a difference, and no others."""

import numpy as np
import pytest

import optrace
from diff_support import START, adding, blamed, capture, found, layer_of, network, stale
from support import cli, rows


def test_equal_runs_agree():
    capture("a", network)
    capture("b", network)
    assert cli("diff", "a", "b").stdout.endswith("12 calls: 12 identical.\nThe runs agree.\n")
    assert rows("diff", "a", "b") == []


@pytest.mark.parametrize("fault", [stale, lambda y: y * 1.001, lambda y: np.where(y > 1, np.nan, y)])
def test_the_cause_is_told_from_the_calls_that_inherit_it(fault):
    capture("a", network)
    capture("b", network, {3: fault})
    first, *others = rows("diff", "a", "b", status=1)
    assert (first["status"], layer_of(first["a"]), layer_of(first["b"])) == ("cause", 3, 3)
    assert first["site"].startswith(f"{network.__code__.co_filename}:")
    assert [row["status"] for row in others] == ["inherited"] * 5


def test_independent_faults_are_all_named():
    def program(wrong):
        for name in ("first", "sound", "last"):
            optrace.op(name)(adding(name in wrong))(START)

    capture("a", program, ())
    capture("b", program, ("first", "last"))
    assert found() == [("cause", "first"), ("cause", "last")]


def test_other_inputs_are_not_the_fault_of_the_op():
    capture("a", network)
    capture("b", network, start=-START)
    assert found() == [("inputs", "matmul"), *[("inherited", op) for op in ("tanh", "matmul") * 6][:11]]


def test_the_innermost_call_is_blamed():
    for folder in "ab":
        with optrace.capture(2, dir=folder, ops="outer;inner"):
            optrace.op("outer")(optrace.op("inner")(adding(ord(folder))).__call__)(START)
    assert found() == [("cause", "inner"), ("inherited", "outer")]


def test_a_torch_call_is_named_with_its_module():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(layer for _ in range(3) for layer in (torch.nn.Linear(8, 8), torch.nn.Tanh())))
    x = torch.randn(4, 8)
    for folder in "ab":
        with torch.no_grad(), optrace.capture(2, dir=folder, hooks=["torch"]):
            model(x)
        model[2].bias.data[0] += 1
    assert [(row["status"], row["op"], row["module"]) for row in blamed()] == [("inputs", "aten.addmm.default", "2")]
