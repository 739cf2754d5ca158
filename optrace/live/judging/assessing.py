"""Asking replay's judge about a run that did not plainly pass.

A `Trial` is replay's way to run and judge one case. An `Observation` holds all that one run returned or changed.
"""

import math
from typing import cast

from optrace.model.nodes import leaves, tag_of
from optrace.model.protocols import CoarseSums
from optrace.replay.calling.observing import observe_recording
from optrace.replay.checking.observation import Observation
from optrace.replay.checking.verdict import Verdict
from optrace.replay.trial import Trial
from optrace.runtime import adapters
from optrace.store.case import Case

_SUMS_COARSELY = "the framework's own CPU kernel keeps its sums in 16 bits, so it cannot be held to a precise result"


def assess_run(trial: Trial, kernels_case: Case, overrun: str | None) -> Verdict:
    """Return the verdict on a run that the kernel has made already, which is the outcome of `kernels_case`.

    `overrun` says where that run wrote outside its inputs, if it did.
    """
    observation = _observe(kernels_case)
    observation.overrun = overrun
    verdict = trial.assess(observation)
    if trial.kernel.is_builtin and _is_known_imprecision(verdict, kernels_case):
        return Verdict("ran", _SUMS_COARSELY)
    return verdict


def _is_known_imprecision(verdict: Verdict, case: Case) -> bool:
    """Return whether a framework's own op has failed only as its CPU kernel is known to, in a healthy program too."""
    if verdict.cause != "values" or not math.isfinite(verdict.metrics.get("max_abs_error", math.inf)):
        return False
    tensors = case.record.tensors.values()
    has_16_bits = any(tensor.dtype in ("bfloat16", "float16") for tensor in tensors)
    builtins = adapters.builtins_of(case.op)
    if not (
        has_16_bits and all(tensor.device == "cpu" for tensor in tensors) and hasattr(builtins, "sums_coarsely_on_cpu")
    ):
        return False
    return cast("CoarseSums", builtins).sums_coarsely_on_cpu(case.op)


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
