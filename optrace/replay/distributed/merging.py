"""Merging the verdicts of a collective case's ranks into one, which names the ranks at fault.

A collective case is one that several processes (ranks) run together. A pass is *weak* if the expected values are so
trivial that the case could hardly have failed.
"""

from collections import defaultdict
from dataclasses import replace

from optrace.replay.checking.values import worst_metrics
from optrace.replay.checking.verdict import Verdict

# "ran" means that the kernel returned, but its values were not compared.
_WORST_STATUS_FIRST = ("crash", "error", "fail", "skipped", "ran", "pass")
_REASONS_SHOWN = 4


def merge_rank_verdicts(by_rank: dict[int, Verdict], world_size: int) -> Verdict:
    """Merge the ranks' verdicts: the worst wins. A rank has none if it was still waiting when another failed."""
    worst_order = min(map(_worst_first, by_rank.values()))
    worst = {rank: verdict for rank, verdict in sorted(by_rank.items()) if _worst_first(verdict) == worst_order}
    verdicts = list(worst.values())
    first = verdicts[0]
    if not first.passed:
        return replace(first, reason=_merge_reasons(worst, world_size))
    notes = list(dict.fromkeys(note for verdict in verdicts for note in verdict.notes))
    weak = all(verdict.could_hardly_fail for verdict in verdicts)
    errors = worst_metrics(verdicts)  # for each measure of error, its worst value on any rank
    return Verdict("pass", first.reason if weak else "", errors, notes=notes, could_hardly_fail=weak)


def _worst_first(verdict: Verdict) -> tuple[int, bool]:
    """Return a sort key. A rank that timed out while it waited for others comes after one that hung by itself."""
    return _WORST_STATUS_FIRST.index(verdict.status), verdict.cause == "waiting for other ranks"


def _merge_reasons(by_rank: dict[int, Verdict], world_size: int) -> str:
    ranks_by_reason: dict[str, list[int]] = defaultdict(list)
    for rank, verdict in by_rank.items():
        ranks_by_reason[verdict.reason].append(rank)
    reasons = list(ranks_by_reason)
    if len(reasons) == 1 and len(by_rank) == world_size:
        return f"every rank: {reasons[0]}"
    lines = [f"{_name_ranks(ranks_by_reason[reason])}: {reason}" for reason in reasons[:_REASONS_SHOWN]]
    other_ranks = sorted(rank for reason in reasons[_REASONS_SHOWN:] for rank in ranks_by_reason[reason])
    if other_ranks:
        lines.append(f"and {_name_ranks(other_ranks)}")
    return "\n  ".join(lines)


def _name_ranks(ranks: list[int]) -> str:
    noun = "rank" if len(ranks) == 1 else "ranks"
    return f"{noun} {', '.join(map(str, ranks))}"
