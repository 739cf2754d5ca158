"""Writing the HTML page of `optrace report`, and the pages that other commands write if they are given `--html`.

A *selection* is the test cases that the user's path and options choose. A *verdict* is the result of judging a kernel
on one case. A *gap* is a group of calls that the recorded program made and did not record.

Commands import this module only when they need it, because jinja2 is slow to import.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from optrace.cli.gap_notes import describe_gaps
from optrace.cli.replay_summary import describe_what_is_proved
from optrace.cli.selection import SelectedCases
from optrace.diagnose.bench.results import TimedCase, speed_up
from optrace.replay.checking.verdict import Verdict
from optrace.replay.options import ReplayOptions
from optrace.report.call_places import CallPlaces
from optrace.report.commands import command_for_case, flags_for_replay
from optrace.report.page import PageCommand, write_page
from optrace.report.rows import PageRow, RowTiming
from optrace.store.case import Case


def write_page_of_selection(
    file: Path,
    command: PageCommand,
    rows: Iterable[PageRow],
    selection: SelectedCases,
    flags: Sequence[str] = (),
    notes: Iterable[str] = (),
) -> None:
    """Write a page with these rows, and with what the selection lacks: its gaps, and the files that cannot be read.

    `command` is the name of the command that writes the page. `flags` are the command-line options that the page shows
    in its header, and `notes` are sentences below them.
    """
    places = CallPlaces(selection.chosen_calls())  # where in the recorded program each case was called
    gaps = [*describe_gaps(selection.find_gaps()), *selection.describe_partial_recording()]
    write_page(file, command, _with_unreadable_files(rows, selection), places, options=flags, gaps=gaps, notes=notes)


def write_replay_page(
    file: Path,
    cases: Iterable[Case],
    verdicts: list[Verdict],
    selection: SelectedCases,
    replay_options: ReplayOptions,
    notes: list[str],
) -> None:
    """Write the page of `optrace replay`. Each of the `notes` is a sentence about how much the verdicts prove."""
    flags = flags_for_replay(replay_options)
    write_page_of_selection(file, "replay", _replay_rows(cases, verdicts, flags), selection, flags, notes)


def _replay_rows(cases: Iterable[Case], verdicts: list[Verdict], flags: list[str]) -> Iterator[PageRow]:
    """Yield a row for each verdict, with its case and the command that replays that case with these flags."""
    verdict_by_case = {(verdict.path, verdict.id): verdict for verdict in verdicts}
    for case in cases:
        verdict = verdict_by_case.pop((str(case.path), case.id), None)
        if verdict is not None:
            yield PageRow(case, verdict, command_for_case("replay", case, flags))
    for verdict in verdict_by_case.values():  # The file of this case has been deleted or damaged since it was judged.
        yield PageRow(verdict=verdict)


def write_bench_page(
    file: Path, cases: list[Case], timed_cases: list[TimedCase], selection: SelectedCases, replay_options: ReplayOptions
) -> None:
    """Write the page of `optrace bench`, with a row for each of the timed cases."""
    flags = flags_for_replay(replay_options)
    case_by_path_and_id = {(str(case.path), case.id): case for case in cases}
    rows = []
    for timed in timed_cases:
        case = case_by_path_and_id[timed.verdict.path, timed.verdict.id]
        rows.append(PageRow(case, timed.verdict, command_for_case("bench", case, flags), timing=_timing_of(timed)))
    verdicts = [timed.verdict for timed in timed_cases]
    # A tap is a case that only records a value, so it was not timed.
    notes = [*describe_what_is_proved(verdicts, conflicts=[], strict=False), *selection.describe_taps()]
    write_page_of_selection(file, "bench", rows, selection, flags, notes)


def _timing_of(timed: TimedCase) -> RowTiming | None:
    """Return the times that the page shows for a case, or None if its kernel was not timed."""
    kernel_times = timed.kernel_timing
    if kernel_times is None:
        return None
    reference_median = timed.reference_timing.median if timed.reference_timing else None
    return RowTiming(
        median=kernel_times.median,
        spread=kernel_times.interquartile_range,
        samples=kernel_times.sample_count,
        gigabytes_per_second=timed.gigabytes_per_second or 0.0,
        reference_median=reference_median,
        speed_up=speed_up([timed]),  # the reference implementation's time divided by the kernel's time
    )


def _with_unreadable_files(rows: Iterable[PageRow], selection: SelectedCases) -> Iterator[PageRow]:
    """Yield the rows, and then one for each unreadable file. Making the rows may find more such files."""
    yield from rows
    for verdict in selection.unreadable_verdicts():
        yield PageRow(verdict=verdict)
