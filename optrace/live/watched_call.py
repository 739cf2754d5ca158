"""One running call of the program under `optrace watch`, from just before it runs until its verdict is counted.

An exception in this module never reaches the program. The call is then counted as one that could not be judged.

A call is *judged* if its results are compared with those of another function, and *searched* if its outputs are looked
at for NaNs. A kernel is *swapped* if it runs in place of the op that the program called. `op.framework` is set for a
framework's built-in op, such as `aten.add`, and is None for a decorated function or a layer of a model.
"""

from collections.abc import Callable
from contextlib import ExitStack
from traceback import format_exception_only
from typing import Any

import numpy as np

from optrace.live.judging.copy_buffer import CopyBuffer, take_spare_buffer
from optrace.live.judging.judged_call import CallVerdict, JudgedCall
from optrace.live.judging.signature_plan import SignaturePlan
from optrace.live.judging.swapping import SwappedFunction
from optrace.live.live_call import DescribedInputs, LiveCall
from optrace.live.live_case import case_without_values
from optrace.live.nan.searched_call import SearchedCall
from optrace.live.reporting.crash_note import CrashNote
from optrace.live.reporting.results import CallCounter
from optrace.live.state import WatchState
from optrace.model.errors import Unsupported
from optrace.replay.assessment import ONLY_REPRODUCES_NOTE
from optrace.replay.calling.devices import DeviceFault
from optrace.replay.checking.verdict import FAILURES, Verdict
from optrace.runtime.layers import has_turned_out_random

NOT_SAMPLED = "--sample left it out"  # That option judges only some of the calls.

_MAX_ERROR_LENGTH = 500  # how many characters of an exception's text a test case keeps
_UNUSED_BACKWARD_NOTE = (
    "the kernel's own backward pass was not used, because the hook lies below autograd: claim the backward ops too "
    "with @implements, or swap a decorated op or a module"
)


class WatchedCall:
    """A call that is judged, swapped or searched, or is only noted on disk in case it crashes.

    The program calls the attribute `function`, which is the op or the swapped kernel, and then `end`.
    """

    # Most calls leave these as they are.
    _judged: JudgedCall | None = None
    _swapped: SwappedFunction | None = None
    _searched: SearchedCall | None = None
    _crash_note: CrashNote | None = None  # the files that name this call if the process dies during it
    _buffers: tuple[CopyBuffer, ...] = ()  # the memory that has the copies of the inputs
    _non_finite_calls_before = 0  # how many calls had given a NaN or an Inf when this one began

    def __init__(
        self,
        state: WatchState,
        call: LiveCall,
        inputs: DescribedInputs | None,
        plan: SignaturePlan | None,
        is_judged: bool,
        is_searched: bool,
    ) -> None:
        """Get ready for the call.

        `plan` says which kernel and reference judge the calls of this op with these shapes and dtypes. If it is None,
        no kernel or reference takes part, and `inputs` may be None too.
        """
        self.function: Callable[..., Any] = call.function
        self._state = state
        self._call = call
        self._plan = plan
        self._was_chosen_for_judging = is_judged
        if inputs is not None and plan is not None and plan.is_kernel_swapped_in:
            self.function = self._swapped = SwappedFunction(call, inputs, plan)
        concealment = None
        try:
            # A built-in op reaches this point after the program's hooks have seen it, so they cannot see the extra ops.
            if call.op.framework is None:
                concealment = self._hide_from_programs_hooks()
            if inputs is not None:
                self._crash_note = state.crash_notes.write_note(call, inputs)
                if inputs.signature.has_row_hints:  # The op declares that it touches only some rows of a tensor.
                    inputs.find_touched_rows()
            if is_judged:
                self._begin_judging(inputs)
            if is_searched:
                self._begin_search(inputs)
        except Exception as error:  # noqa: BLE001 - the program must go on
            state.count_unjudged(call.op.name, error)
        finally:
            if concealment is not None:
                concealment.close()

    def _begin_judging(self, inputs: DescribedInputs | None) -> None:
        assert inputs is not None and self._plan is not None
        try:
            self._judged = JudgedCall(self._call, inputs, self._plan, self._take_buffer)
        except Unsupported as reason:
            self._state.count_unjudged(self._call.op.name, reason)
            return
        if self._swapped is not None:
            self._swapped.undo_writes = self._judged.undo_all_writes

    def _begin_search(self, inputs: DescribedInputs | None) -> None:
        assert self._state.nan_finder is not None
        self._non_finite_calls_before = self._state.nan_finder.non_finite_calls
        try:
            self._searched = SearchedCall(self._call, inputs)
        except Unsupported as reason:
            self._count_unsearched(reason)

    def _count_unsearched(self, reason: Unsupported) -> None:
        """Count a call that could not be searched. If kernels are judged too, the kernel's verdict counts it."""
        if not self._state.options.compares_values:
            self._state.count_unjudged(self._call.op.name, reason)

    def _take_buffer(self) -> CopyBuffer:
        """Return host memory for copies of the inputs. `end` gives it back."""
        try:
            buffer = self._state.free_buffers.pop()
        except IndexError:  # Another thread could take the last one between a test and `pop`.
            buffer = take_spare_buffer()
        # The buffers are given back in reverse order, so that the next call takes them in the same order as this one.
        self._buffers = (buffer, *self._buffers)
        return buffer

    def _hide_from_programs_hooks(self) -> ExitStack:
        """Hide this thread's ops from the program's hooks and caches, until the returned object is closed.

        Activation checkpointing, for example, has hooks that count ops, and fails if it finds extra ones.
        """
        with ExitStack() as concealment:
            for adapter in self._state.random_streams.adapters_with_generators().values():
                concealment.enter_context(adapter.hidden_from_program())
            return concealment.pop_all()

    def end(self, result: Any, raised: BaseException | None, /) -> Any:
        """Count the verdict on the call, and return the result for the program."""
        try:
            concealment = self._hide_from_programs_hooks() if self._call.op.framework is None else None
            try:
                if self._searched is not None:
                    self._search(self._searched, result, raised)
                if self._judged is not None:
                    self._judge(self._judged, result, raised)
                elif self._swapped is not None and not self._was_chosen_for_judging:
                    self._count_unjudged_swap(self._swapped)
            finally:
                if concealment is not None:
                    concealment.close()
            if self._swapped is not None and self._judged is not None and self._swapped.why_declined is None:
                # This puts back each input that the kernel wrote to and should not have. If the result is such an
                # input, the program gets a copy of it.
                result = self._judged.undo_wrong_writes(result)
        except Exception as error:  # noqa: BLE001 - the program must go on
            self._state.count_unjudged(self._call.op.name, error)
        finally:
            self._state.free_buffers.extend(self._buffers)
            if self._crash_note is not None:
                self._state.crash_notes.erase_note(self._crash_note)
            if self._plan is not None and self._plan.is_first_call:
                self._plan.note_first_call_ended()
        return result

    def _search(self, searched: SearchedCall, result: Any, raised: BaseException | None) -> None:
        """Search the outputs for NaNs. If the watch does nothing else, also count the verdict on the call."""
        finder, op = self._state.nan_finder, self._call.op.name
        assert finder is not None
        is_reported = False
        try:
            with np.errstate(all="ignore"):  # The program may have made NumPy's warnings into errors.
                if raised is None:
                    searched.end(result)
                    has_non_finite_inner_call = finder.non_finite_calls != self._non_finite_calls_before
                    is_reported = finder.examine(searched, has_non_finite_inner_call)
                elif isinstance(raised, Exception):
                    error_text = "".join(format_exception_only(raised)).strip()
                    finder.examine_failure(searched, error_text[:_MAX_ERROR_LENGTH])
        except Unsupported as reason:
            self._count_unsearched(reason)
            return
        if not (is_reported or self._state.options.compares_values):
            self._state.results.add(Verdict("pass" if raised is None else "skipped", _why_skipped(raised), op=op))

    def _judge(self, judged: JudgedCall, result: Any, raised: BaseException | None) -> None:
        """Judge the call and count its verdict. The program's random generators keep their state."""
        state, plan, op, swapped = self._state, self._plan, self._call.op, self._swapped
        assert plan is not None
        if swapped is not None and swapped.why_declined is not None:
            self._count_unjudged_swap(swapped)
            return
        if raised is not None and (swapped is None or not isinstance(raised, Exception)):
            state.results.add(Verdict("skipped", _why_skipped(raised), op=op.name))
            return
        # A layer of a model is found to be random only when it runs, as one with dropout is.
        has_drawn_random_numbers = op.framework is None and has_turned_out_random(op)
        may_change_sys_path = plan.needs_import_scope
        streams = state.random_streams.save(plan.devices_by_framework)
        is_quick_pass = False
        try:
            judgement = judged.judge(result, raised is not None)
            is_quick_pass = judgement is None
        except DeviceFault as fault:
            verdict = Verdict("crash", f"faulted its device ({fault})", cause="signal")
            judgement = CallVerdict(verdict, case_without_values(plan.signature))
        finally:
            streams.restore(op.name, op.random)
            # The user's functions may have run with their own `sys.path` and packages. Put the program's back.
            if may_change_sys_path or not is_quick_pass:
                state.program_scope.enter()
        if judgement is None:  # The call has passed the quick check, and needed no detailed verdict.
            counter = plan.quick_pass_counter or self._make_quick_pass_counter(plan)
            counter.calls += 1
        # With a swapped kernel, the layer's own code first ran during the judging, so ask again whether it is random.
        elif judgement.verdict.cause == "values" and (has_drawn_random_numbers or has_turned_out_random(op)):
            # The status "ran" means that the values were not compared.
            state.results.add(Verdict("ran", "its result is random", cause="random", op=op.name))
        else:
            self._count(judgement)

    def _make_quick_pass_counter(self, plan: SignaturePlan) -> CallCounter:
        """Make the counter of the plan's calls that pass the quick check, and keep it in the plan."""
        is_compared_with_itself = plan.kernel is None and plan.reference is None
        verdict = Verdict("pass", notes=[ONLY_REPRODUCES_NOTE] if is_compared_with_itself else [])
        plan.quick_pass_counter = self._state.results.counter_for(self._with_op_and_notes(verdict))
        return plan.quick_pass_counter

    def _count(self, judgement: CallVerdict) -> None:
        verdict = self._with_op_and_notes(judgement.verdict)
        if verdict.status in FAILURES and judgement.case is not None:
            self._state.reporter.report(verdict, judgement.case, self._call.place(), self._call.settings)
        else:
            self._state.results.add(verdict)

    def _with_op_and_notes(self, verdict: Verdict) -> Verdict:
        verdict.op = self._call.op.name
        if self._swapped is not None and self._swapped.has_unused_backward:
            verdict.notes.append(_UNUSED_BACKWARD_NOTE)
        return verdict

    def _count_unjudged_swap(self, swapped: SwappedFunction) -> None:
        """Count a call that the swapped kernel declined, or that `--sample` left out."""
        reason = NOT_SAMPLED
        if swapped.why_declined is not None:
            reason = f"the kernel declined, so the program's own op ran: {swapped.why_declined}"
        self._state.results.add(Verdict("skipped", reason, op=self._call.op.name))


def _why_skipped(raised: BaseException | None) -> str:
    return "" if raised is None else f"the program's own call raised {type(raised).__name__}"
