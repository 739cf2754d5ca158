"""Deciding whether a float32 output has the errors of matrix products in 16 bits, and so is judged at that precision.

Examples are a transformer block under autocast, and the logsumexp that attention on bfloat16 inputs returns. This does
not apply to the float32 statistics that a norm returns, because no product of matrices lies behind them.

The *truth* is the reference implementation's result from float64 inputs. A `pair` has the actual and the expected
array, and `pair.compute_precision` is the precision at which they are judged.
"""

import numpy as np

from optrace.metrics.arithmetic import Arithmetic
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
    if product_dtype is None or pair.dtype.kind != "float" or pair.dtype.name == "float64":
        return False
    return product_dtype.eps > pair.compute_precision.eps


def at_precision_of_products(pair: ArrayPair) -> ArrayPair:
    """Return the same arrays, to be judged at the precision of the call's matrix products."""
    return _with_arithmetic(pair, pair.arithmetic.with_16_bit_products())


def at_precision_of_reference(
    pair: ArrayPair, truth: Array, recorded: Array | None, run_in_float64: RunInFloat64
) -> ArrayPair:
    """Return the pair at the precision of the call's products if those explain its noise, or else as it is."""
    if not may_have_16_bit_products(pair):
        return pair
    is_trusted_noisy = any(_is_noisy(result, truth) for result in (pair.expected, recorded) if result is not None)
    if pair.arithmetic.autocast_dtype and not is_trusted_noisy:  # The op has turned autocast off for this output.
        pair = _with_arithmetic(pair, pair.arithmetic._replace(autocast_dtype=None))
    if not (may_have_16_bit_products(pair) and (is_trusted_noisy or _is_noisy(pair.actual, truth))):
        return pair
    simulated = run_in_float64(simulation_nudges(pair.dtype, pair.arithmetic.with_16_bit_products())[0])
    has_products = pair.has_same_shape_and_kind(simulated) and _is_noisy(simulated, truth)
    return at_precision_of_products(pair) if has_products else pair


def _with_arithmetic(pair: ArrayPair, arithmetic: Arithmetic) -> ArrayPair:
    return ArrayPair(pair.actual.reshape(pair.shape), pair.expected.reshape(pair.shape), pair.dtype.name, arithmetic)


def _is_noisy(result: Array, other: Array) -> bool:
    """Return whether a quarter of a result's nonzero values differ from the other's by more than float32 explains."""
    values, other_values = _sample_of(result), _sample_of(other)
    with np.errstate(all="ignore"):
        is_far = np.abs(values - other_values) > _MIN_ERROR_OF_16_BITS * np.abs(other_values)
    return bool(4 * np.count_nonzero(is_far) > np.count_nonzero(other_values))


def _sample_of(values: Array) -> Array:
    return spread_sample(values).astype(np.float64)
