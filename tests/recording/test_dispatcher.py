"""A call runs as it would without capture, whatever happens to the op or to the recorder."""

import asyncio
import functools
import inspect

import numpy as np
import pytest

import optrace
from recording_support import double, run_program
from support import python, record, rows, write


def test_async_ops_record_what_is_awaited_and_tasks_do_not_hide_each_other():
    @optrace.op
    async def slow(x):
        await asyncio.sleep(0.01)
        return x + 1

    async def both():
        return await asyncio.gather(slow(np.zeros(2)), slow(np.ones(2)))

    assert inspect.iscoroutinefunction(slow)
    with optrace.capture(2):
        asyncio.run(both())
    cases = optrace.load()
    assert sorted(case.result()[0] for case in cases) == [1, 2]
    assert all(optrace.check(case, slow) for case in cases)


def test_an_exception_passes_through_and_is_part_of_the_case():
    error = KeyError("secret")

    @optrace.op
    def fails(x):
        raise error

    for mode in (1, 2):
        with optrace.capture(mode, dir=str(mode)):
            with pytest.raises(KeyError) as caught:
                fails(np.ones(2))
            double(1)  # the stack was popped, so this is outermost again
        assert caught.value is error
        assert [case.status for case in optrace.load(str(mode))] == ["ok", "raised"]
        assert ("secret" in optrace.load(str(mode))[1].path.read_text()) == (mode == 2)


def test_hostile_arguments_do_not_stop_the_call():
    class Hostile:
        def __repr__(self):
            double(1)
            raise RuntimeError

        __eq__ = __hash__ = __str__ = __repr__

    loop = []
    loop += [loop, loop]
    deep = functools.reduce(lambda inner, _: [inner], range(5000), [])
    for argument in (Hostile(), loop, deep, {"key": Hostile()}, Hostile, (x for x in ())):
        case = record(lambda x: 1, argument)
        assert optrace.check(case, lambda x: 1).status == "skipped"


def test_a_failing_hint_function_is_reported_once_and_never_raised(capsys):
    op = optrace.op(args=lambda x: 1 / 0)(lambda x: x + 1)
    with optrace.capture(2):
        assert [op(1), op(2)] == [2, 3]
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


def test_random_streams_are_untouched():
    program = """
        import ml_dtypes, numpy as np, optrace, random
        random.seed(0), np.random.seed(0)
        optrace.op(np.negative)(np.random.rand(1000).astype(ml_dtypes.bfloat16))
        print(random.random(), np.random.rand())
    """
    assert len({python(write("program.py", program), GEN_CASE=mode).stdout for mode in range(4)}) == 1


def test_internal_ops_name_their_parent():
    run_program(GEN_CASE=1, GEN_CASE_DUMP_INTERNAL="ON")
    outer, inner, other = rows("log")[:3]
    assert (inner["op"], inner["parent"], other["parent"]) == ("inner", outer["call"], None)
