"""Finding small values where the op gives exact zeros, as from a mask that is too weak or a ReLU that leaks.

Such values can be far below the error that their large neighbours are allowed. But a correct kernel may also have
small values at true zeros, in two ways:

- Its rounded summands do not quite cancel. That is noise, which changes at random with the inputs. A *leak* follows the
  inputs smoothly, so running the kernel on changed inputs tells the two apart.
- Its rounded constants do not quite cancel, as in `clamp(x, -3, 3) / 6 + 0.5`. Such zeros lie beyond a threshold, so
  they go away when the inputs are made much smaller. The zeros of a mask or a ReLU stay.

A *nudge* (`InputNudge`) describes how the inputs of one such run are changed.
"""

import numpy as np

from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.default.probes import opposite_nudges
from optrace.metrics.default.scale import UPPER_QUARTILE, quantile_of_nonzero, sizes_ignoring_masks, spread_sample
from optrace.metrics.default.widening import NEGLIGIBLE_ERROR
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.tiles import ArrayPair
from optrace.model.elements import Array

MUCH_SMALLER_INPUTS = InputNudge(seed=0, step=1 / 32 - 1, kind="common factor")
_FEWEST_LEAKS = 16  # in a sample of the elements
_MIN_SMOOTH_SHARE = 2 / 3  # Noise looks smooth by chance at about one element in five.


def has_leak(pair: ArrayPair, context: OutputContext) -> bool:
    """Return whether the pair's actual array has a leak. `context` runs the kernel and the reference again."""
    expected = _sample_of(pair.expected)
    if expected.size - np.count_nonzero(expected) < _FEWEST_LEAKS:
        return False
    actual = _sample_of(pair.actual)
    large_size = quantile_of_nonzero(sizes_ignoring_masks(np.nan_to_num(expected), pair.dtype), UPPER_QUARTILE)
    is_suspect = (expected == 0) & (np.abs(actual) > NEGLIGIBLE_ERROR * large_size)
    up_nudge, down_nudge = opposite_nudges(pair.compute_precision)
    # An expected zero may itself come from rounding, or from inputs that happen to be equal. So it counts only if the
    # reference gives it in float64 too, and on changed inputs.
    for nudge in (None, up_nudge, MUCH_SMALLER_INPUTS):
        truth = context.run_in_float64(nudge) if np.count_nonzero(is_suspect) >= _FEWEST_LEAKS else None
        if not pair.has_same_shape_and_kind(truth):
            return False
        is_suspect &= _sample_of(truth) == 0
    if np.count_nonzero(is_suspect) < _FEWEST_LEAKS:
        return False
    up, down = context.kernel_result(up_nudge), context.kernel_result(down_nudge)
    if not (pair.has_same_shape_and_kind(up) and pair.has_same_shape_and_kind(down)):
        return False
    # Opposite changes of the inputs move a smooth value by about the same amount in opposite directions.
    move_up, move_down = _sample_of(up) - actual, _sample_of(down) - actual
    is_smooth = np.abs(move_up + move_down) < np.abs(move_up - move_down) / 2
    return bool(is_smooth[is_suspect].mean() > _MIN_SMOOTH_SHARE)


def _sample_of(values: Array) -> Array:
    return spread_sample(values).astype(np.float64)
