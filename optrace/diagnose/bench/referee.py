"""What runs in the *referee's* process, which draws the values of timed calls and judges their results.

That process never imports the kernel's modules, so a kernel can neither change the judging nor find an expected value.
The *reference* is the trusted function with which the kernel is compared. A `Trial` holds one case with its kernel and
its reference. An `InputVariation` says which inputs get other values than the recorded ones. A `TimedWork` is a case,
and says whether a call includes the backward pass.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from optrace.diagnose.bench.caller import KernelDeclarations, read_saved_call
from optrace.diagnose.bench.drawing import CallDrawer, DrawnCall, InputVariation, without_values
from optrace.diagnose.bench.workload import TimedWork
from optrace.model.errors import CaseError, Unsupported
from optrace.model.record import Record
from optrace.replay.binding.implementation import Implementation
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.monitor import StageMonitor
from optrace.replay.options import ReplayOptions
from optrace.replay.reference import FunctionReference
from optrace.replay.trial import Trial
from optrace.store.case import Case


class CaseSetup(NamedTuple):
    """What the referee has found out about a case."""

    # The case as it is to be run. It has any values from the `--golden` folder, and what its framework knows about
    # generating valid inputs.
    case: Case
    has_reference: bool  # Calls with other values than the recorded ones can be judged.
    has_users_reference: bool  # The user gave the reference. Unlike a framework's own op, it is timed too.


class Judgement(NamedTuple):
    """The verdict on a timed call."""

    verdict: Verdict
    needs_own_criteria: bool = False  # It passed only by the thresholds that the kernel declares for itself.


class _AbsentKernel(Implementation):
    """A stand-in for the kernel in a trial. It has no code, and only names the inputs that the kernel may overwrite."""

    def __init__(self) -> None:
        super().__init__(_refuse_call)
        self.overwritable_names: set[str] = set()

    def overwritable_inputs(self, record: Record) -> set[str]:
        return self.overwritable_names

    def find(self, case: Case) -> Implementation:
        """Return this kernel for any case, so that an executor can take it in place of the user's modules."""
        return self


def _refuse_call() -> NoReturn:
    raise Unsupported("the kernel runs in another process")


class Referee:
    """Draws and judges the calls of one case after another. Their values are kept in `folder`.

    `options` has the user's options. `stage_monitor` tells the parent process which stage of the work has begun. A
    `DrawnCall` is a case with the values for one call.
    """

    def __init__(self, folder: Path, options: ReplayOptions, stage_monitor: StageMonitor) -> None:
        self._folder = folder
        self._kernel = _AbsentKernel()
        # The executor imports the references' modules, and makes the trial of each case.
        self._executor = Executor(replace(options, kernel_modules=()), stage_monitor, kernel_finder=self._kernel)

    def inspect(self, case: Case) -> CaseSetup:
        """Return the case as it is to be run, and what kind of reference it has."""
        case = self._executor.set_up_trial(case).case
        # With the recorded outputs removed, the trial has a reference only if some function can compute them.
        reference = self._executor.set_up_trial(without_values(case, files={})).reference
        return CaseSetup(case, reference is not None, reference is not None and not reference.is_builtin)

    def begin_case(self, timed_work: TimedWork) -> None:
        """Get ready for a case. The other methods are about that case."""
        self._timed_work = timed_work
        self._drawer = CallDrawer(timed_work.timed_case(), self._folder)

    def list_variations(self) -> list[InputVariation]:
        """Return the ways to vary the inputs, from the one that changes most to the one that changes least."""
        return self._drawer.list_variations()

    def draw_round(self, variation: InputVariation, call_count: int) -> list[DrawnCall]:
        """Return calls that are to be made one after another, each with its own values."""
        return self._drawer.draw_round(variation, call_count)

    def is_valid(self, call: DrawnCall) -> bool:
        """Return whether the reference accepts a call's values. NaN is allowed only if the recorded values give it."""
        recorded_inputs = without_values(self._timed_work.timed_case(), files={})
        try:
            return not self._gives_nan(call.case) or self._gives_nan(recorded_inputs)
        except (Unsupported, CaseError):
            return False

    def judge(self, call: DrawnCall, observation_file: Path, declarations: KernelDeclarations) -> Judgement:
        """Judge what the kernel did in a timed call. Raises `Unsupported` if the reference refuses its values.

        The file has the *observation*: all that the call returned or changed. `declarations` has what the kernel
        declares about itself: the inputs that it may overwrite, and its own thresholds for errors (`own_criteria`).
        """
        observation, was_unfinished, launch_dtypes = read_saved_call(observation_file)
        if was_unfinished:
            return Judgement(Verdict("fail", "its result was not finished when the call returned", cause="unwritten"))
        self._kernel.overwritable_names = declarations.overwritable_inputs
        trial = self._trial(call.case)
        # The kernel's process has seen the kernel compute in these lower precisions, such as TF32.
        trial.lower_precisions_seen = launch_dtypes
        verdict = trial.judge_observed_call(observation)
        if verdict.cause == "values" and declarations.own_criteria and not trial.options.criteria:
            trial.options = replace(trial.options, criteria=declarations.own_criteria)
            return Judgement(trial.judge_observed_call(observation), needs_own_criteria=True)
        return Judgement(verdict)

    def _gives_nan(self, case: Case) -> bool:
        reference = self._trial(case).reference
        assert reference
        observation = reference.run()
        # These are the tensors that the reference returned, wrote in place, or put into its arguments.
        outputs = (observation.returned_values | observation.changed_inputs | observation.stored_in_arguments).values()
        return any(output.array is not None and np.isnan(output.array).any() for output in outputs)

    def _trial(self, case: Case) -> Trial:
        """Return the trial of a timed call. If it includes the backward pass, so does the reference's call."""
        if self._timed_work.gradient_request is None:
            return self._executor.set_up_trial(case)
        trial = self._executor.set_up_trial(without_values(self._timed_work.recorded_case, files={}))
        reference = None
        if trial.reference and trial.reference.implementation:
            # A framework's own op runs on the CPU, since its version on the device may be the very kernel that is
            # judged.
            device = "cpu" if trial.reference.is_builtin else trial.options.device
            both_passes = self._timed_work.timed_implementation(trial.reference.implementation, device)
            reference = FunctionReference(both_passes, case, device, trial.stage_monitor)
        return replace(trial, case=case, reference=reference, float64_only_reference=None)
