"""Judging a kernel in a stress test: on a recorded call, or on a call that was derived from a recorded one.

A derived call is judged only if it is *valid*: the reference, a trusted function, must give it an answer of the same
form as for the recorded call. A `ResultForm` has the dtypes and ranks of an answer, and says which outputs are not
finite.

An `Executor` has imported the user's kernel and reference, and runs cases in its own process. A `Trial` holds one case
with its kernel and its reference.
"""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from optrace.diagnose.stress.jobs.asking import ResultForm, run_reference
from optrace.diagnose.stress.jobs.clear_errors import ClearErrorJudge
from optrace.model.errors import CaseError, Unsupported
from optrace.replay.calling.devices import DeviceFault
from optrace.replay.calling.exceptions import FunctionRaised
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.reference import ReferenceRefuses
from optrace.replay.trial import Trial
from optrace.store.case import Case

# A function that calls the kernel, once or many times, and returns the verdict. It takes the trial to judge, and the
# trial of a second call if it needs one, as when it checks that a call with other sizes leaves no state behind.
Procedure: TypeAlias = Callable[[Trial, Trial | None], Verdict]

# Where the reference's answer may have a NaN or an Inf that its answer to the recorded call did not have. "in inputs"
# means in the inputs that the reference writes, but not in its results.
WhereNanIsValid: TypeAlias = Literal["nowhere", "in inputs", "anywhere"]

_LEAST_SHARE_OF_WALL_CLOCK = 0.25


class TimedVerdict(NamedTuple):
    """A verdict, and the seconds that it took. "skipped" means an invalid call, and "error" that the kernel raised."""

    verdict: Verdict
    seconds: float = 0.0


class Stopwatch:
    """Measures seconds of work. Neither a kernel's extra threads nor a slightly busy machine make the time longer."""

    def __init__(self) -> None:
        self._clock_start = time.monotonic()
        self._processor_start = time.process_time()

    @property
    def seconds(self) -> float:
        """The processor time that this process has used, kept within limits that the wall clock sets.

        It is at most the wall-clock time, since several threads may run at once. It is at least a share of that time,
        since a kernel may wait without using the processor.
        """
        on_clock = time.monotonic() - self._clock_start
        return max(min(on_clock, time.process_time() - self._processor_start), on_clock * _LEAST_SHARE_OF_WALL_CLOCK)


def judge_once(trial: Trial, other: Trial | None) -> Verdict:
    """Call the kernel once, as replay does."""
    return trial.run_and_judge()


def judge_recorded(executor: Executor, case: Case) -> TimedVerdict:
    """Judge the forward pass of a recorded case, as replay does."""
    stopwatch = Stopwatch()
    try:
        trial = executor.set_up_trial(case)
        trial.checks_gradients = False
        verdict = trial.run_and_judge()
    except (Unsupported, CaseError) as error:
        verdict = executor.verdict_on_unjudged(case, error)
    except DeviceFault as fault:
        verdict = _verdict_on_device_fault(fault)
    return TimedVerdict(verdict, stopwatch.seconds)


@dataclass(frozen=True)
class DerivedCallJob:
    """Judges a case that was derived from a recorded one."""

    procedure: Procedure
    other_case: Case | None  # the second call, if the procedure takes one
    recorded_form: ResultForm | None  # It is None if there is no reference. The case then holds the expected results.
    where_nan_is_valid: WhereNanIsValid
    # An error does not count if it is within the rounding of a result of this magnitude.
    typical_result_magnitude: float
    checks_gradients: bool

    def __call__(self, executor: Executor, case: Case) -> TimedVerdict:
        stopwatch = Stopwatch()
        return TimedVerdict(self._judge(executor, case), stopwatch.seconds)

    def _judge(self, executor: Executor, case: Case) -> Verdict:
        try:
            trial = self._valid_trial(executor, case)
            other = self._valid_trial(executor, self.other_case) if self.other_case else None
        except (Unsupported, CaseError) as error:
            return Verdict("skipped", str(error))
        try:
            verdict = self.procedure(trial, other)
        except FunctionRaised as error:
            return Verdict("error", str(error), crash_or_exception=error.class_and_line)
        except (Unsupported, CaseError) as error:
            # If the kernel declines a valid call by raising `Unsupported`, that is reported like any exception of the
            # kernel. Lack of memory is not reported.
            is_declined = isinstance(error, Unsupported) and not isinstance(error, ReferenceRefuses)
            is_reported = is_declined and not isinstance(error.__cause__, MemoryError | OSError)
            return Verdict("error" if is_reported else "skipped", str(error), crash_or_exception="declined")
        except DeviceFault as fault:
            return _verdict_on_device_fault(fault)
        # The results of a random op are judged by a statistical test. Among hundreds of such tests, one would fail by
        # chance.
        if case.record.random and verdict.cause == "values":
            return Verdict("ran", cause="random")
        return verdict

    def _valid_trial(self, executor: Executor, case: Case) -> Trial:
        """Return the trial of a case. Raises `Unsupported` if the case is not valid."""
        trial = executor.set_up_trial(case)
        if self.recorded_form and trial.reference:
            record, answer = run_reference(trial)
            if not is_like_recorded(answer.form, self.recorded_form, self.where_nan_is_valid):
                raise Unsupported("the reference's result is not finite, or is of another form")
            trial = executor.set_up_trial(dataclasses.replace(case, record=record))
        # This judge compares arrays as replay does, but passes any error that rounding may explain.
        trial.judge_arrays = ClearErrorJudge(list(case.record.tensors.values()), self.typical_result_magnitude)
        trial.checks_gradients = self.checks_gradients
        return trial


def is_like_recorded(form: ResultForm, recorded: ResultForm, where_nan_is_valid: WhereNanIsValid = "nowhere") -> bool:
    """Return whether a reference's answer has the recorded dtypes and ranks, and no new NaN or infinity.

    A result that overflows in the reference too proves nothing about a kernel.
    """
    # An input is resized if PyTorch found its shape wrong for an `out=` argument.
    if form.dtypes_and_ranks != recorded.dtypes_and_ranks or not form.resized_inputs <= recorded.resized_inputs:
        return False
    # Undefined integers are results of a division by zero, or of converting a NaN.
    if form.has_undefined_integers and not recorded.has_undefined_integers:
        return False
    newly_not_finite = (form.outputs_with_nan - recorded.outputs_with_nan) | (
        form.outputs_with_infinity - recorded.outputs_with_infinity
    )
    if where_nan_is_valid == "in inputs":
        return newly_not_finite.isdisjoint(path for path, _, _ in form.dtypes_and_ranks)
    return where_nan_is_valid == "anywhere" or not newly_not_finite


def _verdict_on_device_fault(fault: DeviceFault) -> Verdict:
    return Verdict("crash", f"faulted its device ({fault})", cause="signal")
