"""`optrace bench`: timing a kernel on recorded cases.

Each case is first judged, as `optrace replay` does, and then timed. A `TimedCase` has its verdict, the times of its
`kernel` and of its `reference` (None if not timed), and how many `calls` of it the recorded program made. Its
*speed-up* is the reference's time divided by the kernel's. A *tap* is a case that only records a value, and has nothing
to run.
"""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from optrace.cli.options import (
    CasePath,
    Compile,
    CriteriaText,
    Device,
    Golden,
    Grad,
    Impl,
    Json,
    Modules,
    OnlyRun,
    Ops,
    Ranks,
    Ref,
    Steps,
    Timeout,
)
from optrace.cli.output import complain, format_count, print_json, print_table, progress, say, stdout_to_stderr_if
from optrace.cli.selection import SelectedCases
from optrace.diagnose.bench.cases import judge_cases, time_cases
from optrace.diagnose.bench.results import TimedCase, group_by_op, slowest_first, speed_up, total_seconds
from optrace.model.criteria import parse_criteria
from optrace.model.scope import ChosenCalls
from optrace.replay.checking.verdict import FAILURES, Verdict, ops_that_the_reference_never_ran
from optrace.replay.options import DEFAULT_TIMEOUT, ReplayOptions
from optrace.report.overwriting import check_can_overwrite_with_page
from optrace.store.case import Case

_ROWS_SHOWN = 10
_SHAPES_SHOWN = 3


def command(
    path: CasePath = None,
    impl: Impl = None,
    ref: Ref = None,
    ops: Ops = None,
    steps: Steps = None,
    modules: Modules = None,
    ranks: Ranks = None,
    run: OnlyRun = None,
    device: Device = None,
    compile: Compile = False,
    grad: Grad = False,
    criteria: CriteriaText = None,
    golden: Golden = None,
    seconds: Annotated[float, Option(min=0, help="How long to go on timing each case.")] = 0.2,
    timeout: Timeout = DEFAULT_TIMEOUT,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the cases and their times as one page.")] = None,
    json: Json = False,
) -> None:
    """Time each case, weighted by how often it was called."""
    # The plan carries the user's options to the processes that run kernels.
    replay_options = ReplayOptions(
        tuple(impl or ()),
        tuple(ref or ()),
        device,
        compile,
        parse_criteria(criteria),
        timeout,
        golden=golden,
        grad=grad,
    )
    if html:
        check_can_overwrite_with_page(html)
    selection = SelectedCases(
        path, ops, run, scope=ChosenCalls.parse(steps, modules, ranks)
    )  # the cases that these select
    with stdout_to_stderr_if(json):
        selected_cases = list(selection.runnable_cases())  # Taps are left out.
        # For the page, verdicts also carry a map of the errors or the stack of a crash.
        verdicts = _judge(replay_options.for_page() if html else replay_options, selected_cases)
        cases = _time(replay_options, selected_cases, verdicts, seconds, selection)
    if html:
        _write_page(html, selected_cases, cases, selection, replay_options)
    cases += [TimedCase(verdict) for verdict in selection.unreadable_verdicts()]
    if json:
        print_json(map(_json_row, cases))
    else:
        _print_timings(cases)
        _print_notes([case.verdict for case in cases])
        _print_problems([case.verdict for case in cases])
        for note in selection.describe_taps():
            say(note)
    selection.finish(_report_exit_status(cases))  # This exits. An unreadable file turns a status of 0 into 2.


def _judge(replay_options: ReplayOptions, cases: list[Case]) -> list[Verdict]:
    with progress(judge_cases(replay_options, cases), len(cases), "judging") as verdicts:
        return list(verdicts)


def _time(
    replay_options: ReplayOptions, cases: list[Case], verdicts: list[Verdict], seconds: float, selection: SelectedCases
) -> list[TimedCase]:
    """Return the timed cases, with the slowest op first and its slowest case first."""
    call_counts = selection.usage.calls  # how often the recorded program called each case
    with progress(time_cases(replay_options, cases, verdicts, seconds, call_counts), len(cases), "timing") as timed:
        return [case for op_cases in group_by_op(timed).values() for case in op_cases]


def _write_page(
    file: Path, cases: list[Case], timed_cases: list[TimedCase], selection: SelectedCases, replay_options: ReplayOptions
) -> None:
    from optrace.cli.page import write_bench_page  # jinja2 is slow to import

    write_bench_page(file, cases, timed_cases, selection, replay_options)


def _report_exit_status(cases: list[TimedCase]) -> int:
    """Return the exit status, after printing any reason for a status of 2."""
    verdicts = [case.verdict for case in cases]
    # A verdict is blocked if the kernel could not be judged, for a reason that the user has to remove. A verdict with
    # no op is about an unreadable file, which has been reported already.
    complaints = list(dict.fromkeys(verdict.reason for verdict in verdicts if verdict.is_blocked and verdict.op))
    complaints += [f"the reference ran on no case of {op}" for op in ops_that_the_reference_never_ran(verdicts)]
    if not total_seconds(cases):
        complaints.append("nothing was timed")
    for complaint in complaints:
        complain(complaint)
    if any(case.verdict.fails() for case in cases):
        return 1
    return 2 if complaints else 0


def _json_row(case: TimedCase) -> dict[str, Any]:
    """Return the `--json` row of a case. Times are in seconds, and `spread` is the distance between the quartiles."""
    kernel, reference = case.kernel, case.reference
    return case.verdict.row() | {
        "calls": case.calls,
        "shapes": case.shapes,
        "samples": kernel.samples if kernel else None,
        "median": kernel.median if kernel else None,
        "spread": kernel.spread if kernel else None,
        "mean": kernel.mean if kernel else None,
        "gb_per_s": case.gigabytes_per_second,
        "total": case.total_seconds if kernel else None,
        "ref_median": reference.median if reference else None,
        "ref_spread": reference.spread if reference else None,
        "speedup": speed_up([case]),
    }


def _print_timings(cases: list[TimedCase]) -> None:
    """Print a table of the ops, a table of the cases that take the most time in total, and a line of totals."""
    timed = slowest_first(case for case in cases if case.kernel)
    if not timed:
        return
    op_rows = [_op_row(op, op_cases, total_seconds(timed)) for op, op_cases in group_by_op(timed).items()]
    print_table(("op", "cases", "calls", "total", "share", "speed-up"), op_rows)
    say("")
    case_rows = map(_case_row, timed[:_ROWS_SHOWN])
    print_table(("case", "shapes", "calls", "median", "spread", "GB/s", "total", "speed-up", "status"), case_rows)
    say("")
    calls = format_count(sum(case.calls for case in timed), "call")
    summary = (
        f"Timed {len(timed):,} of {format_count(len(cases), 'case')}: {_SecondsCell(total_seconds(timed))} for {calls}"
    )
    if speed_up(timed):
        summary += f", and a speed-up of {_format_speed_up(timed)} over the reference"
    say(f"{summary}.")


def _op_row(op: str, cases: list[TimedCase], seconds_of_all_ops: float) -> tuple[object, ...]:
    seconds = total_seconds(cases)
    calls = sum(case.calls for case in cases)
    share = _PercentCell(seconds / seconds_of_all_ops)
    return op, len(cases), calls, _SecondsCell(seconds), share, _format_speed_up(cases)


def _case_row(case: TimedCase) -> tuple[object, ...]:
    assert case.kernel
    return (
        case.verdict.id,
        _format_shapes(list(case.shapes.values())),
        case.calls,
        _SecondsCell(case.kernel.median),
        _SecondsCell(case.kernel.spread),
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
    """Print the most common notes. Among them are the reasons why a case that passed has no speed-up."""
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
