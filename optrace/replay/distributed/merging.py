"""Merging the verdicts of a collective case's ranks into one, which names the ranks at fault.

A collective case is one that several processes (ranks) run together.
"""

from collections import defaultdict
from dataclasses import replace

from optrace.replay.checking.values import worst_metrics
from optrace.replay.checking.verdict import Verdict

# "ran" means that the kernel returned, but its values were not compared.
_WORST_STATUS_FIRST = ("crash", "error", "fail", "skipped", "ran", "pass")
_REASONS_SHOWN = 4


def merge_rank_verdicts(by_rank: dict[int, Verdict], world_size: int) -> Verdict:
    """Return one verdict, with the worst status of any rank.

    A rank is missing from `by_rank` if it was still waiting when another rank failed.
    """
    worst_key = min(map(_key_with_worst_first, by_rank.values()))
    worst_by_rank = {
        rank: verdict for rank, verdict in sorted(by_rank.items()) if _key_with_worst_first(verdict) == worst_key
    }
    verdicts = list(worst_by_rank.values())
    first = verdicts[0]
    if not first.passed:
        return replace(first, reason=_merge_reasons(worst_by_rank, world_size))
    notes = list(dict.fromkeys(note for verdict in verdicts for note in verdict.notes))
    could_hardly_fail = all(verdict.could_hardly_fail for verdict in verdicts)
    worst_errors = worst_metrics(verdicts)  # for each measure of error, its worst value on any rank
    return Verdict(
        "pass",
        first.reason if could_hardly_fail else "",
        worst_errors,
        notes=notes,
        could_hardly_fail=could_hardly_fail,
    )


def _key_with_worst_first(verdict: Verdict) -> tuple[int, bool]:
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
