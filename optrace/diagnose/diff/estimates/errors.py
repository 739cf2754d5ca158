"""Estimating how one tensor differs between run A and run B, from its two fingerprints.

A *fingerprint* is a few numbers that stand for a tensor's values. Among them are *projections*, which are sums of the
values with fixed random weights. The projections leave out NaN, Inf and *mask values*: the hugely negative numbers that
a program fills in, as for attention.

A fingerprint's `distance_to` estimates the norm of B - A from the projections. Its `projected_norm` leaves out mask
values, and its `norm` does not. `nan`, `inf` and `masked` count the values that are left out. `gaps_hash` is a hash of
their places, and is empty if there are none.

An *operand* is one of a call's inputs or outputs. An `OperandPair` has it as `a` in run A and as `b` in run B.
"""

import math
from typing import NamedTuple

import msgspec

from optrace.diagnose.diff.operand_pairs import OperandPair
from optrace.diagnose.fingerprinted_calls import fingerprint_of
from optrace.model.dtypes import DTYPES
from optrace.model.fingerprints import ValueFingerprint

_FEWEST_SCALED_VALUES = 16  # With fewer values, B may look like A times a factor by chance.
_MOST_UNSCALED_SHARE = 0.3  # B counts as A times a factor if the factor leaves at most this share of the error.
_NEAR_ZERO_SHARE = 0.01  # A value is near zero if it is below this share of the tensor's root mean square.
_SUM_NOISE = 1e-6  # Computing a fingerprint changes its sums by up to this share of the norm.


class ErrorEstimate(msgspec.Struct, gc=False):
    """How one operand of run B differs from that of run A."""

    error: float  # the root mean square of B - A; infinite if the shapes differ, or the places of NaN and Inf
    magnitude: float  # the root mean square of A's values
    count: int = 1  # how many values there are
    largest_magnitude: float = 0.0  # the largest absolute value in A
    has_whole_numbers: bool = False  # The values are integers or booleans.
    is_near_zero: bool = False  # Some values may be so small that dividing by them would blow up any error.
    # The values themselves are mostly rounding errors, as in a sum whose terms cancel.
    are_values_only_noise: bool = False
    is_inherited: bool = False  # The error comes from a call that made a difference which is more than rounding.

    @property
    def relative_error(self) -> float:
        if not self.error:
            return 0.0
        return self.error / self.magnitude if self.magnitude else math.inf

    def severity_key(self) -> tuple[bool, float]:
        """Return a key that is largest for the worst error. An inherited one is worse than any rounding."""
        return self.is_inherited, self.relative_error


class PairedFingerprints(NamedTuple):
    """The fingerprints of one tensor in run A and in run B."""

    a: ValueFingerprint
    b: ValueFingerprint
    value_count: int
    has_whole_numbers: bool  # The values are integers or booleans.

    @property
    def hashes(self) -> tuple[str, str]:
        """A key by which the same two tensors are recognised when they reach a later call."""
        return self.a.hash, self.b.hash

    def estimate_error(self, may_attention_masks_differ: bool) -> ErrorEstimate:
        """Return how the tensors differ.

        If `may_attention_masks_differ`, other mask values are no error. Runs in different dtypes fill masks with
        different numbers.
        """
        distance, norm = self._distance_and_norm(may_attention_masks_differ)
        if not distance and self.a.hash != self.b.hash:
            distance = math.ulp(norm)  # The error is too small to be estimated, but it is not 0.
        root_of_count = math.sqrt(max(self.value_count, 1))
        magnitude = norm / root_of_count
        largest_magnitude = max(self.a.max, -self.a.min)
        is_near_zero = max(self.a.min, -self.a.max) < _NEAR_ZERO_SHARE * magnitude
        error = distance / root_of_count
        return ErrorEstimate(
            error, magnitude, self.value_count, largest_magnitude, self.has_whole_numbers, is_near_zero
        )

    def _distance_and_norm(self, may_attention_masks_differ: bool) -> tuple[float, float]:
        """Return the norm of B - A, and the norm that it must be divided by to give the relative error."""
        a, b, _, _ = self
        distance = a.distance_to(b)
        norm = a.projected_norm or b.projected_norm
        distance_with_masks = abs(a.norm - b.norm)
        if a.masked and b.masked:
            # This is true if the relative error is at least as large with the mask values as without them.
            do_masks_differ_most = distance_with_masks > 0 and distance_with_masks * norm >= distance * a.norm
            if do_masks_differ_most and not may_attention_masks_differ:
                return distance_with_masks, a.norm
        elif (a.masked or b.masked) and (a.nan, a.inf) == (b.nan, b.inf) and math.isclose(a.min, b.min, rel_tol=0.1):
            # Both runs have about the same hugely negative values, but they count as mask values in only one run.
            return distance_with_masks, a.norm
        return distance, norm

    def find_scale(self) -> float | None:
        """Return the factor that turns A's values into B's, or None if there is none.

        Rounding errors have either sign, so they do not look like a common factor unless a single value dominates.
        """
        a, b, count, _ = self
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

    def is_reordering(self) -> bool:
        """Return whether B seems to have A's values in another order: they are far apart, but their sums are equal."""
        a, b, count, _ = self
        if a.gaps_hash or (a.min, a.max) != (b.min, b.max) or a.distance_to(b) < 100 * _SUM_NOISE * a.norm:
            return False
        # Rounding errors would move the sum by about the tensors' distance, and the norm by about one value's error.
        is_sum_equal = abs(a.mean - b.mean) * count <= _SUM_NOISE * (a.norm + abs(a.mean) * count)
        return is_sum_equal and abs(a.norm - b.norm) <= _SUM_NOISE * a.norm


def pair_fingerprints(pair: OperandPair) -> PairedFingerprints | None:
    """Return an operand's fingerprints in both runs, or None if some run has neither a fingerprint nor values."""
    if pair.a is None or pair.b is None:
        return None
    a = fingerprint_of(pair.a)
    b = fingerprint_of(pair.b)
    if a is None or b is None:
        return None
    tensor = pair.a.tensor
    if tensor is None:  # a plain number
        return PairedFingerprints(a, b, value_count=1, has_whole_numbers=False)
    return PairedFingerprints(a, b, tensor.count, has_whole_numbers=not DTYPES[tensor.dtype].is_float_or_complex)


def describe_error(fingerprints: PairedFingerprints, estimate: ErrorEstimate) -> str:
    """Return a phrase that says how two fingerprints differ."""
    a, b, count, _ = fingerprints
    if estimate.error == math.inf:
        if (a.nan, a.inf) != (b.nan, b.inf):
            return f"{a.nan:,} NaN and {a.inf:,} Inf in A, {b.nan:,} NaN and {b.inf:,} Inf in B"
        return "its NaN, Inf or mask values lie in other places"
    if count == 1 and a.min == a.max:
        return f"{a.max:.9g} in A, {b.max:.9g} in B"
    size = f"relative error about {estimate.relative_error:.1g}"
    if fingerprints.is_reordering():
        return f"the same values in another order; {size}"
    if factor := fingerprints.find_scale():
        return f"B is {factor:.6g} times A"
    return f"{size}; norm {a.projected_norm:.6g} in A, {b.projected_norm:.6g} in B"
