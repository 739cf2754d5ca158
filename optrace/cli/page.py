"""Writing the HTML page of `optrace report`, and the one that `--html` asks of other commands.

Commands import this module only when they need it, because jinja2 is slow to import. A `SelectedCases` has the cases
that the user chose, their logged calls, and the errors of the files that could not be read. A *gap* is some calls that
a run
made and did not record.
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
    options: Sequence[str] = (),
    notes: Iterable[str] = (),
) -> None:
    """Write a page with these rows, and with what the selection lacks: its gaps, and the files that cannot be read."""
    places = CallPlaces(selection.chosen_calls())
    gaps = [*describe_gaps(selection.find_gaps()), *selection.describe_partial_recording()]
    write_page(file, command, _with_unreadable_files(rows, selection), places, options=options, gaps=gaps, notes=notes)


def write_replay_page(
    file: Path,
    cases: Iterable[Case],
    verdicts: list[Verdict],
    selection: SelectedCases,
    replay_options: ReplayOptions,
    notes: list[str],
) -> None:
    """Write the page of `optrace replay`. Each of the `notes` is a sentence about how much the verdicts prove."""
    options = flags_for_replay(replay_options)
    write_page_of_selection(file, "replay", _replay_rows(cases, verdicts, options), selection, options, notes)


def _replay_rows(cases: Iterable[Case], verdicts: list[Verdict], options: list[str]) -> Iterator[PageRow]:
    verdict_by_case = {(verdict.path, verdict.id): verdict for verdict in verdicts}
    for case in cases:
        verdict = verdict_by_case.pop((str(case.path), case.id), None)
        if verdict is not None:
            yield PageRow(case, verdict, command_for_case("replay", case, options))
    for verdict in verdict_by_case.values():  # The file of this case has been deleted or damaged since it was judged.
        yield PageRow(verdict=verdict)


def write_bench_page(
    file: Path, cases: list[Case], timed_cases: list[TimedCase], selection: SelectedCases, replay_options: ReplayOptions
) -> None:
    """Write the page of `optrace bench`. A `TimedCase` has the verdict on one of the cases, and its times."""
    options = flags_for_replay(replay_options)
    case_by_path_and_id = {(str(case.path), case.id): case for case in cases}
    rows = []
    for timed in timed_cases:
        case = case_by_path_and_id[timed.verdict.path, timed.verdict.id]
        rows.append(PageRow(case, timed.verdict, command_for_case("bench", case, options), timing=_timing_of(timed)))
    verdicts = [timed.verdict for timed in timed_cases]
    notes = [*describe_what_is_proved(verdicts, conflicts=[], strict=False), *selection.describe_taps()]
    write_page_of_selection(file, "bench", rows, selection, options, notes)


def _timing_of(timed: TimedCase) -> RowTiming | None:
    kernel = timed.kernel
    if kernel is None:
        return None
    reference_median = timed.reference.median if timed.reference else None
    rate = timed.gigabytes_per_second or 0.0
    return RowTiming(kernel.median, kernel.spread, kernel.samples, rate, reference_median, speed_up([timed]))


def _with_unreadable_files(rows: Iterable[PageRow], selection: SelectedCases) -> Iterator[PageRow]:
    """Yield the rows, and then one for each unreadable file. Some are found only while the rows are made."""
    yield from rows
    for verdict in selection.unreadable_verdicts():
        yield PageRow(verdict=verdict)
