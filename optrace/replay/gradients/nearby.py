"""What the elements of an array are at points near the recorded inputs, and which of them jump there.

The points come in *lines* of three: a step forward, a step back, and part of a step forward. An element *jumps* if it
changes abruptly along a line, as the gradient of `relu` does at 0.
"""

import numpy as np

from optrace.model.elements import Array
from optrace.replay.gradients.jitter import NEAR_SHARE

SLACK = 1 / 8  # A difference of this share of a jump counts as none.


class NearbyValues:
    """A summary of the values at the nearby points, since keeping them all would take too much memory.

    `low` and `high` are the extremes of each element's difference from its expected value.
    """

    def __init__(self, expected: Array) -> None:
        self._expected = expected
        self._point_count = 0
        self.low = np.full_like(expected, np.inf)
        self.high = np.full_like(expected, -np.inf)
        self._sum = np.zeros_like(expected)
        self._sum_of_squares = np.zeros_like(expected)
        self._bend = np.zeros_like(expected)  # the largest distance of a line's values from a straight line

    def add_line(self, forward: Array, back: Array, near: Array) -> None:
        """Add the values at the three points of one line to the summary."""
        # The point `near` lies `NEAR_SHARE` of a step forward.
        near_if_straight = back + (1 + NEAR_SHARE) / 2 * (forward - back)
        np.maximum(self._bend, np.abs(near - near_if_straight), out=self._bend)
        for values in (forward, back, near):
            differences = values - self._expected
            np.minimum(self.low, differences, out=self.low)
            np.maximum(self.high, differences, out=self.high)
            self._sum += differences
            self._sum_of_squares += np.square(differences, out=differences)
            self._point_count += 1

    @property
    def span(self) -> Array:
        return np.asarray(self.high - self.low)

    def find_jumps(self, step: float) -> Array:
        """Flag the elements that changed abruptly, and by more than a step of this size explains."""
        return np.asarray(self._bend > np.maximum(SLACK * self.span, step * np.abs(self._expected)))

    def find_two_valued(self) -> Array:
        """Flag the elements that were at one end of their range at every point."""
        mean = self._sum / self._point_count
        mean_square = self._sum_of_squares / self._point_count
        # This is the mean of (value - low) * (high - value), in which a value at either end counts as 0.
        in_between = (self.low + self.high) * mean - self.low * self.high - mean_square
        return np.asarray(in_between < np.square(SLACK * self.span))

    def widened_range(self, share: Array | float) -> tuple[Array, Array]:
        """Return the range of each element's values and its expected one, with a margin of this share of its span."""
        margin = share * self.span
        return self._expected + np.minimum(self.low, 0) - margin, self._expected + np.maximum(self.high, 0) + margin
