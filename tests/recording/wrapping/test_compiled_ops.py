"""An op that runs inside compiled code is named in the summary and in the folder."""

from pathlib import Path

import pytest

from support import python, write


def log_text(folder):
    return "".join(path.read_text() for path in Path(folder, "gen_case").glob("calls-*"))


def test_ops_inside_torch_compile_are_named_in_each_block_that_runs_them():
    pytest.importorskip("torch")
    program = """
        import optrace, torch

        inner = optrace.op("inner")(lambda x, by=2: x * by)
        branch = optrace.op("Layer.branch")(lambda x: x + 1)
        eager = optrace.op("eager")(lambda x: x)
        builtin = optrace.op("builtin")(torch.relu)
        graphs = []

        @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        def step(x):
            return torch.cond(x.sum() > 0, lambda x: branch(x), lambda x: x - 1, [inner(builtin(x))])

        for folder, mask in ("first", ""), ("second", ""), ("masked", "eager"):
            with optrace.capture(1, dir=folder, ops=mask):
                print(eager(step(torch.ones(1))).item(), len(graphs))
        with optrace.capture(1, dir="eager"):
            eager(1)
    """
    done = python(write("program.py", program))
    assert done.stdout == "3.0 1\n" * 3
    assert "could not see inner inside torch.compile" in done.stderr
    assert "could not see Layer.branch inside torch.compile" in done.stderr
    assert "could not see builtin inside torch.compile" in done.stderr
    is_named = [("inner inside" in log_text(folder)) for folder in ("first", "second", "masked", "eager")]
    assert is_named == [True, True, False, False]


def test_ops_under_jax_jit_are_named():
    pytest.importorskip("jax")
    program = """
        import jax, optrace
        inner = optrace.op("inner")(lambda x: x * 2)
        eager = optrace.op("eager")(lambda x: x)
        print(eager(jax.jit(lambda x: inner(x))(jax.numpy.ones(1))))
    """
    done = python(write("program.py", program), GEN_CASE=2)
    assert done.stdout == "[2.]\n"
    assert "could not see inner where traced code runs" in done.stderr
    assert "see eager" not in done.stderr
    assert "could not see inner" in log_text(".")


def test_an_op_that_numba_has_compiled_is_named():
    pytest.importorskip("numba")
    program = """
        import numba, optrace
        used = numba.njit(optrace.op("used")(lambda x: x + 1))
        idle = numba.njit(optrace.op("idle")(lambda x: x + 2))
        print(used(1))
    """
    done = python(write("program.py", program), GEN_CASE=1)
    assert done.stdout == "2\n"
    assert "could not see used inside Numba's compiled code" in done.stderr
    assert "idle" not in done.stderr
