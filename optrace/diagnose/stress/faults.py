"""Turning a failed attempt into a fault: confirming the failure, making its case smaller, and finding its cause.

A *variant* is a copy of a recorded call with other sizes, layouts or values. An *attempt* (`VariantToTry`) is a variant
to judge the kernel on. Some attempts are a *sequence* of several calls. A failure's *needs* are texts that say which
inputs cause it, such as "k = 257; 256 passes".

`call` is the recorded call with what is known about it. `call.runner` runs attempts in a worker process.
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

# The shares of the remaining time that go to making a case smaller, and then to finding which sizes the failure needs.
_SHARE_FOR_SHRINKING = 0.4
_SHARE_FOR_FINDING_NEEDS = 0.3
_SHORTEST_HANG_SECONDS = 0.5  # While a hang is reduced, a call that takes this long may count as hanging.
_ONLY_AFTER_OTHERS = "it fails only after other calls in the same process, or by chance"


@dataclass
class Fault:
    """A failure of the kernel, with a case that shows it."""

    verdict: Verdict  # Its reason says what the failure needs.
    case: Case
    # How to see the failure again. With "replay" or "stress", run that optrace command on `case`. With "same stress",
    # repeat the original stress command on the recorded cases.
    reproduced_by: Literal["replay", "stress", "same stress"] = "replay"
    depends_on_earlier_calls: bool = False


def is_fault(verdict: Verdict) -> bool:
    return verdict.status in ("fail", "crash")


def investigate(
    call: StressedCall, attempt: VariantToTry, earlier: Sequence[tuple[StressedCall, VariantToTry]]
) -> Fault | None:
    """Return the fault that a failed attempt shows, or None if the failure is not to be blamed on this attempt.

    `earlier` has the attempts that ran just before this one, each with the recorded call from which it was derived.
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
    """Return the fault of an attempt that hangs. The search for a smaller case uses a shorter time limit."""
    runner = call.runner
    usual_limit = runner.time_limit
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
        with _within_share_of_time_left(call, _SHARE_FOR_FINDING_NEEDS):
            needs += shrinker.describe_needed_sizes()  # If the time runs out, the needs so far are kept.
    return shrinker, needs or _sizes_as_needs(call, attempt, shrinker.simplest_failing)


def _sizes_as_needs(call: StressedCall, attempt: VariantToTry, variant: Variant) -> list[str]:
    """Return the variant's sizes as the failure's one need, if the attempt had nothing unusual but its sizes."""
    is_resized = attempt.variant.shapes not in (call.small_variant.shapes, call.valid_inputs.recorded_call.shapes)
    sizes = describe_new_sizes(call, variant)
    return [f"sizes such as {sizes}"] if is_resized and sizes and not attempt.what_is_unusual else []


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
    """Return whether each call of a sequence is right when it is made alone.

    If one is wrong, the sequence is not the cause, and the attempts that make single calls will report the fault.
    """
    variants = [attempt.variant]
    # If the call's values may not be changed, the second call of the sequence may be invalid, so it is not judged.
    may_come_from_other_call = verdict.status == "crash" and not call.why_values_are_fixed
    if may_come_from_other_call and attempt.make_other_call and (other := attempt.make_other_call(attempt.variant)):
        variants.append(other)
    alone = (replace(attempt, variant=variant, procedure=judge_once, make_other_call=None) for variant in variants)
    return not any(is_fault(_judge_in_new_process(call, single)) for single in alone)


def _fault_after_other_calls(
    call: StressedCall, attempt: VariantToTry, verdict: Verdict, earlier: Sequence[tuple[StressedCall, VariantToTry]]
) -> Fault | None:
    """Return the fault of an attempt that failed after the `earlier` ones, but passes in a new process.

    A wrong value always counts. A crash may have been caused by the reference, so it counts only if it happens again
    when the same attempts are repeated. Otherwise this returns None.
    """
    if verdict.status == "crash":
        with call.runner.budget.until(math.inf):
            verdicts = (its_call.runner.judge(each).verdict for its_call, each in [*earlier, (call, attempt)])
            if not any(each.status == "crash" for each in verdicts):
                return None
    return marked_as_caused_by_earlier_calls(
        _fault(call, attempt, verdict, _sizes_as_needs(call, attempt, attempt.variant))
    )


def marked_as_caused_by_earlier_calls(fault: Fault) -> Fault:
    """Return the fault, marked as one that shows only after other calls in the same process."""
    verdict = replace(fault.verdict, reason=f"{fault.verdict.reason}; {_ONLY_AFTER_OTHERS}")
    return Fault(verdict, fault.case, reproduced_by="same stress", depends_on_earlier_calls=True)


def _fault(call: StressedCall, attempt: VariantToTry, verdict: Verdict, needs: list[str]) -> Fault:
    """Return the attempt's fault, with the needs at the start of its reason."""
    all_needs = [attempt.what_is_unusual, *needs] if attempt.what_is_unusual else needs
    reason = f"needs {', and '.join(all_needs)}: {verdict.reason}" if all_needs else verdict.reason
    fault = Fault(replace(verdict, reason=reason), call.runner.case_with_results(attempt.variant))
    if not attempt.is_plain_call:
        fault.reproduced_by = "stress" if attempt.can_shrink else "same stress"
    return fault


def describe_new_sizes(call: StressedCall, variant: Variant) -> str:
    """Return a text such as "x.shape[1] = 17" for the sizes in which the variant differs from `call.small_variant`."""
    # A *dimension* is a set of sizes that have to change together, and its *length* is their common value.
    usual = call.lengths_in(call.small_variant)
    return ", ".join(
        f"{name_of_size(variant.record, dimension.tied_sizes.equal_sizes[0])} = {length:,}"
        for dimension, length in call.lengths_in(variant).items()
        if length != usual[dimension]
    )
