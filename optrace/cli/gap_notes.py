"""Telling the user which calls are missing from the logs of a recorded program.

A `Gap` stands for the calls of one process that are missing for the same reason. Its `calls` is how many they are, or
None if that is not known. Its `is_damage` says that they were logged, and that the log was damaged or lost afterwards.
"""

from optrace.cli.output import complain, format_count
from optrace.store.log.gaps import Gap

_MOST_LISTED_GAPS = 10


def describe_gaps(gaps: list[Gap]) -> list[str]:
    """Return a line for each of the first few gaps, with damaged logs first, and one line for all the others."""
    gaps = sorted(gaps, key=lambda gap: not gap.is_damage)
    lines = [f"gap: {gap}" for gap in gaps[:_MOST_LISTED_GAPS]]
    if others := gaps[_MOST_LISTED_GAPS:]:
        calls = sum(gap.calls or 0 for gap in others)
        lines.append(f"and {format_count(len(others), 'more gap')}, of at least {format_count(calls, 'call')}")
    return lines


def complain_of_gaps(gaps: list[Gap]) -> None:
    """Print the gaps to stderr."""
    for line in describe_gaps(gaps):
        complain(line)
