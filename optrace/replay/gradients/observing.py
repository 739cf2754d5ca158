"""Observing the gradients that one implementation gives, on newly built arguments.

A `GradientRequest` says which inputs get a gradient, and into which outputs an *incoming* gradient is sent. An output
has a *graph* if its framework can send a gradient back from it. A `PreparedCall` holds the arguments for one call.
A `StageMonitor` is told each stage of the work, so that a crash can be traced to its cause.
An `ObservedValue` is one value that a call gave, with its description (`tensor`) and its values (`array`).
A *live* tensor is the framework's own object, and not its description in the case.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from optrace.model.protocols import Function
from optrace.model.record import Tensor
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.allocations import poisoned_allocations
from optrace.replay.calling.devices import accelerators_of
from optrace.replay.calling.exceptions import FunctionRaised
from optrace.replay.calling.pools.gradients import check_gradients_fit, find_stray_gradient, observe_gradient
from optrace.replay.calling.prepared_call import PreparedCall
from optrace.replay.checking.observation import ObservedValue
from optrace.replay.gradients.passes import BothPasses, LiveTensors, NoBackwardPass
from optrace.replay.gradients.request import GradientRequest
from optrace.replay.monitor import ProcessStage, StageMonitor
from optrace.store.case import Case


@dataclass
class ObservedGradients:
    """All that one forward and backward pass gave."""

    gradients: dict[str, ObservedValue] = field(default_factory=dict)  # by input; one that got no gradient is left out
    outputs_with_graph: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()  # the inputs and the incoming gradients that either pass wrote to
    overrun: str | None = None  # where either pass wrote outside those tensors


@dataclass(frozen=True)
class GradientObserver:
    """An implementation, and how to run it."""

    implementation: Implementation
    device: str | None
    monitor: StageMonitor
    stage: ProcessStage  # what the monitor is told while the implementation runs
    time_limit: float | None = None  # seconds for the two passes, in place of the usual timeout
    # This returns the function to run in place of the implementation's, given the frameworks of the arguments.
    compiled_for: Callable[[set[str]], Function] | None = None

    def observe(self, case: Case, request: GradientRequest) -> ObservedGradients:
        """Run both passes once, on a case that has the incoming gradients among its inputs.

        Raises `FunctionRaised` if the backward pass raises, and `NoBackwardPass` if there is none.
        """
        check_gradients_fit(case, request.inputs)
        is_reference = self.stage in (ProcessStage.REFERENCE_BACKWARD, ProcessStage.REFERENCE_IN_DOUBLE)
        prepared_call = PreparedCall(case, self.implementation, self.device, self.monitor, is_reference)
        function = self.compiled_for(prepared_call.frameworks) if self.compiled_for else self.implementation.function
        observed = ObservedGradients()

        def run_both_passes(*args: Any, **kwargs: Any) -> None:
            passes = BothPasses(
                case.record,
                request,
                self.implementation,
                function,
                self.device,
                prepared_call.live_tensors,
                list(args),
                kwargs,
            )
            outputs = passes.forward()
            observed.outputs_with_graph = tuple(name for name in request.outputs if name in outputs)
            gradients = _backward_into_nan_memory(passes, [prepared_call.descriptions[name] for name in request.inputs])
            observed.gradients = {
                name: observe_gradient(live, prepared_call.descriptions[name]) for name, live in gradients.items()
            }
            # If the call touches only some rows of an input, a gradient in any other row counts as a stray write.
            observed.overrun = find_stray_gradient(gradients, prepared_call.descriptions, request.outputs.values())

        self.monitor.begin_stage(self.stage, self.time_limit)
        try:
            observation = prepared_call.call_and_observe(run_both_passes)
        except FunctionRaised as error:
            _raise_if_not_differentiable(error, is_in_backward=bool(observed.outputs_with_graph))
            raise
        finally:
            self.monitor.begin_stage(ProcessStage.OPTRACE_WORK)
        observed.changed = tuple(observation.changed_inputs)
        observed.overrun = observation.out_of_bounds_write or observed.overrun
        return observed


def _backward_into_nan_memory(passes: BothPasses, inputs: list[Tensor]) -> LiveTensors:
    """Run the backward pass while new memory starts as NaN, which shows if part of a gradient is left unwritten."""
    # `cut_to_touched_rows` is the rows of the tensor that the call touches, which are usually all.
    sizes = [tensor.cut_to_touched_rows.nbytes for tensor in inputs]
    with poisoned_allocations(accelerators_of(inputs), sizes):
        return passes.backward()


def _raise_if_not_differentiable(error: FunctionRaised, is_in_backward: bool) -> None:
    """Raise `NoBackwardPass` if the exception shows that there is no backward pass, and not that it is faulty."""
    if isinstance(error.__cause__, NoBackwardPass):
        raise NoBackwardPass(str(error.__cause__)) from error
    if not is_in_backward:  # The same call returned when it was not differentiated.
        raise NoBackwardPass(f"differentiating it raised {error}") from error
    if isinstance(error.__cause__, NotImplementedError):
        raise NoBackwardPass(f"its backward pass is not implemented ({error.__cause__})") from error
