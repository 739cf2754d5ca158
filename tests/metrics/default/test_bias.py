"""Errors that are each small, but all have one direction."""

import ml_dtypes
import numpy as np
import pytest

from metrics_support import in_each_float, seeded_normal
from optrace.metrics.judge import judge

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(("factor", "words"), [(1.01, "1% too large"), (0.98, "2% too small")])
def test_a_bias_shows_though_each_element_is_close(factor, words):
    normal = seeded_normal()
    values = normal(256, 256)
    result = judge((values * factor).astype(ml_dtypes.bfloat16), values.astype(ml_dtypes.bfloat16))
    assert result.reason.startswith(f"values are {words} on average")


@in_each_float
def test_every_element_may_be_one_step_off(dtype):
    normal = seeded_normal()
    for expected in (np.ones((32, 32), dtype), normal(32, 32).astype(dtype)):
        assert judge((expected.view(f"u{expected.itemsize}") + 1).view(dtype), expected)


def test_a_wrong_eps_shows_over_many_rows():
    normal = seeded_normal()
    x = normal(32, 1024)
    right, wrong = (x / np.sqrt((x * x).mean(1, keepdims=True) + np.float32(eps)) for eps in (1e-6, 1e-5))
    assert not judge(wrong, right)
