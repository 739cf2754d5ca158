"""Finding a fault in the last rounding of a result, which changes no element by much.

A correct kernel rounds its result to the nearest value of the result's dtype. A *step* is the distance between
neighbouring values of that dtype, which `spacing` returns. A value's *loss* is how many steps nearer to zero it is than
the `truth`, which is the most precise result that is known. `spread_sample` takes about a thousand values from all over
an array.
"""

import numpy as np

from optrace.metrics.default.scale import spread_sample
from optrace.metrics.rounding import round_to, spacing
from optrace.model.dtypes import DTYPES, DType
from optrace.model.elements import Array

_FEWEST_DISTINCT_VALUES = 32  # Equal values are rounded alike, so they count once.
_LEAST_TRUNCATION = 0.15  # steps; truncation loses half a step on average, and less where many results are exact
_MOST_TRUNCATION = 0.7  # steps
_MOST_SCATTER = 1.0  # steps; truncation itself scatters by 0.29
_MOST_UNEVENNESS = 0.15  # steps
_MOST_COUNTED_STEPS = 3  # A larger error counts as this many steps, so that outliers do not decide.
_ODDS = 6  # twice the log of how much likelier truncation must be than a rounded constant
_WHOLE_BY_CHANCE = 1e-4  # Results that are all whole with a lower chance than this are whole by design.


def is_truncated(actual: Array, truth: Array, dtype: DType) -> bool:
    """Return whether the values were rounded towards zero, in a dtype of 16 bits or fewer.

    Truncation takes the same part of a step from all values. A constant that was correctly rounded down also shrinks
    them all, but takes twice as many steps from a value just below a power of two as from one just above.
    """
    if dtype.size > 2 or actual.dtype.kind == "c" or not actual.size:
        return False
    sizes = np.abs(truth)
    is_counted = sizes >= max(dtype.smallest_normal, float(np.median(sizes)))  # Small values have other errors too.
    sizes = sizes[is_counted]
    steps = spacing(sizes, dtype)
    losses = np.clip((sizes - np.abs(actual[is_counted])) / steps, -_MOST_COUNTED_STEPS, _MOST_COUNTED_STEPS)
    if losses.size < _FEWEST_DISTINCT_VALUES or not _LEAST_TRUNCATION < losses.mean() < _MOST_TRUNCATION:
        return False
    if losses.std() > _MOST_SCATTER:  # Other errors hide the last rounding, and a rounded constant may look alike.
        return False
    mantissas = sizes / steps * dtype.eps
    distinct_count = np.unique(sizes + 1j * losses).size
    factor = np.dot(losses, mantissas) / np.dot(mantissas, mantissas)
    variance_if_scaled = np.square(losses - factor * mantissas).mean()
    gain = distinct_count * (variance_if_scaled - losses.var())
    is_likelier = distinct_count >= _FEWEST_DISTINCT_VALUES and gain > _ODDS * losses.var()
    return bool(is_likelier and _is_loss_even(losses, mantissas))


def _is_loss_even(losses: Array, mantissas: Array) -> bool:
    """Return whether values lose about as many steps in each quarter of the way from one power of two to the next."""
    quarters = (4 * (mantissas - 1)).astype(np.intp)
    counts = np.bincount(quarters)
    excesses = np.bincount(quarters, losses - losses.mean())
    return bool((np.abs(excesses) <= _MOST_UNEVENNESS * counts + 3 * losses.std() * np.sqrt(counts)).all())


def narrower_dtype_of(actual: Array, expected: Array, dtype: DType) -> str | None:
    """Return a less precise dtype that all the actual values fit in, although many expected values do not."""
    for name in ("bfloat16", "float16"):
        narrower = DTYPES[name]
        if narrower.eps > dtype.eps and _fit_in(narrower, spread_sample(actual)) and _fit_in(narrower, actual):
            misfits = np.unique(expected[round_to(expected, narrower) != expected])
            is_near = np.abs(actual - expected) <= spacing(expected, narrower)
            if misfits.size >= _FEWEST_DISTINCT_VALUES and is_near.mean() > 0.5:
                return name
    return None


def _fit_in(dtype: DType, values: Array) -> bool:
    return np.array_equal(round_to(values, dtype), values)


def are_whole_numbers(actual: Array, expected: Array, dtype: DType) -> bool:
    """Return whether the op gives only whole numbers, and not just values too large to have a fraction."""
    # A sample comes first, since that settles it for nearly all ops.
    if actual.dtype.kind == "c" or not all(map(are_whole, (spread_sample(expected), expected, actual))):
        return False
    distinct = np.unique(expected[expected != 0])
    chance = np.minimum(spacing(distinct, dtype), 1).prod()
    return bool(chance < _WHOLE_BY_CHANCE)


def are_whole(values: Array) -> bool:
    """Return whether no value has a fraction."""
    return np.array_equal(values, np.rint(values))
