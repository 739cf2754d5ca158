"""The two jobs that a worker does for a reduction: asking the reference about a case, and judging the kernel on it.

A *reduction* searches for the smallest case that still fails in the same way. The *reference* is the trusted function
with which the kernel is compared. It *accepts* a case if it runs it without an error.

An `Executor` has imported the user's kernel and reference, and runs cases in its own process. A `Trial` holds one case
with its kernel and its reference. A `Record` is the content of a case file, and its `outcome` says what the call
returned and changed. An `ObservedCall` holds all that one call returned and changed.
"""

import dataclasses
import os
import resource
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from optrace.diagnose.reduce.outcome import expected_outcome
from optrace.model.errors import CaseError, Unsupported
from optrace.model.record import Record
from optrace.replay.binding import flat
from optrace.replay.checking.observation import ObservedCall
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.trial import Trial
from optrace.store.case import Case


class AcceptedByReference(NamedTuple):
    """The answer for a case that the reference accepts, or for which there is no reference to refuse it."""

    # The case's record, with the reference's results as its outcome. It is completed with what the framework knows of
    # the op, such as how to generate valid inputs.
    record: Record
    has_reference: bool
    needs_output_buffers: bool  # Buffers must be built for the outputs, so the case has to give their shapes.
    resized_inputs: frozenset[str] = frozenset()  # the inputs to which the reference gave another shape


class RefusedByReference(NamedTuple):
    """The answer for a case that the reference refuses, or that cannot be run."""

    reason: str


def ask_reference(
    executor: Executor, case: Case, *, uses_reference: bool, with_values: bool = False
) -> AcceptedByReference | RefusedByReference:
    """Run only the reference. With `with_values`, the answer's outcome has the reference's values too."""
    silence_this_process()
    try:
        return _run_reference(executor.set_up_trial(case, uses_reference), with_values)
    except (Unsupported, CaseError) as error:
        return RefusedByReference(str(error))


def judge_kernel(executor: Executor, case: Case, *, uses_reference: bool, time_limit: float | None) -> Verdict:
    """Judge the kernel, if the reference accepts the case. `time_limit` is seconds, in place of the user's timeout."""
    answer = ask_reference(executor, case, uses_reference=uses_reference)
    if isinstance(answer, RefusedByReference):
        return Verdict("skipped", answer.reason)
    try:
        trial = executor.set_up_trial(dataclasses.replace(case, record=answer.record), uses_reference)
        trial.time_limit = time_limit
        return trial.run_and_judge()
    except (Unsupported, CaseError) as error:
        return executor.verdict_on_unjudged(case, error)


@cache
def silence_this_process() -> None:
    """Turn off this process's output and core dumps, since hundreds of calls will be made to fail."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


def _run_reference(trial: Trial, with_values: bool) -> AcceptedByReference:
    if trial.reference:
        return acceptance_from_run(trial, trial.reference.run(), with_values)
    record = trial.case.record
    needs_buffers = needs_output_buffers(trial)
    # The recorded outcome has the original's shapes, so it is kept only if it describes output buffers.
    record = record if needs_buffers else replace(record, outcome=None)
    return AcceptedByReference(record, has_reference=False, needs_output_buffers=needs_buffers)


def acceptance_from_run(trial: Trial, expected: ObservedCall, with_values: bool = False) -> AcceptedByReference:
    """Return the answer for a trial whose reference has run. `expected` is what the reference returned and changed."""
    assert trial.reference
    record = trial.case.record
    resized_inputs = frozenset(
        name
        for name, after in expected.changed_inputs.items()
        if after.description is None or after.description.shape != record.tensors[name].shape
    )
    outcome = expected_outcome(trial.case, expected, trial.reference.is_builtin, with_values)
    return AcceptedByReference(
        replace(record, outcome=outcome),
        has_reference=True,
        needs_output_buffers=needs_output_buffers(trial),
        resized_inputs=resized_inputs,
    )


def needs_output_buffers(trial: Trial) -> bool:
    """Return whether the function that runs first, the reference or else the kernel, takes output buffers.

    If that function returns its outputs instead, they give the shapes of any buffers that the kernel takes.
    """
    first = trial.kernel
    if trial.reference and trial.reference.implementation:
        first = trial.reference.implementation
    record = trial.case.record
    # A function takes buffers either as `outputs=`, or as parameters that stand for the case's outputs.
    return first.wants_output_buffers(record) or bool(flat.outputs_taken_as_buffers(record, first.parameters))
