"""Telling differences between two runs that rounding explains from those that it does not.

An *operand* is one tensor or plain value among a call's arguments or results. An `OperandPair` has the same operand as
`a` in run A and as `b` in run B.

An `OperandDifference` says how far apart the two are. Its `error` is the root mean square of B - A, its `magnitude` is
that of A, and its `relative_error` is their ratio. Its `agreement` is "close" if the values differ, but by no more than
the user's limits or rounding allow.
"""

import math
from collections.abc import Iterable

from optrace.diagnose.diff.differences import OperandDifference, coarsest_dtype
from optrace.diagnose.diff.operand_pairs import OperandPair
from optrace.runtime.bounded_cache import BoundedCache

# If a correct op's inputs agree to n digits in the two runs, its outputs agree to at least this share of n digits.
_SHARE_OF_DIGITS_KEPT = 2 / 3
_MAX_ERROR_FACTOR = 8  # A correct op may also make any error this many times larger.


class RoundingHistory:
    """What the calls so far have shown about the rounding in two runs."""

    def __init__(self) -> None:
        # The least precise dtype that one run has had for a tensor for which the other run had another dtype.
        self.coarsest_one_sided_dtype: str | None = None
        # The values that are known to differ by rounding alone, as a set of each pair's `hash_of_both_values`.
        self._rounded_values: BoundedCache[int, bool] = BoundedCache(1 << 20)
        self._largest_error = 0.0  # the largest relative error among those values
        self.revision = 0  # It grows whenever the history changes.

    def note_dtypes(self, pairs: list[OperandPair]) -> None:
        """Update `coarsest_one_sided_dtype` from each pair whose two tensors have different dtypes."""
        for pair in pairs:
            if pair.a is None or pair.b is None or pair.a.tensor is None or pair.b.tensor is None:
                continue
            if pair.a.tensor.dtype != pair.b.tensor.dtype:
                coarsest = coarsest_dtype(self.coarsest_one_sided_dtype, pair.a.tensor.dtype, pair.b.tensor.dtype)
                if coarsest != self.coarsest_one_sided_dtype:
                    self.coarsest_one_sided_dtype = coarsest
                    self.revision += 1

    def note_rounded(self, pairs: list[OperandPair], differences: dict[str, OperandDifference]) -> None:
        """Remember that these operands differ by rounding alone. `differences` is keyed by the pairs' names."""
        for pair in pairs:
            difference = differences[pair.name]
            is_known = (
                pair.hash_of_both_values in self._rounded_values and difference.relative_error <= self._largest_error
            )
            if difference.error and not is_known:
                self.revision += 1
                self._rounded_values.put(pair.hash_of_both_values, True)
                self._largest_error = max(self._largest_error, difference.relative_error)

    def is_only_rounding(self, pair: OperandPair, difference: OperandDifference, has_earlier_difference: bool) -> bool:
        """Return whether an input differs by no more than rounding.

        `has_earlier_difference` says that an earlier call has made a difference that is more than rounding. Views and
        unrecorded code hide where a value came from. So after such a call, any value that differs, however slightly, is
        taken to inherit that difference, unless it is known to differ by rounding alone.
        """
        if not difference.error or pair.hash_of_both_values in self._rounded_values:
            return True
        # One run's values may be exactly the other's, rounded to another dtype.
        if difference.is_only_cast and difference.agreement == "close":
            return True
        if has_earlier_difference:
            return False
        if difference.agreement == "close":
            return True
        # Unrecorded code may have amplified an earlier rounding error.
        return difference.relative_error <= min(largest_amplified_error(self._largest_error), 1)


def could_inputs_explain(inputs: Iterable[OperandDifference], output: OperandDifference) -> bool:
    """Return whether a correct op could turn the differences in its inputs into this difference in an output."""
    inexact_inputs = [difference for difference in inputs if difference.error]
    if output.has_whole_numbers:  # The smallest change in an input can flip an index or a flag.
        return bool(inexact_inputs)
    return any(output.error <= _largest_output_error(difference, output) for difference in inexact_inputs)


def _largest_output_error(source: OperandDifference, output: OperandDifference) -> float:
    """Return the largest error that a correct op could put in `output`, given the error in its input `source`."""
    error_if_scaled = largest_amplified_error(source.relative_error) * output.magnitude
    # The terms of a sum may cancel, so that the sum is small while their errors still add up.
    terms_per_sum = max(source.element_count / output.element_count, 1)
    error_if_summed = source.error * math.sqrt(terms_per_sum)
    # An exponential turns an absolute error into a relative one.
    error_if_exponentiated = source.error * output.magnitude
    return max(error_if_scaled, _MAX_ERROR_FACTOR / 2 * error_if_summed, _MAX_ERROR_FACTOR / 2 * error_if_exponentiated)


def largest_amplified_error(relative_error: float) -> float:
    """Return the largest relative error that a correct op's output may have, if its input has this relative error."""
    return max(math.pow(relative_error, _SHARE_OF_DIGITS_KEPT), _MAX_ERROR_FACTOR * relative_error)
