"""Each named metric, against values worked out on paper or with the standard library."""

import math

import numpy as np
import pytest

from optrace.metrics.judge import judge

pytestmark = pytest.mark.filterwarnings("error")


ACTUAL, EXPECTED = np.float32([1, -2, 6, 4]), np.float32([1, -4, 2, 4])  # they differ by 0, 2, 4 and 0


def measure(name, actual, expected):
    return judge(np.asarray(actual), np.asarray(expected), {name: 0}).metrics[name]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("diff1", 6 / 11),
        ("diff2", math.sqrt(20 / 37)),
        ("diff3", 4 / 2),
        ("diff3_2", 4),
        ("rms", math.sqrt(20) / (2 * 6)),
        ("scaled_max", 4 / 6),
        ("ulp", 1.5 * 2**23),
        ("atol", 4),
        ("rtol", 2),
    ],
)
def test_a_metric_passes_up_to_its_threshold(name, value):
    assert measure(name, ACTUAL, EXPECTED) == pytest.approx(value, rel=1e-8)
    assert judge(ACTUAL, EXPECTED, {name: value * 1.001})
    assert judge(ACTUAL, EXPECTED, {name: value * 0.999}).reason.startswith(f"{name} {value:.4g} exceeds")


def test_sums_carry_across_tiles():
    expected = np.arange(1.0, 300_001)
    total, squares = 300_000 * 300_001 / 2, 300_000 * 300_001 * 600_001 / 6
    metrics = judge(expected + 2, expected, {"diff1": 1, "diff2": 1, "rms": 1}).metrics
    assert metrics == pytest.approx(
        {"diff1": 600_000 / total, "diff2": math.sqrt(1_200_000 / squares), "rms": 2 / 300_002}
    )


def test_the_denominators_of_mlu_ops_have_an_epsilon():
    assert measure("diff1", [1e-9], [0.0]) == pytest.approx(1)
    assert measure("diff2", [1e-4], [0.0]) == pytest.approx(math.sqrt(10))


@pytest.mark.parametrize(("dtype", "value"), [(np.float16, 2.0**-15), (np.float32, 1), (np.float64, 1)])
def test_diff3_is_absolute_for_small_values(dtype, value):
    assert measure("diff3", dtype([2.0**-14]), dtype([2.0**-15])) == pytest.approx(value, rel=1e-4)


def test_diff4_counts_distinct_unequal_pairs():
    expected = np.r_[np.arange(200.0), np.zeros(500)]
    actual = expected + np.r_[np.full(50, -1), np.ones(150), np.full(500, -1)]
    assert measure("diff4", actual, expected) == 0.25
    assert judge(actual, expected, {"diff4": 0})


def test_diff4_fails_only_when_enough_errors_all_have_one_sign():
    expected = np.arange(100.0)
    assert "same sign" in judge(expected + 1, expected, {"diff4": 1}).reason
    assert not judge(expected - 1, expected, {"diff4": 1})
    assert judge(expected + 1, expected, {"diff4": -1})
    few = judge(expected[1:] + 1, expected[1:], {"diff4": 1})
    assert (few.passed, few.metrics) == (True, {"diff4": -1})


def test_kl_divergence():
    actual, expected = np.repeat([1.0, -3.0], 500), np.ones(1000)
    value = (-0.25 * math.log(0.5) + 0.25 * math.log(1.5)) / 2
    assert measure("diff_kl", actual, expected) == pytest.approx(value)
    assert measure("diff_kl", actual[1:], expected[1:]) == -1
    assert measure("diff_kl", np.full(500, 1 - 3j), np.full(500, 1 + 1j)) == pytest.approx(value)


@pytest.mark.parametrize(
    ("threshold", "passed"), [(0.95, True), (0.05, True), (0.97, False), (0.03, False), (2, False)]
)
def test_cosine_takes_a_similarity_or_a_distance(threshold, passed):
    result = judge(np.array([3.0, 4.0]), np.array([4.0, 3.0]), {"cosine": threshold})
    assert result.metrics == pytest.approx({"cosine": 24 / 25})
    assert result.passed == passed


def test_cosine_of_zeros_and_of_equal_arrays():
    assert judge(np.zeros(3), np.zeros(3), {"cosine": 1})
    assert judge(ACTUAL, ACTUAL, {"cosine": 1})
    assert not judge(np.zeros(3), np.ones(3), {"cosine": 0.5})


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("start", [1.0, -2.0, 0.0, 1000.0])
def test_ulp_counts_steps_across_binades_and_zero(dtype, start):
    below = above = dtype([start])
    for _ in range(3):
        below, above = np.nextafter(below, dtype(-np.inf)), np.nextafter(above, dtype(np.inf))
    assert measure("ulp", below, above) == 6


def test_atol_and_rtol_add_up():
    actual, expected = np.array([0.5, 11.5]), np.array([0.0, 10.0])
    assert judge(actual, expected, {"atol": 0.5, "rtol": 0.1})
    assert not judge(actual, expected, {"atol": 0.5, "rtol": 0.09})
    assert not judge(actual, expected, {"atol": 0.4, "rtol": 1})
    assert not judge(actual, expected, {"rtol": 1e9})


def test_exact_compares_values():
    assert judge(np.array([-0.0, -np.nan]), np.array([0.0, np.nan]), {"exact": 0})
    assert not judge(np.array([5e-324]), np.array([0.0]), {"exact": 0})


@pytest.mark.parametrize("name", ["diff1", "diff2", "rms", "scaled_max", "cosine"])
def test_huge_values_do_not_overflow_the_sums(name):
    actual, expected = np.float64(ACTUAL), np.float64(EXPECTED)
    assert measure(name, actual * 2e307, expected * 2e307) == pytest.approx(measure(name, actual, expected))


@pytest.mark.parametrize("name", ["rms", "scaled_max", "cosine"])
def test_tiny_values_do_not_vanish_from_the_sums(name):
    actual, expected = np.float64(ACTUAL), np.float64(EXPECTED)
    assert measure(name, actual * 1e-308, expected * 1e-308) == pytest.approx(measure(name, actual, expected))


@pytest.mark.parametrize("name", ["diff1", "diff2", "rms", "scaled_max"])
def test_extreme_differences_never_pass(name):
    assert not judge(np.array([1e308, 1e-308]), np.array([1e308, 0.0]), {name: 0})
    assert not judge(np.array([1.7e308]), np.array([-1.7e308]), {name: 1})
