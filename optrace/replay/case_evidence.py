"""Other results of a case's call, which show how much error rounding makes in it. Each is made only when asked for.

An `Observation` holds all that one call returned or changed. A *precise* one comes from running the reference on
float64 inputs. A *nudge* multiplies those inputs by random factors near 1, to show how sensitive the op is.
"""

from functools import cached_property

from optrace.metrics.default.nudges import Nudge
from optrace.model.errors import CaseError, Unsupported
from optrace.replay.calling.observing import observe_recording
from optrace.replay.calling.widening import can_widen
from optrace.replay.checking.observation import Observation
from optrace.replay.reference import Reference
from optrace.store.case import Case


class CaseEvidence:
    """The precise observations and the recorded one of a case. Without a reference, there are no precise ones."""

    def __init__(self, case: Case, reference: Reference | None) -> None:
        self._case = case
        self._reference = reference
        self._precise: dict[Nudge | None, Observation | None] = {}

    def observe_precisely(self, nudge: Nudge | None) -> Observation | None:
        """Return what the reference does in float64, or None if that fails or would be no more precise."""
        if nudge not in self._precise:
            self._precise[nudge] = self._run_in_double(nudge)
        return self._precise[nudge]

    def observe_recording(self) -> Observation | None:
        """Return the recorded call with its values, or None if the kernel's inputs are not the recorded ones."""
        return self._recording

    def _run_in_double(self, nudge: Nudge | None) -> Observation | None:
        if self._reference is None or not can_widen(self._case.record):
            return None
        try:
            return self._reference.observe_in_double(nudge)
        except Unsupported:
            return None

    @cached_property
    def _recording(self) -> Observation | None:
        record = self._case.record
        if not (record.outcome and record.status == "ok" and record.has_exact_inputs):
            return None
        try:
            return observe_recording(self._case, with_values=True)
        except CaseError:  # The reference can judge the case without these values.
            return None
