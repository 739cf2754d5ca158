"""Judging what a kernel's call did against what a trusted call did.

An `ObservedCall`, or *observation*, holds all that one call returned, changed in its inputs or stored in its arguments.
Each such value is an `ObservedValue`. The *recording* is the observation that a case stores. An `OutputPair` pairs an
output of the kernel with the expected one. A `FormMismatch` is a failure that is found before values are compared. A
*nudge* is a slight change of the inputs. *Criteria* are thresholds for an output's errors.

These functions run no kernel themselves, and change neither observation. So they serve a recorded case and the live
tensors of a running program alike.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.reruns.output_context import OutputContext
from optrace.model.elements import Array
from optrace.replay.checking.form import check_dtype, check_shape, check_written
from optrace.replay.checking.matching import (
    FormMismatch,
    OutputPair,
    pair_changed_inputs,
    pair_results,
    pair_stored_tensors,
)
from optrace.replay.checking.observation import CallInputs, ObservedCall, ObservedValue
from optrace.replay.checking.touched_rows import remark_on_untouched_rows
from optrace.replay.checking.values import JudgingRules, judge_values
from optrace.replay.checking.verdict import Verdict

# A function that returns what the reference does in double precision, or None if it cannot run in that precision. It is
# called only if the answer could change the verdict. Given a nudge, it runs on slightly changed inputs.
PreciseObservation: TypeAlias = Callable[[InputNudge | None], ObservedCall | None]

EQUIVALENT_ANSWER_NOTE = "other indices, signs or orders than the expected ones were accepted as equally right"


def judge_call(
    actual: ObservedCall,
    expected: ObservedCall,
    inputs: CallInputs,
    rules: JudgingRules,
    precise: PreciseObservation = lambda nudge: None,
    recorded: Callable[[], ObservedCall | None] = lambda: None,
    nudged_kernel: Callable[[InputNudge], ObservedCall | None] = lambda nudge: None,
) -> Verdict:
    """Return the verdict on what a kernel did, given what a trusted call did with the same inputs.

    `recorded` returns the recorded call with its values, if `expected` is another call. `nudged_kernel` returns what
    the kernel does with changed inputs. Each is called only if needed. `rules` has the thresholds and other options for
    comparing values.
    """
    try:
        pairs = _pair_outputs(actual, expected, inputs)
        for pair in pairs:
            check_shape(pair)
            if actual.has_output_buffers:
                check_written(pair.name, pair.actual, pair.expected, rules.wants_error_maps)
    except FormMismatch as mismatch:
        return mismatch.verdict
    # The op updates an input in place (the role "inout"), but neither call changed any value.
    if not pairs and expected.lists_all_changes and any(t.role == "inout" for t in inputs.tensors.values()):
        # A kernel that does nothing would pass too.
        return Verdict("pass", "could hardly have failed: the update rightly changes nothing", could_hardly_fail=True)
    outputs = {pair.name: pair.actual for pair in pairs}
    arithmetic = inputs.arithmetic(rules.compute_dtype, rules.autocast_dtype)

    def context_of(name: str) -> OutputContext:
        """Return other versions of one output, from which the comparison learns how much error rounding makes."""

        written_input = inputs.written_input(name)

        def array_in(observation: ObservedCall | None) -> Array | None:
            return _corresponding_array(outputs[name], written_input, actual, observation)

        return OutputContext(
            run_in_float64=lambda nudge: array_in(precise(nudge)),
            recorded_result=lambda: array_in(recorded()),
            arithmetic=arithmetic,
            kernel_result=lambda nudge: array_in(nudged_kernel(nudge)),
            has_mostly_16_bit_inputs=inputs.have_mostly_16_bits,
            is_written_input=written_input is not None,
            inputs_of_same_shape=lambda: inputs.floats_of_same_shape(name, outputs[name]),
        )

    verdict = judge_values(pairs, rules, inputs.coarsest_float, context_of)
    if verdict.cause == "values" and (equivalent_pairs := _with_equivalent_answers(pairs, inputs, rules)):
        verdict = judge_values(equivalent_pairs, rules, inputs.coarsest_float, context_of)
        if verdict.passed:
            verdict.notes.append(EQUIVALENT_ANSWER_NOTE)
    # This adds a remark if a NaN may have come from rows of an input that the kernel should not have read.
    verdict.reason += remark_on_untouched_rows(verdict, inputs.tensors)
    return verdict


def _with_equivalent_answers(
    pairs: list[OutputPair], inputs: CallInputs, rules: JudgingRules
) -> list[OutputPair] | None:
    """Return the pairs with the kernel's results turned into equally right ones, or None if that changes nothing.

    An op such as `topk` has several right answers. The one that is nearest to the expected answer is chosen.
    """
    must_be_exact = any("exact" in rules.criteria_for(pair.actual) for pair in pairs)
    if must_be_exact or rules.choose_among_answers is None:
        return None
    equivalent_pairs = rules.choose_among_answers(pairs, inputs)
    is_changed = any(new.actual is not old.actual for new, old in zip(equivalent_pairs, pairs, strict=True))
    return equivalent_pairs if is_changed else None


def judge_results(actual: ObservedCall, expected: ObservedCall, rules: JudgingRules) -> Verdict:
    """Return the verdict on the shapes and values of two results, where nothing is known of the calls' inputs."""
    try:
        pairs = pair_results(actual, expected)
        for pair in pairs:
            check_shape(pair)
    except FormMismatch as mismatch:
        return mismatch.verdict
    return judge_values(pairs, rules)


def _pair_outputs(actual: ObservedCall, expected: ObservedCall, inputs: CallInputs) -> list[OutputPair]:
    """Pair all that the two calls gave, except workspace (the role "scratch"), whose content does not matter."""
    pairs = pair_results(actual, expected)
    pairs += pair_changed_inputs(actual, expected, inputs)
    pairs += pair_stored_tensors(actual, expected)
    return [pair for pair in pairs if not _is_scratch(pair.actual)]


def _is_scratch(output: ObservedValue) -> bool:
    """Return whether the case declares this output to be workspace."""
    return output.declared_in_case is not None and output.declared_in_case.role == "scratch"


def _corresponding_array(
    output: ObservedValue, input_name: str | None, actual: ObservedCall, observation: ObservedCall | None
) -> Array | None:
    """Return the values that correspond, in another observation of the same call, to one of the outputs of `actual`.

    If that output is an input that the call wrote to, `input_name` is its name.
    """
    if observation is None:
        return None
    if input_name in observation.changed_inputs:
        return observation.changed_inputs[input_name].array
    with suppress(FormMismatch):
        for pair in pair_results(actual, observation) + pair_stored_tensors(actual, observation):
            if pair.actual is output:
                return pair.expected.array
    return None


def with_recorded_roles_and_criteria(actual: ObservedCall, recording: ObservedCall) -> ObservedCall:
    """Return `actual` with the role (such as workspace) and the criteria that the recording gives each result."""
    try:
        pairs = pair_results(actual, recording)
    except FormMismatch:
        return actual
    declarations = {id(pair.actual): pair.expected.description for pair in pairs}
    declared_results = {}
    for path, output in actual.returned_values.items():
        tensor = declarations.get(id(output))
        has_role_or_criteria = tensor is not None and (tensor.role or tensor.criteria)
        declared_results[path] = replace(output, declared_in_case=tensor) if has_role_or_criteria else output
    return ObservedCall(
        declared_results,
        actual.changed_inputs,
        actual.stored_in_arguments,
        actual.out_of_bounds_write,
        actual.has_output_buffers,
    )


def check_structure_dtypes_and_shapes(actual: ObservedCall, expected: ObservedCall) -> None:
    """Raise `FormMismatch` if the results differ in structure, in a dtype or in a shape."""
    pairs = pair_results(actual, expected)
    # Dtypes are checked first. The caller may excuse a wrong shape, which must not hide a wrong dtype.
    for pair in pairs + _pair_tensors_stored_by_both(actual, expected):
        check_dtype(pair)
    for pair in pairs:
        check_shape(pair)


def _pair_tensors_stored_by_both(actual: ObservedCall, expected: ObservedCall) -> list[OutputPair]:
    return [
        OutputPair(path, actual.stored_in_arguments[path], output)
        for path, output in expected.stored_in_arguments.items()
        if path in actual.stored_in_arguments
    ]


def have_same_structure(actual: ObservedCall, expected: ObservedCall) -> bool:
    """Return whether each value in one result has a counterpart in the other."""
    try:
        pair_results(actual, expected)
    except FormMismatch:
        return False
    return True


def check_dtypes_against_reference(
    actual: ObservedCall, reference: ObservedCall, inputs: CallInputs, recording: ObservedCall | None
) -> None:
    """Raise `FormMismatch` if an output that the recording does not describe has another dtype than the reference's.

    The reference may work in more precise floats.
    """
    pairs = [] if recording else pair_results(actual, reference)
    recorded_paths = recording.stored_in_arguments if recording else {}
    pairs += [pair for pair in _pair_tensors_stored_by_both(actual, reference) if pair.name not in recorded_paths]
    for pair in pairs:
        check_dtype(pair, coarsest_allowed=inputs.coarsest_float)


def check_all_written(actual: ObservedCall, rules: JudgingRules) -> None:
    """Raise `FormMismatch` if the call left part of an output buffer unwritten. This needs no expected values."""
    if actual.has_output_buffers:
        for name, output in (actual.changed_inputs | actual.returned_values).items():
            check_written(name, output, None, rules.wants_error_maps)


def check_read_only_inputs(actual: ObservedCall, inputs: CallInputs) -> None:
    """Raise `FormMismatch` if the call wrote to an input that is declared read-only. This needs no expected values."""
    nothing_known = ObservedCall({}, lists_all_changes=False)
    pair_changed_inputs(actual, nothing_known, inputs)
