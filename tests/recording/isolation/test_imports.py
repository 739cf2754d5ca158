"""Capture waits for frameworks without slowing a program's start, and without a trace in their modules."""

import pytest

from support import python, rows


def test_a_numpy_program_loads_no_library_that_it_does_not_need():
    program = """if True:
        import sys, numpy, optrace
        before = set(sys.modules)
        optrace.op("negate")(lambda x: -x)(numpy.ones(3))
        print({"wrapt", "asyncio"} & set(sys.modules), "numpy.random" in set(sys.modules) - before)
    """
    assert python("-c", program, GEN_CASE=1).stdout.split() == ["set()", "False"]


def test_a_framework_that_is_imported_later_has_its_steps_counted_and_keeps_its_loader():
    pytest.importorskip("torch")
    program = """if True:
        import importlib.util, optrace
        importlib.util.find_spec("torch")
        import torch
        print(type(torch.__loader__).__name__, type(torch.__spec__.loader).__name__)
        layer, negate = torch.nn.Linear(2, 2), optrace.op("negate")(lambda x: -x)
        for _ in range(2):
            negate(layer(torch.ones(2)))
    """
    assert python("-c", program, GEN_CASE=1).stdout.split() == ["SourceFileLoader"] * 2
    assert [row["step"] for row in rows("log")] == [0, 1]
