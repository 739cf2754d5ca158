"""A decorated function can be used in every way that the plain one can."""

import copy
import functools
import pickle
import threading
from pathlib import Path

import numpy as np

import optrace
from recording_support import double
from support import python, record, rows, write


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


def test_a_method_may_name_its_instance_anything():
    program = """
        import numpy as np, optrace

        class Scale:
            def __init__(self): self.by = np.full(2, 3.0)

            @optrace.op
            def named(this, x): return x * this.by

            @optrace.op
            def starred(*args): return args[1] * args[0].by

            @staticmethod
            @optrace.op
            def static(generator): return generator.random()

        if __name__ == "__main__":
            Scale().named(np.ones(2)), Scale().starred(np.ones(2)), Scale.static(np.random.default_rng(0))
    """
    python(write("program.py", program), GEN_CASE=2)
    verdicts = {row["op"]: row["status"] for row in rows("replay", "--impl", "program.py")}
    assert verdicts == {"Scale.named": "pass", "Scale.starred": "pass", "Scale.static": "skipped"}
