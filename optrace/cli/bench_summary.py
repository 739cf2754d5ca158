"""The text that `optrace bench` prints: tables of times by op and by test case, and then notes and failures.

A case's *speed-up* is the time of the reference implementation divided by the kernel's time. Its *total* is the
kernel's time multiplied by the number of times that the recorded program made this call. The *spread* of its times is
the distance between their quartiles. Its *verdict* says whether the kernel's results were right. `say` prints to
stdout.
"""

from collections import Counter

from optrace.cli.output import format_count, print_table, say
from optrace.diagnose.bench.results import TimedCase, group_by_op, slowest_first, speed_up, total_seconds
from optrace.replay.checking.verdict import FAILURES, Verdict

_ROWS_SHOWN = 10
_SHAPES_SHOWN = 3


def print_bench_summary(cases: list[TimedCase]) -> None:
    """Print the times of the cases that were timed, and the reasons why the others were not."""
    verdicts = [case.verdict for case in cases]
    _print_timings(cases)
    _print_notes(verdicts)
    _print_problems(verdicts)


def _print_timings(cases: list[TimedCase]) -> None:
    """Print a table of the ops, a table of the cases that take the most time in total, and a line of totals."""
    # `kernel_timing` is None if the case was not timed.
    timed = slowest_first(case for case in cases if case.kernel_timing)
    if not timed:
        return
    seconds = total_seconds(timed)
    op_rows = [_op_row(op, op_cases, seconds) for op, op_cases in group_by_op(timed).items()]
    print_table(("op", "cases", "calls", "total", "share", "speed-up"), op_rows)
    say("")
    case_rows = map(_case_row, timed[:_ROWS_SHOWN])
    print_table(("case", "shapes", "calls", "median", "spread", "GB/s", "total", "speed-up", "status"), case_rows)
    say("")
    calls = format_count(sum(case.call_count for case in timed), "call")
    summary = f"Timed {len(timed):,} of {format_count(len(cases), 'case')}: {_SecondsCell(seconds)} for {calls}"
    if speed_up(timed):
        summary += f", and a speed-up of {_format_speed_up(timed)} over the reference"
    say(f"{summary}.")


def _op_row(op: str, cases: list[TimedCase], seconds_of_all_ops: float) -> tuple[object, ...]:
    seconds = total_seconds(cases)
    calls = sum(case.call_count for case in cases)
    share = _PercentCell(seconds / seconds_of_all_ops)
    return op, len(cases), calls, _SecondsCell(seconds), share, _format_speed_up(cases)


def _case_row(case: TimedCase) -> tuple[object, ...]:
    assert case.kernel_timing
    return (
        case.verdict.id,
        _format_shapes(list(case.shapes.values())),
        case.call_count,
        _SecondsCell(case.kernel_timing.median),
        _SecondsCell(case.kernel_timing.interquartile_range),
        _RateCell(case.gigabytes_per_second or 0),
        _SecondsCell(case.total_seconds),
        _format_speed_up([case]),
        case.verdict.status,
    )


def _format_shapes(shapes: list[tuple[int, ...]]) -> str:
    """Return the first few shapes, as in `8x512 512`. A tensor with no axes is `()`."""
    texts = ["x".join(map(str, shape)) or "()" for shape in shapes[:_SHAPES_SHOWN]]
    if len(shapes) > _SHAPES_SHOWN:
        texts.append(f"+{len(shapes) - _SHAPES_SHOWN}")
    return " ".join(texts) or "-"


def _print_notes(verdicts: list[Verdict]) -> None:
    """Print the verdicts' most common notes, such as the reason why a case that passed has no speed-up."""
    notes = Counter(note for verdict in verdicts for note in verdict.notes)
    for note, case_count in notes.most_common(_ROWS_SHOWN):
        say(f"Note on {format_count(case_count, 'case')}: {note}")


def _print_problems(verdicts: list[Verdict]) -> None:
    """Print the first failures, and the most common reasons why a case was skipped."""
    failures = [verdict for verdict in verdicts if verdict.status in FAILURES]
    for verdict in failures[:_ROWS_SHOWN]:
        say(f"{verdict.status.upper()} {verdict.id}", f"  {verdict.reason}")
    if len(failures) > _ROWS_SHOWN:
        say(f"... and {format_count(len(failures) - _ROWS_SHOWN, 'more failure')}; --json lists them all")
    skip_reasons = Counter(verdict.reason for verdict in verdicts if verdict.status == "skipped")
    for reason, case_count in skip_reasons.most_common(_ROWS_SHOWN):
        say(f"{case_count:,} skipped: {reason}")


def _format_speed_up(cases: list[TimedCase]) -> str:
    ratio = speed_up(cases)
    return f"{ratio:.2f}x" if ratio else "-"


class _SecondsCell(float):
    """A time that prints with a suitable unit. It remains a number, so that a table aligns it to the right."""

    def __str__(self) -> str:
        if self >= 1:
            return f"{float(self):,.1f} s"
        if self >= 1e-3:
            return f"{self * 1e3:,.1f} ms"
        return f"{self * 1e6:,.1f} us"


class _RateCell(float):
    """A rate that prints with two decimals."""

    def __str__(self) -> str:
        return f"{float(self):,.2f}"


class _PercentCell(float):
    """A fraction that prints as a percentage."""

    def __str__(self) -> str:
        return f"{100 * self:.0f}%"
