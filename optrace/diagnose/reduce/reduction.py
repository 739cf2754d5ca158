"""Reducing a failing case: shrinking its sizes, then simplifying its layouts, and then simplifying its values.

A *variant* is a changed copy of the case, and `state.simplest_failing` is the simplest variant so far that still fails
in the same way. A failure's *needs* are texts that say what causes it, such as "needs a non-contiguous x". The
*reference* is the trusted function with which the kernel is compared.

A case's `record` is the content of its file, and the record's `outcome` says what the call returned and changed. A
`WorkerPool` runs cases in a worker process. A `WorkerDeath` is returned in place of a result if the worker process
crashed or hung.
"""

import dataclasses
import time
from dataclasses import dataclass

from msgspec.structs import replace

from optrace.diagnose.reduce.dimensions import describe_needed_size, shrink_equal_sizes_together, shrink_sizes
from optrace.diagnose.reduce.outcome import without_result_values
from optrace.diagnose.reduce.probe import AcceptedByReference, RefusedByReference
from optrace.diagnose.reduce.simplify import simplify_layouts, simplify_values
from optrace.diagnose.reduce.state import OutOfTime, ReductionState, ask_reference_in, is_same_failure
from optrace.diagnose.variants.pools import with_all_rows_stored
from optrace.diagnose.variants.variant import Variant
from optrace.formats.golden import with_golden
from optrace.model.errors import Unsupported, UsageError
from optrace.replay.checking.verdict import FAILURES, Verdict
from optrace.replay.executor import Executor
from optrace.replay.options import ReplayOptions
from optrace.replay.trial import GUESSED_INTEGERS_CLAUSE
from optrace.replay.workers.death import WorkerDeath
from optrace.replay.workers.pool import WorkerPool
from optrace.runtime.generate import has_guessed_values
from optrace.store.case import Case

_FIRST_HANG_SECONDS = 0.2  # When the reduction of a hang begins, a call that takes this long counts as hanging.


@dataclass
class Reduction:
    """The smallest failing case that was found, and what is known about it."""

    case: Case  # Its values are in memory.
    verdict: Verdict
    what_the_failure_needs: list[str]  # texts such as "needs a non-contiguous x"
    finished_in_time: bool  # It is false if the time ran out.
    fails_in_new_process: bool  # It is false if a smaller case failed during the search, but not when it ran alone.
    has_reference: bool
    kernel_run_count: int


def reduce_case(case: Case, options: ReplayOptions, budget: float) -> Reduction:
    """Search for a smaller failing case, for up to `budget` seconds. Raises `UsageError` if the case does not fail."""
    deadline = time.monotonic() + budget
    # A case from a hand-written JSON suite has no values. They are in the golden folder, which has the suite's saved
    # inputs and expected outputs.
    if options.golden_folder and case.in_suite:
        case = with_golden(case, options.golden_folder)
    with WorkerPool(options) as pool:
        case = _with_all_rows(pool, case)
        acceptance = _ask_about_original(pool, case, options)
        began = time.monotonic()
        state = ReductionState(pool, _as_variant(case, acceptance), acceptance, deadline)
        _check_that_it_fails(case, state)
        if state.verdict.cause == "timeout":
            needs = _search_for_hang(state, options.timeout)
            is_reliable = True
        else:
            # A smaller input may hang the kernel, so each try gets only a few times as long as the original took.
            needs = _search(state, time_limit=min(options.timeout, 1 + 4 * (time.monotonic() - began)))
            is_reliable = _confirm_in_new_process(state, options)
        smallest = _simplest_case_with_outcome(pool, state, with_values=bool(options.reference_names))
    return Reduction(
        smallest,
        state.verdict,
        what_the_failure_needs=needs if needs and is_reliable else [],
        finished_in_time=needs is not None,
        fails_in_new_process=is_reliable,
        has_reference=state.has_reference,
        kernel_run_count=state.kernel_run_count,
    )


def _with_all_rows(workers: WorkerPool, case: Case) -> Case:
    """Return the case with values in all rows of each tensor.

    A case may store only the rows of a large tensor that the call touches. Such a tensor is cut down to about those
    rows. Raises `UsageError` if the case fails, and that small version of it does not.
    """
    if not any(tensor.rows for tensor in case.record.tensors.values()):
        return case
    try:
        # The rows that the case lacks have to be filled. Ordinary values are tried first, since they are easier to
        # read. A few failures need NaN in those rows.
        candidates = [with_all_rows_stored(case), with_all_rows_stored(case, fills_with_nan=True)]
    except Unsupported as reason:
        raise UsageError(f"cannot reduce {case}: {reason}") from reason
    for candidate in candidates:
        if _judge_in(workers, candidate).status in FAILURES:
            return candidate
    verdict = _judge_in(workers, case)
    if verdict.status not in FAILURES:
        return candidates[0]  # The search will say that there is nothing to reduce.
    raise UsageError(
        f"cannot reduce {case}: it fails ({verdict.reason}), but not once the rows that it does not touch are cut away "
        "and filled. So either it needs that many rows, as an overflowing offset does, or Arg(rows=...) names too few"
    )


def _judge_in(workers: WorkerPool, case: Case) -> Verdict:
    result = workers.run(Executor.judge, case)
    return result.verdict() if isinstance(result, WorkerDeath) else result


def _ask_about_original(pool: WorkerPool, case: Case, options: ReplayOptions) -> AcceptedByReference:
    """Run the reference on the original case, and return its acceptance.

    Raises `UsageError` if the case cannot be reduced.
    """
    without_results = without_result_values(case)
    answer = ask_reference_in(pool, without_results, uses_reference=True)
    if isinstance(answer, RefusedByReference) and not (options.reference_names or options.kernel_modules):
        # With no kernel or reference from the user, the framework's own op was the reference. That op may be what
        # crashes, so the case is run without a reference.
        answer = ask_reference_in(pool, without_results, uses_reference=False)
    if isinstance(answer, RefusedByReference):
        raise UsageError(f"cannot reduce {case}: {answer.reason}")
    # Guessed values are generated ones that may be invalid for the op, such as random indices.
    if not answer.has_reference and any(map(has_guessed_values, answer.record.tensors.values())):
        raise UsageError(f"cannot reduce {case} without --ref: the kernel would run {GUESSED_INTEGERS_CLAUSE}")
    return answer


def _as_variant(case: Case, acceptance: AcceptedByReference) -> Variant:
    """Return the case as a variant, from which the search starts.

    The variant takes its record from `acceptance`, since that record also says how to generate valid inputs. It keeps
    the case's own outcome, since that has the dtypes of the results.
    """
    record = replace(acceptance.record, outcome=case.record.outcome)
    return Variant.from_case(dataclasses.replace(case, record=record), acceptance.needs_output_buffers)


def _check_that_it_fails(case: Case, state: ReductionState) -> None:
    verdict = state.verdict
    # The status "ran" means that the kernel returned, but nothing showed whether its values are right.
    if verdict.status == "ran" and not state.has_reference:
        raise UsageError(f"{case} runs to its end. To reduce a wrong result, pass a --ref that has {case.op}")
    if verdict.status not in FAILURES:
        raise UsageError(
            f"{case} does not fail, so there is nothing to reduce ({verdict.with_headline(verdict.status)})"
        )


def _search(state: ReductionState, time_limit: float | None) -> list[str] | None:
    """Make `state.simplest_failing` as simple as it can be. Return the failure's needs, or None if time ran out."""
    state.time_limit = time_limit
    try:
        return _shrink_and_simplify(state)
    except OutOfTime:
        return None
    finally:
        state.time_limit = None


def _shrink_and_simplify(state: ReductionState) -> list[str]:
    # A tie is a set of sizes that have to change together.
    ties = shrink_equal_sizes_together(state)
    while True:
        ties = shrink_sizes(state, ties)
        before = state.simplest_failing
        needs = list(simplify_layouts(state))
        if state.simplest_failing is before:  # Otherwise the plainer layout may let the sizes shrink further.
            break
    needs += [need for tie in ties if (need := describe_needed_size(state, tie))]
    needs += simplify_values(state)
    return list(dict.fromkeys(needs))


def _search_for_hang(state: ReductionState, timeout: float) -> list[str] | None:
    """Search with a short time limit, since waiting out the whole timeout on each try would use up the budget.

    If the result then ends within the whole timeout, it was only slow, and the search begins again with more time.
    """
    original, original_verdict = state.simplest_failing, state.verdict
    time_limit = _FIRST_HANG_SECONDS
    while True:
        needs = _search(state, time_limit if time_limit < timeout else None)
        if is_same_failure(state.judge_past_deadline(state.simplest_failing), original_verdict):
            return needs
        state.simplest_failing = original
        time_limit *= 4


def _confirm_in_new_process(state: ReductionState, options: ReplayOptions) -> bool:
    """Return whether the simplest variant also fails in a new process, which no earlier try can have damaged.

    If it does not, go back through the variants that failed earlier, in ever longer steps, until one does.
    """
    found = state.simplest_failing
    step = 1
    while True:
        with WorkerPool(options) as new_pool:
            verdict = state.judge_in(new_pool, state.simplest_failing.to_case())
        if is_same_failure(verdict, state.verdict):
            state.verdict = verdict
            return state.simplest_failing is found
        if not state.earlier_failing:
            raise UsageError(f"the failure comes and goes, so it cannot be reduced ({state.verdict.reason})")
        state.simplest_failing = state.earlier_failing[-step:][0]
        del state.earlier_failing[-step:]
        step *= 2


def _simplest_case_with_outcome(pool: WorkerPool, state: ReductionState, with_values: bool) -> Case:
    """Return the simplest variant as a case, with the results that the reference gives for it, if there are any."""
    case = state.simplest_failing.to_case()
    answer = ask_reference_in(pool, case, state.has_reference, with_values)
    outcome = answer.record.outcome if isinstance(answer, AcceptedByReference) else None
    # An outcome is marked as unfinished if the dtypes of the results are not known. Replay could not judge a kernel by
    # it.
    if outcome and outcome.unfinished:
        outcome = None
    return dataclasses.replace(case, record=replace(case.record, outcome=outcome))
