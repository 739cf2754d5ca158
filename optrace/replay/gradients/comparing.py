"""Comparing a kernel's gradients with a reference's, by the judge that compares results.

A `GradientRequest` says which inputs get a gradient. *Precise* gradients are the reference's from float64 inputs, and
a *nudge* changes those inputs slightly. An `Observation` holds named outputs: here, one gradient.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from optrace.metrics.default.nudges import Nudge
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array
from optrace.model.record import Tensor
from optrace.replay.checking.judging import judge_call
from optrace.replay.checking.observation import CallInputs, Observation, Output
from optrace.replay.checking.values import JudgingRules
from optrace.replay.checking.verdict import Verdict
from optrace.replay.gradients.observing import ObservedGradients
from optrace.replay.gradients.passes import NoBackwardPass
from optrace.replay.gradients.reference import GradientReference
from optrace.replay.gradients.request import GradientRequest

_OTHERS_NAMED = 5


@dataclass
class GradientComparison:
    """The gradients that a kernel gave for one request, and all that is needed to judge them."""

    request: GradientRequest
    actual: ObservedGradients
    expected: ObservedGradients
    inputs: CallInputs
    rules: JudgingRules
    reference_in_double: GradientReference | None
    usual: ObservedGradients | None = None  # the reference's in the case's own precision, if `expected` is precise
    _precise: dict[Nudge | None, ObservedGradients | None] = field(default_factory=dict)

    def verdict(self) -> Verdict:
        """Return a pass if all gradients agree. A failure describes the first wrong one, and names the others."""
        verdicts = {name: self._judge_input(name) for name in self.request.inputs}
        wrong = [name for name, verdict in verdicts.items() if verdict.status == "fail"]
        if wrong:
            failure = verdicts[wrong[0]]
            return replace(failure, reason=failure.reason + _name_others(wrong[1:]))
        for verdict in verdicts.values():
            if not verdict.passed:
                return verdict
        notes = (note for verdict in verdicts.values() for note in verdict.notes)
        return Verdict("pass", notes=list(dict.fromkeys(notes)))

    def _judge_input(self, name: str) -> Verdict:
        if name not in self.actual.gradients and name not in self.expected.gradients:
            return Verdict("pass")
        expected = self._gradient_in(self.expected, name)
        # Where the reference has NaN or Inf, the derivative does not exist or it could not be computed.
        undefined = np.False_ if expected.array is None else ~np.isfinite(expected.array)

        def as_observation(observed: ObservedGradients | None) -> Observation | None:
            if observed is None:
                return None
            return Observation(
                {f"the gradient of {name}": _with_zeros_at(undefined, self._gradient_in(observed, name))}
            )

        actual_observation, expected_observation = as_observation(self.actual), as_observation(self.expected)
        assert actual_observation and expected_observation
        verdict = judge_call(
            actual_observation,
            expected_observation,
            self.inputs,
            self._rules_for(name),
            lambda nudge: as_observation(self._observe_precisely(nudge)),
            lambda: as_observation(self.usual),
        )
        if verdict.status == "fail" and name not in self.actual.gradients:
            verdict.reason = f"the gradient of {name} is missing: the backward pass gives it none"
        verdict.notes = [f"in the backward pass, {note}" for note in verdict.notes]
        if verdict.passed and undefined.any():
            verdict.notes.append(f"the reference's gradient of {name} has NaN or Inf, which were not compared")
        return verdict

    def _rules_for(self, name: str) -> JudgingRules:
        """Return the rules for one input's gradient, which may be computed from values of a less precise dtype.

        An example is a float32 weight in a call on bfloat16 inputs, or under autocast.
        """
        tensors = [self.inputs.tensors[name], *self.request.outputs.values()]
        dtypes = [tensor.dtype for tensor in tensors] + [self.inputs.coarsest_float or tensors[0].dtype]
        coarsest = max(dtypes, key=lambda dtype: DTYPES[dtype].eps)
        if coarsest == tensors[0].dtype:
            return self.rules
        return replace(self.rules, compute_dtype=self.rules.compute_dtype or coarsest)

    def _gradient_in(self, observed: ObservedGradients, name: str) -> Output:
        """Return the gradient of an input. To give none is the same as to give zeros."""
        if name in observed.gradients:
            return observed.gradients[name]
        tensor = self.inputs.tensors[name]
        return Output(Tensor(tensor.dtype, tensor.shape), np.zeros(tensor.shape, numpy_dtype(tensor.dtype)))

    def _observe_precisely(self, nudge: Nudge | None) -> ObservedGradients | None:
        if self.reference_in_double is None:
            return None
        if nudge not in self._precise:
            try:
                self._precise[nudge] = self.reference_in_double.observe_in_double(self.request, nudge)
            except NoBackwardPass:
                self._precise[nudge] = None
        return self._precise[nudge]


def _with_zeros_at(flags: Array | np.bool_, output: Output) -> Output:
    if output.array is None or output.array.shape != flags.shape or not flags.any():
        return output
    values = output.array.copy()
    values[flags] = 0
    return replace(output, array=values)


def _name_others(names: list[str]) -> str:
    """Return the words to add to a reason for further wrong gradients."""
    if not names:
        return ""
    more = f" and {len(names) - _OTHERS_NAMED} more" if len(names) > _OTHERS_NAMED else ""
    return f"; also wrong for {', '.join(names[:_OTHERS_NAMED])}{more}"
