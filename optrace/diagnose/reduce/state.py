"""The state of a reduction: the simplest variant of a case that is known to fail, and the methods that try others.

A *reduction* searches for the smallest case that still fails in the same way. A *variant* is a copy of the case with
other sizes, layouts or values. It is valid if the op's trusted reference *accepts* it: that is, runs it without an
error. A `WorkerPool` runs cases in worker processes. A `WorkerDeath` is returned in place of a result if the worker
process crashed or hung.
"""

import time
from collections.abc import Hashable
from functools import partial
from typing import Protocol

from optrace.diagnose.reduce.probe import AcceptedByReference, RefusedByReference, ask_reference, judge_kernel
from optrace.diagnose.variants.variant import Variant
from optrace.replay.checking.verdict import Verdict
from optrace.replay.workers.death import WorkerDeath
from optrace.replay.workers.pool import WorkerPool
from optrace.store.case import Case
from optrace.store.case_file import render_head
from optrace.store.files import digest
from optrace.store.value_sources import MemoryValues


class OutOfTime(Exception):
    """The reduction's time budget is spent."""


class FailureSearch(Protocol):
    """A search for a simpler variant that fails in the same way. `simplest_failing` is the simplest one so far."""

    simplest_failing: Variant
    has_reference: bool

    def adopt_if_same_failure(self, variant: Variant) -> bool:
        """Make the variant `simplest_failing` if it is valid and fails in the same way. Return whether it does."""


def is_same_failure(first: Verdict, second: Verdict) -> bool:
    """Return whether two verdicts show the same kind of failure. Sizes, positions and magnitudes do not count."""
    fields = ("status", "cause", "crash_or_exception", "is_in_backward")
    return all(getattr(first, field) == getattr(second, field) for field in fields)


def ask_reference_in(
    pool: WorkerPool, case: Case, uses_reference: bool, with_values: bool = False
) -> AcceptedByReference | RefusedByReference:
    """Run only the reference, in a worker, and return its acceptance or its refusal. A crash counts as a refusal.

    Without `uses_reference`, no reference is looked for. With `with_values`, an acceptance has the results' values.
    """
    answer = pool.run(partial(ask_reference, uses_reference=uses_reference, with_values=with_values), case)
    return RefusedByReference(answer.verdict().reason) if isinstance(answer, WorkerDeath) else answer


class ReductionState:
    """The progress of one reduction.

    `simplest_failing` is the latest variant that failed as the original does, and `verdict` is the verdict on it.
    Answers are remembered, so no variant runs twice. After the deadline, trying a variant raises `OutOfTime`.
    """

    def __init__(self, pool: WorkerPool, original: Variant, acceptance: AcceptedByReference, deadline: float) -> None:
        self._pool = pool
        self._original_acceptance = acceptance
        self._deadline = deadline
        self._verdicts: dict[Hashable, Verdict] = {}
        self._validity: dict[Hashable, bool] = {}
        self.has_reference = acceptance.has_reference
        self.time_limit: float | None = None  # seconds for the kernel, in place of the user's timeout
        self.earlier_failing: list[Variant] = []  # the earlier values of `simplest_failing`, oldest first
        self.simplest_failing = original
        self.verdict = self.judge_past_deadline(original)

    @property
    def kernel_run_count(self) -> int:
        return len(self._verdicts)

    def adopt_if_same_failure(self, variant: Variant) -> bool:
        """Make the variant `simplest_failing` if it is valid and fails in the same way. Return whether it does."""
        verdict = self.judge(variant)
        if not (is_same_failure(verdict, self.verdict) and self.is_accepted_by_reference(variant)):
            return False
        self.earlier_failing.append(self.simplest_failing)
        self.simplest_failing = variant
        self.verdict = verdict
        return True

    def is_accepted_by_reference(self, variant: Variant) -> bool:
        """Return whether the reference accepts the variant."""
        self._check_deadline()
        case = variant.to_case()
        key = _identity(variant, case)
        if key not in self._validity:
            answer = ask_reference_in(self._pool, case, self.has_reference)
            # PyTorch resizes an `out=` argument of the wrong shape. Here that counts as refusing the variant.
            allowed = self._original_acceptance.resized_inputs
            self._validity[key] = isinstance(answer, AcceptedByReference) and answer.resized_inputs <= allowed
        return self._validity[key]

    def judge(self, variant: Variant) -> Verdict:
        self._check_deadline()
        return self.judge_past_deadline(variant)

    def judge_past_deadline(self, variant: Variant) -> Verdict:
        """Judge the kernel on the variant, even if the time is up."""
        case = variant.to_case()
        key = (self.time_limit, _identity(variant, case))
        if key not in self._verdicts:
            self._verdicts[key] = self.judge_in(self._pool, case)
        return self._verdicts[key]

    def judge_in(self, pool: WorkerPool, case: Case) -> Verdict:
        """Judge the kernel in a worker of this pool. The verdict is not remembered."""
        result = pool.run(partial(judge_kernel, uses_reference=self.has_reference, time_limit=self.time_limit), case)
        return result.verdict() if isinstance(result, WorkerDeath) else result

    def _check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime


def _identity(variant: Variant, case: Case) -> Hashable:
    """Return a key that is equal for variants with equal arguments, values and output shapes."""
    assert isinstance(case.source, MemoryValues)
    call_as_text = render_head(case.record)  # the case file without its results
    return call_as_text, *variant.shapes.values(), *map(digest, case.source.files.values())
