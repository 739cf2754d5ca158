"""Further results of a case's call, which show how much error rounding causes. Each is made only when asked for.

An `ObservedCall` holds all that one call returned or changed. A *nudge* multiplies the inputs by random factors, mostly
near 1, to show how sensitive the op is.
"""

from collections.abc import Callable
from functools import cached_property

from optrace.metrics.default.nudges import InputNudge
from optrace.model.errors import CaseError, Unsupported
from optrace.replay.calling.exceptions import FunctionRaised
from optrace.replay.calling.observing import observe_recording
from optrace.replay.calling.widening import can_widen, with_nudged_inputs
from optrace.replay.checking.observation import ObservedCall
from optrace.replay.reference import Reference
from optrace.store.case import Case


class CaseEvidence:
    """Gives the reference's call in float64, the recorded call, and the kernel's call on nudged inputs.

    Without `reference` there is no call in float64, and without `run_kernel` there is no call on nudged inputs.
    """

    def __init__(
        self, case: Case, reference: Reference | None, run_kernel: Callable[[Case], ObservedCall] | None = None
    ) -> None:
        self._case = case
        self._reference = reference
        self._reference_call_by_nudge: dict[InputNudge | None, ObservedCall | None] = {}
        self._run_kernel = run_kernel
        self._kernel_call_by_nudge: dict[InputNudge, ObservedCall | None] = {}

    def observe_reference_in_double(self, nudge: InputNudge | None = None) -> ObservedCall | None:
        """Return what the reference does in float64, or None if that fails or would be no more precise.

        If `nudge` is None, the inputs keep their values.
        """
        if nudge not in self._reference_call_by_nudge:
            self._reference_call_by_nudge[nudge] = self._run_in_double(nudge)
        return self._reference_call_by_nudge[nudge]

    def observe_nudged_kernel(self, nudge: InputNudge) -> ObservedCall | None:
        """Return what the kernel does with changed inputs of the same dtypes, or None if it refuses them."""
        if nudge not in self._kernel_call_by_nudge:
            self._kernel_call_by_nudge[nudge] = self._run_nudged_kernel(nudge)
        return self._kernel_call_by_nudge[nudge]

    def observe_recording(self) -> ObservedCall | None:
        """Return the recorded call with its values, or None if the kernel's inputs are not the recorded ones."""
        return self._recording

    def _run_in_double(self, nudge: InputNudge | None) -> ObservedCall | None:
        # `can_widen` is false if no tensor of the case is a float narrower than float64.
        if self._reference is None or not can_widen(self._case.record):
            return None
        try:
            return self._reference.run_in_double(nudge)
        except Unsupported:  # The reference declined these inputs, or raised.
            return None

    def _run_nudged_kernel(self, nudge: InputNudge) -> ObservedCall | None:
        if self._run_kernel is None:
            return None
        try:
            return self._run_kernel(with_nudged_inputs(self._case, nudge)).copied()
        except (FunctionRaised, Unsupported):
            return None

    @cached_property
    def _recording(self) -> ObservedCall | None:
        record = self._case.record
        # The recorded results apply only if that call returned, and its inputs can be rebuilt with the same values.
        if not (record.outcome and record.status == "ok" and record.has_exact_inputs):
            return None
        try:
            return observe_recording(self._case, with_values=True)
        except CaseError:  # The values cannot be read. The reference can judge the case without them.
            return None
