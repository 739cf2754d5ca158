"""Deciding whether the kernel is at fault when a timed call gives a wrong result, raises an exception or crashes.

Timed calls have other values than the recorded ones, and an `InputVariation` says which inputs differ. So the values
may be at fault, and not the kernel. To find out, the call is made again *alone*: as the first call of a new process.

The *referee* is the process that runs the trusted reference and judges results. A `DrawnCall` is a case with the values
for one call. It has `fresh_value_files` only if those values differ from the recorded ones. A `TimedWork` is the
recorded case, and says whether a call includes the backward pass.
"""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from optrace.diagnose.bench.caller import KernelDeclarations
from optrace.diagnose.bench.drawing import DrawnCall, InputVariation
from optrace.diagnose.bench.processes import BenchProcesses, make_kernel_timer
from optrace.diagnose.bench.referee import Referee
from optrace.diagnose.bench.timer import CallFailed, Timer
from optrace.diagnose.bench.workload import TimedWork
from optrace.model.errors import Unsupported
from optrace.replay.checking.verdict import Verdict

# A correct kernel may now and then differ from its reference, as when two scores are nearly equal.
_FEWEST_WRONG_CALLS_TO_FAIL = 3
_MOST_WRONG_SHARE = 0.25

_RIGHT_ALONE = "it is right on the same values in a new process, so its results depend on its earlier calls"


class KernelAtFault(Exception):
    """The error for a kernel that timed calls have shown to be wrong."""

    def __init__(self, verdict: Verdict, context: str) -> None:
        super().__init__(context)
        self.verdict = replace(verdict, reason=f"{verdict.reason}; {context}", crash_or_exception="")


@dataclass
class CallChecker:
    """Checks the timed calls of one case. Its methods raise `Unsupported` if the drawn values do not suit the op.

    `processes.kernel_timer` makes the timed calls. Several calls in a row are a *round*.
    """

    processes: BenchProcesses
    timed_work: TimedWork
    declarations: KernelDeclarations  # what the kernel's `@optrace.implements` asks for
    variation: InputVariation
    has_reference: bool
    has_other_framework: bool  # The kernel and the reference take tensors of different frameworks.
    right_calls: int = 0
    wrong_calls: int = 0
    needs_own_criteria: bool = False  # A call passed only by the thresholds that the kernel declares for itself.

    def raise_if_reference_refuses(self, call: DrawnCall) -> None:
        """Raise `Unsupported` if the call has drawn values, and the reference does not accept them."""
        question = partial(Referee.is_valid, call=call)
        if (
            self.has_reference
            and call.fresh_value_files
            and not self.processes.referee.run_in_child(call.case, question)
        ):
            raise Unsupported("the reference refuses other values")

    def judge_call_of_round(self, call: DrawnCall, position: int) -> bool:
        """Return whether the kernel's call at this position of its last round was right. May raise `KernelAtFault`."""
        verdict = self._judge(self.processes.kernel_timer, call, position)
        if verdict is None:
            self.right_calls += 1
            return True
        # Drawn values cannot explain a result that was not written, or was not finished when the call returned.
        if not call.fresh_value_files or verdict.cause == "unwritten":
            raise KernelAtFault(verdict, "that was a timed call")
        self.raise_if_reference_refuses(call)
        if not self.wrong_calls and self._run_alone(call) is None:
            raise KernelAtFault(verdict, f"that was a timed call: {_RIGHT_ALONE}")
        if self.variation.varies_integers_too:  # The caller can try again with the recorded integers.
            raise Unsupported("the kernel relies on the order of its integers")
        self.wrong_calls += 1
        is_too_often = self.wrong_calls > _MOST_WRONG_SHARE * (self.wrong_calls + self.right_calls)
        if self.wrong_calls >= _FEWEST_WRONG_CALLS_TO_FAIL and is_too_often:
            raise KernelAtFault(verdict, "that was a timed call, with other values than the recorded ones")
        return False

    def explain_failure(self, failure: CallFailed) -> KernelAtFault | Unsupported:
        """Return the error to raise for a call that raised, crashed or wrote outside its tensors."""
        if not failure.call.fresh_value_files:
            return KernelAtFault(failure.verdict, "that was a timed call")
        self.raise_if_reference_refuses(failure.call)
        alone = self._run_alone(failure.call)
        if alone is None:
            return KernelAtFault(failure.verdict, f"that was a timed call: {_RIGHT_ALONE}")
        if alone.status in ("error", "skipped") or self.variation.varies_integers_too or not self.has_reference:
            return Unsupported("the kernel refuses other values")
        return KernelAtFault(alone, "that was a timed call, with other values than the recorded ones")

    def _run_alone(self, call: DrawnCall) -> Verdict | None:
        """Make the call in a new process. Return the verdict if anything went wrong, and else None."""
        with closing(make_kernel_timer(self.processes.options, self.processes.folder)) as timer:
            timer.begin_case(self.timed_work)
            try:
                timer.run_round([call], keeps_results=True)
            except CallFailed as failure:
                return failure.verdict
            return self._judge(timer, call, 0) if self.has_reference else None

    def _judge(self, timer: Timer, call: DrawnCall, position: int) -> Verdict | None:
        """Return the verdict on a call if it was not right, and else None."""
        file = timer.observation_file(position)
        question = partial(Referee.judge, call=call, observation_file=file, declarations=self.declarations)
        verdict, needs_own_criteria = self.processes.referee.run_in_child(call.case, question)
        self.needs_own_criteria |= needs_own_criteria
        # "undecided" means that the results are right, but the case does not say whether an input should change.
        # That is no fault here, since the kernel has already passed on the recorded values.
        return None if verdict.passed or verdict.cause == "undecided" else verdict
