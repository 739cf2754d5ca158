"""Recognising two faults that are smaller than a 16-bit dtype's rounding, by the patterns in their errors.

The faults are another formula for an activation, and another *epsilon*: the small number that a layer norm adds to the
variance. Rounding errors have either sign, so they cancel over many elements. The error of a wrong formula does not. A
factor that is common to all elements proves nothing, since a rounded constant gives such a factor too, and so does
rounding inside attention.

A *pair* is a tensor `a` of the trusted run A and a tensor `b` of run B. A *row* is a line along the last axis. An
*octave* is a range of values from a power of two to the next, and its *bias* is the median of B / A - 1 in that range.
`dtype_eps` is the distance from 1 to the next number of the runs' 16-bit dtype.
"""

import math
from itertools import groupby

import numpy as np

from optrace.diagnose.operands import operands_of_case
from optrace.diagnose.pairing.likeness import TensorValues
from optrace.diagnose.pairing.pairs import TensorPair
from optrace.model.elements import Array

_MOST_ELEMENTS = 1 << 20  # Only about this many elements of a larger tensor are looked at.

_FEWEST_VALUES_IN_OCTAVE = 48
_FEWEST_BIASED_OCTAVES = 3  # Rounding `1 + tanh(x)` gives errors whose sign changes in every octave or two.
_SMALLEST_SHARE_OF_ONE_SIGN = 0.8
_LARGEST_SHARE_OF_ZEROS = 0.1  # A correct kernel may round its smallest results to 0.
_BIAS_OVER_ROUNDING = 4  # A bias counts if it is this many times both `dtype_eps` and the whole tensor's error.
# Values below this share of the root mean square are ignored, since kernels approximate erf and tanh less well there.
_SMALLEST_VALUE = 2.0**-12

_SMALLEST_EPSILON_EFFECT = 0.25  # times `dtype_eps`; rounding `variance + epsilon` can scale a row by this much
_SURE_CORRELATION = 5  # in standard deviations of what chance gives; that is about once in a million tries


def describe_error_pattern(pair: TensorPair, values: TensorValues, dtype_eps: float, relative_error: float) -> str:
    """Return a sentence on a pattern in the pair's errors that rounding does not make, or else an empty text."""
    a, b = pair.read_aligned(values)
    if np.iscomplexobj(a) or np.iscomplexobj(b) or a.size < _FEWEST_BIASED_OCTAVES * _FEWEST_VALUES_IN_OCTAVE:
        return ""
    rows_a = _sample_rows(a)
    rows_b = _sample_rows(b)
    if not (np.isfinite(rows_a).all() and np.isfinite(rows_b).all()):
        return ""
    with np.errstate(all="ignore"):
        if wrong_epsilon := _describe_wrong_epsilon(pair, rows_a, rows_b, dtype_eps):
            return wrong_epsilon
        smallest_bias = _BIAS_OVER_ROUNDING * max(dtype_eps, relative_error)
        return _describe_wrong_tail(rows_a.ravel(), rows_b.ravel(), smallest_bias)


def _sample_rows(values: Array) -> Array:
    rows = values.reshape(-1, values.shape[-1])
    return rows[:: math.ceil(rows.size / _MOST_ELEMENTS)].astype(np.float64)


def _describe_wrong_tail(a: Array, b: Array, smallest_bias: float) -> str:
    """Describe an error that has one sign, and grows, over several neighbouring octaves of the small negative values.

    Those values are the *tail*. Two formulas for an activation such as GELU differ by under 0.1% of a whole tensor,
    but by tens of percent in the tail.
    """
    if a.max() <= 0:  # These may be logarithms of probabilities, whose errors have one sign in each row.
        return ""
    is_in_tail = a < -_SMALLEST_VALUE * math.sqrt(a @ a / a.size)
    biases = _measure_octaves(a[is_in_tail], b[is_in_tail])
    clear_biases = [bias if abs(bias) > smallest_bias else 0.0 for bias in biases]
    for sign, neighbours in groupby(clear_biases, key=np.sign):
        sizes = [abs(bias) for bias in neighbours]
        if sign and len(sizes) >= _FEWEST_BIASED_OCTAVES and sizes[0] > 2 * sizes[-1]:
            direction = "further from" if sign > 0 else "nearer to"
            return (
                f"B's small negative values are {min(sizes):.0%} to {max(sizes):.0%} {direction} 0 than A's. "
                "Rounding does not do that. Another form of an activation, such as GELU's tanh form, does."
            )
    return ""


def _measure_octaves(a: Array, b: Array) -> list[float]:
    """Return the bias in each octave of A, from the smallest up. A bias that may be chance is given as 0."""
    if not a.size:
        return []
    _, exponents = np.frexp(a)
    octaves = [exponents == exponent for exponent in range(exponents.min(), exponents.max() + 1)]
    return [_measure_bias(a[is_in_octave], b[is_in_octave]) for is_in_octave in octaves]


def _measure_bias(a: Array, b: Array) -> float:
    if a.size < _FEWEST_VALUES_IN_OCTAVE or np.mean(b == 0) > _LARGEST_SHARE_OF_ZEROS:
        return 0.0
    errors = b / a - 1
    has_one_sign = max(np.mean(errors > 0), np.mean(errors < 0)) >= _SMALLEST_SHARE_OF_ONE_SIGN
    # Rows that repeat each other, as padding does, have the same few errors many times.
    has_many_values = has_one_sign and len(np.unique(errors)) >= _FEWEST_VALUES_IN_OCTAVE
    return float(np.median(errors)) if has_many_values else 0.0


def _describe_wrong_epsilon(pair: TensorPair, rows_a: Array, rows_b: Array, dtype_eps: float) -> str:
    """Describe errors that scale each row of a norm's result in inverse proportion to the variance of its input."""
    input_rows = _read_input_of_norm(pair)
    if input_rows is None:
        return ""
    # Equal rows are no more evidence than one of them.
    variances, kept_rows = np.unique(input_rows.var(axis=1), return_index=True)
    scales = _measure_row_scales(rows_a[kept_rows], rows_b[kept_rows])
    is_known = np.isfinite(scales) & (variances > 0)
    variances = variances[is_known]
    scales = scales[is_known]
    if len(scales) <= _SURE_CORRELATION**2:
        return ""
    # If B's epsilon is larger by d, a row is scaled by about 1 - d / (2 * variance).
    added_epsilon = -2 * float(np.median(scales * variances))
    expected_scales = -added_epsilon / (2 * variances)
    is_explained = np.abs(scales - expected_scales).sum() < np.abs(scales).sum() / 2
    is_beyond_rounding = abs(expected_scales[len(scales) // 4]) > _SMALLEST_EPSILON_EFFECT * dtype_eps
    if not (is_explained and is_beyond_rounding and _are_surely_correlated(scales, expected_scales)):
        return ""
    return (
        "Each row of B is scaled in inverse proportion to the variance of its input. Rounding does not do that. "
        f"An eps that is about {abs(added_epsilon):.0e} {'larger' if added_epsilon > 0 else 'smaller'} in B does."
    )


def _read_input_of_norm(pair: TensorPair) -> Array | None:
    """If A's tensor is the result of an op or a module with "norm" in its name, return the rows of its input."""
    result = pair.a
    if pair.layout is None or result.is_sum_over_ranks or not result.is_output:
        return None
    region = pair.layout.a  # the part of A's tensor that is compared
    if "norm" not in result.call.context.op.lower() or region.cut_shape[-1:] != result.shape[-1:]:
        return None
    # An input whose path starts with "self." is one of the module's weights.
    for path, argument in operands_of_case(result.operand.case).inputs.items():
        if argument.shape == result.shape and argument.has_values and not path.startswith("self."):
            return _sample_rows(region.select(argument.read()))
    return None


def _measure_row_scales(rows_a: Array, rows_b: Array) -> Array:
    """Return f - 1 for each row of B that is about f times A's. No huge element counts for more than a few others."""
    typical_sizes = np.abs(rows_a).mean(axis=1, keepdims=True)
    weights = rows_a / np.maximum(np.abs(rows_a), 2 * typical_sizes) ** 2
    scales: Array = (weights * (rows_b - rows_a)).sum(axis=1) / (weights * rows_a).sum(axis=1)
    return scales


def _are_surely_correlated(first: Array, second: Array) -> bool:
    """Return whether two series rise and fall together, by Spearman's correlation of their ranks."""
    ranks = np.argsort(np.argsort([first, second]))
    correlation = np.corrcoef(ranks).min()  # The other entries of the matrix are 1.
    return bool(correlation * math.sqrt(len(first) - 1) > _SURE_CORRELATION)
