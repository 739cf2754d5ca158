"""The judges that are scored: optrace's default criterion and its peers. Each returns whether a trial passes.

A trial is one kernel's output beside the reference's.
"""

from collections.abc import Callable

import torch

from benchmarks.verdicts.trials import KernelTrial
from optrace.metrics.comparison import Comparison
from optrace.metrics.judge import judge
from optrace.metrics.reruns.escalation import judge_with_escalation
from optrace.metrics.reruns.output_context import OutputContext
from optrace.model.criteria import Criteria


def compare_arrays(trial: KernelTrial, criteria: Criteria | None = None) -> Comparison:
    """Judge the two outputs alone, as `optrace.compare` does."""
    actual, expected = trial.actual.float().numpy(), trial.expected.float().numpy()
    return judge(actual, expected, criteria, dtype=str(trial.actual.dtype))


def passes_with_reference(trial: KernelTrial) -> bool:
    """Judge as replay does with `--ref`, which may run the reference again in float64."""
    actual, expected = trial.actual.float().numpy(), trial.expected.float().numpy()
    return judge_with_escalation(
        actual, expected, None, OutputContext(trial.run_in_float64), dtype=str(trial.actual.dtype)
    ).passed


def passes_assert_close(trial: KernelTrial) -> bool:
    try:
        torch.testing.assert_close(trial.actual, trial.expected)
    except AssertionError:
        return False
    return True


OPTRACE_JUDGES: dict[str, Callable[[KernelTrial], bool]] = {
    "optrace, with a reference": passes_with_reference,
    "optrace, two arrays alone": lambda trial: compare_arrays(trial).passed,
}

PEER_JUDGES: dict[str, Callable[[KernelTrial], bool]] = {
    "`torch.testing.assert_close`": passes_assert_close,
    "`allclose`, rtol = atol = 1e-3": lambda trial: torch.allclose(trial.actual, trial.expected, 1e-3, 1e-3),
    "DIFF1 and DIFF2 at 3e-3": lambda trial: compare_arrays(trial, {"diff1": 3e-3, "diff2": 3e-3}).passed,
}

ALL_JUDGES = OPTRACE_JUDGES | PEER_JUDGES
