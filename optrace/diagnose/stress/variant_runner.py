"""Running the variants of one recorded call, on its reference or on its kernel, within the time that is left.

A *variant* is a copy of a recorded call with other sizes, layouts or values. An *attempt* (`VariantToTry`) says which
variant to run the kernel on, and how to call it. The *reference* is the trusted function with which the kernel is
compared.

A *job* is a function of one case. A `JobRunner` runs it in the process that has imported the kernel, and returns a
`WorkerDeath` if that process crashed or hung.
"""

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from optrace.diagnose.reduce.state import OutOfTime
from optrace.diagnose.stress.attempt import VariantToTry
from optrace.diagnose.stress.jobs.asking import (
    CallSetup,
    ReferenceAnswer,
    ask_for_outcome,
    ask_for_values,
    gives_gradients,
)
from optrace.diagnose.stress.jobs.damage import JobRequest, verdict_on_death
from optrace.diagnose.stress.jobs.judging import DerivedCallJob, TimedVerdict, is_like_recorded
from optrace.diagnose.stress.jobs.runner import JobRunner
from optrace.diagnose.stress.scheduling import TimeBudget
from optrace.diagnose.variants.variant import Variant
from optrace.model.elements import most_compact_order, pack_elements
from optrace.model.record import StoredValues, Tensor
from optrace.replay.checking.verdict import Verdict
from optrace.replay.workers.death import WorkerDeath
from optrace.replay.workers.worker import Job, Result
from optrace.store.case import Case, map_tensors
from optrace.store.value_sources import MemoryValues

# Besides its deadline, the budget counts the *work* that has been done, by which the ways of testing take turns. A job
# on small tensors adds about 1 to that count. Compiling for a new shape adds this much.
_WORK_TO_COMPILE = 20


@dataclass
class VariantRunner:
    """Runs variants of `case`. Its methods raise `OutOfTime` once the budget's deadline has passed."""

    case: Case
    setup: CallSetup  # facts about the case's kernel and reference
    job_runner: JobRunner
    budget: TimeBudget
    time_limit: float  # A call that takes more seconds than this hangs.
    slowest_pass_seconds: float = 0.0  # the seconds of the slowest attempt that passed
    has_reference_crashed: bool = False  # If so, the reference does not check that its arguments are valid.
    _seen_shapes: set[tuple[tuple[int, ...], ...]] = dataclasses.field(default_factory=set)

    @property
    def compiles_for_each_shape(self) -> bool:
        """Whether the framework compiles the kernel again for each new shape, as JAX does."""
        # JAX is recognised here as the framework whose arrays have no strides.
        return not self.setup.framework_has_strides

    @property
    def has_reference(self) -> bool:
        return self.setup.reference_result_form is not None

    def reference_answer(self, variant: Variant) -> ReferenceAnswer | None:
        """Return what the reference returned and wrote for the variant, or None if it raised, crashed or hung."""
        answer = self._run(ask_for_values, variant, calls_kernel=False)
        self.has_reference_crashed |= isinstance(answer, WorkerDeath)
        return None if isinstance(answer, WorkerDeath) else answer

    def valid_reference_answer(self, variant: Variant | None) -> ReferenceAnswer | None:
        """Return the reference's answer if it is finite and has the recorded dtypes and ranks, and else None."""
        answer = self.reference_answer(variant) if variant else None
        recorded_form = self.setup.reference_result_form
        return answer if answer and recorded_form and is_like_recorded(answer.form, recorded_form) else None

    def has_backward_pass(self, variant: Variant) -> bool:
        return bool(self._run(gives_gradients, variant, calls_kernel=True))

    def judge(self, attempt: VariantToTry) -> TimedVerdict:
        """Judge the kernel on an attempt.

        The verdict is "skipped" if no real caller would make this call: the reference raises an exception for it, or
        gives a result that is unlike the recorded one, such as a new NaN.
        """
        # Some attempts also call the kernel on a second variant, which is not judged.
        other = attempt.make_other_call(attempt.variant) if attempt.make_other_call else None
        if attempt.make_other_call and other is None:
            return TimedVerdict(Verdict("skipped"))
        # The job runs the reference, and then the `procedure`, which is the function that calls and judges the kernel.
        job = DerivedCallJob(
            attempt.procedure,
            other_case=self._case_of(other) if other else None,
            recorded_form=self.setup.reference_result_form,
            where_nan_is_valid=attempt.where_nan_is_valid,
            typical_result_magnitude=attempt.typical_result_magnitude,
            checks_gradients=attempt.checks_gradients,
        )
        # A buffer lies beside protected memory, so that a stray access shows as a crash.
        is_meant_to_crash = attempt.uses_protected_memory and self.setup.is_on_cpu
        result = self._run(job, attempt.variant, calls_kernel=True, is_meant_to_crash=is_meant_to_crash)
        if not isinstance(result, WorkerDeath):
            self.slowest_pass_seconds = max(self.slowest_pass_seconds, result.seconds)
            return result
        verdict = verdict_on_death(dataclasses.replace(result, timeout=self.time_limit))
        # A process that hung has no exit code.
        return TimedVerdict(verdict, seconds=self.time_limit if result.exit_code is None else 0.0)

    def case_with_results(self, variant: Variant) -> Case:
        """Return the variant as a case that holds the expected results too. This works even if the time is up."""
        case = self._case_of(variant)
        if not self.has_reference:
            return case
        # The outcome is the part of a case's record that has the expected results.
        outcome = self.job_runner.run(
            JobRequest(ask_for_outcome, case, calls_kernel=False, call_seconds=self.time_limit)
        )
        return dataclasses.replace(
            case, record=replace(case.record, outcome=None if isinstance(outcome, WorkerDeath) else outcome)
        )

    def _run(
        self, job: Job[Result], variant: Variant, calls_kernel: bool, is_meant_to_crash: bool = False
    ) -> Result | WorkerDeath:
        if self.budget.seconds_left < 0:
            raise OutOfTime
        self.budget.count_job(variant.element_count)
        shapes = tuple(variant.shapes.values())
        if self.compiles_for_each_shape and shapes not in self._seen_shapes:
            self._seen_shapes.add(shapes)
            self.budget.work += _WORK_TO_COMPILE
        return self.job_runner.run(
            JobRequest(job, self._case_of(variant), calls_kernel, self.time_limit, is_meant_to_crash)
        )

    def _case_of(self, variant: Variant) -> Case:
        """Return the variant as a case.

        Without a reference, only variants that must give the recorded results are run, such as those with other
        strides. The case then holds those results as its expected ones.
        """
        case = variant.to_case()
        return case if self.has_reference else _with_outcome_of(self.case, case)


def _with_outcome_of(recorded: Case, derived: Case) -> Case:
    """Return the derived case, whose values are in memory, with the expected results of the recorded case."""
    # A case's `record` is the content of its file, and its `source` has the bytes of its tensors.
    assert isinstance(derived.source, MemoryValues)
    files = dict(derived.source.files)

    def load(name: str, tensor: Tensor) -> Tensor:
        if not tensor.has_values:
            return tensor
        # `order` is the order in which the elements are stored, and `pack_elements` gives their bytes.
        file, order = f"{name} after the call", most_compact_order(tensor)
        files[file] = pack_elements(recorded.read_tensor(name, tensor), tensor, order)
        return replace(tensor, values=StoredValues(file=file, order=order))

    outcome = map_tensors(replace(recorded.record, tensors={}), load).outcome
    return dataclasses.replace(derived, record=replace(derived.record, outcome=outcome), source=MemoryValues(files))
