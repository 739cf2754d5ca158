"""Judging one call of the running program.

The inputs are copied before the *program's function*, which is the op that the program called, runs. Afterwards the
user's kernel makes a *second run*, on the copies. If the kernel is *swapped in*, the two change places: the kernel runs
on the program's tensors, and the program's function makes the second run. A reference function of the user's gets a
further run on other copies.

Most calls pass a *quick check*, which accepts only results that are clearly right. Any other call becomes a test case
in memory, and the code of `optrace replay` judges that in a *trial*. A *group* is those inputs that share memory, or
one input by itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

from optrace.live.judging.assessing import assess_run
from optrace.live.judging.calling import LiveCaller
from optrace.live.judging.copy_buffer import CopyBuffer
from optrace.live.judging.quick_check import have_same_form, index_of_input_at, passes_quick_check
from optrace.live.judging.quick_gradients import gradients_pass_quick_check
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
from optrace.runtime.stored_tensors import StoredTensors
from optrace.store.case import Case


class CallVerdict(NamedTuple):
    """The verdict on a call that did not pass the quick check, with the call as a test case."""

    verdict: Verdict
    case: Case | None = None  # It refers to the call's tensors, and is valid only until they change.


class JudgedCall:
    """One call that is to be judged.

    Make this before the call runs. The constructor raises `Unsupported` if the call cannot be judged.
    """

    # Most calls leave these as they are.
    _stored_tensors: StoredTensors | None = None  # finds the tensors that the program's run puts into its arguments
    _has_programs_function_run_on_copies = False

    def __init__(
        self, call: LiveCall, inputs: DescribedInputs, plan: SignaturePlan, take_buffer: Callable[[], CopyBuffer]
    ) -> None:
        """Copy the inputs. `plan` says which functions to run, and `take_buffer` returns host memory for copies."""
        self._call = call
        self._inputs = inputs
        self._plan = plan
        if plan.devices_by_framework:  # Some input is on a device.
            self._wait_for_inputs_on_host()
        runs = self._runs = CallRuns(call, inputs, plan.layout)
        if call.op.framework is None:  # Otherwise it is a framework's built-in op, which stores no tensors.
            self._stored_tensors = call.track_stored_tensors(inputs.signature)
        self._second_run = runs.copy_inputs(take_buffer(), plan.copies_only_written_inputs)
        self._reference_run = self._second_run  # If no second run is made, the reference can use those copies.
        if plan.reference is not None and plan.has_second_run:
            self._reference_run = runs.copy_inputs(take_buffer())

    def _wait_for_inputs_on_host(self) -> None:
        """Wait until the inputs can be read. A queued copy from a device may still be filling one on the host."""
        if any(tensor.device == "cpu" for tensor in self._inputs.signature.descriptions):
            self._wait_for_devices()

    def _wait_for_devices(self) -> None:
        """Wait for the work that is queued on the inputs' devices. Raises `DeviceFault` if one of them has faulted."""
        try:
            for tensor in self._inputs.one_tensor_per_device():
                wait_for_device(tensor)
        except RuntimeError as fault:
            raise DeviceFault(str(fault).partition("\n")[0]) from fault

    def judge(self, result: Any, has_raised: bool) -> CallVerdict | None:
        """Judge the call, given what it returned to the program. Return None if it passes the quick check.

        Only a kernel that was swapped in may have raised. Raises `DeviceFault` if a function faults its device.
        """
        plan, runs = self._plan, self._runs
        runs.programs_run.result = result
        if self._stored_tensors is not None:
            runs.programs_run.stored_in_arguments = self._stored_tensors.stored()
        if plan.devices_by_framework:
            self._wait_for_devices()
        if runs.layout.has_written_inputs or not plan.trusts_declared_writes:
            runs.note_programs_writes(self._second_run, only_declared=plan.trusts_declared_writes)
        try:
            if plan.is_kernel_swapped_in:
                return self._judge_swapped(has_raised)
            if plan.needs_gradients or plan.needs_tensors_built_by_replay or runs.has_reallocated_input:
                return self._judge_by_trial()
            # There is no kernel, so the program's own run is judged against the reference.
            if not plan.has_second_run:
                return self._compare(runs.programs_run, runs.programs_run)
            try:
                self._run(plan.kernel or plan.programs_function(self._call), self._second_run)
            except FunctionRaised as error:
                return CallVerdict(
                    Verdict("error", str(error), crash_or_exception=error.class_and_line),
                    runs.case_of(runs.programs_run),
                )
            return self._compare(self._second_run, runs.programs_run)
        except (Unsupported, CaseError) as error:
            return CallVerdict(plan.verdict_on_unjudged(self._call, runs.case_of(runs.programs_run), error))

    def _judge_by_trial(self) -> CallVerdict | None:
        """Let replay run the functions and judge them. Return None if a quick check with gradients passes first."""
        if self._plan.needs_gradients and self._gradients_pass_quick_check():
            return None
        case = self._runs.case_of(self._runs.programs_run)
        return CallVerdict(self._plan.make_trial(self._call, case).run_and_judge(), case)

    def _judge_swapped(self, has_raised: bool) -> CallVerdict | None:
        """Judge the kernel's run in the program, by a run of the program's function on the copies."""
        plan = self._plan
        try:
            self._run(plan.programs_function(self._call), self._second_run)
        except FunctionRaised as error:
            raise Unsupported(f"the program's own function gives no result to compare with: {error}") from error
        self._has_programs_function_run_on_copies = True
        if not has_raised:
            judgement = self._compare(self._runs.programs_run, recorded=self._second_run)
            has_not_passed = judgement is not None and not judgement.verdict.passed
            if has_not_passed or not plan.needs_gradients or self._gradients_pass_quick_check():
                return judgement
        # The kernel may not be the cause of an exception: activation checkpointing raises one to stop early. So the
        # kernel fails only if it raises again in the trial.
        case = self._runs.case_of(self._second_run)
        verdict = plan.make_trial(self._call, case).run_and_judge()
        if has_raised and verdict.passed:
            return CallVerdict(Verdict("skipped", "the kernel raised in the program, and not when it ran again"))
        return CallVerdict(verdict, case)

    def undo_all_writes(self) -> None:
        """Give the program's inputs their values from before the call. No second run may have been made."""
        self._runs.undo_all_writes(self._second_run)

    def undo_wrong_writes(self, result: Any) -> Any:
        """Put back the inputs that a swapped kernel wrote and the program's function did not. Return the result.

        If the result is such an input, a copy of it is returned. If such an input is only a part of the result, as in a
        tuple, that input is not put back.
        """
        runs, groups = self._runs, self._runs.layout.groups
        group_numbers = self._wrongly_written_groups()
        if not group_numbers:
            return result
        scanner = ArgumentScanner()  # collects the tensors in the result, and their addresses
        scanner.scan([result])
        viewed_inputs = {index_of_input_at(address, runs.layout, runs.programs_run) for address in scanner.addresses}
        groups_in_result = [number for number in group_numbers if not viewed_inputs.isdisjoint(groups[number].members)]
        if groups_in_result and scanner.tensors[0] is result:
            result = cast("Copyable", adapter_for(result)).copy_of(result)
        else:
            group_numbers = [number for number in group_numbers if number not in groups_in_result]
        runs.undo_writes(self._second_run, group_numbers)
        return result

    def _wrongly_written_groups(self) -> list[int]:
        """Return the numbers of the groups that a swapped kernel wrote, and that the program's function did not."""
        runs, groups = self._runs, self._runs.layout.groups
        if runs.has_reallocated_input or not self._has_programs_function_run_on_copies:
            return []
        group_numbers = [number for number in runs.groups_written_by_program if not groups[number].is_declared_written]
        changed_by_programs_function = runs.inputs_changed_by(self._second_run) if group_numbers else {}
        return [
            number for number in group_numbers if changed_by_programs_function.keys().isdisjoint(groups[number].members)
        ]

    def _run(self, caller: LiveCaller, run: FunctionRun) -> None:
        """Run the caller's function on the copies in `run`, and put what it gave into `run`.

        Raises `Unsupported` if the function declines the call, and `FunctionRaised` if it raises anything else.
        """
        plan, runs = self._plan, self._runs
        if plan.needs_import_scope:
            caller.implementation.enter_import_scope()  # The function then finds the modules in its own folder.
        try:
            # A pool is a large input of which the call touches only some rows. It is not copied.
            if runs.layout.pool_indices:
                runs.run_with_pools(caller, run)
            else:
                run.result, run.stored_in_arguments = caller.call_on(self._call, self._inputs, run.input_tensors)
            runs.check_copies(run)
        except Unsupported:
            raise
        except (Exception, SystemExit) as error:  # The user's function may raise anything.
            self._wait_for_devices()
            raise FunctionRaised(error) from error
        if plan.devices_by_framework:
            self._wait_for_devices()

    def _compare(self, actual: FunctionRun, recorded: FunctionRun) -> CallVerdict | None:
        """Judge the kernel's run, `actual`. Return None if it passes the quick check.

        `recorded` is the run of the program's function. If there is no kernel, the two may be the same run.
        """
        plan, runs = self._plan, self._runs
        if plan.can_check_quickly:
            expected = recorded if plan.reference is None else self._run_reference(plan.reference, actual, recorded)
            if expected is not None and passes_quick_check(runs, actual, expected, plan.needed_closeness):
                return None
        case = runs.case_of(recorded)
        trial = plan.make_trial(self._call, case)
        kernel_case = case if actual is recorded else runs.case_of(actual)
        verdict = assess_run(trial, kernel_case, actual.overrun_message)
        verdict.lacks_reference = plan.was_ref_given and trial.reference is None
        return CallVerdict(verdict, case)

    def _run_reference(self, reference: LiveCaller, actual: FunctionRun, recorded: FunctionRun) -> FunctionRun | None:
        """Return a run of the user's reference for the quick check, or None if that check cannot decide the call."""
        if self._plan.needs_tensors_built_by_replay or not have_same_form(actual.result, recorded.result):
            return None
        try:
            self._run(reference, self._reference_run)
        except (FunctionRaised, Unsupported):
            return None  # The trial runs the reference again, and reports why it gave no result.
        return self._reference_run

    def _gradients_pass_quick_check(self) -> bool:
        """Return whether the kernel's results and gradients are both clearly right.

        On the host this returns False at once, because the check saves time only on a device.
        """
        plan, runs = self._plan, self._runs
        has_written_inputs = runs.layout.pool_indices or runs.groups_written_by_program
        is_simple = not (plan.needs_tensors_built_by_replay or plan.has_user_thresholds or has_written_inputs)
        if not (plan.devices_by_framework and is_simple and plan.can_check_quickly):
            return False
        programs_function = plan.programs_function(self._call)
        run_kernel = partial(self._run, plan.kernel or programs_function)
        run_reference = partial(self._run, plan.reference or programs_function)
        try:
            return gradients_pass_quick_check(runs, run_kernel, run_reference)
        except DeviceFault:
            raise
        except Exception:  # noqa: BLE001 - replay runs both functions again, and says what the exception means
            return False
