"""Comparing the values of paired outputs, and summing the comparisons up in one verdict.

An `OutputPair` pairs an output of the kernel with the expected one. *Criteria* are metrics with thresholds, such as
`diff1=3e-3`. The *default criterion* needs no thresholds: it allows what rounding can explain. A *precise* result is
the reference's from float64 inputs. A pass is *weak* if a kernel that computes nothing would have passed too.

An `ObservedValue` is one value that a call gave: a tensor or a number has an `array`, and any other value has only
`printed_form`. The status `ran` means that the kernel returned, but its values were not compared.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from optrace.metrics.comparison import Comparison
from optrace.metrics.error_map import error_map
from optrace.metrics.explicit import worse_value
from optrace.metrics.reruns.escalation import judge_with_escalation
from optrace.metrics.reruns.output_context import OutputContext
from optrace.metrics.reruns.probing import largest_computed_size
from optrace.metrics.reruns.without_truth import EPS_OF_ROUNDING_IN_16_BITS
from optrace.metrics.rounding import dtype_of
from optrace.model.criteria import Criteria
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.replay.checking.matching import OutputPair
from optrace.replay.checking.observation import CallInputs, ObservedValue
from optrace.replay.checking.touched_rows import remark_on_row_positions
from optrace.replay.checking.verdict import Verdict

# Compares an actual array with an expected one. It also takes the criteria, an object that gives other versions of the
# output (such as the precise one), and a dtype at whose precision to judge. The `Comparison` is true on a pass.
ArrayJudge: TypeAlias = Callable[[Array, Array, Criteria, OutputContext, str | None], Comparison]


@dataclass(slots=True)
class JudgingRules:
    """How values are compared. With no criteria at all, the default criterion is used."""

    user_criteria: Criteria = field(default_factory=dict)  # These override all other criteria.
    case_criteria: Criteria = field(default_factory=dict)  # These are for outputs with no criteria of their own.
    wants_error_maps: bool = False  # A failure then carries a map of where the errors lie.
    judge_arrays: ArrayJudge = judge_with_escalation  # The default asks for a precise result only if it needs one.
    compute_dtype: str | None = None  # a lower precision in which either call was allowed to compute
    autocast_dtype: str | None = None  # the 16-bit dtype to which the framework cast the factors of matrix products
    # This is that dtype even if no input looks like a factor. The op may multiply by weights that are not its inputs.
    active_autocast_dtype: str | None = None
    # What the user can do if rounding might explain a failure, and there is no precise result to decide that.
    advice_if_maybe_rounding: str = ""
    # If an op has several right answers, this replaces the kernel's answer by the right one nearest to the expected.
    choose_among_answers: Callable[[list[OutputPair], CallInputs], list[OutputPair]] | None = None

    def criteria_for(self, output: ObservedValue) -> Criteria:
        """Return the user's criteria, or else those that the case declares for this output, or else the case's."""
        output_criteria = output.declared_in_case.criteria if output.declared_in_case else None
        return self.user_criteria or output_criteria or self.case_criteria


def judge_values(
    pairs: list[OutputPair],
    rules: JudgingRules,
    number_dtype: str | None = None,
    context_of: Callable[[str], OutputContext] = lambda name: OutputContext(),
) -> Verdict:
    """Return the verdict on outputs whose shapes match. It is a pass only if all of them were compared, and agree.

    `number_dtype` is the dtype of the tensors from which any Python float among the outputs was computed.
    `context_of` takes an output's name, and returns ways to get other versions of it, such as the precise one.
    """
    largest_output = partial(_largest_expected_value, pairs)
    judged = (
        _judge_output(pair, rules, number_dtype, context_of(pair.name)._replace(largest_output=largest_output))
        for pair in pairs
    )
    verdicts = [verdict for verdict in judged if verdict is not None]
    if not verdicts:
        return Verdict("ran", "there is nothing to compare: no result, and no input changed")
    for status in ("fail", "ran"):
        for verdict in verdicts:
            if verdict.status == status:
                return verdict
    weak = all(verdict.could_hardly_fail for verdict in verdicts)
    reason = f"could hardly have failed: {verdicts[0].reason}" if weak else ""
    notes = list(dict.fromkeys(note for verdict in verdicts for note in verdict.notes))
    return Verdict("pass", reason, worst_metrics(verdicts), notes=notes, could_hardly_fail=weak)


def worst_metrics(verdicts: list[Verdict]) -> dict[str, float]:
    """Return the worst value that each metric has in any of the verdicts."""
    worst: dict[str, float] = {}
    for verdict in verdicts:
        for name, value in verdict.metrics.items():
            worst[name] = worse_value(name, value, worst.get(name, value))
    return worst


def _judge_output(
    pair: OutputPair, rules: JudgingRules, number_dtype: str | None, context: OutputContext
) -> Verdict | None:
    """Return the verdict on one output, or None if both calls gave `None`, since that proves nothing."""
    name, actual, expected = pair
    if why_missing := expected.why_no_values or actual.why_no_values:
        return Verdict("ran", f"{name} was not compared: {why_missing}")
    if actual.array is None or expected.array is None:
        if actual.printed_form != expected.printed_form:
            return Verdict("fail", f"{name} is {actual}, expected {expected}", cause="values")
        return None if actual.is_none else Verdict("pass")

    is_number = actual.is_python_number or expected.is_python_number
    dtype = _precision_of_number(actual.array, expected.array, number_dtype) if is_number else None
    criteria = rules.criteria_for(actual)
    comparison = rules.judge_arrays(actual.array, expected.array, criteria, context, dtype)
    if comparison:  # The values agree.
        why_weak = comparison.why_pass_proves_little
        verdict = Verdict("pass", why_weak, comparison.metrics, could_hardly_fail=bool(why_weak))
        if comparison.note:
            verdict.notes.append(comparison.note)
        if not why_weak and _ends_in_a_row_of_zeros(expected.array):
            verdict.notes.append(f"the last rows of {name} are expected to be zeros, so skipping them would go unseen")
        return verdict
    reason = f"{name}: {comparison.reason}{remark_on_row_positions(actual)}"
    verdict = Verdict("fail", reason, comparison.metrics, cause="values")
    if rules.advice_if_maybe_rounding and (
        comparison.could_be_rounding or _could_be_autocast(comparison, rules, context)
    ):
        verdict.reason += f"; rounding could explain this: {rules.advice_if_maybe_rounding}"
    if rules.wants_error_maps:
        precise = None if criteria else context.run_in_float64(None)  # None asks for unchanged inputs.
        verdict.error_map = error_map(actual.array, expected.array, dtype=dtype, precise=precise)
    return verdict


def _could_be_autocast(failure: Comparison, rules: JudgingRules, context: OutputContext) -> bool:
    """Return whether the errors are as small as those of products in 16 bits, in a call that ran under autocast."""
    if rules.active_autocast_dtype is None or "error_ratio" not in failure.metrics:
        return False
    largest_error = EPS_OF_ROUNDING_IN_16_BITS * DTYPES[rules.active_autocast_dtype].eps * context.largest_output()
    return failure.metrics["max_abs_error"] <= largest_error


def _largest_expected_value(pairs: list[OutputPair]) -> float:
    """Return the largest magnitude among all expected floats, apart from NaN, Inf and the huge values of masks."""
    arrays = [pair.expected.array for pair in pairs if pair.expected.array is not None]
    float_arrays = [array for array in arrays if not array.dtype.names and dtype_of(array.dtype).is_float_or_complex]
    return max(map(largest_computed_size, float_arrays), default=0.0)


def _ends_in_a_row_of_zeros(array: Array) -> bool:
    """Return whether the last row of a float array is all zeros.

    Padding leaves such rows. They hide the fault of a kernel that skips its last, partly filled block of rows.
    """
    if array.ndim < 2 or min(array.shape[-2:]) < 2 or array.item(-1) != 0:
        return False
    return dtype_of(array.dtype).is_float_or_complex and not array[(-1,) * (array.ndim - 1)].any()


def _precision_of_number(actual: Array, expected: Array, number_dtype: str | None) -> str | None:
    """Return the dtype at whose precision to judge a Python float, or None if the values are not floats.

    A kernel gains no wider tolerance by returning a scalar of a narrow dtype where a Python float is expected.
    """
    if number_dtype is None or dtype_of(actual.dtype).kind != "float" or dtype_of(expected.dtype).kind != "float":
        return None
    dtype = DTYPES[number_dtype]
    # Outside the dtype's range, any two numbers would round to the same value, and so agree.
    is_in_range = dtype.smallest_normal <= abs(expected.item()) <= dtype.max
    return number_dtype if dtype.kind == "float" and is_in_range else dtype_of(expected.dtype).name
