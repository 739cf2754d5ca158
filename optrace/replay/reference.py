"""A reference: something that can be asked what a case's call should do."""

from dataclasses import dataclass
from typing import Protocol

from optrace.metrics.default.cancellation import Nudge
from optrace.model.errors import Unsupported
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.invocation import FunctionRaised, Invocation
from optrace.replay.calling.widening import widen
from optrace.replay.checking.observation import Observation
from optrace.replay.monitor import Monitor, Stage
from optrace.store.case import Case


class Reference(Protocol):
    """The trusted answers for one case. Both methods raise `Unsupported` if there is no answer."""

    @property
    def implementation(self) -> Implementation | None:
        """The function that gives the answers, or None if they were computed earlier."""

    @property
    def is_builtin(self) -> bool:
        """Whether the answers come from a framework's own op, and not from a function of the user's."""

    def observe(self) -> Observation:
        """Return what the reference does with the case's inputs."""

    def observe_in_double(self, nudge: Nudge | None) -> Observation:
        """Return what it does with those inputs in double precision. A nudge changes their values slightly."""


@dataclass(frozen=True)
class FunctionReference:
    """A reference that runs a function in this process, each time that it is asked."""

    implementation: Implementation
    case: Case
    device: str | None
    monitor: Monitor

    @property
    def is_builtin(self) -> bool:
        return self.implementation.is_builtin

    def observe(self) -> Observation:
        return self._run(self.case)

    def observe_in_double(self, nudge: Nudge | None) -> Observation:
        return self._run(widen(self.case, nudge))

    def _run(self, case: Case) -> Observation:
        # A built-in op runs on the CPU, because its version on the device may be the very kernel that is judged.
        device = "cpu" if self.is_builtin else self.device
        invocation = Invocation(case, self.implementation, device, self.monitor)
        self.monitor.enter(Stage.REFERENCE)
        try:
            return invocation.observe(copy=True)
        except FunctionRaised as error:
            raise refusal_by_reference(error) from error
        finally:
            self.monitor.enter(Stage.PREPARING)


def refusal_by_reference(error: FunctionRaised) -> Unsupported:
    """Return the error for a reference that raised. That is taken to mean that the input is not valid for the op."""
    return Unsupported(f"the reference refuses the input: {error}")
