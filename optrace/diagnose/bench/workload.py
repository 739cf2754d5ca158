"""What one timed call consists of: the op's forward pass, or with `--grad` its forward and backward passes.

An `Implementation` is a kernel, or the trusted reference with which it is compared. A `GradientRequest` says which
inputs get a gradient. `single_call` joins the two passes into one function, and `single_call_case` gives the case for
that function.
"""

from typing import NamedTuple

from optrace.replay.binding.implementation import Implementation
from optrace.replay.gradients.request import GradientRequest
from optrace.replay.gradients.single_call import single_call, single_call_case
from optrace.store.case import Case


class TimedWork(NamedTuple):
    """A recorded case, and the gradients to compute after its forward pass, if any."""

    recorded_case: Case
    gradient_request: GradientRequest | None = None

    def timed_case(self) -> Case:
        """Return the case to call. The gradients that enter the backward pass are among its inputs."""
        if self.gradient_request:
            return single_call_case(self.recorded_case, self.gradient_request)
        return self.recorded_case

    def timed_implementation(self, implementation: Implementation, device: str | None) -> Implementation:
        """Return what to call on `timed_case`, given an implementation of the recorded case.

        With gradients, that is one function which runs the forward pass and then the backward pass.
        """
        if self.gradient_request is None:
            return implementation
        return single_call(implementation, self.recorded_case, self.gradient_request, device)
