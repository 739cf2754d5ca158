"""Asking replay's judge about a run that does not have the expected bits.

A `Trial` is replay's way to run and judge one case. An `ObservedCall` holds all that one run returned or changed.
*Evidence* is other results of the call, such as one in float64, for which the judge asks if it is in doubt. A pass is
*weak* if a kernel that computes nothing could have had it too.

A trial's `plan` has replay's options. A case's `record` is its content, and the record's `outcome` is what the call
gave, as JSON: `leaf_nodes` yields the innermost values in that, and `tag_of` says which kind each is. An `OutputPair`
pairs an output with the expected one. An `OutputContext` has the functions by which the judge asks for evidence. A
`nudge` would ask for a run on slightly changed inputs.
"""

import ctypes
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from optrace.metrics.default.scale import spread_sample
from optrace.metrics.default.tolerance import limits_of
from optrace.metrics.escalation import OutputContext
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
# The judge allows any float32 result this share of its values as noise. Half of that is far from any failure.
_HARMLESS_FLOAT32_SHARE = limits_of(DTYPES["float32"]).noise / 2

_libc = ctypes.CDLL(None)


def assess_run(trial: Trial, kernels_case: Case, overrun: str | None) -> Verdict:
    """Return the verdict on a run that the kernel has made already, which is the outcome of `kernels_case`.

    `overrun` says where that run wrote outside its inputs, if it did.
    """
    call_bytes = sum(tensor.nbytes for _, tensor in kernels_case.record.all_tensors)
    if trial.options.wants_builtins_in_float64 and call_bytes >= _LARGE_CALL_BYTES:
        _return_free_memory()
    observation = _observe(kernels_case)
    observation.out_of_bounds_write = overrun
    return trial.judge_observed_call(observation)


def _return_free_memory() -> None:
    """Make the C library give its free pages back to the system, since the judge's large copies cannot use them."""
    with suppress(AttributeError):  # Only glibc has this function.
        _libc.malloc_trim(0)


class _EvidenceWanted(Exception):
    """The judge of values is in doubt, and has asked for another result of the call."""


def _stop_judging(*_: object) -> NoReturn:
    raise _EvidenceWanted


_NO_EVIDENCE = OutputContext(precise_result=_stop_judging, recorded_result=_stop_judging, kernel_result=_stop_judging)
_NO_PRECISE_RESULT = _NO_EVIDENCE._replace(precise_result=lambda nudge: None)
_DEFAULT_RULES = JudgingRules()


def passes_without_evidence(actual: Any, expected: Any, looks_for_notes: bool) -> bool:
    """Return whether the default criterion passes a framework's tensor at once, with no note. False decides nothing.

    This asks only the part of the judge that compares values, and so saves making a case and a trial. The judge may
    ask for a result in float64 even if a float32 one is near, to note which of the two is noisier. Unless
    `looks_for_notes` is set, it must go on without that.
    """
    match = OutputPair("result", observe_tensor(actual), observe_tensor(expected))
    is_near_enough = not looks_for_notes and _has_harmless_noise(match.actual.array, match.expected.array)
    context = _NO_PRECISE_RESULT if is_near_enough else _NO_EVIDENCE
    try:
        verdict = judge_values([match], _DEFAULT_RULES, context_of=lambda name: context)
    except _EvidenceWanted:
        return False
    return verdict.passed and not (verdict.notes or verdict.could_hardly_fail)


@np.errstate(all="ignore")  # The program may have made NumPy's warnings into errors.
def _has_harmless_noise(actual: Array | None, expected: Array | None) -> bool:
    """Return whether a sample of two float32 arrays differs, on average, by far less than the judge allows."""
    if actual is None or expected is None or actual.dtype != np.float32 or not actual.ndim:
        return False
    actual, expected = spread_sample(actual), spread_sample(expected)
    sizes = np.abs(expected)
    median = np.sort(sizes)[sizes.size // 2]
    return bool((np.abs(actual - expected) / np.maximum(sizes, median)).mean() <= _HARMLESS_FLOAT32_SHARE)


def _observe(case: Case) -> ObservedCall:
    """Return a case's outcome with the details that replay adds to what a kernel has just done."""
    observation = observe_recording(case, with_values=True)
    record = case.record
    assert record.outcome is not None
    for name, output in observation.changed_inputs.items():
        output.declared_in_case = record.tensors[name]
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
