"""A reference: the trusted function, or stored answers, that say what a case's call should do.

It answers with an `ObservedCall`, which holds all that one call returned or changed. A *built-in* reference is a
framework's own op. A *nudge* is a slight random change of the input values. Raising `Unsupported` declines a case, and
`FunctionRaised` wraps an exception from the user's function.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from optrace.metrics.default.nudges import InputNudge
from optrace.model.errors import MissingDtype, Unsupported
from optrace.model.protocols import Function
from optrace.replay.binding.implementation import Implementation, MistypedName
from optrace.replay.calling.devices import accelerators_of
from optrace.replay.calling.exceptions import FunctionRaised
from optrace.replay.calling.prepared_call import PreparedCall
from optrace.replay.calling.widening import can_widen, widen, with_every_step_in_double
from optrace.replay.checking.observation import ObservedCall
from optrace.replay.monitor import ProcessStage, StageMonitor
from optrace.runtime import adapters
from optrace.store.case import Case


class ReferenceRefuses(Unsupported):
    """The error for a reference that gave no answer. That is taken to mean that the input is not valid for the op."""

    def __init__(self, error: FunctionRaised | Unsupported, is_builtin: bool = False) -> None:
        super().__init__(f"the reference refuses the input: {error}")
        # If the reference raised, this names the exception's class and the line that raised it.
        self.class_and_line = error.class_and_line if isinstance(error, FunctionRaised) else ""
        # A reference of the user's that raises, and does not just decline, may be broken.
        self.may_be_broken = isinstance(error, FunctionRaised) and not is_builtin


class Reference(Protocol):
    """The trusted answers for one case. Both methods raise `Unsupported` if there is no answer."""

    @property
    def implementation(self) -> Implementation | None:
        """The function that gives the answers, or None if they were computed earlier."""

    @property
    def is_builtin(self) -> bool:
        """Whether the answers come from a framework's own op, and not from a function of the user's."""

    def run(self) -> ObservedCall:
        """Return what the reference does with the case's inputs."""

    def run_in_double(self, nudge: InputNudge | None = None) -> ObservedCall:
        """Return what the reference does with the case's inputs in double precision, after any nudge."""


@dataclass(frozen=True)
class FunctionReference:
    """A reference that runs a function in this process, each time that it is asked."""

    implementation: Implementation  # the function, and what is known about it
    case: Case
    device: str | None
    stage_monitor: StageMonitor  # is told when the reference runs, so that a crash there is not blamed on the kernel

    @property
    def is_builtin(self) -> bool:
        return self.implementation.is_builtin

    def run(self) -> ObservedCall:
        try:
            return self._run(self.case, ProcessStage.RUNNING_REFERENCE, self.device)
        except ReferenceRefuses:
            record = self.case.record
            ran_on_an_accelerator = record.status == "ok" and accelerators_of(record.tensors.values())
            # A built-in reference runs on the CPU, which lacks many kernels for float16 and float8. So it is tried
            # again in float64. `can_widen` says that some float is not yet float64.
            if self.is_builtin and ran_on_an_accelerator and can_widen(record):
                return self.run_in_double()
            raise

    def run_in_double(self, nudge: InputNudge | None = None) -> ObservedCall:
        case_in_double = widen(self.case, nudge)
        try:
            return self._run(case_in_double, ProcessStage.REFERENCE_IN_DOUBLE, self.device)
        except ReferenceRefuses as refusal:
            if isinstance(refusal.__cause__, MissingDtype):  # The device has no float64.
                return self._run(case_in_double, ProcessStage.REFERENCE_IN_DOUBLE, "cpu")
            if refusal.may_be_broken:  # It raised, perhaps because it mixes its inputs with narrower floats.
                return self._run(
                    with_every_step_in_double(case_in_double), ProcessStage.REFERENCE_IN_DOUBLE, self.device
                )
            raise

    def _run(self, case: Case, stage: ProcessStage, device: str | None) -> ObservedCall:
        # A built-in op runs on the CPU, because its version on the device may be the very kernel that is judged.
        device = "cpu" if self.is_builtin else device
        try:
            # A `PreparedCall` builds the arguments.
            prepared_call = PreparedCall(case, self.implementation, device, self.stage_monitor, is_reference=True)
            self.stage_monitor.begin_stage(stage)
            return prepared_call.call_and_observe(self._function_for(case, prepared_call), copy=True)
        except MistypedName:  # This is a mistake in the user's module, and no refusal of the input.
            raise
        except (FunctionRaised, Unsupported) as error:
            raise ReferenceRefuses(error, self.is_builtin) from error
        finally:
            self.stage_monitor.begin_stage(ProcessStage.OPTRACE_WORK)

    def _function_for(self, case: Case, prepared_call: PreparedCall) -> Function:
        """Return the reference, rewritten if the case asks for every step in double and the framework needs that."""
        function = self.implementation.function
        for framework in prepared_call.frameworks:
            settings = case.record.state.get(framework, {})
            # This is set if the reference raised on float64 inputs. Its steps are then found with the recorded dtypes.
            needs_recorded_dtypes = settings.get("every_step_in_double")
            wants_no_float32 = settings.get("rounding", {}).get("kind") == "no float32"
            if (needs_recorded_dtypes or wants_no_float32) and (adapter := adapters.widening(framework)):
                tensors = self.case.record.tensors if needs_recorded_dtypes else case.record.tensors
                dtypes = {id(prepared_call.live_tensors[name]): tensor.dtype for name, tensor in tensors.items()}
                return adapter.with_every_step_in_double(function, partial(_dtype_of, dtypes))
        return function


def _dtype_of(dtypes_by_id: dict[int, str], live: Any) -> Any:
    """Return the dtype that is listed for a framework's tensor, or else its own."""
    return dtypes_by_id.get(id(live), live.dtype)
