"""`optrace bench`: timing a kernel on recorded test cases.

Each case is first judged, as `optrace replay` does, which gives its *verdict*. Then it is timed. Its *speed-up* is the
time of the reference (the implementation given with `--ref`) divided by the kernel's time. Its *total* is the kernel's
time multiplied by the number of times that the recorded program made this call.
"""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from optrace.cli.bench_summary import print_bench_summary
from optrace.cli.option_groups import CaseChoice, KernelFlags, expand_option_groups
from optrace.cli.options import Json
from optrace.cli.output import complain, print_json, progress, say, stdout_to_stderr_if
from optrace.cli.selection import select_cases
from optrace.diagnose.bench.cases import judge_cases, time_cases
from optrace.diagnose.bench.results import TimedCase, group_by_op, speed_up, total_seconds
from optrace.replay.checking.verdict import Verdict, ops_that_the_reference_never_ran
from optrace.replay.options import ReplayOptions
from optrace.report.overwriting import check_can_overwrite_with_page
from optrace.store.case import Case


@expand_option_groups
def command(
    choice: CaseChoice,
    kernel_flags: KernelFlags,
    seconds: Annotated[float, Option(min=0, help="How long to go on timing each case.")] = 0.2,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the cases and their times as one page.")] = None,
    json: Json = False,
) -> None:
    """Time each case, weighted by how often it was called."""
    options = kernel_flags.to_replay_options()
    if html:
        check_can_overwrite_with_page(html)
    selection = select_cases(choice)
    with stdout_to_stderr_if(json):
        cases = list(selection.runnable_cases())
        # For the page, verdicts also carry a map of the errors or the stack of a crash.
        verdicts = _judge(options.for_html_report() if html else options, cases)
        timed_cases = _time(options, cases, verdicts, seconds, call_counts=selection.usage.calls)
    if html:
        from optrace.cli.page import write_bench_page  # jinja2 is slow to import

        write_bench_page(html, cases, timed_cases, selection, options)
    timed_cases += [TimedCase(verdict) for verdict in selection.unreadable_verdicts()]
    if json:
        print_json(map(_json_row, timed_cases))
    else:
        print_bench_summary(timed_cases)
        for note in selection.describe_taps():  # A tap is a case that only records a value, so it cannot be timed.
            say(note)
    selection.exit(_report_exit_status(timed_cases))


def _judge(options: ReplayOptions, cases: list[Case]) -> list[Verdict]:
    with progress(judge_cases(options, cases), len(cases), "judging") as verdicts:
        return list(verdicts)


def _time(
    options: ReplayOptions, cases: list[Case], verdicts: list[Verdict], seconds: float, call_counts: Counter[str]
) -> list[TimedCase]:
    """Return the timed cases, with the slowest op first and its slowest case first."""
    with progress(time_cases(options, cases, verdicts, seconds, call_counts), len(cases), "timing") as timed_cases:
        return [case for op_cases in group_by_op(timed_cases).values() for case in op_cases]


def _report_exit_status(cases: list[TimedCase]) -> int:
    """Return the exit status, after printing any reason for a status of 2."""
    verdicts = [case.verdict for case in cases]
    # `needs_user_action` means that the kernel could not be judged until the user fixes something. A verdict with no op
    # is about an unreadable file, which has been reported already.
    complaints = list(dict.fromkeys(verdict.reason for verdict in verdicts if verdict.needs_user_action and verdict.op))
    complaints += [f"the reference ran on no case of {op}" for op in ops_that_the_reference_never_ran(verdicts)]
    if not total_seconds(cases):
        complaints.append("nothing was timed")
    for complaint in complaints:
        complain(complaint)
    if any(case.verdict.fails_the_command() for case in cases):
        return 1
    return 2 if complaints else 0


def _json_row(case: TimedCase) -> dict[str, Any]:
    """Return the `--json` row of a case. Times are in seconds, and `spread` is the distance between the quartiles."""
    kernel = case.kernel_timing  # The kernel's times, or None if it was not timed.
    reference = case.reference_timing
    return case.verdict.json_row() | {
        "calls": case.call_count,
        "shapes": case.shapes,
        "samples": kernel.sample_count if kernel else None,
        "median": kernel.median if kernel else None,
        "spread": kernel.interquartile_range if kernel else None,
        "mean": kernel.mean if kernel else None,
        "gb_per_s": case.gigabytes_per_second,
        "total": case.total_seconds if kernel else None,
        "ref_median": reference.median if reference else None,
        "ref_spread": reference.interquartile_range if reference else None,
        "speedup": speed_up([case]),
    }
