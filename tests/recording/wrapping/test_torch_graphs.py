"""Taps, and with `--inside-jit` ops, under `torch.compile`."""

import pytest

import optrace
from recording_support import logged_calls, logged_ops
from support import python, write

torch = pytest.importorskip("torch")


def loss(x):
    hidden = optrace.tap("hidden", x * 2)
    optrace.tap("unused", {"next": hidden + 1, "rows": x.shape[0]})
    return hidden.add_(1).square().sum()


def test_with_capture_off_a_tap_compiles_to_nothing():
    graphs = []
    for function in (lambda x: optrace.tap("x", x * 2), lambda x: x * 2):
        torch.compile(function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    with_tap, without_tap = ([node.op for node in graph.graph.nodes] for graph in graphs)
    assert with_tap == without_tap


def test_each_run_is_recorded_in_one_graph_and_keeps_the_gradient():
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.ones(2, requires_grad=True)
    compiled(x)
    with optrace.capture(2):
        compiled(x).backward()
        compiled(torch.zeros(3, requires_grad=True))
    assert x.grad.tolist() == [12, 12]
    assert logged_ops() == ["hidden", "unused"] * 2
    assert {call["file"] for call in logged_calls()} == {__file__}
    assert sorted(case.result().tolist() for case in optrace.load(ops="hidden")) == [[0, 0, 0], [2, 2]]
    assert {case.result()["rows"] for case in optrace.load(ops="unused")} == {2, 3}


def test_ops_are_named_without_inside_jit_and_recorded_with_it():
    program = """
        import functools, os, optrace, torch

        inner = optrace.op("inner")(lambda x: x + 1)
        outer = optrace.op("outer")(lambda x, by: inner(x) * by)
        add_ = optrace.op("add_")(lambda x, y: x.add_(y))
        scale = optrace.op("scale")(functools.partial(torch.mul, other=3))

        @torch.compile(fullgraph=True, backend="aot_eager")
        def step(x):
            return scale(add_(outer(x, 0.5), x))

        for switch in "01":
            os.environ["GEN_CASE_INSIDE_JIT"] = switch
            with optrace.capture(2, dir=switch, hooks=["torch"], ops="-aten.*"):
                print(step(torch.ones(1)).item())
        print([optrace.check(case, globals()[case.op]).status for case in optrace.load("1")])
    """
    done = python(write("program.py", program))
    assert done.stdout == "6.0\n6.0\n['pass', 'pass', 'pass']\n"
    assert "could not see scale inside torch.compile (1 time)" in done.stderr
    assert (logged_ops("0"), logged_ops("1")) == ([], ["outer", "add_", "scale"])
