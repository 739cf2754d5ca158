"""What is true under every criterion: shapes, dtypes, NaN and Inf, weak cases."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from dtype_support import INSTALLED_DTYPES
from optrace.metrics.judge import judge
from optrace.model.criteria import METRICS
from optrace.model.dtypes import numpy_dtype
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
    assert result.why_pass_proves_little == "the expected output is empty"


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
    assert (result.passed, result.why_pass_proves_little) == (True, weak)


def test_a_reference_that_underflows_is_weak():
    assert judge(np.zeros(4, np.float16), np.full(4, 1e-12)).why_pass_proves_little


@pytest.mark.parametrize("name", INSTALLED_DTYPES)
def test_every_dtype_tells_right_from_wrong(name):
    expected = np.array([1, 1, 0 if name == "bool" else 4]).astype(numpy_dtype(name))
    for criteria in (None, {"exact": 0}, {"ulp": 0}):
        assert judge(expected.copy(), expected, criteria, dtype=name)
        assert not judge(expected[::-1], expected, criteria, dtype=name)


def test_objects_are_not_values():
    with pytest.raises(UsageError, match="object"):
        judge(np.array(None), np.array(None))


def test_a_comparison_is_plain_data():
    result = judge(normal(5), normal(5) + 1, dict.fromkeys(METRICS, 0.0))
    assert pickle.loads(pickle.dumps(result)) == result
    assert {type(value) for value in (result.metrics | judge(normal(5), normal(5) + 1).metrics).values()} == {float}


def test_numpy_is_the_only_library_needed():
    script = """
import sys
import numpy as np
from optrace.metrics.judge import judge
assert judge(np.float32([1, 3]), np.float64([1.001, 3]), {"exact": 0}, dtype="bfloat16")
assert "ml_dtypes" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
