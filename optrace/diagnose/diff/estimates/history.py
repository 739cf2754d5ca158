"""What the calls so far have shown about the errors in two runs, and so about the inputs of the next call.

`--stats` logs a *fingerprint*, which is a few numbers, in place of the values of each result. It logs few fingerprints
of inputs. So an input is usually given the error of the earlier result that lies at the same address. Each
`pid` and address here belongs to the same one of the two runs, which is usually B.

An `Operand` is one of a call's inputs or outputs, and an `ErrorEstimate` says how it differs between run A and run B.
Its `error` and `magnitude` are the root mean squares of B - A and of A, and `relative_error` is their ratio.
An estimate `is_inherited` if it comes from a difference that is more than rounding. By `severity_key`, inherited errors
are the worst, and then large ones.
"""

import math
from collections import deque

from msgspec.structs import replace

from optrace.diagnose.diff.differences import coarsest_dtype
from optrace.diagnose.diff.estimates.errors import ErrorEstimate, PairedFingerprints
from optrace.diagnose.memory_map import MemoryMap
from optrace.diagnose.operands import Operand
from optrace.model.dtypes import DTYPES
from optrace.runtime.bounded_cache import BoundedCache

_RECENT_RESULTS = 4


class ErrorHistory:
    """The errors of the results so far. Inherited errors do not count as rounding errors."""

    def __init__(self) -> None:
        self.largest_rounding_error = 0.0  # the largest relative error that rounding has given a result
        # The least precise dtype that one run has used at a place where the other run did not.
        self.coarsest_one_sided_dtype: str | None = None
        self._recent_rounding_errors: deque[float] = deque([0.0], maxlen=_RECENT_RESULTS)
        self._by_address: MemoryMap[ErrorEstimate] = MemoryMap()  # the error of the latest result at each address
        self._by_hashes: BoundedCache[tuple[str, str], ErrorEstimate] = BoundedCache(1 << 16)

    @property
    def recent_rounding_error(self) -> float:
        """The largest relative error among the latest results. It is assumed for an input of unknown origin."""
        return max(self._recent_rounding_errors)

    @property
    def one_sided_dtype_eps(self) -> float:
        """The distance from 1 to the next number in `coarsest_one_sided_dtype`, or 0 if there is no such dtype."""
        return 0.0 if self.coarsest_one_sided_dtype is None else DTYPES[self.coarsest_one_sided_dtype].eps

    def note_dtypes(self, dtype_a: str, dtype_b: str) -> None:
        if dtype_a != dtype_b:
            self.coarsest_one_sided_dtype = coarsest_dtype(self.coarsest_one_sided_dtype, dtype_a, dtype_b)

    def note_result(self, hashes: tuple[str, str], estimate: ErrorEstimate) -> None:
        """Remember the error of a result whose fingerprints in A and in B have these hashes."""
        if estimate.error:
            self._by_hashes.put(hashes, estimate)
        # Values that are only noise, as in a sum whose terms cancel, have a huge relative error.
        is_untypical = estimate.are_values_only_noise or estimate.is_inherited or estimate.has_whole_numbers
        if estimate.error and not is_untypical:
            self._recent_rounding_errors.append(estimate.relative_error)
            self.largest_rounding_error = max(self.largest_rounding_error, estimate.relative_error)

    def note_unpaired_result(self, result: Operand, input_errors: list[ErrorEstimate]) -> ErrorEstimate | None:
        """Note the result of a call that only one run made, and return the error to assume for that result.

        Such a call adds one rounding that the other run lacks. It is often a cast, so it also passes on the error of
        any input that has as many elements as the result. `input_errors` are the errors of the call's inputs.
        """
        tensor = result.tensor
        if tensor is None or result.fingerprint is None or not DTYPES[tensor.dtype].is_float_or_complex:
            return None
        self.coarsest_one_sided_dtype = coarsest_dtype(self.coarsest_one_sided_dtype, tensor.dtype)
        rounding = max(DTYPES[tensor.dtype].eps / 2, self.recent_rounding_error)
        self._recent_rounding_errors.append(rounding)
        self.largest_rounding_error = max(self.largest_rounding_error, rounding)
        passed_on = [error for error in input_errors if error.count == tensor.count and error.relative_error > rounding]
        worst = max(passed_on, key=ErrorEstimate.severity_key, default=ErrorEstimate(rounding, magnitude=1.0))
        # `projected_norm` is the norm without NaN, Inf, and the hugely negative values of an attention mask.
        magnitude = result.fingerprint.projected_norm / math.sqrt(max(tensor.count, 1))
        error = worst.relative_error * magnitude if magnitude else 0.0
        # `is_near_zero` says that some values may be tiny, so that dividing by them would blow up any error.
        return ErrorEstimate(
            error, magnitude, tensor.count, is_near_zero=True, are_values_only_noise=worst.are_values_only_noise
        )

    def note_equal_result(self, pid: int, result: Operand) -> None:
        """Remember that a result is the same in both runs."""
        if result.tensor is not None and result.fingerprint is not None:
            has_whole_numbers = not DTYPES[result.tensor.dtype].is_float_or_complex
            both = PairedFingerprints(result.fingerprint, result.fingerprint, result.tensor.count, has_whole_numbers)
            # The error is 0, but the estimate also has the size of the values.
            self.note_error_at_address(pid, result, both.estimate_error(may_attention_masks_differ=False))

    def note_error_at_address(self, pid: int, operand: Operand, estimate: ErrorEstimate | None) -> None:
        """Remember the error of the values at an operand's address. None says that it is not known."""
        self._by_address.write(pid, operand, estimate)

    def find_by_hashes(self, hashes: tuple[str, str]) -> ErrorEstimate | None:
        """Return the error of the earlier result whose fingerprints in A and in B had these hashes, if there is one."""
        return self._by_hashes.get(hashes)

    def find_by_address(self, pid: int, operand: Operand) -> ErrorEstimate | None:
        """Return the error of an input: the worst of the earlier results that lie in its memory. None if none does."""
        sources = self._by_address.read(pid, operand)
        if not sources or operand.tensor is None:
            return None
        worst = max(sources, key=ErrorEstimate.severity_key)
        return replace(worst, count=operand.tensor.count)
