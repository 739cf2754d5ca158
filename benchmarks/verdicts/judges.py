"""The ways of judging that are scored. Each says whether a trial passes."""

from collections.abc import Callable

import torch

from benchmarks.verdicts.trials import Trial
from optrace.metrics.comparison import Comparison
from optrace.metrics.escalation import judge_with_escalation
from optrace.metrics.judge import judge
from optrace.model.criteria import Criteria


def compare(trial: Trial, criteria: Criteria | None = None, *, precise: bool = False) -> Comparison:
    return judge(
        trial.actual.float().numpy(),
        trial.expected.float().numpy(),
        criteria,
        dtype=str(trial.actual.dtype),
        precise=trial.precise(None) if precise else None,
    )


def with_reference(trial: Trial) -> bool:
    actual, expected = trial.actual.float().numpy(), trial.expected.float().numpy()
    return judge_with_escalation(actual, expected, None, trial.precise, dtype=str(trial.actual.dtype)).passed


def assert_close(trial: Trial) -> bool:
    try:
        torch.testing.assert_close(trial.actual, trial.expected)
    except AssertionError:
        return False
    return True


OURS: dict[str, Callable[[Trial], bool]] = {
    "optrace, with a reference": with_reference,
    "optrace, two arrays alone": lambda trial: compare(trial).passed,
}

PEERS: dict[str, Callable[[Trial], bool]] = {
    "`torch.testing.assert_close`": assert_close,
    "`allclose`, rtol = atol = 1e-3": lambda trial: torch.allclose(trial.actual, trial.expected, 1e-3, 1e-3),
    "DIFF1 and DIFF2 at 3e-3": lambda trial: compare(trial, {"diff1": 3e-3, "diff2": 3e-3}).passed,
}
