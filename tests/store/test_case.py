"""What a `Case` says of its call."""

import numpy as np

from support import record


def test_a_call_is_formatted_as_python_would_write_it():
    def scale(x, factor, how="near"):
        return x * factor

    assert record(scale, np.ones(2), 2, how="far").format_call() == "scale(x, 2, how='far')"
