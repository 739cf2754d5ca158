"""Checking the backward pass of a kernel whose forward pass has not failed.

An *incoming* gradient is sent into the outputs of the kernel and of the reference. A `GradientRequest` says into which,
and for which inputs the gradients are compared. An output has a *graph* if a gradient can be sent back from it.
If its `requires_gradients` is set, the user *insists* on gradients: what is otherwise a note on
gradients that were not checked then keeps the kernel from passing.
An `ObservedCall` holds all that one call returned or changed. A `GradientObserver` runs both passes of the kernel. A
`SmallChange` is a slight change of the inputs, or None.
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
from optrace.replay.op_knowledge import declared_compute_dtype
from optrace.replay.options import ReplayOptions
from optrace.store.case import Case

_MOST_OUTPUTS_TRIED_ALONE = 4
_NEEDS_A_REFERENCE = "that needs a --ref"
_LET_REFERENCE_TAKE_DOUBLE = "the --ref gave no gradients for float64 inputs, by which to judge"


@final
@dataclass
class GradientCheck:
    """A kernel, a case, and what the kernel's forward pass did on that case."""

    case: Case
    kernel: GradientObserver
    forward: ObservedCall
    reference: GradientReference | None
    options: ReplayOptions
    judge_arrays: ArrayJudge
    launch_dtypes: set[str]  # the lower precisions, such as TF32, that launched kernels were seen to use
    why_incomparable: str = ""  # If this is set, the kernel must give gradients, but their values are not compared.

    def verdict(self, inputs: tuple[str, ...]) -> Verdict:
        """Return the verdict on the gradients of these inputs. If none were compared, a note or the reason says why."""
        request = make_request(self.case, inputs, self.forward, self._clobbered_inputs())
        if not request.outputs:
            return Verdict("pass")
        if self.case.record.world_size:
            return self._unchecked("the case is a collective, which several processes run together")
        if self.reference is None and not self.options.requires_gradients:
            return self._unchecked(_NEEDS_A_REFERENCE)
        return self._judge(request)

    def answered_request(self, inputs: tuple[str, ...]) -> GradientRequest | None:
        """Return a request for those gradients of these inputs that the kernel gives, or None if it gives none."""
        request = make_request(self.case, inputs, self.forward, self._clobbered_inputs())
        try:
            actual = self._run_kernel(request)
        except NoBackwardPass:
            return None
        return request.only_through(actual.outputs_with_graph) if actual.gradients else None

    def _judge(self, request: GradientRequest) -> Verdict:
        # The kernel runs before any expected gradient exists, since it could find one in freed memory.
        try:
            actual = self._run_kernel(request)
        except (NoBackwardPass, FunctionRaised, Unsupported) as error:
            return self._verdict_without_gradients(request, error)
        if actual.overrun:  # This says where it wrote outside its tensors.
            return Verdict("fail", f"the backward pass {actual.overrun}", cause="overrun")
        if not actual.outputs_with_graph:
            return self._verdict_without_gradients(request, NoBackwardPass("its result has no graph"))
        if self.reference is None or self.why_incomparable:
            return self._unchecked(self.why_incomparable or _NEEDS_A_REFERENCE)
        # The request's `sent_to` are the outputs into which a gradient is sent. `only_through` keeps just some of them.
        sent = request.only_through(actual.outputs_with_graph)
        try:
            expected = self._run_reference(sent)
        except NoBackwardPass as error:
            return self._verdict_on_refusal(request, error)
        if not set(sent.sent_to).issubset(expected.outputs_with_graph):
            return self._judge(request.only_through(expected.outputs_with_graph))
        verdict = self._compare(sent, actual, expected)
        if verdict.status == "fail":
            verdict.reason += self._name_faulty_outputs(sent)
        if verdict.passed:
            verdict = self._review_writes(request, actual, expected, verdict)
        if verdict.passed:
            verdict = self._review_graphs(actual, expected, verdict)
        return verdict

    def _name_faulty_outputs(self, request: GradientRequest) -> str:
        """Return words to add to a failure's reason, if only the gradients into some of the outputs cause it."""
        if not 1 < len(request.sent_to) <= _MOST_OUTPUTS_TRIED_ALONE:
            return ""
        faulty = [name for name in request.sent_to if not self._has_right_gradients(request.only_through({name}))]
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
        if self._expects_double:
            expected = self.reference.observe_in_double(request, None)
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
                return self._verdict_on_refusal(request, refusal)
        if isinstance(error, FunctionRaised):
            return Verdict("error", f"in the backward pass: {error}", crash_or_exception=error.class_and_line)
        inputs = ", ".join(request.inputs)
        return Verdict("fail", f"the kernel gives no gradient for {inputs}, since {error}", cause="structure")

    def _verdict_on_refusal(self, request: GradientRequest, refusal: NoBackwardPass) -> Verdict:
        """Return the verdict if the reference gives no gradients. It may refuse them for only some of the inputs."""
        accepted = (
            self._inputs_accepted_alone(request) if self.options.requires_gradients and len(request.inputs) > 1 else ()
        )
        if accepted in ((), request.inputs):
            return self._unchecked(f"the reference gives none: {refusal}")
        verdict = self._judge(replace(request, inputs=accepted))
        if verdict.passed:
            refused = ", ".join(name for name in request.inputs if name not in accepted)
            verdict.notes.append(f"the reference gives no gradient for {refused}, so none was asked of the kernel")
        return verdict

    def _inputs_accepted_alone(self, request: GradientRequest) -> tuple[str, ...]:
        accepted = []
        for name in request.inputs:
            try:
                self._run_reference(replace(request, inputs=(name,)))
            except NoBackwardPass:
                continue
            accepted.append(name)
        return tuple(accepted)

    def _unchecked(self, reason: str) -> Verdict:
        """Return the verdict if there are no gradients to compare with. A built-in op may rightly have none."""
        text = f"gradients were not checked, since {reason}"
        if self.options.requires_gradients and not (self.reference and self.reference.is_builtin):
            # The status "ran" means that the kernel returned, but nothing showed whether its values are right.
            return Verdict("ran", text, cause="undecided")
        return Verdict("pass", notes=[text])

    def _compare(self, request: GradientRequest, actual: ObservedGradients, expected: ObservedGradients) -> Verdict:
        # Of an input that has `Arg(rows=...)`, the values and the gradients have only the rows that it names.
        inputs = {name: tensor.cut_to_touched_rows for name, tensor in self.case.record.tensors.items()}
        return GradientComparison(
            request,
            actual,
            expected,
            CallInputs(inputs, partial(input_values, self.case)),
            self._rules(),
            partial(self._observe_precisely, request),
            cache(partial(self._observe_as_usual, request)),
        ).verdict()

    def _observe_precisely(self, request: GradientRequest, change: SmallChange) -> ObservedGradients | None:
        """Return the reference's gradients in float64, or None if that fails or would show nothing new."""
        # A `Jitter` moves the inputs to a nearby point. `can_widen` says whether any tensor is narrower than float64.
        shows_something = isinstance(change, Jitter) or can_widen(self.case.record)
        if self.reference and self.options.allows_float64_runs and shows_something:
            with suppress(NoBackwardPass):
                return self.reference.observe_in_double(request, change)
        return None

    def _observe_as_usual(self, request: GradientRequest) -> ObservedGradients | None:
        """Return a built-in op's gradients in the case's own precision, if those in float64 are the expected ones."""
        if self.reference and self._expects_double:
            with suppress(NoBackwardPass):
                return self.reference.observe(request)
        return None

    @property
    def _expects_double(self) -> bool:
        # `wants_builtins_in_float64` says that the user passed `--ref float64`.
        return self.options.wants_builtins_in_float64 and self.reference is not None and self.reference.is_builtin

    def _rules(self) -> JudgingRules:
        record = self.case.record
        return JudgingRules(
            user_criteria=self.options.criteria or self.kernel.implementation.criteria,
            case_criteria=record.criteria,
            maps_errors=self.options.wants_error_maps,
            judge_arrays=self.judge_arrays,
            compute_dtype=declared_compute_dtype(record, self.options.device, self.launch_dtypes),
            how_to_be_precise=_LET_REFERENCE_TAKE_DOUBLE,
        )

    def _review_writes(
        self, request: GradientRequest, actual: ObservedGradients, expected: ObservedGradients, verdict: Verdict
    ) -> Verdict:
        """Fail a backward pass that overwrote what other backward passes may still read."""
        incoming = {incoming_name(name) for name in request.outputs}
        allowed = {*self.forward.changed_inputs, *expected.changed, *self._clobbered_inputs()}
        for name in actual.changed:
            if name in incoming:
                text = f"the backward pass overwrote {name}, which another branch of the graph may still need"
                # A case that names a memory layout for the incoming gradients is a test of how they are treated.
                if incoming_layout_of(self.case):
                    return Verdict("fail", text, cause="input changed")
                verdict.notes.append(text)
            elif name not in allowed:
                reason = f"the input {name} changed in the backward pass, and should not have"
                return Verdict("fail", reason, cause="input changed")
        return verdict

    def _clobbered_inputs(self) -> set[str]:
        """Return the inputs that the kernel may use as its workspace, as its `clobbers=` declares."""
        record = self.case.record
        # An input that the case shows to be an output too is not workspace.
        return self.kernel.implementation.overwritable_inputs(record) - inputs_the_op_must_update(record)

    def _review_graphs(self, actual: ObservedGradients, expected: ObservedGradients, verdict: Verdict) -> Verdict:
        """Add a note for each output that has a graph on only one side, so that no gradient was sent into it."""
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
