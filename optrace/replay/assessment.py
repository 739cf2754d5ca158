"""Assessing what a kernel did on a case: finding out what was expected, and judging the kernel by that.

An `ObservedCall` holds all that one call returned or changed. The *recording* is the observed call that the case
stores. The *reference* is a trusted function for the same op, and the *precise* call is its call on float64 inputs. A
`FormMismatch` is a failure that is found before values are compared. The status `ran` means that the kernel returned,
but nothing showed whether it is right.

A case's `record` is its content. It *has exact inputs* if their values can be rebuilt, so that the recorded results
still apply. A *flat* case was not recorded from a Python call, and only lists inputs and outputs. A *built-in* kernel
or reference is a framework's own op. *Criteria* are thresholds for errors.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import final

import numpy as np
from msgspec.structs import replace as replace_fields

from optrace.model.dtypes import DTYPES
from optrace.model.errors import Unsupported
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.exceptions import FunctionRaised
from optrace.replay.calling.observing import observe_recording
from optrace.replay.calling.widening import input_values
from optrace.replay.case_evidence import CaseEvidence
from optrace.replay.checking import judging
from optrace.replay.checking.form import is_wholly_unwritten
from optrace.replay.checking.identical import is_identical_call
from optrace.replay.checking.matching import FormMismatch, pair_results
from optrace.replay.checking.observation import CallInputs, ObservedCall
from optrace.replay.checking.overwrites import (
    inputs_the_op_must_update,
    is_known_to_be_read_only,
    optionally_changed_inputs,
    without_changes_to,
)
from optrace.replay.checking.random_results import find_wrong_distribution
from optrace.replay.checking.result_layout import find_new_aliases, find_other_strides
from optrace.replay.checking.values import ArrayJudge, JudgingRules
from optrace.replay.checking.verdict import Verdict
from optrace.replay.op_knowledge import (
    active_autocast_dtype,
    declared_compute_dtype,
    is_known_to_sum_coarsely,
    promises_new_tensors,
    recorded_autocast_dtype,
    recorded_launch_dtypes,
    with_equivalent_answers,
    without_device_differences,
)
from optrace.replay.options import ReplayOptions
from optrace.replay.reference import Reference, ReferenceRefuses
from optrace.runtime.layers import is_layer_case
from optrace.store.case import Case

ONLY_REPRODUCES_NOTE = "a function was compared with its own results: that shows only that it reproduces them"
_ADVICE_TO_PASS_A_REFERENCE = "pass --ref (ref= in Python) to judge by a result in float64"
_ADVICE_IF_REFERENCE_REFUSES_DOUBLE = "the --ref gave no result for float64 inputs, by which to judge"
_SUMS_IN_16_BITS_REASON = (
    "the framework's own CPU kernel keeps its sums in 16 bits, so it cannot be held to a precise result"
)
_WHY_NO_OUTPUTS = {
    "ok": "the case has no outputs",
    "raised": "the recorded call raised",
    "unfinished": "the recorded call never finished",
}


@final
@dataclass
class Assessment:
    """Judges a kernel's call on one case: against the reference if there is one, and else against the recording."""

    case: Case
    kernel: Implementation
    reference: Reference | None
    options: ReplayOptions
    evidence: CaseEvidence  # makes the call again when asked, for example with the reference in float64
    judge_arrays: ArrayJudge  # compares the values of one output with the expected ones
    run_kernel_again: Callable[[], ObservedCall]  # for a random op, whose result must be drawn several times
    launch_dtypes: set[str]  # the lower precisions, such as TF32, that Triton kernels and the like were seen to use

    def verdict(self, actual: ObservedCall) -> Verdict:
        """Return the verdict on what the kernel did. Raises `Unsupported` if the reference declines the case."""
        try:
            verdict = self._judge(actual)
        except FormMismatch as mismatch:
            return mismatch.verdict
        return Verdict("ran", _SUMS_IN_16_BITS_REASON) if self._is_known_imprecision_of_builtin(verdict) else verdict

    def _is_known_imprecision_of_builtin(self, verdict: Verdict) -> bool:
        """Return whether the failure comes from a built-in CPU kernel that is known to keep its sums in 16 bits."""
        # Imprecise sums do not excuse an error that is NaN or infinite.
        if verdict.cause != "values" or not math.isfinite(verdict.metrics.get("max_abs_error", math.inf)):
            return False
        is_frameworks_kernel = self.kernel.is_builtin and not self.options.compile
        has_reference = self.reference is not None
        return (
            is_frameworks_kernel and has_reference and is_known_to_sum_coarsely(self.case.record, self.options.device)
        )

    def _judge(self, actual: ObservedCall) -> Verdict:
        record = self.case.record
        actual = without_changes_to(actual, self._overwritable_inputs)
        recording = None
        if record.outcome and record.status == "ok":
            # The recorded values are the expected ones only if the inputs are the same and there is no reference.
            recording = observe_recording(self.case, with_values=record.has_exact_inputs and not self.reference)
            if self._uses_only_the_default_criterion() and is_identical_call(actual, recording):
                notes = [ONLY_REPRODUCES_NOTE] if self._is_the_recorded_function() else []
                return Verdict("pass", metrics={"max_abs_error": 0.0, "bad_elements": 0.0}, notes=notes)
            # The recording may mark a result as a workspace, which is not compared, or give it its own thresholds.
            actual = judging.with_recorded_roles_and_criteria(actual, recording)
            actual, recording = without_device_differences(record, actual, recording)
            verdict = self._judge_structure_dtypes_and_shapes(actual, recording)
            if verdict is not None:
                return verdict
        if record.uninitialised:  # The op is one like `empty`.
            return Verdict("ran", "its result is uninitialised", cause="random")
        verdict = self._judge_values(actual, recording)
        # A flat case was not recorded from a call, so it has no layout of results to compare with.
        if recording and not record.flat and verdict.status in ("pass", "ran"):
            return self._review_layout(actual, recording, verdict)
        return verdict

    def _uses_only_the_default_criterion(self) -> bool:
        """Return whether the result is neither random nor uninitialised, and nobody gave thresholds for its errors."""
        record = self.case.record
        has_criteria = self.options.criteria or self.kernel.criteria or record.criteria
        return not (has_criteria or record.random or record.uninitialised)

    def _judge_values(self, actual: ObservedCall, recording: ObservedCall | None) -> Verdict:
        record = self.case.record
        if record.random:
            return self._judge_random_result(actual, recording)
        if self.reference:
            return self._judge_by_reference(actual, self.reference, recording)
        if recording:
            return self._judge_by_recording(actual, recording)
        # There is nothing to compare with, but the kernel must still leave its read-only inputs alone, and fill its
        # output buffers.
        judging.check_read_only_inputs(actual, self._inputs())
        judging.check_all_written(actual, self._rules())
        return Verdict("ran", f"{_WHY_NO_OUTPUTS[record.status]}; pass --ref to compare values")

    def _judge_structure_dtypes_and_shapes(self, actual: ObservedCall, recording: ObservedCall) -> Verdict | None:
        """Return a verdict if the result has a wrong structure, dtype or shape. Return None if judging should go on.

        The result is compared with the recording even if there is a reference, since a reference may return wider
        dtypes.
        """
        try:
            judging.check_structure_dtypes_and_shapes(actual, recording)
        except FormMismatch as mismatch:
            # On inputs other than the recorded ones, an op such as `nonzero` rightly returns another shape.
            may_depend_on_values = not self.case.record.has_exact_inputs and mismatch.verdict.cause != "dtype"
            if may_depend_on_values and self.reference:
                return None
            if may_depend_on_values and self._is_the_recorded_function():
                return Verdict("ran", f"its shape depends on values: {mismatch.verdict.reason}")
            return mismatch.verdict
        return None

    def _review_layout(self, actual: ObservedCall, recording: ObservedCall, verdict: Verdict) -> Verdict:
        """Return the verdict after a check of where the results lie in memory.

        The kernel fails if a result shares memory with an input although the op promises a new tensor. Other
        differences from the recorded layout only add notes.
        """
        try:
            pairs = pair_results(actual, recording)
        except FormMismatch:  # The number of results depends on values.
            return verdict
        aliases = list(find_new_aliases(pairs, self.case.record, self._overwritable_inputs))
        if aliases and promises_new_tensors(self.case.op):
            return Verdict("fail", f"{aliases[0]}; the op promises a new tensor", cause="aliasing")
        if verdict.passed:
            verdict.notes += [*aliases, *find_other_strides(pairs)]
        return verdict

    def _judge_random_result(self, actual: ObservedCall, recording: ObservedCall | None) -> Verdict:
        """Judge a random result by a few statistics. They can fail it, but are too weak to pass it."""
        judging.check_all_written(actual, self._rules())
        undecided = Verdict("ran", "its result is random", cause="random")
        # A tensor with the role "out" is an output buffer, so its values before the call do not matter.
        inputs = (input_values(self.case, name) for name, t in self.case.record.tensors.items() if t.role != "out")
        has_finite_inputs = all(np.isfinite(values).all() for values in inputs)
        # A reference without an implementation only has stored answers, so it cannot draw a new random result.
        draw_trusted = self.reference.run if self.reference and self.reference.implementation else None
        try:
            trusted = self.reference.run() if self.reference else recording
            if trusted is None:
                return undecided
            # A layer of a model may make one random choice for its whole result, so one draw says little about it.
            is_layer = is_layer_case(self.case.record)
            failure = find_wrong_distribution(
                actual, trusted, self.run_kernel_again, draw_trusted, has_finite_inputs, is_layer
            )
        except ReferenceRefuses:
            return undecided
        except FunctionRaised as error:
            return Verdict("error", f"on a repeated call: {error}", crash_or_exception=error.class_and_line)
        return undecided if failure is None else failure

    def _judge_by_recording(self, actual: ObservedCall, recording: ObservedCall) -> Verdict:
        record = self.case.record
        verdict = self._compare_using_evidence(actual, recording, is_recording=True)
        if verdict.passed and self._is_the_recorded_function():
            verdict.notes.append(ONLY_REPRODUCES_NOTE)
        if verdict.status == "ran" and not record.has_exact_inputs:
            remedy = "pass --ref" if record.flat else "pass --ref, or capture with GEN_CASE=2"
            verdict.reason = f"the case has no values to compare with; {remedy}"
        return verdict

    def _judge_by_reference(
        self, actual: ObservedCall, reference: Reference, recording: ObservedCall | None
    ) -> Verdict:
        has_recorded_structure = recording is not None and judging.have_same_structure(actual, recording)
        inputs = self._inputs()
        if reference.is_builtin and has_recorded_structure and (precise := self.evidence.observe_reference_in_double()):
            verdict = self._compare_using_evidence(actual, precise)
            if verdict.passed or self._is_float64_failure_final(verdict, precise):
                return verdict
        actual, expected = without_device_differences(self.case.record, actual, reference.run())
        for name, output in expected.changed_inputs.items():
            # An output buffer that the reference left untouched holds no expected values.
            if is_wholly_unwritten(output):
                raise Unsupported(f"the reference does not write {name}")
        judging.check_dtypes_against_reference(actual, expected, inputs, recording if has_recorded_structure else None)
        if reference.is_builtin:
            verdict = self._compare_using_evidence(actual, expected)
        else:
            verdict = self._judge_by_users_reference(actual, expected)
        is_reference_the_kernel = reference.implementation and reference.implementation.function is self.kernel.function
        if verdict.passed and is_reference_the_kernel and self._runs_without_compile_or_device_option():
            verdict.notes.append(ONLY_REPRODUCES_NOTE)
        return verdict

    def _judge_by_users_reference(self, actual: ObservedCall, expected: ObservedCall) -> Verdict:
        """Judge by a reference that may overwrite an input as its workspace. The kernel need not do the same."""
        record = self.case.record
        # These are the inputs that only the reference changed, and that nothing says the op must change.
        changed_only_by_reference = [
            name for name in optionally_changed_inputs(record, expected) if name not in actual.changed_inputs
        ]
        required = {
            name: output for name, output in expected.changed_inputs.items() if name not in changed_only_by_reference
        }
        expected_of_kernel = replace(expected, changed_inputs=required)
        verdict = self._compare_using_evidence(actual, expected_of_kernel)
        if not verdict.passed:
            return verdict
        for name in set(changed_only_by_reference) - self._overwritable_inputs:
            if not is_known_to_be_read_only(record, name, expected):
                reason = (
                    f"the reference changes {name} and the kernel does not, and the case does not say which is right; "
                    'give it Arg(role="in") or Arg(role="inout"), or capture with GEN_CASE=2'
                )
                return Verdict("ran", reason, cause="undecided")
            verdict.notes.append(f"the reference overwrote the input {name}, which the kernel rightly left as it was")
        return verdict

    def _compare_using_evidence(
        self, actual: ObservedCall, expected: ObservedCall, is_recording: bool = False
    ) -> Verdict:
        """Compare with `expected`, which is the recording or a reference's observation.

        If rounding might explain a difference, the reference runs in float64 to decide. If `expected` is a reference's,
        the recording also shows how large the error of a right kernel is.
        """
        judge = partial(
            judging.judge_call,
            expected=expected,
            inputs=self._inputs(),
            rules=self._rules(),
            precise=self.evidence.observe_reference_in_double,
            recorded=(lambda: None) if is_recording else self.evidence.observe_recording,
        )
        # A nudge is a random change of the inputs. `judge` may ask for the kernel's results on nudged inputs, to see
        # how sensitive the op is. This first pass only collects those requests, and does not run the kernel.
        wanted_nudges: list[object] = []
        verdict = judge(actual, nudged_kernel=wanted_nudges.append)
        if not wanted_nudges:
            return verdict
        # Judge again, and this time run the kernel on those inputs. These runs may write to the memory of the first
        # result, so that result is copied.
        return judge(actual.copied(), nudged_kernel=self.evidence.observe_nudged_kernel)

    def _is_float64_failure_final(self, verdict: Verdict, precise: ObservedCall) -> bool:
        """Return whether a kernel that fails against a built-in op in double precision gets no second comparison.

        Usually the kernel is compared again with the op in the case's own dtypes, because overflow and ties show only
        there. But under `--ref float64`, the kernel's floats must be near the float64 result, even if the built-in op
        has the same error as the kernel.
        """
        if not self.options.wants_builtins_in_float64 or verdict.cause != "values":
            return False
        tensors = [
            output.description
            for output in (precise.returned_values | precise.changed_inputs).values()
            if output.description
        ]
        # Integer results, such as indices, may differ because of ties. An error that is not finite may be an overflow.
        are_all_floats = all(DTYPES[tensor.dtype].is_float_or_complex for tensor in tensors)
        return are_all_floats and math.isfinite(verdict.metrics.get("max_abs_error", 0.0))

    @cached_property
    def _overwritable_inputs(self) -> set[str]:
        """The inputs that the kernel declares it may overwrite, except those that the op has to update."""
        overwritable = self.kernel.overwritable_inputs(self.case.record)
        return overwritable - inputs_the_op_must_update(self.case.record) if overwritable else overwritable

    def _inputs(self) -> CallInputs:
        """Return the case's inputs. Those that the kernel may overwrite get the role "scratch", and are not judged."""
        tensors = self.case.record.tensors
        if self._overwritable_inputs:
            tensors = tensors | {
                name: replace_fields(tensors[name], role="scratch") for name in self._overwritable_inputs
            }
        return CallInputs(tensors, partial(input_values, self.case))

    def _rules(self) -> JudgingRules:
        """Return the thresholds and other options with which values are compared."""
        record = self.case.record
        # The precision of the recorded results matters only where they are the expected ones.
        launch_dtypes = self.launch_dtypes if self.reference else self.launch_dtypes | recorded_launch_dtypes(record)
        return JudgingRules(
            user_criteria=self.options.criteria or self.kernel.criteria,
            case_criteria=record.criteria,
            wants_error_maps=self.options.wants_error_maps,
            judge_arrays=self.judge_arrays,
            compute_dtype=declared_compute_dtype(record, self.options.device, launch_dtypes),
            autocast_dtype=recorded_autocast_dtype(record),
            active_autocast_dtype=None if self.reference else active_autocast_dtype(record),
            advice_if_maybe_rounding=_ADVICE_IF_REFERENCE_REFUSES_DOUBLE
            if self.reference
            else _ADVICE_TO_PASS_A_REFERENCE,
            choose_among_answers=partial(with_equivalent_answers, record),
        )

    def _is_the_recorded_function(self) -> bool:
        """Return whether the kernel is the function that was recorded, and runs in the same way as it did then."""
        is_same = self.kernel.is_builtin or self.kernel.is_recorded_function_of(self.case.record)
        return is_same and self._runs_without_compile_or_device_option()

    def _runs_without_compile_or_device_option(self) -> bool:
        """Return whether the user asked neither to compile the kernel nor to run it on a certain device."""
        return not (self.options.compile or self.options.device)
