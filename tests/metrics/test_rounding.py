"""Rounding by arithmetic, against real casts."""

import numpy as np
import pytest

from dtype_support import INSTALLED_DTYPES
from optrace.metrics.rounding import dtype_of, round_to
from optrace.model.dtypes import DTYPES, numpy_dtype

NARROW = [name for name, dtype in DTYPES.items() if dtype.kind == "float" and dtype.size < 4 and name[-3:] != "fnu"]


@pytest.mark.parametrize("name", NARROW)
def test_rounding_agrees_with_a_real_cast(name):
    # Every 4,096th float32, which takes in each format's ties, subnormals and overflow.
    values = np.arange(0, 0x7F800000, 4096, dtype=np.uint32).view(np.float32)
    values = np.r_[values, -values]
    with np.errstate(all="ignore"):
        cast = values.astype(numpy_dtype(name)).astype(np.float64)
        np.testing.assert_array_equal(round_to(values.astype(np.float64), DTYPES[name]), cast)


@pytest.mark.parametrize("name", [name for name in INSTALLED_DTYPES if name not in ("int31", "float4_e2m1fn_x2")])
def test_host_dtypes_are_recognised(name):
    assert dtype_of(numpy_dtype(name)) == DTYPES[name]
