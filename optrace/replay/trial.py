"""A trial: running one kernel on one case, and giving a verdict on what it did.

An `ObservedCall` holds all that one call returned or changed. A case's `record` is its content. *Guessed* integers are
inputs, such as indices, that optrace generated because the case has no values for them, and that may be invalid for the
op. A *launch* is one run of a kernel in a language such as Triton. A `GradientRequest` says which gradients to compute,
and an *incoming* gradient is one that is sent into an output. The *reference* is a trusted function for the same op,
and the *recording* is what the recorded call did.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, final

from optrace.metrics.reruns.escalation import judge_with_escalation
from optrace.model.errors import Unsupported
from optrace.model.protocols import Function
from optrace.replay.assessment import Assessment
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.exceptions import FunctionRaised
from optrace.replay.calling.prepared_call import PreparedCall
from optrace.replay.case_evidence import CaseEvidence
from optrace.replay.checking.judging import EQUIVALENT_ANSWER_NOTE
from optrace.replay.checking.observation import ObservedCall
from optrace.replay.checking.values import ArrayJudge
from optrace.replay.checking.verdict import Verdict
from optrace.replay.gradients.request import GradientRequest, inputs_needing_gradients, make_request
from optrace.replay.monitor import ProcessStage, StageMonitor
from optrace.replay.options import ReplayOptions
from optrace.replay.reference import Reference
from optrace.runtime import adapters
from optrace.runtime.adapters.launch_precision import noting_launch_dtypes
from optrace.runtime.generate import has_guessed_values
from optrace.store.case import Case

# The modules that judge gradients are imported where they are used, so that other cases need not import them.
if TYPE_CHECKING:
    from optrace.replay.gradients.check import GradientCheck
    from optrace.replay.gradients.reference import GradientReference

GUESSED_INTEGERS_CLAUSE = (
    "on generated integers, which may be invalid for it; give them an Arg(range=...), or record their values"
)


@final
@dataclass
class Trial:
    """Runs a kernel on a case, and judges it: against the reference if there is one, and else against the recording."""

    case: Case
    kernel: Implementation
    reference: Reference | None
    options: ReplayOptions
    stage_monitor: StageMonitor  # is told each stage of the work, so that a crash can be traced to its cause
    time_limit: float | None = None  # seconds for the kernel's call, in place of `options.timeout`
    judge_arrays: ArrayJudge = judge_with_escalation  # compares two arrays; may ask for a run in float64 to decide
    # If there is no `reference`, this gives the expected gradients, and the results in float64 that show whether
    # rounding explains a difference from the recording.
    float64_only_reference: Reference | None = None
    checks_gradients: bool = True  # Without this, only the forward pass is judged.
    # If this is set, it gives the expected gradients, and the reference does not.
    substitute_gradient_reference: GradientReference | None = None
    # The lower precisions, such as TF32, in which the launches of the kernel or the reference were seen to compute.
    lower_precisions_seen: set[str] = field(default_factory=set)
    _compiled: Function | None = field(default=None, init=False)

    def run_and_judge(self) -> Verdict:
        """Run the kernel and judge it. Raises `Unsupported` if the kernel or the reference declines the case."""
        verdict = self._run_and_judge()
        # A framework's own (built-in) op may serve as the reference although the user did not ask for it. Only with
        # `--ref float64` does it count as a reference that the user gave.
        has_requested_reference = self.reference is not None and (
            self.options.wants_builtins_in_float64 or not self.reference.is_builtin
        )
        # This marks a case that the references from `--ref` do not cover.
        verdict.lacks_reference = bool(self.options.reference_names) and not has_requested_reference
        return verdict

    def _run_and_judge(self) -> Verdict:
        # The kernel runs before any expected value exists, or it could find that value in freed memory.
        inputs_may_be_invalid = self._has_unchecked_guessed_integers()
        try:
            actual = self._run_kernel(inputs_may_be_invalid)
        except FunctionRaised as error:
            return self._verdict_on_exception(error, inputs_may_be_invalid)
        if actual.out_of_bounds_write and inputs_may_be_invalid:
            return Verdict("skipped", f"{actual.out_of_bounds_write} {GUESSED_INTEGERS_CLAUSE}", cause="guessed inputs")
        verdict = self.judge_observed_call(actual)
        if inputs := self.inputs_to_differentiate():
            return self._with_gradients_judged(verdict, actual, inputs)
        return verdict

    def judge_observed_call(self, actual: ObservedCall) -> Verdict:
        """Return the verdict on what one call of the kernel did. Gradients are not judged."""
        if actual.out_of_bounds_write:
            return Verdict("fail", actual.out_of_bounds_write, cause="overrun")
        verdict = self._compare(actual)
        # Only a kernel language, such as Triton, may use a lower precision that the case does not declare.
        # `launch_precisions` lists the languages that can report such a precision.
        if verdict.cause == "values" and not self.lower_precisions_seen and adapters.launch_precisions():
            actual = actual.copied()  # The next run may write to the memory of this one's result.
            self._find_lower_precisions_of_launches()
            return self._compare(actual) if self.lower_precisions_seen else verdict
        return verdict

    def _find_lower_precisions_of_launches(self) -> None:
        """Run the kernel and the reference once more, to see in which precisions their launches compute."""
        with noting_launch_dtypes(self.lower_precisions_seen), suppress(FunctionRaised, Unsupported):
            if self.reference:
                self.reference.run()
            self._run_kernel(inputs_may_be_invalid=False)

    def _compare(self, actual: ObservedCall) -> Verdict:
        reference_in_double = (
            (self.reference or self.float64_only_reference) if self.options.allows_float64_runs else None
        )
        # One rank of a collective case cannot run the kernel again, since it would wait for the other ranks for ever.
        run_on_changed_inputs = None if self.case.record.world_size else partial(self._run_kernel, False)
        # The assessment compares the outputs with the expected ones. If rounding might explain a difference, it asks
        # for the reference's results in float64, the recorded results, and the kernel's on slightly changed inputs.
        assessment = Assessment(
            self.case,
            self.kernel,
            self.reference,
            self.options,
            evidence=CaseEvidence(self.case, reference_in_double, run_on_changed_inputs),
            judge_arrays=self.judge_arrays,
            run_kernel_again=partial(self._run_kernel, inputs_may_be_invalid=False),
            launch_dtypes=self.lower_precisions_seen,
        )
        return assessment.verdict(actual)

    def inputs_to_differentiate(self) -> tuple[str, ...]:
        """Return the inputs whose gradients the kernel is asked for, if its result is right."""
        return (
            inputs_needing_gradients(self.case.record, includes_all_floats=self.options.requires_gradients)
            if self.checks_gradients
            else ()
        )

    def _with_gradients_judged(self, forward: Verdict, actual: ObservedCall, inputs: tuple[str, ...]) -> Verdict:
        """Return the verdict on both passes, given the verdict on the forward pass and what that pass did."""
        # The status "ran" means that the kernel returned, but nothing showed whether its values are right.
        is_undecided = forward.status == "ran"
        if not (forward.passed or (is_undecided and self.options.requires_gradients)):
            return forward
        check = self._gradient_check(actual)
        if is_undecided:
            check.why_incomparable = "the results were not compared"
        elif EQUIVALENT_ANSWER_NOTE in forward.notes and adapters.is_builtin(self.case.op):
            # The kernel may, for example, have given eigenvectors with other signs, whose gradients differ too.
            check.why_incomparable = "the kernel chose another right result than the reference"
        with noting_launch_dtypes(self.lower_precisions_seen):
            backward = check.verdict(inputs)
        if backward.fails_the_command() or (forward.passed and not backward.passed):
            return replace(backward, is_in_backward=True)
        if forward.passed:
            forward.notes += backward.notes
        return forward

    def _gradient_check(self, actual: ObservedCall) -> GradientCheck:
        from optrace.replay.gradients.check import GradientCheck
        from optrace.replay.gradients.observing import GradientObserver

        kernel = GradientObserver(
            self.kernel, self.options.device, self.stage_monitor, ProcessStage.KERNEL_BACKWARD, self.time_limit
        )
        if self.options.compile:
            kernel = replace(kernel, stage=ProcessStage.COMPILING, time_limit=None, compiled_for=self._compiled_kernel)
        reference = self.gradient_reference()
        return GradientCheck(
            self.case, kernel, actual, reference, self.options, self.judge_arrays, self.lower_precisions_seen
        )

    def gradient_reference(self) -> GradientReference | None:
        """Return what the kernel's gradients are compared with, if there is anything.

        A case that names a memory layout for the incoming gradients needs no reference. The kernel is then compared
        with itself, as it runs with contiguous incoming gradients.
        """
        from optrace.replay.gradients.incoming import incoming_layout_of
        from optrace.replay.gradients.reference import FunctionGradients

        if self.substitute_gradient_reference:
            return self.substitute_gradient_reference
        reference = self.reference or self.float64_only_reference
        implementation = reference.implementation if reference else None
        if implementation is None and incoming_layout_of(self.case):
            implementation = self.kernel
        return (
            FunctionGradients(implementation, self.case, self.options.device, self.stage_monitor)
            if implementation
            else None
        )

    def find_gradients_of_kernel(self) -> GradientRequest | None:
        """Run the kernel to find out which gradients it gives. Return a request for those, or None if it gives none."""
        inputs = self.inputs_to_differentiate()
        if not inputs:
            return None
        return self._gradient_check(self._run_kernel(inputs_may_be_invalid=False)).request_that_kernel_answers(inputs)

    def run_reference_backward(self, in_double: bool) -> None:
        """Differentiate the reference and not the kernel, to show whether the reference crashes on its own."""
        from optrace.replay.gradients.passes import NoBackwardPass

        inputs = self.inputs_to_differentiate()
        reference, gradient_reference = self.reference or self.float64_only_reference, self.gradient_reference()
        if not (inputs and reference and gradient_reference):
            return
        request = make_request(self.case, inputs, reference.run(), overwritable_inputs=set())
        with suppress(NoBackwardPass):
            gradient_reference.observe(request)
            if in_double:
                gradient_reference.observe_in_double(request, change=None)

    def _compiled_kernel(self, frameworks: set[str]) -> Function:
        if self._compiled is None:
            self._compiled = compile_function(self.kernel.function, frameworks)
        return self._compiled

    def _has_unchecked_guessed_integers(self) -> bool:
        """Return whether the case has guessed integers, and there is no reference that could show them to be valid."""
        if not any(map(has_guessed_values, self.case.record.tensors.values())):
            return False
        if self.reference:
            self.reference.run()  # This raises if the reference refuses the integers.
        return self.reference is None

    def _run_kernel(self, inputs_may_be_invalid: bool, case_with_other_values: Case | None = None) -> ObservedCall:
        """Run the kernel on the case, or on the same call with other values."""
        prepared_call = PreparedCall(
            case_with_other_values or self.case, self.kernel, self.options.device, self.stage_monitor
        )
        if prepared_call.frameworks == {"numpy"} and self.options.device not in (None, "cpu"):
            raise Unsupported(f"the implementation takes NumPy arrays, and NumPy has no device {self.options.device}")
        function = self.kernel.function
        if self.options.compile:
            function = self._compiled_kernel(prepared_call.frameworks)
            self.stage_monitor.begin_stage(ProcessStage.COMPILING)
        elif inputs_may_be_invalid:
            self.stage_monitor.begin_stage(ProcessStage.RUNNING_KERNEL_ON_GUESSED_INTEGERS)
        else:
            self.stage_monitor.begin_stage(ProcessStage.RUNNING_KERNEL, self.time_limit)
        # The result is copied if a reference runs next, since that call could write to the same memory.
        actual = prepared_call.call_and_observe(function, copy=self.reference is not None)
        self.stage_monitor.begin_stage(ProcessStage.OPTRACE_WORK)
        return actual

    def _verdict_on_exception(self, error: FunctionRaised, inputs_may_be_invalid: bool) -> Verdict:
        """Return the verdict on a kernel that raised. It is at fault only if the input is known to be valid."""
        if self.reference:
            self.reference.run()  # This raises if the reference refuses the input too.
        elif self.case.record.outcome and self.case.record.outcome.raised:
            return Verdict("skipped", f"raised {error}; so did the recorded call")
        if inputs_may_be_invalid:
            return Verdict(
                "skipped",
                f"raised {error} {GUESSED_INTEGERS_CLAUSE}",
                cause="guessed inputs",
                crash_or_exception=error.class_and_line,
            )
        return Verdict("error", str(error), crash_or_exception=error.class_and_line)


def compile_function(function: Function, frameworks: set[str]) -> Function:
    """Return the function as the compiler of one of these frameworks makes it. It is compiled on its first call."""
    for framework in sorted(frameworks):
        if compiler := adapters.compiler(framework):
            return compiler.compile(function)
    raise Unsupported(f"--compile: there is no compiler for {', '.join(frameworks)}")
