"""How a kernel and a reference are run differently on a case that has pools.

A *pool* is a tensor, such as a KV cache, of which a call touches only some rows. On the host, its untouched rows cost
no memory. On a device, and in a copy or a gradient of the pool, they do cost memory, and up to eight times as much in
float64. A *widened* case is one whose floats were made float64. An `ObservedCall` holds all that one call returned or
changed.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from optrace.model.errors import Unsupported
from optrace.model.record import Tensor
from optrace.replay.calling.widening import is_widened
from optrace.replay.checking.observation import ObservedCall, ObservedValue
from optrace.store.case import Case

_MOST_BYTES_IN_DOUBLE = 1 << 30


@dataclass(frozen=True)
class PoolRules:
    """The rules for one call of a kernel, or of a reference, on a case with pools."""

    case: Case
    is_reference: bool

    @property
    def uses_poison(self) -> bool:
        """Whether the untouched rows are filled with NaN, and not with an ordinary number.

        A reference gets NaN only if replay had to guess which rows the call touches. A wrong guess then shows as NaN in
        the reference's result.
        """
        is_guess = any(tensor.rows and tensor.rows.is_guess for tensor in self.case.record.tensors.values())
        return is_guess or not self.is_reference

    def choose_device(self, wanted: str | None) -> str | None:
        """Return the device for the call. Raises `Unsupported` if a widened call would take too much memory on any."""
        record = self.case.record
        pools = [tensor for tensor in record.tensors.values() if tensor.rows]
        if not is_too_large_in_double(self.case, pools):
            return wanted
        results = record.outcome.tensors.values() if record.outcome else ()
        copies = [result for result in results if any(result.shape == pool.shape for pool in pools)]
        if is_too_large_in_double(self.case, copies):
            raise Unsupported("a copy of its pool in float64 would take too much memory")
        return "cpu"

    def report_use_of_untouched_rows(self, observation: ObservedCall, stray_write: str | None) -> None:
        """Put `stray_write`, a message about a write to an untouched row, into the observation as out of bounds.

        Raises `Unsupported` if a reference has read or written such a row, since the case then lacks values that the
        call needs.
        """
        observation.out_of_bounds_write = stray_write or observation.out_of_bounds_write
        if not self.is_reference:
            return
        if stray_write:
            raise Unsupported(f"it {stray_write}")
        outputs = observation.returned_values | observation.changed_inputs | observation.stored_in_arguments
        if self.uses_poison and any(map(_has_nan, outputs.values())):
            raise Unsupported(
                "it gives NaN, and the case does not say which rows the call touches; capture it with GEN_CASE=2"
            )


def is_too_large_in_double(case: Case, tensors: Iterable[Tensor]) -> bool:
    """Return whether the case is widened, and these tensors of it would take too much memory in full."""
    return is_widened(case) and sum(tensor.nbytes for tensor in tensors) > _MOST_BYTES_IN_DOUBLE


def _has_nan(output: ObservedValue) -> bool:
    with np.errstate(invalid="ignore"):
        return output.array is not None and bool((output.array != output.array).any())
