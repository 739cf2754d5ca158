"""Comparing a kernel's gradients with a reference's. Each gradient is judged as if it were the result of a call.

*Precise* gradients are the reference's from float64 inputs. A `SmallChange` alters those inputs slightly, and is a
*nudge* (of all float inputs), a *jitter* (of only some inputs), or None. *Probes* are larger nudges, which reveal
values that cancel inside the op. A *kink* is a point with several valid gradients, as `relu` has at 0.

An `ObservedValue` is one gradient here, and an `ObservedCall` holds it as a call's result. `JudgingRules` say how
values are compared; their `compute_dtype` is a lower precision that the kernel may compute in.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np

from optrace.metrics.arithmetic import Arithmetic
from optrace.metrics.default.nudges import LARGE_NUDGES, SMALL_NUDGES, InputNudge
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.elements import Array
from optrace.model.record import Tensor
from optrace.replay.calling.bfloat16 import as_numbers
from optrace.replay.checking.judging import judge_call
from optrace.replay.checking.observation import CallInputs, ObservedCall, ObservedValue
from optrace.replay.checking.values import JudgingRules
from optrace.replay.checking.verdict import Verdict
from optrace.replay.gradients.jitter import TINY_STEP, Jitter
from optrace.replay.gradients.kinks import ElementsAtKinks, KinkSearch
from optrace.replay.gradients.observing import ObservedGradients
from optrace.replay.gradients.reference import SmallChange
from optrace.replay.gradients.request import GradientRequest

_MOST_OTHER_FAILURES_NAMED = 5
# Rounding may leave this much of a gradient that is zero in theory. The unit is the dtype's eps times the largest
# element of any gradient.
_NOISE_IN_EPS = 32
_NOISE_IN_EPS_OF_16_BITS = 2
_MOST_ELEMENTS_SEARCHED = 2**24  # The search for kinks takes about 150 bytes for each element.
_KINK_NOTE = "other gradients than the reference's were accepted at or near a kink, such as relu's or a tie of max"


@dataclass
class GradientComparison:
    """The gradients that a kernel gave for one request, and all that is needed to judge them."""

    request: GradientRequest
    actual: ObservedGradients
    expected: ObservedGradients
    inputs: CallInputs
    rules: JudgingRules
    # These run the reference again, and return None if it gives nothing. They are called only if needed.
    observe_reference_in_double: Callable[[SmallChange], ObservedGradients | None]
    observe_in_own_precision: Callable[[], ObservedGradients | None]  # only if `expected` is in float64
    # These are the inputs for whose gradient the judge has asked for a probe, and has not got it.
    _inputs_wanting_probes: set[str] = field(default_factory=set, init=False)

    def verdict(self) -> Verdict:
        """Return a pass if all gradients agree. A failure describes the first wrong one, and names the others."""
        verdicts = {name: self._first_verdict(name) for name in self.request.inputs}
        # Criteria are the user's thresholds for errors. With "exact", no difference is excused.
        if "exact" not in self.rules.criteria_for(ObservedValue()):
            verdicts |= {name: self._review_failure(name) for name in _names_of_failures(verdicts)}
        return _combine(verdicts)

    def _first_verdict(self, name: str) -> Verdict:
        """Judge a gradient without probes. If it passes and the judge wanted probes, it must pass with them too."""
        verdict = self._judge_input(name)
        if verdict.passed and name in self._inputs_wanting_probes:
            return self._judge_input(name, with_probes=True)
        return verdict

    def _review_failure(self, name: str) -> Verdict:
        """Return a second verdict on a gradient that has failed. It takes many more runs of the reference."""
        if self._is_only_noise(name):
            return Verdict("pass", notes=[f"the gradient of {name} is zero but for rounding noise"])
        kinks = self._elements_at_kinks.get(name)
        if kinks is None:
            return self._judge_input(name, with_probes=True)
        # Probes would excuse any large error at a kink, such as that of giving each tied element the whole gradient.
        is_valid = kinks.is_valid.reshape(self.inputs.tensors[name].shape)
        verdict = self._judge_input(name, is_valid, with_probes=not kinks.is_wrong.any())
        if is_valid.any():
            verdict.notes.append(_KINK_NOTE)
        return verdict

    def _judge_input(self, name: str, is_valid: Array | bool = False, with_probes: bool = False) -> Verdict:
        """Judge one input's gradient, without the elements that are known to be valid."""
        if name not in self.actual.gradients and name not in self.expected.gradients:
            return Verdict("pass")
        # Where the reference has NaN or Inf, the derivative does not exist, or the reference cannot compute it.
        is_undefined = ~np.isfinite(self._numbers_in(self.expected, name))

        def as_observation(observed: ObservedGradients) -> ObservedCall:
            gradient = _with_zeros_at(is_undefined | is_valid, self._gradient_in(observed, name))
            return ObservedCall({f"the gradient of {name}": gradient})

        def as_optional_observation(observed: ObservedGradients | None) -> ObservedCall | None:
            return None if observed is None else as_observation(observed)

        def precise(nudge: InputNudge | None) -> ObservedCall | None:
            # Any nudge that is in neither `SMALL_NUDGES` nor `LARGE_NUDGES` is a probe.
            if with_probes or nudge in (None, *SMALL_NUDGES, *LARGE_NUDGES):
                return as_optional_observation(self._cached_reference_in_double(nudge))
            self._inputs_wanting_probes.add(name)
            return None

        verdict = judge_call(
            as_observation(self.actual),
            as_observation(self.expected),
            self.inputs,
            self._rules_for(name),
            precise,
            lambda: as_optional_observation(self.observe_in_own_precision()),
        )
        if verdict.status == "fail" and name not in self.actual.gradients:
            verdict.reason = f"the gradient of {name} is missing: the backward pass gives it none"
        verdict.notes = [f"in the backward pass, {note}" for note in verdict.notes]
        if is_undefined.any():
            verdict.notes.append(f"the reference's gradient of {name} has NaN or Inf, which were not compared")
        return verdict

    @cached_property
    def _cached_reference_in_double(self) -> Callable[[SmallChange], ObservedGradients | None]:
        """`observe_reference_in_double` with a cache, since each input's gradient asks for the same nudges."""
        return cache(self.observe_reference_in_double)

    def _rules_for(self, name: str) -> JudgingRules:
        """Return the rules for one input's gradient, which may be computed from values of a less precise dtype.

        An example is a float32 weight in a call on bfloat16 inputs, or under autocast.
        """
        coarsest = coarsest_dtype(self.request, self.inputs.tensors)
        if self.rules.compute_dtype or DTYPES[coarsest].eps <= DTYPES[self.inputs.tensors[name].dtype].eps:
            return self.rules
        return replace(self.rules, compute_dtype=coarsest)

    def _gradient_in(self, observed: ObservedGradients, name: str) -> ObservedValue:
        """Return the gradient of an input. A missing gradient counts as zeros."""
        if name in observed.gradients:
            return observed.gradients[name]
        tensor = self.inputs.tensors[name]
        return ObservedValue(Tensor(tensor.dtype, tensor.shape), np.zeros(tensor.shape, numpy_dtype(tensor.dtype)))

    def _numbers_in(self, observed: ObservedGradients, name: str) -> Array:
        """Return the values of an input's gradient. If they cannot be read or do not fit the input, return NaN."""
        array, shape = self._gradient_in(observed, name).array, self.inputs.tensors[name].shape
        return as_numbers(array) if array is not None and array.shape == shape else np.full(shape, np.nan)

    def _is_only_noise(self, name: str) -> bool:
        """Return whether an input's gradient is zero in theory, and the kernel's is only rounding noise.

        An example is the bias of attention's keys. The terms of its gradient cancel, and are assumed to be as large as
        the other gradients. Noise changes completely when the inputs change very little. A gradient that is merely
        small stays almost the same, which tells the two apart.
        """
        eps = coarsest_eps(self.request, self.inputs.tensors, self.rules.compute_dtype or self.rules.autocast_dtype)
        largest = max(_largest_finite(self._numbers_in(self.expected, other)) for other in self.request.inputs)
        noise_in_eps = _NOISE_IN_EPS_OF_16_BITS if eps > DTYPES["float32"].eps else _NOISE_IN_EPS
        if not np.all(np.abs(self._numbers_in(self.actual, name)) <= noise_in_eps * eps * largest):
            return False
        precise = self._numbers_in(self._cached_reference_in_double(None) or self.expected, name)
        if not precise.any():
            return True
        nearby = self.observe_reference_in_double(Jitter(inputs_to_jitter(self.expected), seed=0, step=TINY_STEP))
        if nearby is None or _largest_finite(precise) > _NOISE_IN_EPS * DTYPES["float32"].eps * largest:
            return False
        return _largest_finite(self._numbers_in(nearby, name) - precise) > _largest_finite(precise) / 2

    @cached_property
    def _elements_at_kinks(self) -> dict[str, ElementsAtKinks]:
        """For each input that is not complex, which elements of the kernel's gradient are valid at a kink."""
        tensors = self.inputs.tensors
        sizes = {
            name: tensors[name].count for name in self.request.inputs if DTYPES[tensors[name].dtype].kind == "float"
        }
        if not 0 < sum(sizes.values()) <= _MOST_ELEMENTS_SEARCHED:
            return {}
        is_defined = np.isfinite(_flatten(self._numbers_in(self.expected, name) for name in sizes))

        def flat_gradients(observed: ObservedGradients) -> Array:
            return np.where(is_defined, _flatten(self._numbers_in(observed, name) for name in sizes), 0.0)

        def gradients_at(jitter: Jitter) -> Array | None:
            observed = self.observe_reference_in_double(jitter)
            return None if observed is None else flat_gradients(observed)

        search = KinkSearch(
            flat_gradients(self.actual),
            flat_gradients(self.expected),
            _flatten(as_numbers(self.inputs.values_before(name)) for name in sizes),
            list(sizes.values()),
            inputs_to_jitter(self.expected),
            coarsest_eps(self.request, tensors, self.rules.compute_dtype or self.rules.autocast_dtype),
            gradients_at,
        )
        return dict(zip(sizes, search.judge_elements(), strict=True))


def inputs_to_jitter(expected: ObservedGradients) -> tuple[str, ...]:
    """Return the inputs whose gradient is not all zeros. The other inputs may be masks, which must not change."""
    arrays = {name: gradient.array for name, gradient in expected.gradients.items()}
    return tuple(name for name, array in arrays.items() if array is not None and as_numbers(array).any())


def coarsest_dtype(request: GradientRequest, inputs: dict[str, Tensor]) -> str:
    """Return the least precise of the dtypes through which gradients pass."""
    tensors = [*request.outputs.values(), *(inputs[name] for name in request.inputs)]
    return max((tensor.dtype for tensor in tensors), key=lambda name: DTYPES[name].eps)


def coarsest_eps(request: GradientRequest, inputs: dict[str, Tensor], compute_dtype: str | None) -> float:
    """Return the eps of `coarsest_dtype`, or that of `compute_dtype` if it is less precise."""
    return Arithmetic(compute_dtype).precision_of(DTYPES[coarsest_dtype(request, inputs)]).eps


def _largest_finite(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _flatten(arrays: Iterable[Array]) -> Array:
    return np.concatenate([array.astype(np.float64).ravel() for array in arrays])


def _with_zeros_at(flags: Array, output: ObservedValue) -> ObservedValue:
    if output.array is None or output.array.shape != flags.shape or not flags.any():
        return output
    values = output.array.copy()
    values[flags] = 0
    return replace(output, array=values)


def _names_of_failures(verdicts: dict[str, Verdict]) -> list[str]:
    return [name for name, verdict in verdicts.items() if verdict.status == "fail"]


def _combine(verdicts: dict[str, Verdict]) -> Verdict:
    """Return one verdict for those on each input's gradient."""
    if wrong := _names_of_failures(verdicts):
        first, *others = wrong
        reason = verdicts[first].reason
        if others:
            reason += f"; also wrong for {', '.join(others[:_MOST_OTHER_FAILURES_NAMED])}"
        if len(others) > _MOST_OTHER_FAILURES_NAMED:
            reason += f" and {len(others) - _MOST_OTHER_FAILURES_NAMED} more"
        return replace(verdicts[first], reason=reason, notes=[])
    for verdict in verdicts.values():
        if not verdict.passed:
            return verdict
    notes = (note for verdict in verdicts.values() for note in verdict.notes)
    return Verdict("pass", notes=list(dict.fromkeys(notes)))
