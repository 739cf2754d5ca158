"""What holds under every criterion: shapes, layouts, dtypes, NaN and Inf, weak cases."""

import pickle
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from optrace.metrics.judge import judge
from optrace.model.criteria import METRICS
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.errors import UsageError

pytestmark = pytest.mark.filterwarnings("error")

EVERY_CRITERION = [None, *({name: 1e-3} for name in METRICS)]
under_every_criterion = pytest.mark.parametrize("criteria", EVERY_CRITERION, ids=str)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


@under_every_criterion
def test_shapes_are_never_broadcast(criteria):
    result = judge(np.ones((1, 3)), np.ones((2, 3)), criteria)
    assert not result
    assert result.reason == "shape is [1, 3], expected [2, 3]"


@under_every_criterion
@pytest.mark.parametrize(
    ("got", "wanted"), [(np.nan, 1), (1, np.nan), (np.inf, 1), (np.inf, -np.inf), (np.nan, np.inf)]
)
def test_nan_and_inf_must_match_in_place(criteria, got, wanted):
    result = judge(np.array([2.0, got]), np.array([2.0, wanted]), criteria)
    assert not result
    assert "worst at [1]" in result.reason


@under_every_criterion
def test_a_matching_inf_passes_but_excuses_nothing(criteria):
    expected = normal(2000)
    expected[:3] = np.inf, -np.inf, np.nan
    assert judge(expected.copy(), expected, criteria)
    assert not judge(expected + 1, expected, criteria)


@under_every_criterion
def test_empty_arrays_pass_weakly(criteria):
    result = judge(np.empty((3, 0)), np.empty((3, 0)), criteria)
    assert result.passed
    assert result.weak == "the expected output is empty"


@pytest.mark.parametrize(
    ("values", "weak"),
    [
        ([0.0, -0.0], "the expected values are all zeros"),
        ([np.nan, np.nan], "the expected values are all NaN"),
        ([0.0, np.nan], "the expected values are all zeros or NaN"),
        ([False, False], "the expected values are all zeros"),
        ([0.0, 1.0, 0.0], ""),
        ([np.nan, 1j, np.nan], ""),
    ],
)
def test_weak_cases_are_flagged(values, weak):
    result = judge(np.array(values), np.array(values))
    assert (result.passed, result.weak) == (True, weak)


def test_a_reference_that_underflows_is_weak():
    assert judge(np.zeros(4, np.float16), np.full(4, 1e-12)).weak


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_tells_right_from_wrong(name):
    expected = np.array([1, 1, 0 if name == "bool" else 4]).astype(numpy_dtype(name))
    for criteria in (None, {"exact": 0}, {"ulp": 0}):
        assert judge(expected.copy(), expected, criteria, dtype=name)
        assert not judge(expected[::-1], expected, criteria, dtype=name)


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
    assert judge(np.array(3), np.array(4)).reason == "1 of 1 elements wrong: got 3, expected 4"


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


def test_objects_are_not_values():
    with pytest.raises(UsageError, match="object"):
        judge(np.array(None), np.array(None))


def test_a_comparison_is_plain_data():
    result = judge(normal(5), normal(5) + 1, dict.fromkeys(METRICS, 0.0))
    assert pickle.loads(pickle.dumps(result)) == result
    assert {type(value) for value in (result.metrics | judge(normal(5), normal(5) + 1).metrics).values()} == {float}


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


def test_numpy_is_the_only_library_needed():
    script = """
import sys
import numpy as np
from optrace.metrics.judge import judge
assert judge(np.float32([1, 3]), np.float64([1.001, 3]), {"exact": 0}, dtype="bfloat16")
assert "ml_dtypes" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
