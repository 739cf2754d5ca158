"""A gradient reference: the trusted source that says which gradients a case's inputs should get.

A `GradientRequest` says which inputs get a gradient, and into which outputs one is sent. A *nudge* changes all float
inputs slightly, and a *jitter* changes only those that it names. A `StageMonitor` is told when the reference runs, so
that a crash there is not blamed on the kernel.
"""

from dataclasses import dataclass
from typing import Protocol, TypeAlias

from optrace.metrics.default.nudges import InputNudge
from optrace.model.errors import Unsupported
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.exceptions import FunctionRaised
from optrace.replay.calling.widening import widen, with_every_step_in_double
from optrace.replay.gradients.incoming import with_incoming_gradients
from optrace.replay.gradients.jitter import Jitter, with_jitter
from optrace.replay.gradients.observing import GradientObserver, ObservedGradients
from optrace.replay.gradients.passes import NoBackwardPass
from optrace.replay.gradients.request import GradientRequest
from optrace.replay.monitor import ProcessStage, StageMonitor
from optrace.store.case import Case

SmallChange: TypeAlias = InputNudge | Jitter | None  # None leaves the inputs as they are.


class GradientReference(Protocol):
    """The trusted gradients for one case. Both methods raise `NoBackwardPass` if there are none."""

    @property
    def is_builtin(self) -> bool:
        """Whether the gradients are those of a framework's own op, and not of a function of the user's."""

    def observe(self, request: GradientRequest) -> ObservedGradients:
        """Return the gradients for the case's inputs."""

    def observe_in_double(self, request: GradientRequest, change: SmallChange) -> ObservedGradients:
        """Return the gradients for the case's inputs in double precision, after `change` is applied to them."""


@dataclass(frozen=True)
class FunctionGradients:
    """A gradient reference that differentiates a function in this process, each time that it is asked."""

    implementation: Implementation
    case: Case
    device: str | None
    stage_monitor: StageMonitor

    @property
    def is_builtin(self) -> bool:
        return self.implementation.is_builtin

    def observe(self, request: GradientRequest) -> ObservedGradients:
        return self._run(self._case_with_incoming_gradients(request), request, ProcessStage.REFERENCE_BACKWARD)

    def observe_in_double(self, request: GradientRequest, change: SmallChange) -> ObservedGradients:
        case = self._case_with_incoming_gradients(request)
        # `widen` returns the case in float64, and applies a nudge if it is given one.
        case = with_jitter(widen(case), change) if isinstance(change, Jitter) else widen(case, change)
        try:
            return self._run(case, request, ProcessStage.REFERENCE_IN_DOUBLE)
        except NoBackwardPass:  # Perhaps the function mixes its inputs with narrower floats.
            return self._run(with_every_step_in_double(case), request, ProcessStage.REFERENCE_IN_DOUBLE)

    def _case_with_incoming_gradients(self, request: GradientRequest) -> Case:
        # The gradients that are sent into the outputs become further inputs of the case.
        return with_incoming_gradients(self.case, request.outputs, is_contiguous=True)

    def _run(self, case: Case, request: GradientRequest, stage: ProcessStage) -> ObservedGradients:
        # A built-in op runs on the CPU, because its version on the device may be the very kernel that is judged.
        device = "cpu" if self.is_builtin else self.device
        try:
            return GradientObserver(self.implementation, device, self.stage_monitor, stage).observe(case, request)
        except FunctionRaised as error:
            raise NoBackwardPass(f"its backward pass raised {error}") from error
        except Unsupported as error:
            raise NoBackwardPass(f"it declines the case ({error})") from error
