"""The values of a gradient's elements at points near the recorded inputs, and which elements jump there.

The points come in *lines* of three: a step forward, a step back, and part of a step forward. An element *jumps* if it
changes abruptly along a line, as the gradient of `relu` does at 0. The *expected* gradient is the trusted one at the
recorded inputs themselves.
"""

import numpy as np

from optrace.model.elements import Array
from optrace.replay.gradients.jitter import NEAR_POINT_FRACTION

IGNORED_SHARE_OF_JUMP = 1 / 8  # A change of an element is ignored if it is below this share of its `span`.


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
        self._largest_bend = np.zeros_like(expected)  # how far the three values of a line are from being linear

    def add_line(self, forward: Array, back: Array, near: Array) -> None:
        """Add the values at the three points of one line to the summary."""
        # The point `near` lies `NEAR_POINT_FRACTION` of a step forward.
        near_if_straight = back + (1 + NEAR_POINT_FRACTION) / 2 * (forward - back)
        np.maximum(self._largest_bend, np.abs(near - near_if_straight), out=self._largest_bend)
        for values in (forward, back, near):
            differences = values - self._expected
            np.minimum(self.low, differences, out=self.low)
            np.maximum(self.high, differences, out=self.high)
            self._sum += differences
            self._sum_of_squares += np.square(differences, out=differences)
            self._point_count += 1

    @property
    def span(self) -> Array:
        """For each element, the distance between its lowest and its highest value."""
        return np.asarray(self.high - self.low)

    def find_jumps(self, step: float) -> Array:
        """Flag the elements that changed abruptly, and by a larger share of their value than `step`."""
        return np.asarray(
            self._largest_bend > np.maximum(IGNORED_SHARE_OF_JUMP * self.span, step * np.abs(self._expected))
        )

    def find_two_valued(self) -> Array:
        """Flag the elements that were at one end of their range at every point."""
        mean = self._sum / self._point_count
        mean_square = self._sum_of_squares / self._point_count
        # This is the mean of (value - low) * (high - value), in which a value at either end counts as 0.
        in_between = (self.low + self.high) * mean - self.low * self.high - mean_square
        return np.asarray(in_between < np.square(IGNORED_SHARE_OF_JUMP * self.span))

    def widened_range(self, margin_fraction: Array | float) -> tuple[Array, Array]:
        """Return bounds for each element. They cover its values and its expected value, plus a fraction of `span`."""
        margin = margin_fraction * self.span
        return self._expected + np.minimum(self.low, 0) - margin, self._expected + np.maximum(self.high, 0) + margin
