"""`optrace.watch` on decorated NumPy ops."""

import asyncio
import ctypes
import os
import random
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import optrace
from support import write
from watch_support import kernels, only_failure


@optrace.op("scale")
def scale(x, factor=2.0):
    return x * factor


@optrace.op("accumulate")
def accumulate(total, x):
    total += x


def values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def test_a_right_kernel_passes_and_leaves_nothing_on_disk():
    with optrace.watch(kernels("scale", lambda x, factor: x + x)) as results:
        for size in (3, 3, 5):
            scale(values(size))
    assert results and results.counts == {"pass": 3}
    assert os.listdir() == []


def test_a_kernel_that_is_wrong_for_one_shape_leaves_one_case_that_fails_again(capsys):
    def wrong_for_seven(x, factor):
        return x * factor + (len(x) == 7)

    with optrace.watch(kernels("scale", wrong_for_seven)) as results:
        outputs = [scale(values(size, seed=seed)) for seed in range(4) for size in (4, 7)]
    assert not results and results.counts == {"pass": 4, "fail": 4}
    assert np.array_equal(outputs[1], values(7) * 2)
    assert "test_api.py" in only_failure(results).reason and "FAIL scale" in capsys.readouterr().err
    (case,) = optrace.load("gen_case")
    assert np.array_equal(case.arguments()[0][0], values(7))
    assert optrace.check(case, wrong_for_seven).status == "fail" and optrace.check(case, scale)


def test_other_rounding_passes():
    @optrace.op("total")
    def total(x):
        return x.sum(1)

    with optrace.watch(kernels("total", lambda x: np.cumsum(x, 1)[:, -1].copy())) as results:
        total(values(16, 3000))
    assert results


def test_a_kernel_that_is_wrong_only_once_fails():
    errors = iter([0, 1] + [0] * 100)
    with optrace.watch(kernels("scale", lambda x: x * 2 + next(errors))) as results:
        for _ in range(3):
            scale(values(4))
    assert results.counts == {"pass": 2, "fail": 1}


def test_a_write_through_a_raw_pointer_into_a_large_weight_fails_and_never_reaches_the_program():
    def overwrites(x):
        result = x * 2
        ctypes.memset(x.ctypes.data + 3_000_001, 0x55, 1)
        return result

    weight = values(1 << 20)
    with optrace.watch(kernels("scale", overwrites)) as results:
        scale(weight)
    assert np.array_equal(weight, values(1 << 20))
    assert only_failure(results).cause == "input changed"


def test_a_write_past_the_end_of_an_input_fails():
    def overruns(x):
        ctypes.memset(x.ctypes.data + x.nbytes, 0, 4)
        return x * 2

    with optrace.watch(kernels("scale", overruns)) as results:
        scale(values(5))
    assert only_failure(results).cause == "overrun"


def test_a_kernel_may_overwrite_what_it_clobbers():
    x = values(8)
    with optrace.watch(kernels("scale", lambda x: np.multiply(x, 2, out=x), clobbers=["x"])) as results:
        scale(x)
    assert results and np.array_equal(x, values(8))


@pytest.mark.parametrize(("sign", "status"), [(1, "pass"), (-1, "fail")])
def test_an_update_in_place_is_made_once_and_is_judged(sign, status):
    def kernel(total, x):
        total += sign * x

    total = values(6)
    with optrace.watch(kernels("accumulate", kernel)) as results:
        accumulate(total, values(6, seed=1))
    assert results.counts == {status: 1}
    assert np.array_equal(total, values(6) + values(6, seed=1))
    if status == "fail":
        (case,) = optrace.load("gen_case")
        assert np.array_equal(case.arguments()[0][0], values(6))


def test_copies_keep_strides_alignment_and_aliasing():
    @optrace.op("pair")
    def pair(a, b, far):
        return a + b + far

    seen = []

    def kernel(a, b, far):
        seen.append((a.strides, far.strides, b.ctypes.data - a.ctypes.data, a.ctypes.data % 16))
        return a + b + far

    base, wide = values(20), values(4, 1 << 18)
    arguments = base[9:1:-2], base[2:6], wide[:, 0]
    with optrace.watch(kernels("pair", kernel)) as results:
        pair(*arguments)
    kernel(*arguments)
    assert results and seen[0] == seen[-1]


def test_exceptions_of_the_program_reach_it_and_those_of_the_kernel_do_not():
    def broken(x, factor):
        sys.exit("no such kernel")

    with optrace.watch(kernels("scale", broken)) as results:
        assert scale(np.ones(2))[0] == 2
        with pytest.raises(TypeError):
            scale(np.ones(2), None)
    assert results.counts == {"error": 1, "skipped": 1}
    assert "no such kernel" in only_failure(results).reason


def test_results_are_false_if_nothing_was_judged():
    def declines(x):
        raise optrace.Unsupported("only even sizes")

    with optrace.watch(kernels("scale", declines)) as results:
        scale(values(3))
        accumulate(values(3), 1)
    assert not results and results.counts == {"skipped": 2}
    assert "only even sizes" in str(results) and "accumulate is not implemented" in str(results)


@pytest.mark.parametrize(("error", "status"), [(0, "pass"), (1e-2, "fail")])
def test_a_reference_alone_judges_the_programs_op(error, status):
    with optrace.watch(ref=kernels("scale", lambda x, factor: x.astype(np.float64) * (factor + error))) as results:
        scale(values(50))
    assert results.counts == {status: 1}


def test_a_kernel_is_judged_by_the_reference_and_not_by_the_programs_op():
    tripling = kernels("scale", lambda x: x * 3)
    with optrace.watch(kernels("scale", lambda x: x + x + x), tripling) as agreeing:
        scale(values(9))
    with optrace.watch(kernels("scale", lambda x: x + x), tripling) as disagreeing:
        scale(values(9))
    assert agreeing and disagreeing.counts == {"fail": 1}


def test_sample_judges_the_first_calls_of_each_signature_and_then_ever_fewer():
    judged = []

    def kernel(x):
        judged.append(int(x[0]))
        return x * 2

    with optrace.watch(kernels("scale", kernel), sample=3) as results:
        for number in range(1, 101):
            scale(np.full(2, number, np.float32))
        scale(np.full(3, 101, np.float32))
    assert judged == [1, 2, 3, 7, 15, 31, 63, 101]
    assert results.counts == {"pass": 8, "skipped": 93}


def test_a_kernel_that_draws_or_seeds_leaves_the_random_streams_alone():
    def draws(x):
        random.gauss(0, 1), np.random.randn(1)
        if len(x) == 2:
            random.seed(5), np.random.seed(5)
        return x * 2

    def run():
        random.seed(1), np.random.seed(1)
        return [(random.gauss(0, 1), np.random.randn(), scale(np.ones(size)).size) for size in (1, 1, 2, 1, 1)]

    with optrace.watch(kernels("scale", draws)):
        watched = run()
    assert watched == run()


def test_the_draws_of_another_thread_are_not_rewound():
    @optrace.op("waits")
    def waits(x):
        return x + 1

    drawn = []

    def lets_a_thread_draw(x):
        may_draw.set()
        has_drawn.wait()
        return x + 1

    def draw():
        may_draw.wait()
        drawn.append(random.random())
        has_drawn.set()

    may_draw, has_drawn = threading.Event(), threading.Event()
    thread = threading.Thread(target=draw)
    thread.start()
    with optrace.watch(kernels("waits", lets_a_thread_draw)):
        waits(np.ones(1))
    thread.join()
    assert random.random() != drawn[0]


def test_a_kernels_imports_and_the_programs_are_kept_apart():
    write("program/twin_helpers.py", "FACTOR = 2")
    write("other/twin_helpers.py", "FACTOR = 3")
    write("other/twin_kernels.py", "def scale(x):\n    import twin_helpers\n    return x * twin_helpers.FACTOR")
    sys.path.insert(0, os.path.abspath("program"))
    path = list(sys.path)
    try:
        with optrace.watch(Path("other/twin_kernels.py")) as results:
            scale(values(3))
            import twin_helpers

            assert (twin_helpers.FACTOR, sys.path) == (2, path)
    finally:
        del sys.path[0]
    assert results.counts == {"fail": 1}


def test_an_op_inside_another_is_judged_and_so_are_tensors_stored_in_an_object():
    class Cache:
        @optrace.op("append")
        def append(self, x):
            self.keys = np.concatenate([self.keys, scale(x)])

    def drops_the_old_keys(self, x):
        self.keys = np.concatenate([self.keys * 0, x * 2])

    cache = Cache()
    cache.keys = values(2)
    with optrace.watch([kernels("append", drops_the_old_keys), kernels("scale", lambda x: x * 2)]) as results:
        cache.append(values(1))
    assert results.counts == {"pass": 1, "fail": 1} and "self.keys" in only_failure(results).reason
    assert np.array_equal(cache.keys[:2], values(2))


def test_async_ops_and_generators_run_as_they_are():
    @optrace.op("later")
    async def later(x):
        return x

    @optrace.op("rows")
    def rows(x):
        yield from x

    with optrace.watch(nan=True, impl=kernels("later;rows", lambda x: 0), swap=True) as results:
        assert (asyncio.run(later(1)), list(rows([1, 2]))) == (1, [1, 2])
    assert results.counts == {"skipped": 2}


def test_failures_stay_within_the_disk_limit(monkeypatch):
    monkeypatch.setenv("GEN_CASE_MAX_BYTES", "300K")
    with optrace.watch(kernels("scale", lambda x: x * 3)) as results:
        scale(values(1 << 18))
        scale(values(4))
    assert ["disk limit" in failure.reason for failure in results.failures] == [True, False]
    assert len(optrace.load("gen_case")) == 1


def test_capture_goes_on_beside_a_watch():
    with optrace.capture(2), optrace.watch(kernels("scale", lambda x: x + x)) as results:
        scale(values(3))
    assert results and len(optrace.load("gen_case")) == 1


def test_a_forked_child_leaves_the_parents_files_and_counts_alone():
    with optrace.watch(kernels("scale", lambda x: x + x)) as results:
        scale(values(3))
        if os.fork() == 0:
            os._exit(int(scale(np.ones(1))[0]))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 2
        scale(values(3))
    assert results.counts == {"pass": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"swap": True}, "needs an impl"), ({"impl": len}, "takes a module"), ({"impl": "missing.py"}, "no such file")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(optrace.UsageError, match=message), optrace.watch(**options):
        pass
