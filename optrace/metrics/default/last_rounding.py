"""Finding a fault in the last rounding of a result. Such a fault changes no element by much.

A correct kernel rounds its result to the nearest value of the result's dtype. A *step* is the gap between neighbouring
values of that dtype. A value's *loss* is how many steps nearer to zero it is than the true value.

*Truncation* is rounding towards zero. A correct kernel can look as if it truncates, if it multiplies its result by a
constant, such as 1/3, that was rounded down.
"""

import numpy as np

from optrace.metrics.default.scale import spread_sample
from optrace.metrics.rounding import gap_between_values, round_to
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

_FEWEST_DISTINCT_VALUES = 32  # Equal values are rounded alike, so they count once.
_MIN_MEAN_LOSS = 0.15  # Truncation loses half a step on average, and less where many results are exact.
_MAX_MEAN_LOSS = 0.7
_MAX_DEVIATION_OF_LOSS = 1.0  # The losses from truncation alone have a standard deviation of 0.29.
_MAX_UNEVENNESS_OF_LOSS = 0.15  # in steps: how much the mean loss may depend on the mantissa
_MAX_COUNTED_LOSS = 3  # A larger loss counts as this many steps, so that outliers do not decide.
# Truncation must explain the losses better than a rounded constant factor does. This is the least value of twice the
# logarithm of the ratio of their likelihoods.
_MIN_LIKELIHOOD_GAIN = 6
FEWEST_ROUNDED_DOWN = 8  # To show truncation, this many values must be nearer to zero than correct rounding puts them.
_LOSS_OF_FLOAT32 = 0.02  # A kernel's own arithmetic in float32 may change a value's loss by this much.
_MAX_ERROR_BEFORE_8_BITS = 3 * DTYPES["bfloat16"].eps  # the mean relative error of a noisy result in bfloat16
_CHANCE_DEVIATIONS = 3
# If values are all whole although that is less likely than this, the op is meant to give whole numbers.
_MIN_CHANCE_OF_ALL_WHOLE = 1e-4


def is_truncated(actual: Array, truth: Array, dtype: DType) -> bool:
    """Return whether the values were rounded towards zero, in a dtype of 16 bits or fewer.

    `truth` is the most precise result that is known. Truncation gives values of all sizes the same mean loss. A
    constant factor that was correctly rounded down also shrinks all values. But then the loss of a value just below a
    power of two is twice that of a value just above that power.
    """
    if dtype.size > 2 or actual.dtype.kind == "c" or not actual.size:
        return False
    sizes = np.abs(truth)
    # Only the larger half of the values count, because small ones also have errors from other causes.
    is_counted = sizes >= max(dtype.smallest_normal, float(np.median(sizes)))
    sizes = sizes[is_counted]
    steps = gap_between_values(sizes, dtype)
    losses = np.clip((sizes - np.abs(actual[is_counted])) / steps, -_MAX_COUNTED_LOSS, _MAX_COUNTED_LOSS)
    if losses.size < _FEWEST_DISTINCT_VALUES or not _MIN_MEAN_LOSS < losses.mean() < _MAX_MEAN_LOSS:
        return False
    # After an optimiser's step of a fixed size, correct rounding can shrink most values too. So enough values must be
    # below the correctly rounded ones.
    if (np.abs(actual[is_counted]) < round_to(sizes, dtype)).mean() < _MIN_MEAN_LOSS / 2:
        return False
    if losses.std() > _MAX_DEVIATION_OF_LOSS:
        return False  # With this much other error, truncation cannot be told from a rounded constant.
    # Compare two models of the losses: they are constant (truncation), or proportional to the mantissa (a factor).
    mantissas = sizes / steps * dtype.eps
    distinct_count = np.unique(sizes + 1j * losses).size
    factor = np.dot(losses, mantissas) / np.dot(mantissas, mantissas)
    variance_if_scaled = np.square(losses - factor * mantissas).mean()
    variance_gain = distinct_count * (variance_if_scaled - losses.var())
    is_likelier = distinct_count >= _FEWEST_DISTINCT_VALUES and variance_gain > _MIN_LIKELIHOOD_GAIN * losses.var()
    return bool(is_likelier and _is_loss_even(losses, mantissas))


def is_exactly_truncated(actual: Array, float64_result: Array, dtype: DType) -> bool:
    """Return whether the values are the op's result in float64, truncated, and no constant factor explains that.

    This needs far fewer values than `is_truncated`, but finds only kernels that have no other error.
    """
    sizes = np.abs(float64_result).astype(np.float64)
    is_normal = (sizes >= dtype.smallest_normal) & (sizes <= dtype.max)
    # A reference may round its result to the dtype even in a run in float64. That result cannot show truncation.
    if _holds_exactly(dtype, sizes[is_normal]):
        return False
    is_counted = is_normal & (sizes >= np.quantile(sizes[is_normal], 0.25))  # Small values have other errors too.
    sizes = sizes[is_counted]
    steps = gap_between_values(sizes, dtype)
    losses = (sizes - np.abs(actual[is_counted])) / steps
    is_rounded_down = (losses > -_LOSS_OF_FLOAT32) & (losses < 1 + _LOSS_OF_FLOAT32)
    is_below_nearest = losses > 0.5 + _LOSS_OF_FLOAT32
    if not is_rounded_down.all() or np.unique(sizes[is_below_nearest]).size < FEWEST_ROUNDED_DOWN:
        return False
    # A kernel may also shrink all values by a rounded constant, and then round them to the nearest. Each value gives a
    # range for the share by which it was shrunk. If the ranges overlap, such a constant exists.
    least_shares = (losses - 0.5 - _LOSS_OF_FLOAT32) * steps / sizes
    most_shares = (losses + 0.5 + _LOSS_OF_FLOAT32) * steps / sizes
    return bool(least_shares.max() > most_shares.min())


def _is_loss_even(losses: Array, mantissas: Array) -> bool:
    """Return whether the mean loss is about the same in each quarter of the mantissas' range from 1 to 2."""
    quarters = (4 * (mantissas - 1)).astype(np.intp)
    counts = np.bincount(quarters)
    excesses = np.bincount(quarters, losses - losses.mean())
    return bool((np.abs(excesses) <= _MAX_UNEVENNESS_OF_LOSS * counts + 3 * losses.std() * np.sqrt(counts)).all())


def has_too_many_flips(errors: Array, sizes: Array) -> bool:
    """Return whether floats of 8 bits or fewer differ more often than errors before their last rounding explain.

    Any one of them may flip to its neighbour. But on average they err only as much as they did before that rounding.
    `errors` are distances from trusted values of the same dtype, and `sizes` has the absolute values of those.
    """
    is_counted = sizes >= max(float(np.median(sizes)), np.finfo(np.float32).tiny)
    relative_errors = errors[is_counted] / sizes[is_counted]
    flip_count = np.count_nonzero(relative_errors)
    if flip_count < _FEWEST_DISTINCT_VALUES:
        return False
    return bool(relative_errors.mean() > _MAX_ERROR_BEFORE_8_BITS * (1 + _CHANCE_DEVIATIONS / flip_count**0.5))


def find_narrower_dtype_used(actual: Array, expected: Array, dtype: DType) -> str | None:
    """Return a less precise dtype that holds all actual values exactly, but not the expected ones, or else None."""
    for name in ("bfloat16", "float16"):
        narrower = DTYPES[name]
        if narrower.eps <= dtype.eps:
            continue
        if _holds_exactly(narrower, spread_sample(actual)) and _holds_exactly(narrower, actual):
            unrepresentable = np.unique(expected[round_to(expected, narrower) != expected])
            is_near = np.abs(actual - expected) <= gap_between_values(expected, narrower)
            if unrepresentable.size >= _FEWEST_DISTINCT_VALUES and is_near.mean() > 0.5:
                return name
    return None


def _holds_exactly(dtype: DType, values: Array) -> bool:
    return np.array_equal(round_to(values, dtype), values)


def gives_only_whole_numbers(actual: Array, expected: Array, dtype: DType) -> bool:
    """Return whether both results are all whole numbers, and not just because they are too large to have a fraction."""
    # A small sample is tested first, since it shows a fraction for nearly all ops.
    if actual.dtype.kind == "c" or not all(map(are_whole_numbers, (spread_sample(expected), expected, actual))):
        return False
    distinct = np.unique(expected[expected != 0])
    # This is the chance that so many values with random fractions would all be rounded to whole numbers.
    chance = np.minimum(gap_between_values(distinct, dtype), 1).prod()
    return bool(chance < _MIN_CHANCE_OF_ALL_WHOLE)


def are_whole_numbers(values: Array) -> bool:
    """Return whether no value has a fraction."""
    return np.array_equal(values, np.rint(values))
