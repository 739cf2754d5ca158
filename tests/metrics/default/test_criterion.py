"""The default criterion, on two arrays alone."""

import numpy as np
import pytest

from metrics_support import changed, in_each_float, seeded_normal
from optrace.metrics.judge import judge

pytestmark = pytest.mark.filterwarnings("error")


@in_each_float
def test_one_stale_element_in_a_million(dtype):
    normal = seeded_normal()
    expected = changed(normal(1000, 1000), (777, 5), 0.5).astype(dtype)
    result = judge(changed(expected, (777, 5), 0.625), expected)
    assert result.reason == "1 of 1,000,000 elements wrong; worst at [777, 5]: got 0.625, expected 0.5"
    assert (result.metrics["bad_elements"], result.metrics["max_abs_error"]) == (1, 0.125)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
def test_the_largest_values_do_not_overflow_into_a_pass(dtype):
    expected = np.full((4, 4), np.finfo(dtype).max, dtype) * dtype(0.9 + 0.9j if np.iscomplexobj(dtype(0)) else 1)
    assert judge(expected * dtype(1 - np.finfo(dtype).eps), expected)
    assert not judge(changed(expected, (1, 1), 0), expected)
    assert not judge(-expected, expected)


def test_complex_values_are_judged_by_their_modulus():
    normal = seeded_normal()
    signal = normal(8, 256)
    expected = np.fft.fft(signal.astype(np.float64))
    assert judge(np.fft.fft(signal).astype(np.complex64), expected)
    assert not judge(expected.conj().astype(np.complex64), expected)
    assert not judge(np.complex64([complex(np.inf, 1)]), np.complex64([complex(np.inf, 2)]))
