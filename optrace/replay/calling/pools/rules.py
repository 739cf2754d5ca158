"""How a kernel and a reference are run differently on a case that has pools.

A *pool* is a tensor of which a call touches only some rows, the *named* ones. On the host, its other rows cost no
memory. On a device, and in a copy or a gradient of the pool, they do, and in float64 they cost up to eight times as
much. A *widened* case is one whose floats were made float64. An `ObservedCall` holds all that one call returned or
changed, and its `out_of_bounds_write` says where the call wrote outside its tensors.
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
        """Whether the rows that are not named get NaN, and not an ordinary number.

        A reference gets NaN only if replay has had to guess the named rows, so that its result shows a wrong guess.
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

    def review(self, observation: ObservedCall, stray_write: str | None) -> None:
        """Make a write to a row that is not named the observation's overrun.

        Raises `Unsupported` if a reference has touched such a row, since the case then lacks what the call needs.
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
