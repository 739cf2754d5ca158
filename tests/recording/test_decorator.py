"""The wrapper is invisible."""

import asyncio
import copy
import functools
import inspect
import multiprocessing
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest

import optrace
from support import python, record, rows, write


@optrace.op
def double(x):
    return x * 2


@optrace.op
@functools.cache
def cached(n):
    return n + 1


class Scaler:
    def __init__(self, factor):
        self.factor = np.full(3, factor)
        self.lock = threading.Lock()

    @optrace.op
    def apply(self, x):
        return x * self.factor

    @optrace.op
    def locked(self, x):
        with self.lock:
            return x

    @optrace.op
    @classmethod
    def named(cls, x):
        return x + len(cls.__name__)

    @optrace.op
    @staticmethod
    def plain(x):
        return -x


def test_with_capture_off_nothing_heavy_is_imported():
    loaded = python("-c", "import optrace, sys; optrace.op(lambda x: x)(1); print(*sys.modules)").stdout.split()
    heavy = {"numpy", "ml_dtypes", "wrapt", "structlog", "msgspec", "xxhash", "typer", "rich", "torch"}
    assert not heavy & set(loaded)


def test_capturing_numpy_imports_no_other_framework():
    program = "import optrace, sys, numpy; optrace.op(lambda x: x)(numpy.ones(2)); print(*sys.modules)"
    assert not {"torch", "jax", "triton"} & set(python("-c", program, GEN_CASE=2).stdout.split())


def test_ops_pickle_and_copy():
    for op in (double, cached, optrace.op(np.negative)):
        assert pickle.loads(pickle.dumps(op))(1) == copy.deepcopy(op)(1) == op(1)
    write("ops.py", "import optrace\n@optrace.op\ndef double(x): return 2 * x\n")
    assert (
        python("-c", "import ops, multiprocessing as m; print(m.Pool(2).map(ops.double, [1, 2]))").stdout == "[2, 4]\n"
    )


def test_other_callables_keep_their_attributes():
    add = optrace.op(np.add)
    assert add.reduce([1, 2, 3]) == 6
    assert cached.cache_info().maxsize is None
    assert optrace.check(record(add, np.ones(2), 3), np.add)


def test_methods_replay():
    with optrace.capture(2):
        x = np.arange(3.0)
        assert Scaler(2.0).apply(x).tolist() == [0, 2, 4]
        assert Scaler.named(x)[0] == 6
        assert Scaler(1.0).plain(x)[1] == -1
        Scaler(1.0).locked(x)
    verdicts = {row["op"]: row for row in rows("replay", "--impl", __file__, PYTHONPATH=Path(__file__).parents[1])}
    assert [verdicts[f"Scaler.{name}"]["status"] for name in ("apply", "named", "plain")] == ["pass"] * 3
    assert verdicts["Scaler.locked"]["status"] == "skipped"
    assert "lock was not recorded" in verdicts["Scaler.locked"]["reason"]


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


def test_a_forked_child_has_a_log_of_its_own():
    with optrace.capture(1):
        double(1)
        child = multiprocessing.get_context("fork").Process(target=double, args=[1])
        child.start()
        child.join()
        double(1)
    assert len(list(Path("gen_case").glob("calls-*"))) == 2
    assert len(rows("log")) == 3


def test_signatures_tell_equal_numbers_of_different_types_apart():
    with optrace.capture(1):
        for number in (1, 1.0, True, 0.0, -0.0, 1, 1.0):
            double(number)
    assert sorted(repr(case.arguments()[0][0]) for case in optrace.load()) == ["-0.0", "0.0", "1", "1.0", "True"]


def test_mode_1_keeps_no_returned_numbers():
    case = record(lambda x: (float(x.sum()), x.sum(), str(x)), np.array([1234.5]), mode=1)
    assert "1234" not in case.path.read_text().replace(case.id, "")


def test_hints_may_vary_by_call():
    @optrace.op(args=lambda x, bits: {"x": optrace.Arg(layout="NC", onchip_dtype="int8", position=-bits, scale=1.5)})
    def quantised(x, bits):
        return x

    x = record(quantised, np.ones((2, 5)), 3).record.tensors["x"]
    assert (x.dim("C"), x.onchip_dtype, x.quantisation) == (5, "int8", optrace.Quantisation(-3, 1.5, 0))


def test_a_folder_that_was_deleted_between_blocks_is_written_anew():
    import shutil

    for _ in range(2):
        shutil.rmtree("gen_case", ignore_errors=True)
        with optrace.capture(2):
            double(np.ones(1000))
        assert [row["calls"] for row in rows("ls")] == [1]
