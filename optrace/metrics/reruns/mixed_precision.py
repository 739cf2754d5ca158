"""Deciding whether a float32 output has the errors of matrix products in 16 bits, and so is judged at that precision.

Examples are a transformer block under autocast, and the logsumexp that attention on bfloat16 inputs returns. The mean
that a norm returns is not one, although it too is float32 from 16-bit inputs: no product of matrices lies behind it.

The *truth* is the reference implementation's result from float64 inputs. A `pair` has the actual and the expected
array, and `pair.compute_precision` is the precision at which they are judged.
"""

import numpy as np

from optrace.metrics.default.scale import spread_sample
from optrace.metrics.default.simulation.runs import simulation_nudges
from optrace.metrics.reruns.output_context import RunInFloat64
from optrace.metrics.tiles import ArrayPair
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array

_MIN_ERROR_OF_16_BITS = 16 * DTYPES["float32"].eps  # A smaller relative error needs no other cause than float32.


def may_have_16_bit_products(pair: ArrayPair) -> bool:
    """Return whether the call may multiply matrices at a lower precision than the pair is judged at."""
    product_dtype = pair.arithmetic.product_dtype
    return product_dtype is not None and pair.dtype.kind == "float" and product_dtype.eps > pair.compute_precision.eps


def at_precision_of_products(pair: ArrayPair) -> ArrayPair:
    """Return the same arrays, to be judged at the precision of the call's matrix products."""
    actual, expected = pair.actual.reshape(pair.shape), pair.expected.reshape(pair.shape)
    return ArrayPair(actual, expected, pair.dtype.name, pair.arithmetic.with_16_bit_products())


def has_errors_of_16_bit_products(pair: ArrayPair, truth: Array, run_in_float64: RunInFloat64) -> bool:
    """Return whether one of the pair's arrays is noisy, and rounding the reference's products makes it noisy too."""
    if not (may_have_16_bit_products(pair) and (_is_noisy(pair.actual, truth) or _is_noisy(pair.expected, truth))):
        return False
    simulated = run_in_float64(simulation_nudges(pair.dtype, pair.arithmetic.with_16_bit_products())[0])
    return pair.has_same_shape_and_kind(simulated) and _is_noisy(simulated, truth)


def _is_noisy(result: Array, other: Array) -> bool:
    """Return whether a quarter of a result's nonzero values differ from the other's by more than float32 explains."""
    values, other_values = _sample_of(result), _sample_of(other)
    with np.errstate(all="ignore"):
        is_far = np.abs(values - other_values) > _MIN_ERROR_OF_16_BITS * np.abs(other_values)
    return bool(4 * np.count_nonzero(is_far) > np.count_nonzero(other_values))


def _sample_of(values: Array) -> Array:
    return spread_sample(values).astype(np.float64)
