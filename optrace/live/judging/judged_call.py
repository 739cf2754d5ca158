"""Judging one call of the running program.

The inputs are copied before the program's function runs. Afterwards a *second run* is made on the copies: of the kernel
or, if that was swapped in, of the program's own function. A reference of the user's gets another such run. If the
kernel's run does not plainly pass, the call becomes a case in memory, and replay judges it.

A *trial* is replay's way to run and judge one case. A `SignaturePlan` has what is common to the calls that are alike,
and `CallRuns` has the runs of this one. A *group* is those inputs that share memory, or one input by itself.
A run *plainly passes* if a quick test shows that the judge would pass it. A *pool* is a large input of which a call
touches only some rows. The program's *own* function is the one that it called.

In the plan, `swaps` says that the kernel runs in the op's place, `layout` how the inputs are copied, and
`needs_whole_trial` that only replay can call the functions. Its `executor` is the part of replay that makes verdicts.
An input's *role* says whether the op reads or writes it. `runs.has_moved` says that the program's run gave an input
other memory or another shape. *Stored* tensors are those that a function puts into its arguments. `inputs.walk.tensors`
lists the tensors in the arguments, and `one_index_per_device` has the indices of those on a device. An error's `origin`
is where it was raised.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

from optrace.live.judging.assessing import assess_run
from optrace.live.judging.calling import LiveCaller
from optrace.live.judging.copy_buffer import CopyBuffer
from optrace.live.judging.plain_gradients import gradients_plainly_pass
from optrace.live.judging.plain_pass import Demand, have_same_form, input_around, plainly_passes
from optrace.live.judging.runs import CallRuns, FunctionRun
from optrace.live.judging.signature_plan import SignaturePlan
from optrace.live.live_call import DescribedInputs, LiveCall
from optrace.live.live_values import adapter_for, wait_for_device
from optrace.model.errors import CaseError, Unsupported
from optrace.model.protocols import Copyable
from optrace.replay.calling.devices import DeviceFault
from optrace.replay.calling.exceptions import FunctionRaised
from optrace.replay.checking.verdict import Verdict
from optrace.runtime.flatten import ArgumentScanner
from optrace.store.case import Case


class CallVerdict(NamedTuple):
    """The verdict on a call that did not plainly pass, and the call as a case, which reads the live tensors."""

    verdict: Verdict
    case: Case | None = None


class JudgedCall:
    """One call that is to be judged. Make it before the call runs. That raises `Unsupported` if it cannot be judged."""

    def __init__(
        self, call: LiveCall, inputs: DescribedInputs, plan: SignaturePlan, take_buffer: Callable[[], CopyBuffer]
    ) -> None:
        self._call = call
        self._inputs = inputs
        self._plan = plan
        if plan.devices and len(inputs.signature.one_index_per_device) < len(inputs.tensors):
            self._wait_for_input_copies()
        runs = self.runs = CallRuns(inputs, plan.layout)
        self._stored_tensors = call.track_stored_tensors(inputs.signature)
        # If this is set, the program's run is taken to write only those inputs that the op declares as outputs.
        self._trusts_roles = call.op.declares_writes and not plan.swaps
        self._has_second_run = plan.kernel is not None or not plan.asks_for_reference
        # A function of the user's may write anywhere. The program's own is trusted in a second run as in its first.
        needs_all_copies = plan.kernel is not None or plan.reference is not None or not self._trusts_roles
        self.second = runs.copy_inputs(take_buffer(), only_written=not needs_all_copies)
        self._has_own_run = False  # whether the program's own function has run on `second`
        self._by_reference = self.second
        if plan.reference is not None and self._has_second_run:
            self._by_reference = runs.copy_inputs(take_buffer())

    def _wait_for_input_copies(self) -> None:
        """Wait until the inputs can be read. A queued copy from a device may still be filling one on the host."""
        if any(tensor.device == "cpu" for tensor in self._inputs.signature.descriptions):
            self._wait_for_devices()

    def _wait_for_devices(self) -> None:
        """Wait for the work that is queued on the inputs' devices. Raises `DeviceFault` if one of them has faulted."""
        try:
            for index in self._inputs.signature.one_index_per_device:
                wait_for_device(self._inputs.walk.tensors[index])
        except RuntimeError as fault:
            raise DeviceFault(str(fault).partition("\n")[0]) from fault

    def judge(self, result: Any, has_raised: bool) -> CallVerdict | None:
        """Judge the call, given what the program's function returned. Return None if it plainly passes.

        Only a kernel that was swapped in may have raised. Raises `DeviceFault` if a function faults its device.
        """
        program = self.runs.program
        program.result = result
        program.stored = None if self._stored_tensors is None else self._stored_tensors.stored()
        if self._plan.devices:
            self._wait_for_devices()
        if self._plan.layout.has_outputs or not self._trusts_roles:
            self.runs.note_changes(self.second, self._trusts_roles)
        try:
            return self._judge_swapped(has_raised) if self._plan.swaps else self._judge_beside()
        except (Unsupported, CaseError) as error:
            return CallVerdict(self._plan.executor(self._call).verdict_on_unjudged(self.runs.case_of(program), error))

    def _judge_beside(self) -> CallVerdict | None:
        """Judge a kernel that runs beside the program's function, or else that function itself."""
        plan, program = self._plan, self.runs.program
        if plan.needs_gradients and self._gradients_plainly_pass():
            return None
        if plan.needs_whole_trial or plan.needs_gradients or self.runs.has_moved:
            case = self.runs.case_of(program)
            return CallVerdict(plan.trial(self._call, case).verdict(), case)
        if not self._has_second_run:
            return self._compare(program, recorded=program)
        try:
            self._run(plan.kernel or plan.own_function(self._call), self.second)
        except FunctionRaised as error:
            return CallVerdict(Verdict("error", str(error), origin=error.origin), self.runs.case_of(program))
        return self._compare(self.second, recorded=program)

    def _judge_swapped(self, has_raised: bool) -> CallVerdict | None:
        """Judge the kernel's run in the program, by a run of the program's own function on the copies."""
        plan = self._plan
        try:
            self._run(plan.own_function(self._call), self.second)
        except FunctionRaised as error:
            raise Unsupported(f"the program's own function gives no result to compare with: {error}") from error
        self._has_own_run = True
        if not has_raised:
            judgement = self._compare(self.runs.program, recorded=self.second)
            has_not_passed = judgement is not None and not judgement.verdict.passed
            if has_not_passed or not plan.needs_gradients or self._gradients_plainly_pass():
                return judgement
        # An exception may not be the kernel's: activation checkpointing raises one to stop early. So it must recur.
        case = self.runs.case_of(self.second)
        verdict = plan.trial(self._call, case).verdict()
        if has_raised and verdict.passed:
            return CallVerdict(Verdict("skipped", "the kernel raised in the program, and not when it ran again"))
        return CallVerdict(verdict, case)

    def undo_stray_writes(self, result: Any) -> Any:
        """Put back the inputs that a swapped kernel wrote and the program's own function did not. Return the result.

        A result that is such an input is copied first. If it is part of a larger result, the input is left as it is.
        """
        runs, groups = self.runs, self._plan.layout.groups
        if not (self._has_own_run and runs.changed_groups) or runs.has_moved:
            return result
        rightly_changed = runs.inputs_changed_by(self.second)
        numbers = [
            number
            for number in runs.changed_groups
            if not groups[number].is_written and rightly_changed.keys().isdisjoint(groups[number].members)
        ]
        walk = ArgumentScanner()  # collects the tensors in the result, and their addresses
        walk.scan([result])
        shared = {input_around(address, self._plan.layout, runs.program) for address in walk.addresses}
        holding_result = [number for number in numbers if not shared.isdisjoint(groups[number].members)]
        if holding_result and walk.tensors[0] is result:
            result = cast("Copyable", adapter_for(result)).copy_of(result)
        else:
            numbers = [number for number in numbers if number not in holding_result]
        runs.undo_writes(self.second, numbers)
        return result

    def _run(self, caller: LiveCaller, run: FunctionRun) -> None:
        """Make a second run. Raises `Unsupported` if the function declines, and `FunctionRaised` if it raises."""
        if self._plan.is_first_call or self._call.op.framework is None:
            caller.implementation.enter_scope()  # The function may import modules from its own folder.
        try:
            self.runs.run_on_copies(run, partial(caller.call_on, self._call, self._inputs))
        except Unsupported:
            raise
        except (Exception, SystemExit) as error:  # The user's function may raise anything.
            self._wait_for_devices()
            raise FunctionRaised(error) from error
        if self._plan.devices:
            self._wait_for_devices()

    def _compare(self, actual: FunctionRun, recorded: FunctionRun) -> CallVerdict | None:
        """Judge the kernel's run. `recorded` is the run of the program's own function, which may be the same run."""
        if self._plainly_passes(actual, recorded):
            return None
        case = self.runs.case_of(recorded)
        trial = self._plan.trial(self._call, case)
        verdict = assess_run(trial, case if actual is recorded else self.runs.case_of(actual), actual.overrun)
        verdict.lacks_reference = self._plan.asks_for_reference and trial.reference is None
        return CallVerdict(verdict, case)

    def _gradients_plainly_pass(self) -> bool:
        """Return whether both passes are plainly right. Only on a device does that save more than it costs."""
        plan, runs = self._plan, self.runs
        is_simple = not (plan.needs_whole_trial or plan.has_criteria or plan.layout.pools or runs.changed_groups)
        if not (plan.devices and is_simple and self._has_function_to_compare_with()):
            return False
        own = plan.own_function(self._call)
        run_kernel, run_trusted = partial(self._run, plan.kernel or own), partial(self._run, plan.reference or own)
        try:
            return gradients_plainly_pass(runs, plan.layout, run_kernel, run_trusted)
        except DeviceFault:
            raise
        except Exception:  # noqa: BLE001 - replay runs both functions again, and says what the exception means
            return False

    def _has_function_to_compare_with(self) -> bool:
        """Return False if results are random, or if the reference is one that only replay can run, such as float64."""
        return not self._call.op.random and (self._plan.reference is not None or not self._plan.asks_for_reference)

    def _plainly_passes(self, actual: FunctionRun, recorded: FunctionRun) -> bool:
        plan = self._plan
        if not self._has_function_to_compare_with():
            return False
        expected = recorded
        if plan.reference is not None:
            if plan.needs_whole_trial or not have_same_form(actual.result, recorded.result):
                return False
            expected = self._by_reference
            try:
                self._run(plan.reference, expected)
            except (FunctionRaised, Unsupported):
                return False  # Replay runs the reference again, and says what its refusal means.
        return plainly_passes(self.runs, plan.layout, actual, expected, self._demand())

    def _demand(self) -> Demand:
        """Return how near the values must be. A note on a kernel's rounding is looked for once for each signature."""
        if self._plan.has_criteria:  # The user's thresholds may be stricter than any quick test.
            return "same bits"
        return "no doubt" if self._plan.is_first_call else "a pass"
