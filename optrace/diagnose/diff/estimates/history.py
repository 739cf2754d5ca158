"""What the calls so far have shown about the errors in two runs, and so about the inputs of the next call.

A log has few fingerprints of inputs. An input's error is mostly that of the result that it came from, which is found
by its address. An `ErrorEstimate` says how one operand differs between the runs. An operand is one of a call's
inputs or outputs, and its fingerprint is a few numbers that stand for its values.

An estimate `is_inherited` if it comes from a real difference, which is one that is more than rounding. It
`is_mostly_rounding_noise` if the values are themselves mostly rounding errors, and `has_whole_numbers` if they are
integers or booleans. Its `severity_key` is a sort key: inherited errors are the worst, and then large ones. A
`MemoryMap` keeps a note about the latest result at each address.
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
    """The errors of the results so far. Those that are inherited from a real difference do not count as rounding."""

    def __init__(self) -> None:
        self.largest_rounding = 0.0  # the largest relative error that rounding has given a result
        # the coarsest dtype that one run has used where the other did not
        self.coarsest_one_sided_dtype: str | None = None
        self._recent_rounding: deque[float] = deque([0.0], maxlen=_RECENT_RESULTS)
        self._by_address: MemoryMap[ErrorEstimate] = MemoryMap()
        self._by_hashes: BoundedCache[tuple[str, str], ErrorEstimate] = BoundedCache(1 << 16)

    @property
    def recent_rounding(self) -> float:
        """The relative error to expect of an input whose source is not known."""
        return max(self._recent_rounding)

    @property
    def one_sided_dtype_eps(self) -> float:
        return 0.0 if self.coarsest_one_sided_dtype is None else DTYPES[self.coarsest_one_sided_dtype].eps

    def note_dtypes(self, dtype_a: str, dtype_b: str) -> None:
        if dtype_a != dtype_b:
            self.coarsest_one_sided_dtype = coarsest_dtype(self.coarsest_one_sided_dtype, dtype_a, dtype_b)

    def note_result(self, hashes: tuple[str, str], estimate: ErrorEstimate) -> None:
        """Remember the error of a result whose fingerprints in A and in B have these hashes."""
        if estimate.error:
            self._by_hashes.put(hashes, estimate)
        if estimate.error and not (
            estimate.is_mostly_rounding_noise or estimate.is_inherited or estimate.has_whole_numbers
        ):
            self._recent_rounding.append(estimate.relative_error)
            self.largest_rounding = max(self.largest_rounding, estimate.relative_error)

    def note_unpaired_result(self, result: Operand, sources: list[ErrorEstimate]) -> ErrorEstimate | None:
        """Note that only one run has made this result, and so has rounded it. Return the error to assume for it.

        `sources` are the errors of the call's inputs. One of the result's size is passed on, as a cast passes it on.
        """
        tensor = result.tensor
        if tensor is None or result.fingerprint is None or not DTYPES[tensor.dtype].is_float_or_complex:
            return None
        self.coarsest_one_sided_dtype = coarsest_dtype(self.coarsest_one_sided_dtype, tensor.dtype)
        rounding = max(DTYPES[tensor.dtype].eps / 2, self.recent_rounding)
        self._recent_rounding.append(rounding)
        self.largest_rounding = max(self.largest_rounding, rounding)
        alike = [source for source in sources if source.count == tensor.count and source.relative_error > rounding]
        worst = max(alike, key=ErrorEstimate.severity_key, default=ErrorEstimate(rounding, 1.0))
        # `projected_norm` is the norm without NaN, Inf, and the hugely negative values of an attention mask.
        magnitude = result.fingerprint.projected_norm / math.sqrt(max(tensor.count, 1))
        error = worst.relative_error * magnitude if magnitude else 0.0
        # `is_near_zero` says that some values may be tiny, so that dividing by them would blow up any error.
        return ErrorEstimate(
            error, magnitude, tensor.count, is_near_zero=True, is_mostly_rounding_noise=worst.is_mostly_rounding_noise
        )

    def note_equal_result(self, pid: int, result: Operand) -> None:
        """Remember that a result is the same in both runs."""
        if result.tensor is not None and result.fingerprint is not None:
            has_whole_numbers = not DTYPES[result.tensor.dtype].is_float_or_complex
            both = PairedFingerprints(result.fingerprint, result.fingerprint, result.tensor.count, has_whole_numbers)
            # The error is 0, but the estimate also has the size of the values.
            self.note_memory(pid, result, both.estimate_error(may_masks_differ=False))

    def note_memory(self, pid: int, operand: Operand, estimate: ErrorEstimate | None) -> None:
        """Remember the error of the values at an operand's address. None says that it is not known."""
        self._by_address.write(pid, operand, estimate)

    def find_by_hashes(self, hashes: tuple[str, str]) -> ErrorEstimate | None:
        return self._by_hashes.get(hashes)

    def find_by_address(self, pid: int, operand: Operand) -> ErrorEstimate | None:
        """Return the error of an input, if earlier results lie in its memory. Of several, the worst counts."""
        sources = self._by_address.read(pid, operand)
        if not sources or operand.tensor is None:
            return None
        worst = max(sources, key=ErrorEstimate.severity_key)
        return replace(worst, count=operand.tensor.count)
