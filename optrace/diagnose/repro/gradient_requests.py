"""Finding out which gradients a repro script will ask its reference for, so that the answers can be saved.

A *repro script* shows a kernel's failure where optrace is not installed. The *reference* is the trusted function with
which that kernel is compared. A `GradientRequest` says which inputs get a gradient, and from which outputs the backward
pass starts. The request depends on the kernel, so it may change once the kernel is fixed.

An `Executor` has imported the user's kernel and reference, and runs cases in its own process. A `Trial` holds one case
with its kernel and its reference. A `WorkerDeath` is returned in place of a result if the worker process crashed or
hung.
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
    """Return the requests that are made when the kernel is judged, and those that a correct kernel would cause.

    For the second kind, the reference is judged in the kernel's place.
    """
    if not inputs_needing_gradients(case.record, includes_all_floats=options.requires_gradients):
        return []
    requests = []
    # The kernel may damage its process, so these runs get a worker of their own.
    with WorkerPool(options) as pool:
        for judges_reference in (True, False):
            result = pool.run(partial(_note_requests, judges_reference), case)
            if not isinstance(result, WorkerDeath):
                requests += result
    return requests


def _note_requests(judges_reference: bool, executor: Executor, case: Case) -> list[GradientRequest]:
    """Judge the kernel, or else the reference in its place, and return the requests for gradients that this made."""
    requests: list[GradientRequest] = []
    with suppress(Unsupported, CaseError):
        trial = executor.set_up_trial(case)
        # A trial with no usual reference may still have one that is used only for results in float64.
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
        """Whether the reference is a framework's own op."""
        return self.reference.is_builtin

    def observe(self, request: GradientRequest) -> ObservedGradients:
        self.requests.append(request)
        return self.reference.observe(request)

    def observe_in_double(self, request: GradientRequest, change: SmallChange) -> ObservedGradients:
        """Return the gradients in double precision, after a slight change of the inputs unless `change` is None."""
        self.requests.append(request)
        return self.reference.observe_in_double(request, change)
