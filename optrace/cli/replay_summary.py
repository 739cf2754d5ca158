"""What `optrace replay` tells a person."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from optrace.cli.output import count, print_table, say
from optrace.replay.checking.verdict import FAILURES, STATUSES, Verdict

_SHOWN_OF_AN_OP = 3
_SHOWN_REASONS = 8


def print_summary(verdicts: list[Verdict]) -> None:
    if not verdicts:
        return
    by_op = defaultdict[str, list[Verdict]](list)
    for verdict in verdicts:
        by_op[verdict.op].append(verdict)
    for op, own in by_op.items():
        _print_failures(op, [verdict for verdict in own if verdict.status in FAILURES])
    totals = Counter(verdict.status for verdict in verdicts)
    columns = [status for status in STATUSES if totals[status] or status == "pass"]
    counts = {op: Counter(verdict.status for verdict in own) for op, own in by_op.items()}
    print_table(("op", *columns), ((op, *(counts[op][status] for status in columns)) for op in sorted(by_op)))
    unchecked = Counter((v.status, v.reason) for v in verdicts if v.status in ("ran", "skipped"))
    say("", *(f"{n:,} {status}: {reason}" for (status, reason), n in unchecked.most_common(_SHOWN_REASONS)))
    if len(unchecked) > _SHOWN_REASONS:
        say(f"... and {count(len(unchecked) - _SHOWN_REASONS, 'other reason')}; --json lists them all")
    covered = sum(any(verdict.cause != "not implemented" for verdict in own) for own in by_op.values())
    tally = ", ".join(f"{totals[status]:,} {status}" for status in columns)
    say(f"{count(len(verdicts), 'case')}: {tally}. The implementation covers {covered} of {count(len(by_op), 'op')}.")


def _print_failures(op: str, failures: list[Verdict]) -> None:
    for verdict in failures[:_SHOWN_OF_AN_OP]:
        name = verdict.path if verdict.id in verdict.path else f"{verdict.path} {verdict.id}"
        say(f"{verdict.status.upper()} {name}", f"  {verdict.reason}")
    if len(failures) > _SHOWN_OF_AN_OP:
        say(f"... and {len(failures) - _SHOWN_OF_AN_OP:,} more of {op}; --json lists them all")
    if failures:
        say("")


def notes(verdicts: list[Verdict], conflicts: list[tuple[str, str]], strict: bool) -> Iterator[str]:
    """What the passes are worth."""
    if reproduced := sum(verdict.only_reproduces for verdict in verdicts):
        yield (
            f"In {count(reproduced, 'case')}, a function was compared with its own results: "
            "that shows only that it reproduces them."
        )
    if lacking := sorted({verdict.op for verdict in verdicts if verdict.lacks_reference}):
        more = f" and {len(lacking) - _SHOWN_REASONS} more" * (len(lacking) > _SHOWN_REASONS)
        yield f"--ref does not implement {', '.join(lacking[:_SHOWN_REASONS])}{more}: those cases were run without it."
    if unchecked := sum(verdict.fails(strict) and not verdict.fails() for verdict in verdicts):
        yield f"--strict fails {count(unchecked, 'case')} whose values were not compared."
    if weak := sum(verdict.weak for verdict in verdicts):
        yield f"{count(weak, 'case')} could hardly have failed: the expected values are empty, zeros, NaN or unchanged."
    for first, second in conflicts[:_SHOWN_OF_AN_OP]:
        yield f"Conflict: {first} and {second} have equal inputs and different outputs."
    if len(conflicts) > _SHOWN_OF_AN_OP:
        yield f"... and {count(len(conflicts) - _SHOWN_OF_AN_OP, 'more conflict')}."
    if not any(verdict.status in ("pass", *FAILURES) for verdict in verdicts):
        yield "Nothing was compared."
