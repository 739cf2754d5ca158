"""The text that `optrace replay` prints for a person: failures, a table by op, and notes on what the passes prove.

The status "ran" means that the kernel returned, but nothing showed whether its values are right. A verdict's `reason`
is for people, and its `cause` is a fixed word for code. Its `notes` are what the kernel's author should know, even
after a pass.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from optrace.cli.output import format_count, print_table, say
from optrace.replay.checking.verdict import FAILURES, STATUSES, Verdict, ops_that_the_reference_never_ran

_FAILURES_SHOWN_PER_OP = 3
_CONFLICTS_SHOWN = 3
_REASONS_SHOWN = 8
_NOTES_SHOWN = 8
_OPS_NAMED = 8


def print_summary(verdicts: list[Verdict]) -> None:
    """Print the first failures of each op, a table that counts the statuses by op, and the totals."""
    if not verdicts:
        return
    by_op: dict[str, list[Verdict]] = defaultdict(list)
    for verdict in verdicts:
        by_op[verdict.op].append(verdict)
    for op, op_verdicts in by_op.items():
        _print_failures(op, [verdict for verdict in op_verdicts if verdict.status in FAILURES])

    totals = Counter(verdict.status for verdict in verdicts)
    statuses = [status for status in STATUSES if totals[status] or status == "pass"]
    rows = []
    for op in sorted(by_op):
        counts = Counter(verdict.status for verdict in by_op[op])
        rows.append((op, *(counts[status] for status in statuses)))
    print_table(("op", *statuses), rows)
    _print_reasons_for_not_comparing(verdicts)

    implemented_ops = {verdict.op for verdict in verdicts if verdict.cause != "not implemented"}
    by_status = ", ".join(f"{totals[status]:,} {status}" for status in statuses)
    coverage = f"The implementation covers {len(implemented_ops)} of {format_count(len(by_op), 'op')}."
    say(f"{format_count(len(verdicts), 'case')}: {by_status}. {coverage}")


def _print_failures(op: str, failures: list[Verdict]) -> None:
    for verdict in failures[:_FAILURES_SHOWN_PER_OP]:
        name = verdict.path if verdict.id in verdict.path else f"{verdict.path} {verdict.id}"
        say(f"{verdict.status.upper()} {name}", f"  {verdict.reason}")
    if len(failures) > _FAILURES_SHOWN_PER_OP:
        say(f"... and {len(failures) - _FAILURES_SHOWN_PER_OP:,} more of {op}; --json lists them all")
    if failures:
        say("")


def _print_reasons_for_not_comparing(verdicts: list[Verdict]) -> None:
    """Print the most common reasons why a case was skipped, or only "ran" with no comparison of its values."""
    reasons = Counter((verdict.status, verdict.reason) for verdict in verdicts if verdict.status in ("ran", "skipped"))
    say("")
    for (status, reason), case_count in reasons.most_common(_REASONS_SHOWN):
        say(f"{case_count:,} {status}: {reason}")
    if len(reasons) > _REASONS_SHOWN:
        say(f"... and {format_count(len(reasons) - _REASONS_SHOWN, 'other reason')}; --json lists them all")


def notes_on(verdicts: list[Verdict], conflicts: list[tuple[str, str]], strict: bool) -> Iterator[str]:
    """Yield sentences that say how much the verdicts prove. A conflict is two cases that contradict each other."""
    notes = Counter(note for verdict in verdicts for note in verdict.notes)
    for note, case_count in notes.most_common(_NOTES_SHOWN):
        yield f"In {format_count(case_count, 'case')}, {note}."
    if len(notes) > _NOTES_SHOWN:
        yield f"... and {format_count(len(notes) - _NOTES_SHOWN, 'other note')}; --json lists them all."
    if ops := ops_that_the_reference_never_ran(verdicts):
        yield f"The reference ran on no case of {_name_some(ops)}, so nothing was compared there."
    if ops := sorted({verdict.op for verdict in verdicts if verdict.lacks_reference}):
        yield f"--ref does not implement {_name_some(ops)}: those cases were run without it."
    if not_compared := sum(verdict.fails(strict) and not verdict.fails() for verdict in verdicts):
        yield f"--strict fails {format_count(not_compared, 'case')} whose values were not compared."
    if weak_count := sum(verdict.weak for verdict in verdicts):
        cases = format_count(weak_count, "case")
        yield f"{cases} could hardly have failed: the expected values are empty, zeros, NaN or unchanged."
    for first, second in conflicts[:_CONFLICTS_SHOWN]:
        yield f"Conflict: {first} and {second} have equal inputs and different outputs."
    if len(conflicts) > _CONFLICTS_SHOWN:
        yield f"... and {format_count(len(conflicts) - _CONFLICTS_SHOWN, 'more conflict')}."
    if not any(verdict.status == "pass" or verdict.fails() for verdict in verdicts):
        yield "Nothing was compared."


def _name_some(ops: list[str]) -> str:
    """Return the first few names, and the number of the others."""
    named = ", ".join(ops[:_OPS_NAMED])
    return f"{named} and {len(ops) - _OPS_NAMED} more" if len(ops) > _OPS_NAMED else named
