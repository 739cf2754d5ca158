"""Observing the gradients that one implementation (a kernel or a reference) gives, on newly built arguments.

A `GradientRequest` says which inputs get a gradient, and into which outputs an *incoming* gradient is sent. An output
has a *graph* if its framework can send a gradient back from it. A `PreparedCall` holds the arguments for one call. A
*live* tensor is the framework's own object, and an `ObservedValue` has a tensor's description and values.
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
from optrace.replay.calling.pools.gradients import check_gradients_fit_in_memory, find_stray_gradient, observe_gradient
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
    out_of_bounds_write: str | None = None  # a message that says where either pass wrote outside those tensors


@dataclass(frozen=True)
class GradientObserver:
    """Runs the forward and the backward pass of an implementation, and returns the gradients."""

    implementation: Implementation
    device: str | None
    stage_monitor: StageMonitor  # is told each stage of the work, so that a crash can be traced to its cause
    stage: ProcessStage  # what the monitor is told while the implementation runs
    time_limit: float | None = None  # seconds for the two passes, in place of the usual timeout
    # If this is set, it takes the frameworks of the arguments, and returns the compiled function to run.
    compiled_for: Callable[[set[str]], Function] | None = None

    def observe(self, case: Case, request: GradientRequest) -> ObservedGradients:
        """Run both passes once, on a case that has the incoming gradients among its inputs.

        Raises `FunctionRaised` if the backward pass raises, and `NoBackwardPass` if the function has no backward pass.
        """
        check_gradients_fit_in_memory(case, request.inputs)
        is_reference = self.stage in (ProcessStage.REFERENCE_BACKWARD, ProcessStage.REFERENCE_IN_DOUBLE)
        prepared_call = PreparedCall(case, self.implementation, self.device, self.stage_monitor, is_reference)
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
            inputs = [prepared_call.descriptions[name] for name in request.inputs]
            gradients = _backward_with_new_memory_as_nan(passes, inputs)
            observed.gradients = {
                name: observe_gradient(live, prepared_call.descriptions[name]) for name, live in gradients.items()
            }
            # If the call touches only some rows of an input, a gradient in any other row counts as out of bounds.
            observed.out_of_bounds_write = find_stray_gradient(
                gradients, prepared_call.descriptions, request.outputs.values()
            )

        self.stage_monitor.begin_stage(self.stage, self.time_limit)
        try:
            observation = prepared_call.call_and_observe(run_both_passes)
        except FunctionRaised as error:
            _raise_if_not_differentiable(error, is_in_backward=bool(observed.outputs_with_graph))
            raise
        finally:
            self.stage_monitor.begin_stage(ProcessStage.OPTRACE_WORK)
        observed.changed = tuple(observation.changed_inputs)
        observed.out_of_bounds_write = observation.out_of_bounds_write or observed.out_of_bounds_write
        return observed


def _backward_with_new_memory_as_nan(passes: BothPasses, inputs: list[Tensor]) -> LiveTensors:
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
