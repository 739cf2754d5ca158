"""Estimating how one tensor differs between run A and run B, from its two fingerprints.

A fingerprint is a few numbers that stand for the values. Among them are projections, which are sums of the values with
fixed random weights. They leave out mask values: the hugely negative numbers that a program fills in, as for attention.
"""

import math

import msgspec

from optrace.model.fingerprints import ValueFingerprint

_FEWEST_SCALED_VALUES = 16  # The errors of fewer values may all point one way by chance.
_MOST_UNSCALED_SHARE = 0.3  # of an error that is still called a change of scale
_SUM_NOISE = 1e-6  # Computing a fingerprint changes its sums by up to this share of the norm.


class ErrorEstimate(msgspec.Struct, gc=False):
    """How one operand of run B differs from that of run A."""

    error: float  # the root mean square of B - A; infinite if the shapes differ, or the places of NaN and Inf
    magnitude: float  # the root mean square of A's values
    count: int = 1  # of the values
    peak: float = 0.0  # the largest size of a value
    is_discrete: bool = False  # The values are integers or booleans.
    is_near_zero: bool = False  # Some values may be so small that dividing by them would blow up any error.
    is_noise: bool = False  # The values themselves are mostly rounding errors, as in a sum whose terms cancel.
    is_inherited: bool = False  # The error comes from a call that has made a real difference.

    @property
    def relative_error(self) -> float:
        if not self.error:
            return 0.0
        return self.error / self.magnitude if self.magnitude else math.inf


def estimate_error(a: ValueFingerprint, b: ValueFingerprint, count: int, may_masks_differ: bool) -> ErrorEstimate:
    """Return the error of a tensor with `count` values. Runs in different dtypes have different mask values."""
    distance = a.distance_to(b)
    norm = a.projected_norm or b.projected_norm
    have_equal_counts = (a.nan, a.plus_inf, a.minus_inf) == (b.nan, b.plus_inf, b.minus_inf)
    if a.masked and b.masked:
        # The projections do not show the mask values, so their sizes are compared apart.
        mask_distance = abs(a.norm - b.norm)
        if not may_masks_differ and mask_distance * norm >= distance * a.norm and mask_distance:
            distance, norm = mask_distance, a.norm
    elif (a.masked or b.masked) and have_equal_counts and math.isclose(a.min, b.min, rel_tol=0.1):
        distance, norm = abs(a.norm - b.norm), a.norm  # Large values have only just passed for a mask in one run.
    if not distance and a.hash != b.hash:
        distance = math.ulp(norm)  # The error is too small to be estimated, but it is not 0.
    root_of_count = math.sqrt(max(count, 1))
    magnitude = norm / root_of_count
    is_near_zero = max(a.min, -a.max) < magnitude / 100
    return ErrorEstimate(distance / root_of_count, magnitude, count, max(a.max, -a.min), is_near_zero=is_near_zero)


def find_scale(a: ValueFingerprint, b: ValueFingerprint, count: int) -> float | None:
    """Return the factor that turns A's values into B's, or None if there is none.

    Rounding errors point in all directions, so they do not look like this unless a single value dominates.
    """
    is_spread_out = count >= _FEWEST_SCALED_VALUES and a.min != a.max and max(a.max, -a.min) < 0.8 * a.norm
    if not is_spread_out or a.gaps_hash != b.gaps_hash or not a.projected_norm:
        return None
    projections_a = a.read_projections()
    projections_b = b.read_projections()
    distance = min(math.dist(projections_a, projections_b), math.hypot(*projections_b))
    ratio = b.projected_norm / a.projected_norm
    for factor in (ratio, -ratio):
        scaled = [factor * projection for projection in projections_a]
        if math.dist(scaled, projections_b) < _MOST_UNSCALED_SHARE * distance:
            return factor
    return None


def is_reordering(a: ValueFingerprint, b: ValueFingerprint, count: int) -> bool:
    """Return whether B seems to have A's values in another order: they are far apart, but their sums are equal."""
    distance = a.distance_to(b)
    if a.gaps_hash or (a.min, a.max) != (b.min, b.max) or distance < 100 * _SUM_NOISE * a.norm:
        return False
    # Rounding errors of this size would move the sum by about `distance`, and the norm by about one value's error.
    is_sum_equal = abs(a.mean - b.mean) * count <= _SUM_NOISE * (a.norm + abs(a.mean) * count)
    return is_sum_equal and abs(a.norm - b.norm) <= _SUM_NOISE * a.norm


def describe_error(a: ValueFingerprint, b: ValueFingerprint, estimate: ErrorEstimate) -> str:
    """Return a phrase that says how two fingerprints differ."""
    if a.gaps_hash != b.gaps_hash and estimate.error == math.inf:
        if (a.nan, a.inf) != (b.nan, b.inf):
            return f"{a.nan:,} NaN and {a.inf:,} Inf in A, {b.nan:,} NaN and {b.inf:,} Inf in B"
        return "its NaN, Inf or mask values lie in other places"
    if estimate.count == 1:
        return f"{a.max:.9g} in A, {b.max:.9g} in B"
    size = f"relative error about {estimate.relative_error:.1g}"
    if is_reordering(a, b, estimate.count):
        return f"the same values in another order; {size}"
    if factor := find_scale(a, b, estimate.count):
        return f"B is {factor:.6g} times A"
    return f"{size}; norm {a.projected_norm:.6g} in A, {b.projected_norm:.6g} in B"
