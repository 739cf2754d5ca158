"""Checking the backward pass of a kernel whose forward pass has not failed.

An *incoming* gradient is sent into the outputs of the kernel and of the reference. A `GradientRequest` says into which
outputs (`sent_to`), and for which `inputs` the gradients are compared. An output has a *graph* if a gradient can be
sent back from it. An `ObservedCall` holds all that one call returned or changed.

Gradients that cannot be checked usually add only a note to a pass. With `options.requires_gradients`, which `--grad`
sets, they keep the kernel from passing.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import final

from optrace.model.errors import Unsupported
from optrace.replay.calling.exceptions import FunctionRaised
from optrace.replay.calling.widening import can_widen, input_values
from optrace.replay.checking.observation import CallInputs, ObservedCall
from optrace.replay.checking.overwrites import inputs_the_op_must_update
from optrace.replay.checking.values import ArrayJudge, JudgingRules
from optrace.replay.checking.verdict import Verdict
from optrace.replay.gradients.comparing import GradientComparison
from optrace.replay.gradients.incoming import incoming_layout_of, incoming_name, with_incoming_gradients
from optrace.replay.gradients.jitter import Jitter
from optrace.replay.gradients.observing import GradientObserver, ObservedGradients
from optrace.replay.gradients.passes import NoBackwardPass
from optrace.replay.gradients.reference import GradientReference, SmallChange
from optrace.replay.gradients.request import GradientRequest, make_request
from optrace.replay.op_knowledge import declared_compute_dtype, recorded_autocast_dtype
from optrace.replay.options import ReplayOptions
from optrace.store.case import Case

_MOST_OUTPUTS_TRIED_ALONE = 4
_NEEDS_A_REFERENCE = "that needs a --ref"
_ADVICE_IF_REFERENCE_REFUSES_DOUBLE = "the --ref gave no gradients for float64 inputs, by which to judge"


@final
@dataclass
class GradientCheck:
    """Judges a kernel's gradients on a case. `forward` is what the kernel's forward pass did on that case."""

    case: Case
    kernel: GradientObserver  # runs the kernel's forward and backward pass
    forward: ObservedCall
    reference: GradientReference | None
    options: ReplayOptions
    judge_arrays: ArrayJudge
    launch_dtypes: set[str]  # the lower precisions, such as TF32, that Triton kernels and the like were seen to use
    why_incomparable: str = ""  # If this is set, the kernel must give gradients, but their values are not compared.

    def verdict(self, inputs: tuple[str, ...]) -> Verdict:
        """Return the verdict on the gradients of these inputs. If none were compared, a note or the reason says why."""
        request = make_request(self.case, inputs, self.forward, self._overwritable_inputs())
        if not request.outputs:
            return Verdict("pass")
        if self.case.record.world_size:
            return self._verdict_on_unchecked("the case is a collective, which several processes run together")
        if self.reference is None and not self.options.requires_gradients:
            return self._verdict_on_unchecked(_NEEDS_A_REFERENCE)
        return self._judge(request)

    def request_that_kernel_answers(self, inputs: tuple[str, ...]) -> GradientRequest | None:
        """Return a request for those gradients of these inputs that the kernel gives, or None if it gives none."""
        request = make_request(self.case, inputs, self.forward, self._overwritable_inputs())
        try:
            actual = self._run_kernel(request)
        except NoBackwardPass:
            return None
        return request.sending_only_to(actual.outputs_with_graph) if actual.gradients else None

    def _judge(self, request: GradientRequest) -> Verdict:
        # The kernel runs before any expected gradient exists, or it could find that gradient in freed memory.
        try:
            actual = self._run_kernel(request)
        except (NoBackwardPass, FunctionRaised, Unsupported) as error:
            return self._verdict_without_gradients(request, error)
        if actual.out_of_bounds_write:
            return Verdict("fail", f"the backward pass {actual.out_of_bounds_write}", cause="overrun")
        if not actual.outputs_with_graph:
            return self._verdict_without_gradients(request, NoBackwardPass("its result has no graph"))
        if self.reference is None or self.why_incomparable:
            return self._verdict_on_unchecked(self.why_incomparable or _NEEDS_A_REFERENCE)
        reachable_request = request.sending_only_to(actual.outputs_with_graph)
        try:
            expected = self._run_reference(reachable_request)
        except NoBackwardPass as error:
            return self._verdict_if_reference_refuses(request, error)
        if not set(reachable_request.sent_to).issubset(expected.outputs_with_graph):
            return self._judge(request.sending_only_to(expected.outputs_with_graph))
        verdict = self._compare(reachable_request, actual, expected)
        if verdict.status == "fail":
            verdict.reason += self._name_faulty_outputs(reachable_request)
        if verdict.passed:
            verdict = self._review_writes(request, actual, expected, verdict)
        if verdict.passed:
            verdict = self._review_graphs(actual, expected, verdict)
        return verdict

    def _name_faulty_outputs(self, request: GradientRequest) -> str:
        """Return words to add to a failure's reason, if only the gradients into some of the outputs cause it."""
        if not 1 < len(request.sent_to) <= _MOST_OUTPUTS_TRIED_ALONE:
            return ""
        faulty = [name for name in request.sent_to if not self._has_right_gradients(request.sending_only_to({name}))]
        if len(faulty) in (0, len(request.sent_to)):
            return ""
        return f"; it is wrong only for a gradient into {' or '.join(faulty)}"

    def _has_right_gradients(self, request: GradientRequest) -> bool:
        with suppress(NoBackwardPass, FunctionRaised, Unsupported):
            return self._compare(request, self._run_kernel(request), self._run_reference(request)).passed
        return False

    def _run_kernel(self, request: GradientRequest) -> ObservedGradients:
        return self.kernel.observe(with_incoming_gradients(self.case, request.outputs), request)

    def _run_reference(self, request: GradientRequest) -> ObservedGradients:
        """Return the reference's gradients. Raises `NoBackwardPass` if it has none for the request's outputs."""
        assert self.reference
        if self._expects_gradients_in_double:
            expected = self.reference.observe_in_double(request, change=None)
        else:
            expected = self.reference.observe(request)
        if set(request.sent_to).isdisjoint(expected.outputs_with_graph):
            raise NoBackwardPass("its result has no graph")
        return expected

    def _verdict_without_gradients(
        self, request: GradientRequest, error: NoBackwardPass | FunctionRaised | Unsupported
    ) -> Verdict:
        """Return the verdict on a kernel that gave no gradients. It is at fault only if the reference gives some."""
        if not self.options.requires_gradients and not isinstance(error, FunctionRaised):
            return Verdict("pass", notes=[f"the kernel was judged as forward only, since {_reason_of(error)}"])
        if isinstance(error, Unsupported):
            raise error
        if self.reference:
            try:
                self._run_reference(request)
            except NoBackwardPass as refusal:
                return self._verdict_if_reference_refuses(request, refusal)
        if isinstance(error, FunctionRaised):
            return Verdict("error", f"in the backward pass: {error}", crash_or_exception=error.class_and_line)
        inputs = ", ".join(request.inputs)
        return Verdict("fail", f"the kernel gives no gradient for {inputs}, since {error}", cause="structure")

    def _verdict_if_reference_refuses(self, request: GradientRequest, refusal: NoBackwardPass) -> Verdict:
        """Return the verdict if the reference gives no gradients. It may refuse them for only some of the inputs."""
        accepted = (
            self._inputs_accepted_alone(request) if self.options.requires_gradients and len(request.inputs) > 1 else ()
        )
        if accepted in ((), request.inputs):
            return self._verdict_on_unchecked(f"the reference gives none: {refusal}")
        verdict = self._judge(replace(request, inputs=accepted))
        if verdict.passed:
            refused = ", ".join(name for name in request.inputs if name not in accepted)
            verdict.notes.append(f"the reference gives no gradient for {refused}, so none was asked of the kernel")
        return verdict

    def _inputs_accepted_alone(self, request: GradientRequest) -> tuple[str, ...]:
        """Return the inputs for which the reference gives a gradient if it is asked for that one alone."""
        accepted = []
        for name in request.inputs:
            try:
                self._run_reference(replace(request, inputs=(name,)))
            except NoBackwardPass:
                continue
            accepted.append(name)
        return tuple(accepted)

    def _verdict_on_unchecked(self, reason: str) -> Verdict:
        """Return the verdict if there are no gradients to compare with. A built-in op may rightly have none."""
        text = f"gradients were not checked, since {reason}"
        if self.options.requires_gradients and not (self.reference and self.reference.is_builtin):
            # The status "ran" means that the kernel returned, but nothing showed whether its values are right.
            return Verdict("ran", text, cause="undecided")
        return Verdict("pass", notes=[text])

    def _compare(self, request: GradientRequest, actual: ObservedGradients, expected: ObservedGradients) -> Verdict:
        # If the call touches only some rows of an input, the values and the gradients have only those rows.
        inputs = {name: tensor.cut_to_touched_rows for name, tensor in self.case.record.tensors.items()}
        return GradientComparison(
            request,
            actual,
            expected,
            CallInputs(inputs, partial(input_values, self.case)),
            self._rules(),
            partial(self._observe_reference_in_double, request),
            cache(partial(self._observe_in_own_precision, request)),
        ).verdict()

    def _observe_reference_in_double(self, request: GradientRequest, change: SmallChange) -> ObservedGradients | None:
        """Return the reference's gradients in float64, or None if that fails or would show nothing new.

        `change` is a slight change of the inputs, or None for the inputs as they are.
        """
        # A `Jitter` moves the inputs to a nearby point. `can_widen` says whether any tensor is narrower than float64.
        could_differ_from_expected = isinstance(change, Jitter) or can_widen(self.case.record)
        if self.reference and self.options.allows_float64_runs and could_differ_from_expected:
            with suppress(NoBackwardPass):
                return self.reference.observe_in_double(request, change)
        return None

    def _observe_in_own_precision(self, request: GradientRequest) -> ObservedGradients | None:
        """Return a built-in op's gradients in the case's own precision, if those in float64 are the expected ones."""
        if self.reference and self._expects_gradients_in_double:
            with suppress(NoBackwardPass):
                return self.reference.observe(request)
        return None

    @property
    def _expects_gradients_in_double(self) -> bool:
        # `wants_builtins_in_float64` says that the user passed `--ref float64`.
        return self.options.wants_builtins_in_float64 and self.reference is not None and self.reference.is_builtin

    def _rules(self) -> JudgingRules:
        record = self.case.record
        return JudgingRules(
            user_criteria=self.options.criteria or self.kernel.implementation.criteria,
            case_criteria=record.criteria,
            wants_error_maps=self.options.wants_error_maps,
            judge_arrays=self.judge_arrays,
            compute_dtype=declared_compute_dtype(record, self.options.device, self.launch_dtypes),
            autocast_dtype=recorded_autocast_dtype(record),
            advice_if_maybe_rounding=_ADVICE_IF_REFERENCE_REFUSES_DOUBLE,
        )

    def _review_writes(
        self, request: GradientRequest, actual: ObservedGradients, expected: ObservedGradients, verdict: Verdict
    ) -> Verdict:
        """Return the verdict after a check that the backward pass overwrote no input and no incoming gradient."""
        incoming = {incoming_name(name) for name in request.outputs}
        inputs_allowed_to_change = {
            *self.forward.changed_inputs,
            *expected.changed,
            *self._overwritable_inputs(),
        }
        for name in actual.changed:
            if name in incoming:
                text = f"the backward pass overwrote {name}, which another branch of the graph may still need"
                # Only a case that names a memory layout for the incoming gradients is meant to test this strictly.
                if incoming_layout_of(self.case):
                    return Verdict("fail", text, cause="input changed")
                verdict.notes.append(text)
            elif name not in inputs_allowed_to_change:
                reason = f"the input {name} changed in the backward pass, and should not have"
                return Verdict("fail", reason, cause="input changed")
        return verdict

    def _overwritable_inputs(self) -> set[str]:
        """Return the inputs that the kernel may use as its workspace, as `@optrace.implements` declares."""
        record = self.case.record
        # An input that the case shows to be an output too is not workspace.
        return self.kernel.implementation.overwritable_inputs(record) - inputs_the_op_must_update(record)

    def _review_graphs(self, actual: ObservedGradients, expected: ObservedGradients, verdict: Verdict) -> Verdict:
        """Return the verdict after a check for outputs that have a graph in only the kernel or only the reference."""
        for name in expected.outputs_with_graph:
            if name not in actual.outputs_with_graph:
                text = f"{name} has no graph, and the reference's has"
                if self.options.requires_gradients:
                    return Verdict("fail", f"{text}, so a gradient that is sent into it is lost", cause="structure")
                verdict.notes.append(f"{text}, so no gradient was sent into it")
        for name in actual.outputs_with_graph:
            if name not in expected.outputs_with_graph:
                verdict.notes.append(f"{name} has a graph, unlike the reference's, so no gradient was sent into it")
        return verdict


def _reason_of(error: NoBackwardPass | Unsupported) -> str:
    return f"it declines the backward pass ({error})" if isinstance(error, Unsupported) else str(error)
