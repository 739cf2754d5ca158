"""Asks the three judges about each trial, which is one kernel on one case, and collects their mistakes.

A fault is a faulty kernel of one op, on one model and dtype. It counts if on some case its error is twice that of the
noisiest correct kernel, or if its flaw is one that always counts and it changes a result. It escapes a judge that
passes it on every case whose result it changes.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import optrace
from benchmarks.real_values.kernels import CaseKernels
from benchmarks.real_values.operators import recorded_function, updated_arguments

NO_REF = "no-ref"
WITH_REF = "with-ref"
ASSERT_CLOSE = "assert_close"
JUDGES = (NO_REF, WITH_REF, ASSERT_CLOSE)


@dataclass
class Mistake:
    """A false alarm or an escape. An escape gives the case on which the fault's error is largest."""

    judge: str
    path: str
    kernel: str
    reason: str


@dataclass
class Score:
    """The judges' mistakes on one model and dtype. `faults` has the op and the flaw of each fault that counts."""

    correct_trial_count: int = 0
    faults: list[tuple[str, str]] = field(default_factory=list)
    false_alarms: list[Mistake] = field(default_factory=list)
    escapes: list[Mistake] = field(default_factory=list)


def _kernel_of(case, name, saved_outputs):
    """Return the kernel of this name. On the case's own inputs it gives its saved outputs, and on others it runs.

    Outputs are first the op's results, and then the arguments that it changes.
    """
    recorded_result = case.result()
    recorded_inputs = _float_inputs(case.arguments())

    def kernel(*args, **kwargs):
        has_recorded_inputs = all(map(torch.equal, _float_inputs((args, kwargs)), recorded_inputs))
        outputs = saved_outputs if has_recorded_inputs else CaseKernels(case, (args, kwargs)).outputs_of(name)
        remaining = iter(outputs)
        result = tree_map_only(torch.Tensor, lambda _: next(remaining).clone(), recorded_result)
        for argument, new_values in zip(updated_arguments(case.op, args), remaining, strict=True):
            argument.copy_(new_values)
        return result

    return kernel


def _float_inputs(arguments):
    return [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf) and leaf.is_floating_point()]


class Scorer:
    """Judges the cases of one model and dtype, on the kernels whose names match `kernel_pattern`."""

    def __init__(self, cache, judges=JUDGES, kernel_pattern="*"):
        self._cache = cache
        self._judges = judges
        self._kernel_pattern = kernel_pattern
        self._verdicts = {}

    def score(self, cases):
        score = Score()
        trials_by_fault = defaultdict(list)
        for case in cases:
            trials = self._cache.trials(case)
            for trial in self._select(trials.correct):
                self._score_correct_trial(score, case, trial)
            for trial in self._select(trials.faulty):
                trials_by_fault[case.op, trial.kernel].append((case, trial))
        for fault, cases_and_trials in trials_by_fault.items():
            if any(trial.counts_as_fault for _, trial in cases_and_trials):
                score.faults.append(fault)
                self._score_fault(score, cases_and_trials)
        return score

    def _select(self, trials):
        return [trial for trial in trials if fnmatchcase(trial.kernel, self._kernel_pattern)]

    def _score_correct_trial(self, score, case, trial):
        score.correct_trial_count += 1
        for judge in self._judges:
            objection = self._objection(judge, case, trial)
            if objection is not None:
                score.false_alarms.append(Mistake(judge, str(case.path), trial.kernel, objection))

    def _score_fault(self, score, cases_and_trials):
        # The largest error comes first, so that most faults are judged on one case only.
        ordered = sorted(cases_and_trials, key=lambda case_and_trial: -case_and_trial[1].error_ratio)
        worst_case, worst_trial = ordered[0]
        reason = f"passes {len(ordered)} cases, with {worst_trial.error_ratio:.3g} times the noisiest correct error"
        for judge in self._judges:
            if all(self._objection(judge, case, trial) is None for case, trial in ordered):
                score.escapes.append(Mistake(judge, str(worst_case.path), worst_trial.kernel, reason))

    def _objection(self, judge, case, trial):
        """Return the reason why `judge` does not pass the trial, or None. Equal outputs are judged once."""
        if judge == ASSERT_CLOSE:
            return None if trial.passes_assert_close else "not close to the recording"
        key = (judge, case.path, trial.outputs_digest)
        if key not in self._verdicts:
            kernel = _kernel_of(case, trial.kernel, self._cache.outputs(case, trial))
            reference = recorded_function(case.op) if judge == WITH_REF else None
            self._verdicts[key] = optrace.check(case, kernel, ref=reference)
        verdict = self._verdicts[key]
        if verdict.status not in ("pass", "fail"):
            raise AssertionError(f"{trial.kernel} was not judged on {case.path}: {verdict.status}, {verdict.reason}")
        return None if verdict.passed else verdict.reason
