"""Judging a kernel's run whose results do not have exactly the expected bits.

This uses the *judge* of `optrace replay`: the code that decides whether differences are only rounding. When the judge
is in doubt, it asks for *extra runs* of the call, such as one in float64. A `Trial` is replay's object that runs and
judges one test case. A case's `record` is its content, and the record's `outcome` is what the call returned and
changed.
"""

import ctypes
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np

from optrace.live.live_values import read_values
from optrace.metrics.default.scale import spread_sample
from optrace.metrics.default.tolerance import rounding_limits
from optrace.metrics.reruns.output_context import FloatInput, OutputContext
from optrace.metrics.rounding import dtype_of
from optrace.model.dtypes import DTYPES
from optrace.model.elements import Array
from optrace.model.nodes import leaf_nodes, tag_of
from optrace.replay.calling.observing import observe_recording, observe_tensor
from optrace.replay.checking.matching import OutputPair
from optrace.replay.checking.observation import ObservedCall
from optrace.replay.checking.values import JudgingRules, judge_values
from optrace.replay.checking.verdict import Verdict
from optrace.replay.trial import Trial
from optrace.store.case import Case

_LARGE_CALL_BYTES = 4 << 20
# This is half of the relative error that the judge allows any float32 result, so it is far from a failure.
_HARMLESS_FLOAT32_ERROR = rounding_limits(DTYPES["float32"]).noise / 2

_libc = ctypes.CDLL(None)


def assess_run(trial: Trial, kernel_case: Case, overrun: str | None) -> Verdict:
    """Return the verdict on a run that the kernel has made already. `kernel_case` has that run as its outcome.

    `trial` has the expected outcome. `overrun` says where the kernel wrote outside its inputs, if it did.
    """
    call_bytes = sum(tensor.nbytes for _, tensor in kernel_case.record.all_tensors)
    # With `--ref float64`, the judge makes large copies of the tensors in double precision.
    if trial.options.wants_builtins_in_float64 and call_bytes >= _LARGE_CALL_BYTES:
        _return_free_memory()
    observation = _observed_call_of(kernel_case)
    observation.out_of_bounds_write = overrun
    return trial.judge_observed_call(observation)


def _return_free_memory() -> None:
    """Make the C library give its free pages back to the system. It cannot reuse them for large allocations."""
    with suppress(AttributeError):  # Only glibc has this function.
        _libc.malloc_trim(0)


class _ExtraRunWanted(Exception):
    """The judge is in doubt, and has asked for the result of an extra run of the call."""


def _stop_judging(*_: object) -> NoReturn:
    raise _ExtraRunWanted


# An `OutputContext` has the functions by which the judge asks for other results of the call. Here each stops the judge.
_STOP_AT_ANY_REQUEST = OutputContext(
    run_in_float64=_stop_judging, recorded_result=_stop_judging, kernel_result=_stop_judging
)
# Here the judge is told that there is no result in float64, and goes on.
_GO_ON_WITHOUT_FLOAT64 = _STOP_AT_ANY_REQUEST._replace(run_in_float64=lambda change_to_inputs: None)
_DEFAULT_RULES = JudgingRules()


def passes_without_extra_runs(
    actual: Any, expected: Any, similar_inputs: dict[str, Any], looks_for_notes: bool
) -> bool:
    """Return whether the judge passes a framework's tensor with no extra run and no note for the user.

    False does not mean that the tensor is wrong. Only the part of the judge that compares values is asked, which saves
    making a case and a trial. `similar_inputs` has, by name, the call's float inputs of the same shape.

    Even for a close float32 result, the judge may ask for a run in float64, to note whether the kernel has more
    rounding error than the expected result. Unless `looks_for_notes` is set, the judge must go on without that run.
    """
    pair = OutputPair("result", observe_tensor(actual), observe_tensor(expected))
    is_near_enough = not looks_for_notes and _has_harmless_noise(pair.actual.array, pair.expected.array)
    context = _GO_ON_WITHOUT_FLOAT64 if is_near_enough else _STOP_AT_ANY_REQUEST
    if similar_inputs:
        context = context._replace(inputs_of_same_shape=partial(_read_inputs, similar_inputs))
    try:
        verdict = judge_values([pair], _DEFAULT_RULES, context_of=lambda name: context)
    except _ExtraRunWanted:
        return False
    # A pass "could hardly fail" if the expected values are trivial. The user is told of that, as of a note.
    return verdict.passed and not (verdict.notes or verdict.could_hardly_fail)


def _read_inputs(live_by_name: dict[str, Any]) -> list[FloatInput]:
    arrays = {name: read_values(live) for name, live in live_by_name.items()}
    return [FloatInput(name, dtype_of(array.dtype), array) for name, array in arrays.items()]


@np.errstate(all="ignore")  # The program may have made NumPy's warnings into errors.
def _has_harmless_noise(actual: Array | None, expected: Array | None) -> bool:
    """Return whether a sample of two float32 arrays differs, on average, by far less than the judge allows."""
    if actual is None or expected is None or actual.dtype != np.float32 or not actual.ndim:
        return False
    actual, expected = spread_sample(actual), spread_sample(expected)
    sizes = np.abs(expected)
    median = np.sort(sizes)[sizes.size // 2]
    return bool((np.abs(actual - expected) / np.maximum(sizes, median)).mean() <= _HARMLESS_FLOAT32_ERROR)


def _observed_call_of(case: Case) -> ObservedCall:
    """Return a case's outcome in the form in which the judge takes a kernel's run.

    That form also says which results are inputs, or share memory with an input.
    """
    observation = observe_recording(case, with_values=True)
    record = case.record
    assert record.outcome is not None
    for name, output in observation.changed_inputs.items():
        output.declared_in_case = record.tensors[name]
    # The result is JSON, in which a tensor is `{"tensor": name}`. Its leaves are its innermost values.
    for path, leaf in leaf_nodes(record.outcome.result, "result"):
        if tag_of(leaf) == "tensor":
            output = observation.returned_values[path]
            output.is_returned_argument = leaf["tensor"] in record.tensors
            # A tensor's `group` names the one whose memory it shares.
            shared_with = (
                leaf["tensor"] if output.is_returned_argument else record.outcome.tensors[leaf["tensor"]].group
            )
            output.input_sharing_memory = shared_with if shared_with in record.tensors else None
    return observation
