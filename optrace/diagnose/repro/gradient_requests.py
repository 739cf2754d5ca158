"""Finding out which gradients a repro script will ask its reference for, so that the answers can be saved.

A *repro script* shows a kernel's failure where optrace is not installed. A `GradientRequest` says which inputs get a
gradient, and into which outputs one is sent. That depends on the kernel, and will change once the kernel is fixed.

An `Executor` has imported the user's modules, and runs cases in its own process. Its `Trial` is a case with its kernel
and its reference. A `WorkerDeath` stands in place of the result of a worker that crashed or hung. A `SmallChange` is a
slight change of the inputs, or None.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from optrace.model.errors import CaseError, Unsupported
from optrace.replay.executor import Executor
from optrace.replay.gradients.observing import ObservedGradients
from optrace.replay.gradients.reference import GradientReference, SmallChange
from optrace.replay.gradients.request import GradientRequest, inputs_needing_gradients
from optrace.replay.options import ReplayOptions
from optrace.replay.workers.death import WorkerDeath
from optrace.replay.workers.pool import WorkerPool
from optrace.store.case import Case


def find_gradient_requests(case: Case, options: ReplayOptions) -> list[GradientRequest]:
    """Return the requests that judging the kernel makes, and those that judging the reference in its place makes."""
    if not inputs_needing_gradients(case.record, insists=options.requires_gradients):
        return []
    requests = []
    with WorkerPool(options) as pool:  # The kernel may damage its process, so no answer is computed in this one.
        for judges_reference in (True, False):
            result = pool.run(partial(_note_requests, judges_reference), case)
            if not isinstance(result, WorkerDeath):
                requests += result
    return requests


def _note_requests(judges_reference: bool, executor: Executor, case: Case) -> list[GradientRequest]:
    requests: list[GradientRequest] = []
    with suppress(Unsupported, CaseError):
        trial = executor.set_up_trial(case)
        reference, gradient_reference = trial.reference or trial.float64_only_reference, trial.gradient_reference()
        if reference and reference.implementation and gradient_reference:
            if judges_reference:
                trial = replace(trial, kernel=reference.implementation, options=replace(trial.options, compile=False))
            trial.substitute_gradient_reference = _RequestNoter(gradient_reference, requests)
            trial.run_and_judge()
    return requests


@dataclass
class _RequestNoter:
    """A reference for gradients that lists the requests which it passes on to the real one."""

    reference: GradientReference
    requests: list[GradientRequest] = field(default_factory=list)

    @property
    def is_builtin(self) -> bool:
        return self.reference.is_builtin

    def observe(self, request: GradientRequest) -> ObservedGradients:
        self.requests.append(request)
        return self.reference.observe(request)

    def observe_in_double(self, request: GradientRequest, change: SmallChange) -> ObservedGradients:
        self.requests.append(request)
        return self.reference.observe_in_double(request, change)
