"""From a failed attempt to a fault: confirming it in a new process, reducing it, and saying what it needs.

A `VariantToTry` is a derived call with the way to run it. A `StressedCall` is the recorded call with what is known
about it. A variant is a copy of that call with other sizes, layouts or values. A *sequence* is an attempt of several
calls. An attempt's `description` says what is special about it. A *plain* attempt is one call, and a *fenced* one is
one call with a buffer beside protected memory. `call.runner` runs attempts, and `call.small_variant` is a small variant
that passes.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Literal

from optrace.diagnose.reduce.state import OutOfTime, is_same_failure
from optrace.diagnose.stress.attempt import VariantToTry
from optrace.diagnose.stress.jobs.judging import judge_once
from optrace.diagnose.stress.shrinking import AttemptShrinker
from optrace.diagnose.stress.stressed_call import StressedCall
from optrace.diagnose.variants.sizes import name_of_size
from optrace.diagnose.variants.variant import Variant
from optrace.replay.checking.verdict import Verdict
from optrace.store.case import Case

_SHARE_FOR_SHRINKING = 0.4  # of the time that is left
_SHARE_FOR_NEEDS = 0.3
_SHORTEST_HANG_SECONDS = 0.5  # While a hang is reduced, a call that takes this long may count as hanging.
_ONLY_AFTER_OTHERS = "it fails only after other calls in the same process, or by chance"


@dataclass
class Fault:
    """A failure of the kernel, with a case that shows it."""

    verdict: Verdict  # Its reason says what the failure needs.
    case: Case
    # What shows the failure again: replaying the case, stressing the case, or stressing the recorded call as before.
    reproduced_by: Literal["replay", "stress", "same stress"] = "replay"
    depends_on_earlier_calls: bool = False


def is_fault(verdict: Verdict) -> bool:
    return verdict.status in ("fail", "crash")


def investigate(
    call: StressedCall, attempt: VariantToTry, earlier: Sequence[tuple[StressedCall, VariantToTry]]
) -> Fault | None:
    """Return the fault that a failed attempt shows, or None if it shows none of its own.

    `earlier` are the latest attempts before it.
    """
    verdict = attempt.verdict
    assert verdict is not None
    if verdict.cause == "timeout":  # Confirming it would take as long again.
        return _reduce_hang(call, attempt, verdict)
    if not is_fault(_judge_in_new_process(call, attempt)):
        return _fault_after_other_calls(call, attempt, verdict, earlier)
    is_sequence = not (attempt.is_plain_call or attempt.uses_protected_memory)
    if is_sequence and call.runner.job_runner.can_restart and not _passes_without_sequence(call, attempt, verdict):
        return None
    return reduce_failure(call, attempt, verdict)


def reduce_failure(call: StressedCall, attempt: VariantToTry, verdict: Verdict) -> Fault:
    """Return the fault of an attempt that fails in a new process, with as small a case as there is time for."""
    shrinker, needs = _shrink(call, attempt, verdict)
    smallest = replace(attempt, variant=shrinker.simplest_failing)
    if shrinker.simplest_failing is attempt.variant:
        return _fault(call, attempt, verdict, needs)
    confirmed = _judge_in_new_process(call, smallest)
    if is_same_failure(confirmed, verdict):
        return _fault(call, smallest, confirmed, needs)
    return _fault(call, attempt, verdict, _sizes_as_needs(call, attempt, attempt.variant))


def _reduce_hang(call: StressedCall, attempt: VariantToTry, verdict: Verdict) -> Fault:
    runner = call.runner
    usual_limit = runner.time_limit
    # `slowest_pass_seconds` is the seconds of the slowest call that has passed.
    runner.time_limit = min(usual_limit, max(_SHORTEST_HANG_SECONDS, 4 * runner.slowest_pass_seconds))
    try:
        shrinker, needs = _shrink(call, attempt, verdict)
    finally:
        runner.time_limit = usual_limit
    return _fault(call, replace(attempt, variant=shrinker.simplest_failing), verdict, needs)


def _shrink(call: StressedCall, attempt: VariantToTry, verdict: Verdict) -> tuple[AttemptShrinker, list[str]]:
    """Return the finished search for a smaller variant, and the sizes that the failure needs."""
    shrinker = AttemptShrinker(call, attempt, verdict)
    needs: list[str] = []
    if attempt.can_shrink:
        with _within_share_of_time_left(call, _SHARE_FOR_SHRINKING):
            shrinker.shrink()
        with _within_share_of_time_left(call, _SHARE_FOR_NEEDS):
            needs += shrinker.describe_needed_sizes()  # If the time runs out, the needs so far are kept.
    return shrinker, needs or _sizes_as_needs(call, attempt, shrinker.simplest_failing)


def _sizes_as_needs(call: StressedCall, attempt: VariantToTry, variant: Variant) -> list[str]:
    """Return the variant's sizes as what the failure needs, if the attempt had nothing unusual but its sizes."""
    # `valid_inputs.recorded_call` is the call as it was recorded.
    is_resized = attempt.variant.shapes not in (call.small_variant.shapes, call.valid_inputs.recorded_call.shapes)
    sizes = describe_new_sizes(call, variant)
    return [f"sizes such as {sizes}"] if is_resized and sizes and not attempt.description else []


@contextmanager
def _within_share_of_time_left(call: StressedCall, share: float) -> Iterator[None]:
    """Stop the `with` block once it has used this share of the time that is left."""
    budget = call.runner.budget
    with budget.until(time.monotonic() + share * budget.seconds_left), suppress(OutOfTime):
        yield


def _judge_in_new_process(call: StressedCall, attempt: VariantToTry) -> Verdict:
    """Judge the attempt where no kernel has run yet. This is done even if the time is up."""
    call.runner.job_runner.restart()
    with call.runner.budget.until(math.inf):
        return call.runner.judge(attempt).verdict


def _passes_without_sequence(call: StressedCall, attempt: VariantToTry, verdict: Verdict) -> bool:
    """Return whether the calls of a sequence are right alone. If one is not, that is another family's fault."""
    variants = [attempt.variant]
    # `why_values_are_fixed` is empty, or says why the call's sizes and values cannot be changed. In that case the other
    # call of the sequence may be invalid.
    may_come_from_other_call = verdict.status == "crash" and not call.why_values_are_fixed
    if may_come_from_other_call and attempt.make_other_call and (other := attempt.make_other_call(attempt.variant)):
        variants.append(other)
    alone = (replace(attempt, variant=variant, procedure=judge_once, make_other_call=None) for variant in variants)
    return not any(is_fault(_judge_in_new_process(call, single)) for single in alone)


def _fault_after_other_calls(
    call: StressedCall, attempt: VariantToTry, verdict: Verdict, earlier: Sequence[tuple[StressedCall, VariantToTry]]
) -> Fault | None:
    """Return the fault of an attempt that passes in a new process.

    A wrong value always counts. A crash counts only if it comes again, since the reference may have caused it.
    """
    if verdict.status == "crash":
        with call.runner.budget.until(math.inf):
            verdicts = (owner.runner.judge(each).verdict for owner, each in [*earlier, (call, attempt)])
            if not any(each.status == "crash" for each in verdicts):
                return None
    return fault_of_earlier_calls(_fault(call, attempt, verdict, _sizes_as_needs(call, attempt, attempt.variant)))


def fault_of_earlier_calls(fault: Fault) -> Fault:
    """Return the fault, marked as one that its case does not show alone."""
    verdict = replace(fault.verdict, reason=f"{fault.verdict.reason}; {_ONLY_AFTER_OTHERS}")
    return Fault(verdict, fault.case, reproduced_by="same stress", depends_on_earlier_calls=True)


def _fault(call: StressedCall, attempt: VariantToTry, verdict: Verdict, needs: list[str]) -> Fault:
    all_needs = [attempt.description, *needs] if attempt.description else needs
    reason = f"needs {', and '.join(all_needs)}: {verdict.reason}" if all_needs else verdict.reason
    fault = Fault(replace(verdict, reason=reason), call.runner.case_with_results(attempt.variant))
    if not attempt.is_plain_call:
        fault.reproduced_by = "stress" if attempt.can_shrink else "same stress"
    return fault


def describe_new_sizes(call: StressedCall, variant: Variant) -> str:
    """Return a text such as "x.shape[1] = 17" for the dimensions that are not as in the subject's base."""
    # A dimension is a set of sizes (`tie.equal_sizes`) that change together, and its length is their common value.
    usual = call.lengths_in(call.small_variant)
    return ", ".join(
        f"{name_of_size(variant.record, dimension.tied_sizes.equal_sizes[0])} = {length:,}"
        for dimension, length in call.lengths_in(variant).items()
        if length != usual[dimension]
    )
