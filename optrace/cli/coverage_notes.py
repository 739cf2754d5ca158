"""Telling the user which part of a run `diff` or `log --nan` did not look at, because of what the user selected.

A *run* is one execution of a recorded program. A `CallSelection` has the calls in its logs that the user's path and
`--ops` select.
"""

from collections.abc import Iterator

from optrace.cli.output import format_count
from optrace.diagnose.compact_calls import CallSelection
from optrace.model.errors import did_you_mean
from optrace.model.mask import Mask


def describe_left_out(selection: CallSelection) -> str:
    """Return a phrase such as "6 calls and 1 rank" for what was not selected. It is empty if everything was."""
    counts = {"call": selection.left_out, "rank": len(selection.ranks_without_log())}
    return " and ".join(format_count(count, noun) for noun, count in counts.items() if count)


def describe_unmatched_ops(ops: str | None, *selections: CallSelection) -> Iterator[str]:
    """Yield a sentence for each entry of `--ops` that asks for an op which none of the runs called."""
    called_ops = {op for selection in selections for op in selection.called_ops}
    for entry in Mask(ops).entries:  # each name or pattern in `--ops`
        if entry.sign != "-" and not any(map(entry.matches, called_ops)):  # "-" leaves an op out
            yield f"No call matches {entry.name!r}{did_you_mean(entry.name, called_ops)}"
