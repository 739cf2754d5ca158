"""`optrace log --nan` counts the values that are not finite."""

import ml_dtypes
import numpy as np
import pytest

from nan_support import spoiled
from optrace.metrics.nonfinite.counts import count_non_finite
from support import cli

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.complex64])
def test_each_dtype(dtype):
    spoiled(np.nan, dtype)
    assert "result has 1 NaN among 16 values" in cli("log", "--nan").stdout


@pytest.mark.parametrize("size", [10, 1 << 23])
def test_only_a_repeated_huge_value_is_taken_for_a_mask(size):
    array = np.ones(size, np.float32)
    array[0], array[-1] = -1e30, -2e30
    assert count_non_finite(array).mask_value == 0
    array[0] = array[-1]
    assert count_non_finite(array).mask_value == array[-1]
