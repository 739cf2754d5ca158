"""Checking a result that has passed for faults that are smaller than the allowed error of each element.

Each check runs the op again, so it is made only if the errors show a sign of its fault:

| Fault                                          | Sign                                                          |
|------------------------------------------------|---------------------------------------------------------------|
| A 16-bit result is rounded towards zero        | Many more values are below the expected ones than above them  |
| A 16-bit norm divides its variance by n - 1    | The same                                                      |
| A 16-bit scalar, such as a loss, is scaled     | Its relative error is larger than rounded constants make it   |
| A mask or a ReLU leaks                         | Many values are not zero, and the expected ones are           |
| A float32 result has a wrong `eps` or the like | It has several times the error of the expected result         |

An *ulp* is the gap between neighbouring values of a dtype. A `pair` has the actual and the expected array, and
`pair.compute_precision` is the result's dtype, or a less precise dtype in which the op may be computed.
"""

import math

import numpy as np

from optrace.metrics.comparison import Comparison
from optrace.metrics.default.extra_results import ExtraResults
from optrace.metrics.default.last_rounding import FEWEST_ROUNDED_DOWN, is_exactly_truncated
from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.default.scale import MIN_ELEMENTS_FOR_STATISTICS, spread_sample
from optrace.metrics.default.shared_faults import TRUNCATED, describe_bias
from optrace.metrics.default.simulation.float32 import FLOAT32_NUDGES, excessive_error_ratio
from optrace.metrics.default.simulation.variances import has_variance_over_one_fewer, variance_nudge
from optrace.metrics.reruns.leaks import MUCH_SMALLER_INPUTS, has_leak
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.reruns.probing import can_be_probed
from optrace.metrics.reruns.repeated_bias import find_repeated_bias, repeat_nudges
from optrace.metrics.tiles import ArrayPair
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

_CHANCE_DEVIATIONS = 4  # Independent rounding errors lean to one side by fewer standard deviations than this.


def sampled_ulps(actual: Array, expected: Array) -> Array | None:
    """Return, for a sample of the elements, how many ulps each is further from zero than its expected value.

    Returns None if the two dtypes differ, or have over 32 bits.
    """
    if actual.dtype != expected.dtype or actual.itemsize > 4:
        return None
    bits = f"i{actual.itemsize}"
    ulps: Array = np.subtract(spread_sample(actual).view(bits), spread_sample(expected).view(bits), dtype=np.int64)
    return ulps


def leans_towards_zero(actual: Array, expected: Array, ulps: Array | None) -> bool:
    """Return whether clearly more values are smaller than expected than are larger. `ulps` has `sampled_ulps`."""
    if ulps is None:
        with np.errstate(all="ignore"):
            ulps = np.nan_to_num(np.abs(spread_sample(actual)).astype(float) - np.abs(spread_sample(expected)))
    unequal_count = np.count_nonzero(ulps)
    surplus = 2 * np.count_nonzero(ulps < 0) - unequal_count
    is_beyond_chance = surplus == unequal_count or surplus > _CHANCE_DEVIATIONS * math.sqrt(unequal_count)
    return bool(surplus >= FEWEST_ROUNDED_DOWN and is_beyond_chance)


def check_for_shrunk_values(pair: ArrayPair, passed: Comparison, context: OutputContext) -> Comparison:
    """Return a failure if a 16-bit result was truncated, or has a variance over n - 1. Otherwise return `passed`."""
    if not _is_plain_16_bit_float(pair):
        return passed
    truth = context.run_in_float64(None)
    if not pair.has_same_shape_and_kind(truth):
        return passed
    if is_exactly_truncated(spread_sample(pair.actual).astype(np.float64), spread_sample(truth), pair.dtype):
        return _as_failure(pair, passed, TRUNCATED)
    if can_be_probed(pair.dtype, pair.actual.size) and has_variance_over_one_fewer(pair, truth, context.run_in_float64):
        return _as_failure(pair, passed, "the errors are those of a variance that is divided by n - 1, and not by n")
    return passed


def check_for_leak(pair: ArrayPair, passed: Comparison, context: OutputContext) -> Comparison:
    """Return a failure if the result has computed values where the op gives zeros. Otherwise return `passed`."""
    if pair.is_complex or not can_be_probed(pair.dtype, pair.actual.size):
        return passed
    with np.errstate(all="ignore"):
        if not has_leak(pair, context):
            return passed
    leak_count = np.count_nonzero((pair.expected == 0) & (pair.actual != 0))
    reason = f"{leak_count:,} elements should be exactly zero, and have small values that rounding cannot explain"
    return Comparison(False, passed.metrics | {"bad_elements": float(leak_count)}, reason)


def check_against_float64_result(
    pair: ArrayPair, passed: Comparison, extra_results: ExtraResults, context: OutputContext
) -> Comparison:
    """Return a failure if a float32 result or a tiny 16-bit result has a small fault. Otherwise return `passed`.

    `extra_results` has the reference's result in float64, and the other results that the judge has asked for.
    """
    with np.errstate(all="ignore"):
        reason = _describe_float32_fault(pair, extra_results, context)
        reason = reason or _describe_fault_of_few_values(pair, extra_results, context)
    return _as_failure(pair, passed, reason) if reason else passed


def _describe_float32_fault(pair: ArrayPair, extra_results: ExtraResults, context: OutputContext) -> str:
    """Say how much more error a float32 result has than simulated correct kernels, or return an empty string."""
    is_all_float32 = pair.compute_precision == pair.widest_input_dtype == DTYPES["float32"]
    if not (is_all_float32 and can_be_probed(pair.dtype, pair.actual.size)):
        return ""
    trusted = [pair.expected] if extra_results.recorded is None else [pair.expected, extra_results.recorded]
    times = excessive_error_ratio(pair.actual, trusted, extra_results.float64_result, context.run_in_float64)
    if times is None:
        return ""
    return f"the error is {times:.2g} times that of plain loops in float32, which rounding cannot explain"


def _describe_fault_of_few_values(pair: ArrayPair, extra_results: ExtraResults, context: OutputContext) -> str:
    """Say how far off a 16-bit result of very few values is on nearby inputs too, or return an empty string."""
    if not _is_plain_16_bit_float(pair) or pair.actual.size >= MIN_ELEMENTS_FOR_STATISTICS:
        return ""
    bias = find_repeated_bias(pair, extra_results, context.kernel_result, context.run_in_float64)
    return f"on this input and on others near it, {describe_bias(bias)}" if bias else ""


def nudges_for_small_faults(dtype: DType, element_count: int) -> tuple[InputNudge, ...]:
    """Return the changes with which these checks may run a reference, for an output of this dtype and size."""
    if not can_be_probed(dtype, element_count):
        return ()
    nudges = [MUCH_SMALLER_INPUTS]
    if dtype == DTYPES["float32"]:
        nudges += FLOAT32_NUDGES
    if dtype.size == 2:
        nudges.append(variance_nudge(dtype))
        if element_count < MIN_ELEMENTS_FOR_STATISTICS:
            nudges += repeat_nudges(dtype)
    return tuple(nudges)


def _is_plain_16_bit_float(pair: ArrayPair) -> bool:
    """Return whether the result is a 16-bit float, and the op may compute or sum in no lower precision than usual."""
    is_plain_precision = pair.compute_precision == pair.dtype and not pair.may_sum_in_16_bits
    return pair.dtype.kind == "float" and pair.dtype.size == 2 and is_plain_precision


def _as_failure(pair: ArrayPair, passed: Comparison, reason: str) -> Comparison:
    """Turn a pass into a failure whose cause is no single element. Every unequal element counts as bad."""
    unequal_count = np.count_nonzero(pair.actual != pair.expected)
    return Comparison(False, passed.metrics | {"bad_elements": float(unequal_count)}, reason)
