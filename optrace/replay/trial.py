"""One case on trial: run the implementation, find what was expected, and judge."""

import enum
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

from optrace.metrics.default.cancellation import Nudge
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.model.protocols import Function
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.invocation import Invocation, Raised
from optrace.replay.calling.placement import Widened
from optrace.replay.checking import observation
from optrace.replay.checking.matching import (
    Mismatch,
    check_dtype,
    check_shape,
    check_written,
    is_untouched,
    match_inputs,
    match_results,
    match_stored,
)
from optrace.replay.checking.observation import Observed, Output
from optrace.replay.checking.values import Judge
from optrace.replay.checking.verdict import Cause, Verdict
from optrace.replay.plan import Plan
from optrace.runtime import adapters
from optrace.runtime.generate import has_guessed_values
from optrace.store.case import Case

GUESSED = "on generated integers, which may be invalid for it; give them an Arg(range=...), or keep them"
_NO_OUTPUTS = {
    "ok": "the case has no outputs",
    "raised": "the recorded call raised",
    "unfinished": "the recorded call never finished",
}


class Stage(enum.IntEnum):
    """What a process is doing, so that its death can be blamed on the right thing."""

    IDLE = 0
    PREPARING = enum.auto()
    RUNNING = enum.auto()
    RUNNING_ON_GUESSES = enum.auto()
    COMPILING = enum.auto()
    REFERENCE = enum.auto()


@lru_cache(4096)
def _are_namesakes(first: str, second: str) -> bool:
    """Whether two `module:function` labels differ at most in the module's package."""
    return re.sub(r"^[^:]*\.", "", first) == re.sub(r"^[^:]*\.", "", second)


@dataclass
class Trial:
    case: Case
    implementation: Implementation
    reference: Implementation | None
    plan: Plan
    enter: Callable[[Stage], None]
    judge_type = Judge

    def verdict(self) -> Verdict:
        try:
            return self._judge(self._run())
        except Mismatch as mismatch:
            return mismatch.verdict

    def _run(self) -> Observed:
        """The implementation goes before any expected value exists, since it could find one in freed memory."""
        guessing = any(map(has_guessed_values, self.case.record.tensors.values()))
        if guessing and self.reference:
            self.run_reference(self.case)  # only to see that it accepts the guesses
            guessing = False
        invocation = Invocation(self.case, self.implementation, self.plan.device)
        if invocation.frameworks == {"numpy"} and self.plan.device not in (None, "cpu"):
            raise Unsupported(f"the implementation takes NumPy arrays, and NumPy has no device {self.plan.device}")
        function = self._compiled(invocation) if self.plan.compile else None
        self.enter(Stage.COMPILING if function else Stage.RUNNING_ON_GUESSES if guessing else Stage.RUNNING)
        try:
            actual = invocation.observe(function, copy=self.reference is not None)
        except Raised as error:
            raise Mismatch(self._after_error(error, guessing)) from error
        self.enter(Stage.PREPARING)
        if actual.breach and guessing:
            raise Unsupported(f"{actual.breach} {GUESSED}")
        if actual.breach:
            raise Mismatch(Verdict("fail", actual.breach, cause="overrun"))
        return actual

    def _compiled(self, invocation: Invocation) -> Function:
        for framework in sorted(invocation.frameworks):
            if adapter := adapters.compiler(framework):
                compiled: Function = adapter.compile(self.implementation.function)
                return compiled
        raise Unsupported(f"--compile: there is no compiler for {', '.join(invocation.frameworks)}")

    def _after_error(self, error: Raised, guessing: bool) -> Verdict:
        if self.reference:
            self.run_reference(self.case)
        elif self.case.record.outcome and self.case.record.outcome.raised:
            return Verdict("skipped", f"raised {error}; so did the recorded call")
        return Verdict("skipped", f"raised {error} {GUESSED}") if guessing else Verdict("error", str(error))

    def run_reference(self, case: Case) -> Observed:
        assert self.reference
        invocation = Invocation(case, self.reference, "cpu" if self.reference.is_builtin else self.plan.device)
        self.enter(Stage.REFERENCE)
        try:
            return invocation.observe(copy=True)
        except Raised as error:
            raise Unsupported(f"the reference refuses the input: {error}") from error
        finally:
            self.enter(Stage.PREPARING)

    @cached_property
    def _precise(self) -> Observed | None:
        return self._widened(None)

    def _widened(self, nudge: Nudge | None) -> Observed | None:
        if self.reference and Widened.helps(self.case.record):
            with suppress(Unsupported):
                return self.run_reference(Widened(self.case, nudge))
        return None

    def _judge(self, actual: Observed) -> Verdict:
        record, recording = self.case.record, None
        if record.outcome and self.case.status == "ok":
            recording = observation.of_recording(self.case, record.has_exact_inputs and not self.reference)
            self._check_form(actual, recording)
        if record.random or record.uninitialised:
            return self._unjudged(actual, f"its result is {'random' if record.random else 'uninitialised'}", "random")
        if self.reference:
            return self._against_reference(actual, self.reference, has_form=recording is not None)
        if recording is None:
            match_inputs(self.case, actual, Observed({}), is_known=False)
            return self._unjudged(actual, f"{_NO_OUTPUTS[self.case.status]}; pass --ref to compare values")
        verdict = self._against(actual, recording, is_known=record.has_exact_inputs)
        verdict.only_reproduces = verdict.passed and self._is_as_recorded()
        if verdict.status == "ran" and not record.has_exact_inputs:
            other_way = "" if record.flat else ", or capture with GEN_CASE=2"
            verdict.reason = f"the case has no values to compare with; pass --ref{other_way}"
        return verdict

    def _unjudged(self, actual: Observed, reason: str, cause: Cause = "") -> Verdict:
        if actual.was_poisoned and not self.case.record.uninitialised:
            for name, output in (actual.changed | actual.result).items():
                check_written(name, output, maps_errors=self.plan.maps_errors)
        return Verdict("ran", reason, cause=cause)

    def _is_as_recorded(self) -> bool:
        """Whether this is the very function that was recorded, run in the same way."""
        is_same = self.implementation.is_builtin or _are_namesakes(self.implementation.source, self.case.record.source)
        return is_same and not (self.plan.compile or self.plan.device)

    def _check_form(self, actual: Observed, recording: Observed) -> None:
        """Dtypes are held to the case's, since a reference may return wider ones."""
        try:
            for match in match_results(actual, recording):
                match.actual.declared = match.expected.tensor
                check_dtype(match)
                check_shape(match)
        except Mismatch as mismatch:
            # On other values, an op such as `nonzero` rightly returns another shape.
            may_differ = not self.case.record.has_exact_inputs and mismatch.verdict.cause != "dtype"
            if may_differ and self._is_as_recorded() and not self.reference:
                raise Mismatch(Verdict("ran", f"its shape depends on values: {mismatch.verdict.reason}")) from None
            if not (may_differ and self.reference):
                raise

    def _against_reference(self, actual: Observed, reference: Implementation, has_form: bool) -> Verdict:
        if reference.is_builtin and has_form and self._precise:
            with suppress(Mismatch):  # overflow, ties and the like need the op in its own precision
                if verdict := self._against(actual, self._precise):
                    return verdict
        expected = self.run_reference(self.case)
        for name, output in expected.changed.items():
            if is_untouched(output):
                raise Unsupported(f"the reference does not write {name}")
        for match in () if has_form else match_results(actual, expected):
            check_dtype(match, may_be_narrower=self._coarsest_float)
        verdict = self._against(actual, expected)
        is_itself = reference.function is self.implementation.function
        verdict.only_reproduces = verdict.passed and is_itself and not (self.plan.compile or self.plan.device)
        return verdict

    def _against(self, actual: Observed, expected: Observed, is_known: bool = True) -> Verdict:
        matches = [*match_results(actual, expected), *match_inputs(self.case, actual, expected, is_known)]
        matches += match_stored(actual, expected)
        matches = [m for m in matches if not (m.actual.declared and m.actual.declared.role == "scratch")]
        if is_known and not matches and any(t.role == "inout" for t in self.case.record.tensors.values()):
            return Verdict("pass", "could hardly have failed: the update rightly changes nothing", weak=True)
        for match in matches:
            check_shape(match)
            if actual.was_poisoned:
                check_written(*match, self.plan.maps_errors)
        precise = partial(self._precise_values, actual)
        judge = self.judge_type(
            self.plan.criteria, self.case.record.criteria, self._coarsest_float, precise, self.plan.maps_errors
        )
        return judge.verdict(matches)

    @property
    def _coarsest_float(self) -> str | None:
        floats = [DTYPES[t.dtype] for t in self.case.record.tensors.values() if DTYPES[t.dtype].inexact]
        return max(floats, key=lambda dtype: dtype.eps).name if floats else None

    def _precise_values(self, actual: Observed, output: Output, nudge: Nudge | None) -> Array | None:
        """The counterpart of one of the implementation's outputs."""
        widened = self._widened(nudge) if nudge else self._precise
        if widened is None:
            return None
        pairs = [(actual.changed.get(name), precise) for name, precise in widened.changed.items()]
        with suppress(Mismatch):
            matches = match_results(actual, widened) + match_stored(actual, widened)
            pairs += [(match.actual, match.expected) for match in matches]
        return next((precise.array for ours, precise in pairs if ours is output), None)
