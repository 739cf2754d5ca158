"""Thresholds for imaginary parts, and which elements a named metric's failure points at."""

import numpy as np
import pytest

from optrace.metrics.judge import judge

pytestmark = pytest.mark.filterwarnings("error")


def test_imaginary_parts_have_their_own_thresholds():
    actual, expected = np.complex64([1 + 3j]), np.complex64([1 + 2j])
    assert judge(actual, expected, {"diff1": 0.1}).reason.startswith("diff1_imag 0.5 exceeds 0.1")
    assert judge(actual, expected, {"diff1": 0, "diff1_imag": 0.6})
    assert judge(actual.real, expected.real, {"diff1": 0, "diff1_imag": -1})


def test_an_imaginary_threshold_alone_leaves_nothing_unchecked():
    assert not judge(np.complex64([2 + 1j]), np.complex64([1 + 1j]), {"diff1_imag": 1})
    assert not judge(np.float32([1, -2, 6, 4]), np.float32([1, -4, 2, 4]), {"diff1_imag": 1})


def test_a_named_metric_locates_the_elements_over_its_threshold():
    reason = judge(np.array([1.1, 2.1, 4.0, 6.0]), np.array([1.0, 2, 3, 4]), {"diff3_2": 0.5}).reason
    assert reason.startswith("diff3_2 2 exceeds 0.5; 2 of 4 elements wrong (last 2 elements); worst at [3]")


def test_an_aggregate_metric_looks_past_rounding():
    expected = np.ones((8, 8), np.float32)
    actual = np.nextafter(expected, 2)
    assert "64 of 64 elements unequal" in judge(actual, expected, {"rms": 0}).reason
    actual[2] = 0
    assert "8 of 64 elements beyond rounding (row 2)" in judge(actual, expected, {"rms": 0}).reason
