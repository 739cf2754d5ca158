"""Asking replay's judge about a run that did not plainly pass.

A `Trial` is replay's way to run and judge one case. An `Observation` holds all that one run returned or changed.
"""

from optrace.model.nodes import leaves, tag_of
from optrace.replay.calling.observing import observe_recording
from optrace.replay.checking.observation import Observation
from optrace.replay.checking.verdict import Verdict
from optrace.replay.trial import Trial
from optrace.store.case import Case


def assess_run(trial: Trial, kernels_case: Case, overrun: str | None) -> Verdict:
    """Return the verdict on a run that the kernel has made already, which is the outcome of `kernels_case`.

    `overrun` says where that run wrote outside its inputs, if it did.
    """
    observation = _observe(kernels_case)
    observation.overrun = overrun
    return trial.assess(observation)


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
