"""`optrace log --nan` counts the values that are not finite."""

import ml_dtypes
import numpy as np
import pytest

from nan_support import spoiled
from support import cli

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.complex64])
def test_each_dtype(dtype):
    spoiled(np.nan, dtype)
    assert "result has 1 NaN among 16 values" in cli("log", "--nan").stdout
