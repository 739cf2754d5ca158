"""One verdict from those of a case's ranks, which names the ranks at fault and not those that it dragged along."""

from collections import defaultdict
from dataclasses import replace

from optrace.replay.checking.verdict import Verdict

WAITING = "waiting for other ranks"

_GRAVEST_FIRST = ("crash", "error", "fail", "skipped", "ran", "pass")
_SHOWN_REASONS = 4


def combined(by_rank: dict[int, Verdict], world_size: int) -> Verdict:
    """Ranks are missing only where one that is there has given up."""
    gravest = min(map(_gravity, by_rank.values()))
    blamed = {rank: verdict for rank, verdict in sorted(by_rank.items()) if _gravity(verdict) == gravest}
    first = next(iter(blamed.values()))
    if not first.passed:
        return replace(first, reason=_reasons(blamed, world_size))
    verdicts = blamed.values()
    metrics = {
        name: max(v.metrics[name] for v in verdicts if name in v.metrics) for v in verdicts for name in v.metrics
    }
    weak = all(verdict.weak for verdict in verdicts)
    return Verdict("pass", first.reason if weak else "", metrics, weak=weak)


def _gravity(verdict: Verdict) -> tuple[int, bool]:
    return _GRAVEST_FIRST.index(verdict.status), verdict.reason.endswith(WAITING)


def _reasons(blamed: dict[int, Verdict], world_size: int) -> str:
    by_reason = defaultdict[str, list[int]](list)
    for rank, verdict in blamed.items():
        by_reason[verdict.reason].append(rank)
    groups = list(by_reason.items())
    if len(groups) == 1 and len(blamed) == world_size:
        return f"every rank: {groups[0][0]}"
    shown = [f"{_named(ranks)}: {reason}" for reason, ranks in groups[:_SHOWN_REASONS]]
    others = sorted(rank for _, ranks in groups[_SHOWN_REASONS:] for rank in ranks)
    return "\n  ".join([*shown, f"and {_named(others)}"] if others else shown)


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
