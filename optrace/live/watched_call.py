"""One running call of the program, from just before it runs until its verdict is counted.

Whatever goes wrong in here is counted as a call that could not be judged, and never reaches the program.

A call is *judged* if its values are compared with those of another function, and *searched* if its outputs are looked
at for NaNs. A `SignaturePlan` says how the calls that are alike are judged. A *crash note* keeps the call on disk while
it runs. `WatchState` is what all calls share, and its option `compares_values` is false under `--nan` alone.

A kernel is *swapped in* if it runs in the op's place. A *plain* pass is one that a quick test has shown.
`judged.second` is the copy of the inputs for the other function, and a *buffer* is the memory for such a copy. *Row
hints* say that a call touches only some rows of a tensor. `op.framework` is set for a framework's own op.
`ONLY_REPRODUCES` is the note that an op was only compared with a second run of itself. `has_turned_out_random` says
that a layer was seen to draw random numbers.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from traceback import format_exception_only
from typing import Any

import numpy as np

from optrace.live.judging.copy_buffer import CopyBuffer
from optrace.live.judging.judged_call import CallVerdict, JudgedCall
from optrace.live.judging.signature_plan import SignaturePlan
from optrace.live.judging.swapping import SwappedFunction
from optrace.live.live_call import DescribedInputs, LiveCall
from optrace.live.live_case import case_without_values
from optrace.live.nan.searched_call import SearchedCall
from optrace.live.reporting.crash_note import CrashNote
from optrace.live.state import WatchState
from optrace.model.errors import Unsupported
from optrace.replay.assessment import ONLY_REPRODUCES
from optrace.replay.calling.devices import DeviceFault
from optrace.replay.checking.verdict import FAILURES, Verdict
from optrace.runtime.layers import has_turned_out_random

NOT_SAMPLED = "--sample left it out"

_LONGEST_ERROR = 500  # characters of an exception that a case keeps
_UNUSED_BACKWARD = (
    "the kernel's own backward pass was not used, because the hook lies below autograd: claim the backward ops too "
    "with @implements, or swap a decorated op or a module"
)


class WatchedCall:
    """A call that is judged, swapped, or searched for NaNs. The program runs its `function`."""

    # Most calls leave these as they are.
    _judged: JudgedCall | None = None
    _swapped: SwappedFunction | None = None
    _searched: SearchedCall | None = None
    _crash_note: CrashNote | None = None
    _is_sampled = False  # whether the call was chosen to be judged
    _non_finite_calls = 0  # how many calls the search had found not finite when this one began

    def __init__(
        self, state: WatchState, call: LiveCall, inputs: DescribedInputs | None, plan: SignaturePlan | None
    ) -> None:
        """Without a plan, no kernel or reference takes part.

        `inputs` has the call's tensors, with their dtypes, shapes and addresses. If it is None, it is made when needed.
        """
        self.function: Callable[..., Any] = call.function
        self._state = state
        self._call = call
        self._inputs = inputs
        self._plan = plan
        self._buffers: list[CopyBuffer] = []

    def begin(self, is_judged: bool, is_searched: bool) -> None:
        """Get ready for the call. A kernel may be swapped in though the call is not judged."""
        call, inputs, plan = self._call, self._inputs, self._plan
        self._is_sampled = is_judged
        if inputs is not None and plan is not None and plan.swaps:
            self.function = self._swapped = SwappedFunction(call, inputs, plan)
        try:
            # The hook for a framework's own ops lies below the program's hooks, so nothing needs to be hidden.
            if call.op.framework is not None:
                self._prepare(is_judged, is_searched)
            else:
                with self._hidden_from_program():
                    self._prepare(is_judged, is_searched)
        except Exception as error:  # noqa: BLE001 - the program must go on
            self._state.count_unjudged(call.op.name, error)

    def _prepare(self, is_judged: bool, is_searched: bool) -> None:
        inputs = self._inputs
        if inputs is not None:
            self._crash_note = self._state.note_running(self._call, inputs)
            if inputs.signature.has_row_hints:
                inputs.find_rows()
        if is_judged:
            self._begin_judging()
        if is_searched:
            self._begin_search()

    def _begin_judging(self) -> None:
        assert self._inputs is not None and self._plan is not None
        try:
            judged = self._judged = JudgedCall(self._call, self._inputs, self._plan, self._take_buffer)
        except Unsupported as reason:
            self._state.count_unjudged(self._call.op.name, reason)
            return
        if self._swapped is not None:
            self._swapped.undo_writes = lambda: judged.runs.undo_all_writes(judged.second)

    def _begin_search(self) -> None:
        assert self._state.nan_finder is not None
        self._non_finite_calls = self._state.nan_finder.non_finite_calls
        try:
            self._searched = SearchedCall(self._call, self._inputs)
        except Unsupported as reason:
            self._count_unsearched(reason)

    def _count_unsearched(self, reason: Unsupported) -> None:
        if not self._state.options.compares_values:  # Otherwise the call is counted by its kernel's verdict.
            self._state.count_unjudged(self._call.op.name, reason)

    def _take_buffer(self) -> CopyBuffer:
        buffer = self._state.take_buffer()
        self._buffers.append(buffer)
        return buffer

    def _hidden_from_program(self) -> AbstractContextManager[object]:
        """Return a context manager within which the program's hooks see none of the ops that run."""
        with ExitStack() as hiding:
            for framework in self._state.random_streams.frameworks().values():
                hiding.enter_context(framework.hidden_from_program())
            return hiding.pop_all()

    def end(self, result: Any, raised: BaseException | None, /) -> Any:
        """Count the verdict on the call, and return the result for the program."""
        try:
            if self._call.op.framework is not None:
                self._count_verdicts(result, raised)
            else:
                with self._hidden_from_program():
                    self._count_verdicts(result, raised)
            if self._swapped is not None and self._judged is not None and self._swapped.why_declined is None:
                # This puts back each input that the kernel wrote to and should not have. If the result is such an
                # input, the program gets a copy of it.
                result = self._judged.undo_stray_writes(result)
        except Exception as error:  # noqa: BLE001 - the program must go on
            self._state.count_unjudged(self._call.op.name, error)
        finally:
            self._state.release(self._buffers, self._crash_note)
            if self._plan is not None:
                self._plan.is_first_call = False
        return result

    def _count_verdicts(self, result: Any, raised: BaseException | None) -> None:
        if self._searched is not None:
            self._search(self._searched, result, raised)
        if self._judged is not None:
            self._judge(self._judged, result, raised)
        elif self._swapped is not None and not self._is_sampled:
            self._count_unsampled_swap(self._swapped)

    def _search(self, searched: SearchedCall, result: Any, raised: BaseException | None) -> None:
        finder, op = self._state.nan_finder, self._call.op.name
        assert finder is not None
        is_reported = False
        try:
            with np.errstate(all="ignore"):  # The program may have made NumPy's warnings into errors.
                if raised is None:
                    searched.end(result)
                    is_reported = finder.examine(searched, finder.non_finite_calls != self._non_finite_calls)
                elif isinstance(raised, Exception):
                    finder.examine_failure(searched, "".join(format_exception_only(raised)).strip()[:_LONGEST_ERROR])
        except Unsupported as reason:
            self._count_unsearched(reason)
            return
        if not (is_reported or self._state.options.compares_values):
            self._state.results.add(Verdict("pass" if raised is None else "skipped", _why_skipped(raised), op=op))

    def _judge(self, judged: JudgedCall, result: Any, raised: BaseException | None) -> None:
        state, plan, op = self._state, self._plan, self._call.op
        assert plan is not None
        swapped = self._swapped
        if swapped is not None and swapped.why_declined is not None:
            self._count_declined(swapped)
            return
        if raised is not None and (swapped is None or not isinstance(raised, Exception)):
            state.results.add(Verdict("skipped", _why_skipped(raised), op=op.name))
            return
        is_random = has_turned_out_random(op)
        streams = state.random_streams.save(plan.devices)
        try:
            judgement = judged.judge(result, raised is not None)
        except DeviceFault as fault:
            verdict = Verdict("crash", f"faulted its device ({fault})", cause="signal")
            judgement = CallVerdict(verdict, case_without_values(plan.signature))
        finally:
            streams.restore(op.name, op.random)
            state.program_scope.enter()  # The user's functions may have run with their own `sys.path`.
        if judgement is None:
            self._count_plain_pass(plan)
        # With a swapped kernel, the program's own function has run only now.
        elif judgement.verdict.cause == "values" and (is_random or has_turned_out_random(op)):
            state.results.add(Verdict("ran", "its result is random", cause="random", op=op.name))
        else:
            self._count(judgement)

    def _count_plain_pass(self, plan: SignaturePlan) -> None:
        if plan.pass_counter is None:
            is_own_op = plan.kernel is None and plan.reference is None
            verdict = Verdict("pass", notes=[ONLY_REPRODUCES] if is_own_op else [])
            plan.pass_counter = self._state.results.counter_for(self._labelled(verdict))
        plan.pass_counter[0] += 1

    def _count(self, judgement: CallVerdict) -> None:
        verdict = self._labelled(judgement.verdict)
        if verdict.status in FAILURES and judgement.case is not None:
            self._state.reporter.report(verdict, judgement.case, self._call.place(), self._call.settings)
        else:
            self._state.results.add(verdict)

    def _labelled(self, verdict: Verdict) -> Verdict:
        verdict.op = self._call.op.name
        if self._swapped is not None and self._swapped.has_unused_backward:
            verdict.notes.append(_UNUSED_BACKWARD)
        return verdict

    def _count_unsampled_swap(self, swapped: SwappedFunction) -> None:
        if swapped.why_declined is None:
            self._state.results.add(Verdict("skipped", NOT_SAMPLED, op=self._call.op.name))
        else:
            self._count_declined(swapped)

    def _count_declined(self, swapped: SwappedFunction) -> None:
        reason = f"the kernel declined, so the program's own op ran: {swapped.why_declined}"
        self._state.results.add(Verdict("skipped", reason, op=self._call.op.name))


def _why_skipped(raised: BaseException | None) -> str:
    return "" if raised is None else f"the program's own call raised {type(raised).__name__}"
