"""Reading arrays of any layout and dtype, in constant memory."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from optrace.metrics.judge import judge

pytestmark = pytest.mark.filterwarnings("error")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        lambda x: x.astype(">f4"),
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, 1)[:, ::2],
    ],
)
@pytest.mark.parametrize("criteria", [None, {"diff1": 0, "ulp": 0}], ids=str)
def test_layout_does_not_change_the_result(arrange, criteria):
    expected = normal(300, 500)
    actual = expected.copy()
    actual[280, 7] += 1
    result = judge(arrange(actual), expected, criteria)
    assert result == judge(actual, expected, criteria)
    assert "worst at [280, 7]" in result.reason


def test_scalars():
    assert judge(np.array(1.0000001, np.float32), np.array(1.0, np.float32))
    assert judge(np.array(3), np.array(4)).reason == "the value is wrong: got 3, expected 4"


@pytest.mark.parametrize("criteria", [None, {"exact": 0}, {"diff1": 0}, {"atol": 0.5}, {"ulp": 0}], ids=str)
@pytest.mark.parametrize(("dtype", "large"), [(np.int64, 2**62), (np.int64, -(2**63)), (np.uint64, 2**64 - 2)])
def test_large_integers_keep_their_last_bit(criteria, dtype, large):
    assert not judge(np.array([large + 1], dtype), np.array([large], dtype), criteria)


def test_integers_of_different_types_compare_by_value():
    assert judge(np.array([-1, 5], np.int8), np.array([-1.0, 5.0]))
    assert not judge(np.array([5], np.int8), np.array([5.25]))
    assert not judge(np.array([-1], np.int64), np.array([2**64 - 1], np.uint64))


def test_a_wider_reference_is_rounded_first():
    expected = np.array([1e5, -1e5, 1e-9, 1 / 3])
    assert judge(np.array([np.inf, -np.inf, 0, 1 / 3], np.float16), expected, {"exact": 0})


def test_the_coarser_dtype_sets_the_precision():
    fine = normal(100)
    coarse = fine.astype(ml_dtypes.bfloat16)
    assert judge(fine, coarse)
    assert judge(coarse.astype(np.float32), fine, dtype="bfloat16")
    assert not judge(coarse.astype(np.float32), fine)


@pytest.mark.parametrize("criteria", [None, {"diff2": 0}], ids=str)
def test_memory_does_not_grow_with_the_arrays(criteria):
    def peak(rows):
        expected = np.broadcast_to(normal(1024), (rows, 1024))
        tracemalloc.start()
        assert not judge(expected[:, ::-1], expected, criteria)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(2048) < 1.1 * peak(512)
