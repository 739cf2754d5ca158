"""Asking replay's judge about a run that does not have the expected bits.

A `Trial` is replay's way to run and judge one case. An `Observation` holds all that one run returned or changed.
*Evidence* is other results of the call, such as one in float64, for which the judge asks if it is in doubt. A pass is
*weak* if a kernel that computes nothing could have had it too.
"""

import ctypes
from contextlib import suppress
from typing import Any, NoReturn

from optrace.metrics.escalation import OutputContext
from optrace.model.nodes import leaves, tag_of
from optrace.replay.calling.observing import observe_recording, observe_tensor
from optrace.replay.checking.matching import Match
from optrace.replay.checking.observation import Observation
from optrace.replay.checking.values import JudgingRules, judge_values
from optrace.replay.checking.verdict import Verdict
from optrace.replay.trial import Trial
from optrace.store.case import Case

_LARGE_CALL_BYTES = 8 << 20

_libc = ctypes.CDLL(None)


def assess_run(trial: Trial, kernels_case: Case, overrun: str | None) -> Verdict:
    """Return the verdict on a run that the kernel has made already, which is the outcome of `kernels_case`.

    `overrun` says where that run wrote outside its inputs, if it did.
    """
    if sum(tensor.nbytes for _, tensor in kernels_case.record.all_tensors) >= _LARGE_CALL_BYTES:
        _return_free_memory()
    observation = _observe(kernels_case)
    observation.overrun = overrun
    return trial.assess(observation)


def _return_free_memory() -> None:
    """Make the C library give its free pages back to the system, since the judge's large copies cannot use them."""
    with suppress(AttributeError):  # Only glibc has this function.
        _libc.malloc_trim(0)


class _EvidenceWanted(Exception):
    """The judge of values is in doubt, and has asked for another result of the call."""


def _stop_judging(*_: object) -> NoReturn:
    raise _EvidenceWanted


_NO_EVIDENCE = OutputContext(precise_result=_stop_judging, recorded_result=_stop_judging, kernel_result=_stop_judging)
_DEFAULT_RULES = JudgingRules()


def passes_without_evidence(actual: Any, expected: Any) -> bool:
    """Return whether the default criterion passes a framework's tensor at once, with no note. False decides nothing.

    This asks only the part of the judge that compares values, and so saves making a case and a trial.
    """
    match = Match("result", observe_tensor(actual), observe_tensor(expected))
    try:
        verdict = judge_values([match], _DEFAULT_RULES, context_of=lambda name: _NO_EVIDENCE)
    except _EvidenceWanted:
        return False
    return verdict.passed and not (verdict.notes or verdict.weak)


def _observe(case: Case) -> Observation:
    """Return a case's outcome with the details that replay adds to what a kernel has just done."""
    observation = observe_recording(case, with_values=True)
    record = case.record
    assert record.outcome is not None
    for name, output in observation.changed.items():
        output.declared = record.tensors[name]
    for path, leaf in leaves(record.outcome.result, "result"):
        if tag_of(leaf) == "tensor":
            output = observation.result[path]
            output.is_argument = leaf["tensor"] in record.tensors
            # A tensor's `group` names the one whose memory it shares.
            shared_with = leaf["tensor"] if output.is_argument else record.outcome.tensors[leaf["tensor"]].group
            output.aliased_input = shared_with if shared_with in record.tensors else None
    return observation
