"""The ways of judging that are scored. Each says whether a trial passes."""

from collections.abc import Callable

import torch

from benchmarks.verdicts.trials import Trial
from optrace.metrics.comparison import Comparison
from optrace.metrics.default.cancellation import is_cancellation
from optrace.metrics.judge import judge
from optrace.model.criteria import Criteria
from optrace.model.dtypes import dtype_named


def compare(trial: Trial, criteria: Criteria | None = None, *, precise: bool = False) -> Comparison:
    return judge(
        trial.actual.float().numpy(),
        trial.expected.float().numpy(),
        criteria,
        dtype=str(trial.actual.dtype),
        precise=trial.precise(None) if precise else None,
    )


def with_reference(trial: Trial) -> bool:
    actual, dtype = trial.actual.float().numpy(), dtype_named(str(trial.actual.dtype))
    return bool(compare(trial) or compare(trial, precise=True) or is_cancellation(actual, dtype, trial.precise))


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
