"""Kinks: points at which a function has several valid gradients, as `relu` has at 0 and `max` has at a tie.

A kernel may choose another gradient there than the reference does. Rounding may also put the two on different sides of
a kink, as for a `relu` after a matrix product. So the reference runs in float64 at nearby points, to which a *jitter*
moves its inputs. An element of the gradient that jumps between those points lies at a kink, and may be anywhere in the
range that it covers. The gradients of all inputs are treated as one flat array.

The nearby points come in *lines* of three, which lie in one direction. `NearbyValues` keeps the lowest and the highest
difference of each element from its expected value, and their distance is the `span`. `TINY_STEP` is a move of a few
times the rounding error of float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optrace.model.elements import Array
from optrace.replay.gradients.jitter import TINY_STEP, Jitter, jitter_lines
from optrace.replay.gradients.nearby import IGNORED_SHARE_OF_JUMP, NearbyValues

_LINES_BEFORE_GIVING_UP = 3
_ALLOWED_ROUNDING_IN_EPS = 4
# An element may sum over many kinks, and the points show only a few of the ways to combine those. So its range is
# widened at each end by this share of itself.
_MARGIN_FOR_MANY_KINKS = 1.0


class ElementsAtKinks(NamedTuple):
    """Two flags for each element of a kernel's gradient. An element that is at no kink has neither."""

    is_valid: Array
    is_wrong: Array


class _NearbyGradients(NamedTuple):
    elements: NearbyValues
    totals: NearbyValues  # numbers that are each computed from many elements, such as sums


@dataclass
class KinkSearch:
    """The search for those elements of a kernel's gradients that differ from the reference's, and are valid too."""

    actual: Array
    expected: Array
    input_values: Array  # for each element of the gradients, the input's value there
    input_sizes: list[int]  # how many of the elements belong to each input
    jittered_inputs: tuple[str, ...]
    eps: float  # of the least precise dtype in which the kernel may compute
    gradients_at: Callable[[Jitter], Array | None]  # returns the reference's gradients at a nearby point, or None

    def judge_elements(self) -> list[ElementsAtKinks]:
        """Return, for each input, which elements of its gradient lie at a kink and are valid, and which are not."""
        is_valid = is_wrong = np.zeros(self.actual.shape, bool)
        with np.errstate(all="ignore"):
            if nearby := self._run_at_nearby_points(TINY_STEP, self._sum_by_input_value, is_already_judged=is_valid):
                is_valid, is_wrong = self._judge_exact_kinks(nearby)
            if self.eps > TINY_STEP:
                nearby = self._run_at_nearby_points(
                    self.eps, self._distances_and_scales, is_already_judged=is_valid | is_wrong
                )
                if nearby:
                    is_valid = is_valid | (self._judge_near_kinks(nearby) & ~is_wrong)
        return list(map(ElementsAtKinks, self._split_by_input(is_valid), self._split_by_input(is_wrong)))

    def _run_at_nearby_points(
        self, step: float, totals_of: Callable[[Array], Array], is_already_judged: Array
    ) -> _NearbyGradients | None:
        """Run the reference at nearby points, and return a summary of its gradients and of `totals_of` them.

        Return None as soon as it is clear that no kink explains the errors of the elements that are not yet judged.
        """
        largest_error = np.abs(self.actual - self.expected).max(initial=0, where=~is_already_judged)
        if not 0 < largest_error < np.inf:
            return None
        elements, totals = NearbyValues(self.expected), NearbyValues(totals_of(self.expected))
        for count, line in enumerate(jitter_lines(self.jittered_inputs, step), 1):
            points = [gradients for gradients in map(self.gradients_at, line) if gradients is not None]
            if len(points) < len(line):
                return None
            elements.add_line(*points)
            totals.add_line(*map(totals_of, points))
            if count == _LINES_BEFORE_GIVING_UP:
                largest_jump = elements.span.max(initial=0, where=elements.find_jumps(step))
                if largest_jump < IGNORED_SHARE_OF_JUMP * largest_error:
                    return None
        return _NearbyGradients(elements, totals)

    def _judge_exact_kinks(self, nearby: _NearbyGradients) -> ElementsAtKinks:
        """Judge the elements that are exactly at a kink.

        Elements with equal input values may *share* one gradient, as at a tie of `max`. Any of them may then get any
        part of it, even one that no nearby point chose. But the parts must add up to the whole.
        """
        elements, sums_by_input_value = nearby
        jumps = elements.find_jumps(TINY_STEP)
        # An element that takes only two values lies at a single kink, so its range needs only a small margin.
        margins = np.where(elements.find_two_valued(), IGNORED_SHARE_OF_JUMP, _MARGIN_FOR_MANY_KINKS)
        low, high = elements.widened_range(margins)
        jump_sizes = np.where(jumps, elements.span, 0)
        negligible_difference = IGNORED_SHARE_OF_JUMP * self._largest_with_same_input_value(jump_sizes)
        # Elements share a gradient if they jump while their sum stays the same.
        shares_gradient = sums_by_input_value.span[self._input_value_ids] < negligible_difference
        low = np.where(shares_gradient, -self._largest_with_same_input_value(-low), low)
        high = np.where(shares_gradient, self._largest_with_same_input_value(high), high)
        error_of_sum = np.abs(self._sum_by_input_value(self.actual - self.expected))[self._input_value_ids]
        rounding_of_sum = self.eps * self._sum_by_input_value(np.abs(self.expected))[self._input_value_ids]
        adds_up = ~shares_gradient | (error_of_sum <= negligible_difference + rounding_of_sum)
        # A kink that is tiny compared with the error cannot be its cause, and does not count.
        is_large_enough = IGNORED_SHARE_OF_JUMP * np.abs(self.actual - self.expected) <= high - low
        is_at_kink = (jumps | shares_gradient) & is_large_enough
        is_valid = adds_up & self._is_within(low, high)
        return ElementsAtKinks(is_at_kink & is_valid, is_at_kink & ~is_valid)

    def _judge_near_kinks(self, nearby: _NearbyGradients) -> Array:
        """Flag the elements that are valid if rounding has crossed some kinks.

        Crossing kinks can change most elements, so their ranges alone would allow too much. Each input's gradient as a
        whole must also be near the expected one, in distance and in scale: as near as those at the nearby points are.
        """
        elements, nearby_totals = nearby
        deviations = np.abs(self._distances_and_scales(self.actual) - self._distances_and_scales(self.expected))
        is_plausible = (deviations <= np.maximum(nearby_totals.high, -nearby_totals.low) + self.eps).all(axis=-1)
        is_in_range = self._is_within(*elements.widened_range(_MARGIN_FOR_MANY_KINKS))
        return np.asarray(np.repeat(is_plausible, self.input_sizes) & elements.find_jumps(self.eps) & is_in_range)

    def _is_within(self, low: Array, high: Array) -> Array:
        rounding = _ALLOWED_ROUNDING_IN_EPS * self.eps * np.abs(self.actual)
        return np.asarray((low - rounding <= self.actual) & (self.actual <= high + rounding))

    def _distances_and_scales(self, gradients: Array) -> Array:
        """Return two numbers for each input: its gradient's relative distance from the expected one, and its scale.

        The scale is the factor by which the expected gradient must be multiplied to come nearest to the given one.
        """
        rows = []
        for gradient, expected in zip(
            self._split_by_input(gradients), self._split_by_input(self.expected), strict=True
        ):
            norm = np.linalg.norm(expected)
            rows.append([np.linalg.norm(gradient - expected) / norm, gradient @ expected / norm**2])
        return np.array(rows)

    def _split_by_input(self, values: Array) -> list[Array]:
        return np.split(values, np.cumsum(self.input_sizes)[:-1])

    @cached_property
    def _input_value_ids(self) -> Array:
        """For each element, an id of its input value. Elements whose input values are equal have the same id."""
        _, ids = np.unique(self.input_values, return_inverse=True)
        return ids

    def _sum_by_input_value(self, values: Array) -> Array:
        """Return one sum for each distinct input value, over the elements that have it."""
        return np.bincount(self._input_value_ids, values)

    def _largest_with_same_input_value(self, values: Array) -> Array:
        """Return, for each element, the largest of the values of all elements that have its input value."""
        largest = np.full(self._input_value_ids.max() + 1, -np.inf)
        np.fmax.at(largest, self._input_value_ids, values)
        return largest[self._input_value_ids]
