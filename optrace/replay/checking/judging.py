"""Judging one observation of a call against another.

An `ObservedCall` holds all that one call returned (`returned_values`), wrote to its inputs (`changed_inputs`) or put
into its arguments (`stored_in_arguments`). Each such value is an `ObservedValue`. The *recording* is the observation
that a case stores. An `OutputPair` pairs an output of the kernel with the expected one. A `FormMismatch` is a failure
that is found before values are compared. A *nudge* is a slight change of the inputs. Output buffers are *poisoned* if
they were filled beforehand with a pattern that shows what was not written.

These functions run no kernel themselves, and change neither observation. So they serve a recorded case and the live
tensors of a running program alike.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

from optrace.metrics.arithmetic import Arithmetic
from optrace.metrics.default.nudges import InputNudge
from optrace.metrics.escalation import OutputContext
from optrace.model.elements import Array
from optrace.replay.checking.form import check_dtype, check_shape, check_written
from optrace.replay.checking.matching import FormMismatch, OutputPair, match_changed_inputs, match_results, match_stored
from optrace.replay.checking.named_rows import explain_poison
from optrace.replay.checking.observation import CallInputs, ObservedCall, ObservedValue
from optrace.replay.checking.values import JudgingRules, judge_values
from optrace.replay.checking.verdict import Verdict

# Returns what the reference does in double precision, or None if that cannot be had. It is asked only if that could
# change the verdict. A nudge asks for the observation of slightly changed inputs.
PreciseObservation: TypeAlias = Callable[[InputNudge | None], ObservedCall | None]

OTHER_ANSWER_NOTE = "other indices, signs or orders than the expected ones were accepted as equally right"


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
    the kernel does with changed inputs. Each is asked only if needed. `rules` has the thresholds and other options for
    comparing values.
    """
    try:
        matches = _match_outputs(actual, expected, inputs)
        for match in matches:
            check_shape(match)
            if actual.has_output_buffers:
                check_written(match.name, match.actual, match.expected, rules.maps_errors)
    except FormMismatch as mismatch:
        return mismatch.verdict
    # The op updates an input in place, and it is known that the trusted call left that input as it was.
    if not matches and expected.lists_all_changes and any(t.role == "inout" for t in inputs.tensors.values()):
        # A weak pass is one that a kernel which does nothing would get too.
        return Verdict("pass", "could hardly have failed: the update rightly changes nothing", could_hardly_fail=True)
    outputs = {match.name: match.actual for match in matches}
    arithmetic = Arithmetic(rules.compute_dtype, inputs.finest_float)  # the dtypes that a right kernel may round to

    def context_of(name: str) -> OutputContext:
        """Return other versions of one output, from which the comparison learns how much error rounding makes."""
        return OutputContext(
            precise_result=lambda nudge: _corresponding_array(outputs[name], actual, precise(nudge)),
            recorded_result=lambda: _corresponding_array(outputs[name], actual, recorded()),
            arithmetic=arithmetic,
            kernel_result=lambda nudge: _corresponding_array(outputs[name], actual, nudged_kernel(nudge)),
        )

    verdict = judge_values(matches, rules, inputs.coarsest_float, context_of)
    if verdict.cause == "values" and (chosen := _choose_other_answers(matches, inputs, rules)):
        verdict = judge_values(chosen, rules, inputs.coarsest_float, context_of)
        if verdict.passed:
            verdict.notes.append(OTHER_ANSWER_NOTE)
    # This adds a remark if a NaN may have come from rows of an input that the kernel should not have read.
    verdict.reason += explain_poison(verdict, inputs.tensors)
    return verdict


def _choose_other_answers(
    matches: list[OutputPair], inputs: CallInputs, rules: JudgingRules
) -> list[OutputPair] | None:
    """Return the matches with the kernel's results turned into equally right ones, or None if that changes nothing."""
    # Criteria are the thresholds for an output's errors, by the name of their metric.
    must_be_exact = any("exact" in rules.criteria_for(match.actual) for match in matches)
    if must_be_exact or rules.choose_among_answers is None:
        return None
    chosen = rules.choose_among_answers(matches, inputs)
    is_changed = any(new.actual is not old.actual for new, old in zip(chosen, matches, strict=True))
    return chosen if is_changed else None


def judge_results(actual: ObservedCall, expected: ObservedCall, rules: JudgingRules) -> Verdict:
    """Return the verdict on the shapes and values of two results, where nothing is known of the calls' inputs."""
    try:
        matches = match_results(actual, expected)
        for match in matches:
            check_shape(match)
    except FormMismatch as mismatch:
        return mismatch.verdict
    return judge_values(matches, rules)


def _match_outputs(actual: ObservedCall, expected: ObservedCall, inputs: CallInputs) -> list[OutputPair]:
    """Pair all that the two calls gave, except scratch buffers, whose content is of no concern."""
    matches = match_results(actual, expected)
    matches += match_changed_inputs(actual, expected, inputs)
    matches += match_stored(actual, expected)
    return [match for match in matches if not _is_scratch(match.actual)]


def _is_scratch(output: ObservedValue) -> bool:
    """Return whether the case declares this output to be workspace."""
    return output.declared_in_case is not None and output.declared_in_case.role == "scratch"


def _corresponding_array(output: ObservedValue, actual: ObservedCall, observation: ObservedCall | None) -> Array | None:
    """Return the values that correspond, in another observation of the same call, to one of the outputs of `actual`."""
    if observation is None:
        return None
    for name, changed_input in observation.changed_inputs.items():
        if actual.changed_inputs.get(name) is output:
            return changed_input.array
    with suppress(FormMismatch):
        for match in match_results(actual, observation) + match_stored(actual, observation):
            if match.actual is output:
                return match.expected.array
    return None


def with_declarations(actual: ObservedCall, recording: ObservedCall) -> ObservedCall:
    """Return `actual` with what the recording says of each result: that it is workspace, say, or its thresholds."""
    try:
        matches = match_results(actual, recording)
    except FormMismatch:
        return actual
    declarations = {id(match.actual): match.expected.description for match in matches}
    declared_results = {}
    for path, output in actual.returned_values.items():
        tensor = declarations.get(id(output))
        says_something = tensor is not None and (tensor.role or tensor.criteria)
        declared_results[path] = replace(output, declared_in_case=tensor) if says_something else output
    return ObservedCall(
        declared_results,
        actual.changed_inputs,
        actual.stored_in_arguments,
        actual.out_of_bounds_write,
        actual.has_output_buffers,
    )


def check_form(actual: ObservedCall, expected: ObservedCall) -> None:
    """Raise `FormMismatch` if the results differ in structure, in a dtype or in a shape."""
    matches = match_results(actual, expected)
    # Dtypes come first, because the caller may excuse a shape that depends on values.
    for match in matches + _stored_by_both(actual, expected):
        check_dtype(match)
    for match in matches:
        check_shape(match)


def _stored_by_both(actual: ObservedCall, expected: ObservedCall) -> list[OutputPair]:
    return [
        OutputPair(path, actual.stored_in_arguments[path], output)
        for path, output in expected.stored_in_arguments.items()
        if path in actual.stored_in_arguments
    ]


def have_same_structure(actual: ObservedCall, expected: ObservedCall) -> bool:
    """Return whether each value in one result has a counterpart in the other."""
    try:
        match_results(actual, expected)
    except FormMismatch:
        return False
    return True


def check_dtypes_against_reference(
    actual: ObservedCall, reference: ObservedCall, inputs: CallInputs, recording: ObservedCall | None
) -> None:
    """Raise `FormMismatch` if an output that the recording does not describe has another dtype than the reference's.

    The reference may work in more precise floats.
    """
    matches = [] if recording else match_results(actual, reference)
    recorded_paths = recording.stored_in_arguments if recording else {}
    matches += [match for match in _stored_by_both(actual, reference) if match.name not in recorded_paths]
    for match in matches:
        check_dtype(match, coarsest_allowed=inputs.coarsest_float)


def check_all_written(actual: ObservedCall, rules: JudgingRules) -> None:
    """Raise `FormMismatch` if the call left part of an output buffer unwritten. This needs no expected values."""
    if actual.has_output_buffers:
        for name, output in (actual.changed_inputs | actual.returned_values).items():
            check_written(name, output, None, rules.maps_errors)


def check_read_only_inputs(actual: ObservedCall, inputs: CallInputs) -> None:
    """Raise `FormMismatch` if the call wrote to an input that is declared read-only. This needs no expected values."""
    nothing_known = ObservedCall({}, lists_all_changes=False)
    match_changed_inputs(actual, nothing_known, inputs)
