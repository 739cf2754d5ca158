"""The steps by which the default criterion gathers evidence. Each is taken only if it could change the verdict.

The *default criterion* applies if the user gives no thresholds. It allows the error that rounding can explain.
The *expected* result is a reference's or, without one, the recorded result. It is also called the *trusted* result.

1. The result is compared with the expected one.
2. The reference runs in double precision. This *precise* result shows how much error each of the two has.
3. It runs on *nudged* (slightly changed) inputs, which shows how large the terms are that add up to each element.
4. For a result of 16 bits it is *simulated*: it runs with a random rounding error in every intermediate value.
5. It is *probed*: it runs on inputs that were changed further, which shows the values that cancel inside the op.

Without a reference, the kernel is probed in place of the last four steps.

A `Comparison` is true on a pass. An `InputNudge` is one change of the inputs. `ExtraResults` holds the results of steps
2 to 4, and the recorded one.

An `ArrayPair` has the whole actual and expected arrays. Its `dtype` is that of the result, and its `precision` is that
dtype or a coarser one that the case allows.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from optrace.metrics.arithmetic import PLAIN_ARITHMETIC, Arithmetic
from optrace.metrics.comparison import Comparison
from optrace.metrics.default.evidence import ExtraResults
from optrace.metrics.default.nudges import LARGE_NUDGES, SMALL_NUDGES, InputNudge, NudgedResults, is_sum_of_products
from optrace.metrics.default.probes import UNCHANGED, probe_nudges
from optrace.metrics.default.scale import spread_sample
from optrace.metrics.default.simulation.float32 import FLOAT32_NUDGES, times_simulated_error
from optrace.metrics.default.simulation.runs import is_far_off, simulate, simulation_nudges
from optrace.metrics.default.tolerance import accumulates_in
from optrace.metrics.explicit import limits_the_error
from optrace.metrics.judge import judge, judge_pair
from optrace.metrics.second_look import ChangedResult, judge_by_probing_kernel, judge_by_probing_reference
from optrace.metrics.tiles import ArrayPair
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

_NOISIER = "it has clearly more rounding error than the trusted result"
_NOISE_UNCHECKED = (
    "it differs by more than one rounding, and only a result in float64 could show which is nearer the truth"
)

_NOISIER_FROM = 2  # times the trusted result's error
_SUSPECT_FROM = 1.3  # times the trusted result's error
_USUAL_DISTANCE = 0.2  # in eps: the mean distance between two results of 16 bits that were each rounded once or twice
_USUAL_FLOAT32_DISTANCE = 3  # in eps: the same for two good orders of a sum in float32
_MOST_NUDGED_ELEMENTS = 2**24  # Six results of this size in float64 take 800 MB.
_MOST_PROBED_ELEMENTS = 2**23  # Eight more take 500 MB.

# A failure may be mere rounding if no error is above this many eps of the call's largest value.
_EPS_OF_ROUNDING_IN_16_BITS = 8
_EPS_OF_ROUNDING_IN_WIDER_FLOATS = 2048

# Returns the reference's result in double precision, from inputs with this nudge or none. None if it cannot be had.
PreciseResult: TypeAlias = Callable[[InputNudge | None], Array | None]


class OutputContext(NamedTuple):
    """What can be learnt about one output, besides its expected values. The functions are called only if needed."""

    precise_result: PreciseResult = lambda nudge: None
    recorded_result: Callable[[], Array | None] = lambda: None  # the recorded values, if a reference's are expected
    arithmetic: Arithmetic = PLAIN_ARITHMETIC  # any lower precision in which the op may be computed
    kernel_result: ChangedResult = lambda nudge: None  # the kernel's own result, from changed inputs
    largest_output: Callable[[], float] = lambda: 0.0  # the largest expected value among all outputs of the call


def judge_with_escalation(
    actual: Array, expected: Array, criteria: Criteria | None, context: OutputContext, dtype: str | None = None
) -> Comparison:
    """Compare two arrays by `criteria`, or else by the default criterion, with evidence wherever that is in doubt.

    `dtype` names the dtype to judge them as. By default it is the coarser of the two arrays'.
    """
    comparison = judge(actual, expected, criteria, dtype=dtype, arithmetic=context.arithmetic)
    # If the user's criteria would pass even values that are far off, the default criterion must pass too.
    if comparison and criteria and not limits_the_error(criteria, comparison.metrics):
        by_default = judge_with_escalation(actual, expected, None, context, dtype)
        return comparison if by_default else by_default
    if criteria or not comparison.metrics.get("max_abs_error"):
        return comparison
    if comparison and _has_neighbouring_bits(actual, expected):
        return comparison
    pair = ArrayPair(actual, expected, dtype, context.arithmetic)
    if comparison and not _could_hide_a_fault(pair):
        return comparison
    by_evidence = _judge_by_evidence(pair, context)
    if by_evidence is not None:
        return by_evidence
    if comparison:
        # `accumulates_in` is true of float32 and float64, in which kernels keep their running sums.
        return comparison if accumulates_in(pair.precision) else replace(comparison, note=_NOISE_UNCHECKED)
    return _review_failure_without_evidence(pair, comparison, context)


def _review_failure_without_evidence(pair: ArrayPair, failure: Comparison, context: OutputContext) -> Comparison:
    """Return a pass if probing the kernel explains the errors. Else say whether a precise result might."""
    if (
        not pair.dtype.is_float_or_complex or "error_ratio" not in failure.metrics
    ):  # That metric means some element is wrong.
        return failure
    # The call's other outputs count too, since an output that is zero in theory is made from terms as large as theirs.
    largest_output = context.largest_output()
    eps_count = _EPS_OF_ROUNDING_IN_WIDER_FLOATS if accumulates_in(pair.precision) else _EPS_OF_ROUNDING_IN_16_BITS
    could_be_rounding = failure.metrics["max_abs_error"] <= eps_count * pair.precision.eps * largest_output
    if (could_be_rounding or _could_be_jumps(pair, failure)) and _can_be_probed(pair.dtype, pair.actual.size):
        probed = judge_by_probing_kernel(pair, context.kernel_result, largest_output)
        if probed:
            return replace(probed, metrics=probed.metrics or {"max_abs_error": failure.metrics["max_abs_error"]})
    return replace(failure, could_be_rounding=could_be_rounding)


def _could_be_jumps(pair: ArrayPair, failure: Comparison) -> bool:
    """Return whether large errors could come from a few 16-bit values that crossed a threshold, as at a ReLU."""
    if accumulates_in(pair.precision) or failure.metrics["max_abs_error"] == math.inf:
        return False
    return 2 * failure.metrics["bad_elements"] < pair.actual.size and not is_far_off(pair.actual, pair.expected)


def _has_neighbouring_bits(actual: Array, expected: Array) -> bool:
    """Return whether a sample of the elements has the expected bits, or those of a neighbouring value.

    This is a shortcut for `_could_hide_a_fault` on the most common pass. False decides nothing.
    """
    if actual.dtype != expected.dtype or actual.itemsize > 4:
        return False
    bits = f"u{actual.itemsize}"
    steps_plus_one = spread_sample(actual).view(bits) - spread_sample(expected).view(bits) + 1
    return bool(steps_plus_one.max() <= 2)


def _could_hide_a_fault(pair: ArrayPair) -> bool:
    """Return whether a sample of the elements is further from the expected ones than two good results usually are."""
    if not pair.dtype.is_float_or_complex or pair.precision.eps < DTYPES["float32"].eps:
        return False
    with np.errstate(all="ignore"):
        actual = spread_sample(pair.actual).astype(pair.double_type)
        expected = spread_sample(pair.expected).astype(pair.double_type)
        sizes = np.maximum(np.abs(expected), pair.dtype.smallest_normal)
        errors = np.abs(actual - expected) / pair.precision.eps
        if not (errors > sizes).any():
            return False  # Each is about as near as a neighbouring value of the dtype.
        # NumPy's `nanmedian` and `nanmean` would take longer than all the rest of judging a small result.
        ordered = np.sort(sizes[sizes == sizes])  # Only NaN differs from itself.
        median = (ordered[(ordered.size - 1) // 2] + ordered[ordered.size // 2]) / 2
        shares = errors / np.maximum(sizes, median)
        usual_distance = _USUAL_FLOAT32_DISTANCE if accumulates_in(pair.precision) else _USUAL_DISTANCE
        return bool(shares[shares == shares].mean() > usual_distance)


def _judge_by_evidence(pair: ArrayPair, context: OutputContext) -> Comparison | None:
    """Return the comparison in the light of the precise result, or None if that cannot be had."""
    nudges = _first_nudges(pair.dtype, pair.actual.size)
    if not pair.dtype.is_float_or_complex and not nudges:
        return None
    precise = context.precise_result(None)
    if precise is None and pair.is_expected_precise:  # The expected values have a far wider dtype.
        precise = pair.expected.reshape(pair.shape)
    if not pair.fits(precise):  # It is None, or has another shape or kind.
        return None
    recorded = context.recorded_result()
    evidence = ExtraResults(precise, recorded if pair.fits(recorded) else None)
    comparison = judge_pair(pair, None, evidence)
    if _could_nudges_change(comparison, pair) and (nudged := _nudged_results(pair, context, nudges)):
        evidence = replace(evidence, nudged=nudged)
        if _is_worth_simulating(pair, evidence):
            evidence = replace(evidence, simulation=simulate(pair.dtype, precise, context.precise_result))
        comparison = judge_pair(pair, None, evidence)
        if not comparison and _can_be_probed(pair.dtype, pair.actual.size):
            comparison = judge_by_probing_reference(pair, evidence, context.precise_result) or comparison
    if comparison and (failure := _find_small_fault_in_float32(pair, comparison, evidence, context)) is not None:
        return failure
    if comparison and _is_noisier(comparison, pair, evidence):
        return replace(comparison, note=_NOISIER)
    return comparison


def _find_small_fault_in_float32(
    pair: ArrayPair, passed: Comparison, evidence: ExtraResults, context: OutputContext
) -> Comparison | None:
    """Return a failure if a float32 result that has passed has far more error than simulated correct kernels."""
    if not (pair.precision == pair.input_dtype == DTYPES["float32"] and _can_be_probed(pair.dtype, pair.actual.size)):
        return None
    trusted = [pair.expected] if evidence.recorded is None else [pair.expected, evidence.recorded]
    with np.errstate(all="ignore"):
        times = times_simulated_error(pair.actual, trusted, evidence.precise, context.precise_result)
    if times is None:
        return None
    reason = f"the error is {times:.2g} times that of plain loops in float32, which rounding cannot explain"
    unequal_count = float(np.count_nonzero(pair.actual != pair.expected))
    return Comparison(False, passed.metrics | {"bad_elements": unequal_count}, reason)


def _is_worth_simulating(pair: ArrayPair, evidence: ExtraResults) -> bool:
    """Return whether the op has intermediate values whose rounding to the result's dtype could explain its errors."""
    # `may_sum_coarsely` says that the case allows running sums in 16 bits.
    if pair.precision != pair.dtype or pair.may_sum_coarsely or not _can_be_probed(pair.dtype, pair.actual.size):
        return False
    return not is_sum_of_products(evidence.nudged) and not is_far_off(pair.actual, evidence.precise)


def _is_noisier(comparison: Comparison, pair: ArrayPair, evidence: ExtraResults) -> bool:
    """Return whether the result has clearly more error than another one of its own precision.

    The metric `noise_ratio` is the result's error divided by the trusted result's.
    """
    if comparison.metrics.get("noise_ratio", 0) <= _NOISIER_FROM:
        return False
    if evidence.recorded is None:
        return not pair.is_expected_precise
    return not np.array_equal(spread_sample(np.atleast_1d(evidence.recorded)), spread_sample(pair.actual))


def _could_nudges_change(comparison: Comparison, pair: ArrayPair) -> bool:
    """Return whether nudged results could excuse a failure, or show a fault in a pass with much error."""
    if not comparison:
        return comparison.metrics["max_abs_error"] < math.inf
    return not accumulates_in(pair.precision) and comparison.metrics.get("noise_ratio", 0) > _SUSPECT_FROM


def _nudged_results(pair: ArrayPair, context: OutputContext, nudges: tuple[InputNudge, ...]) -> NudgedResults:
    """Return the results of the nudges, or nothing if one of the small ones gives no result."""
    results = {}
    for nudge in nudges:
        result = context.precise_result(nudge)
        if pair.fits(result):
            results[nudge] = result
        elif nudge in SMALL_NUDGES:
            return {}
    return results


def nudges_for(dtype: DType, element_count: int) -> tuple[InputNudge, ...]:
    """Return the nudges that `judge_with_escalation` may ask of a reference, for an output of this dtype and size."""
    probes = probe_nudges(dtype) + simulation_nudges(dtype) if _can_be_probed(dtype, element_count) else ()
    if probes and dtype == DTYPES["float32"]:
        probes += FLOAT32_NUDGES
    return _first_nudges(dtype, element_count) + tuple(nudge for nudge in probes if nudge != UNCHANGED)


def _can_be_probed(dtype: DType, element_count: int) -> bool:
    """Return whether an output is a float of at least 16 bits, and small enough to compute several more times."""
    return dtype.is_float_or_complex and dtype.size >= 2 and element_count <= _MOST_PROBED_ELEMENTS


def _first_nudges(dtype: DType, element_count: int) -> tuple[InputNudge, ...]:
    """Return the nudges of step 3 for an output. An index, a flag or a huge output gets none."""
    is_index_or_flag = not dtype.is_float_or_complex and (dtype.kind == "bool" or dtype.size == 8)
    if is_index_or_flag or element_count > _MOST_NUDGED_ELEMENTS:
        return ()
    return SMALL_NUDGES + LARGE_NUDGES if dtype.is_float_or_complex else SMALL_NUDGES
