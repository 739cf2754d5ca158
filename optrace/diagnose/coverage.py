"""Finding the reasons why a command cannot speak for a whole run, though all the calls that it read were fine.

Such a reason is called a doubt here. A command that has one says neither "agree" nor "none", and exits with 2.
"""

from collections.abc import Iterator

from optrace.diagnose.compact_calls import CallSelection
from optrace.model.errors import did_you_mean
from optrace.model.mask import Mask
from optrace.store.log.gaps import find_gaps


def describe_missing_calls(selection: CallSelection) -> Iterator[str]:
    """Yield a sentence for each gap in a run's logs. Call this after the selection has been read."""
    yield from map(str, find_gaps(selection.logs))


def describe_unmatched_ops(ops: str | None, *selections: CallSelection) -> Iterator[str]:
    """Yield a sentence for each entry of `--ops` that asks for an op which none of the runs called."""
    called_ops = {op for selection in selections for op in selection.called_ops}
    for entry in Mask(ops).entries:
        if entry.sign != "-" and not any(map(entry.matches, called_ops)):
            yield f"No call matches {entry.name!r}{did_you_mean(entry.name, called_ops)}"
