"""The numbers that summarise an array."""

import numpy as np

from dtype_support import needs_dtype
from optrace.metrics.statistics import summarise_array
from optrace.model.dtypes import numpy_dtype


@needs_dtype("bcomplex32")
def test_bcomplex32_counts_as_its_magnitude():
    assert summarise_array(np.array([3 + 4j]).astype(numpy_dtype("bcomplex32")))["max"] == 5
