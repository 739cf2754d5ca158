"""`optrace replay`: running test cases on the user's kernels, and judging the results.

A *verdict* is the result of judging one case. A *launch* is this process alone, or all the copies of it that torchrun
started. Each copy has a number, its *rank*, and rank 0 writes the reports. A *collective* case is one that several
ranks must run together. A *suite* is a JSON file of cases that have no values, and a *golden* is a folder with the
values for one of those cases.
"""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from optrace.cli.gap_notes import describe_gaps
from optrace.cli.option_groups import CaseChoice, KernelFlags, expand_option_groups
from optrace.cli.options import Json, JunitXml, NoIsolate
from optrace.cli.output import complain, print_json, progress, say, stdout_to_stderr_if
from optrace.cli.replay_summary import describe_what_is_proved, print_summary
from optrace.cli.selection import SelectedCases, select_cases
from optrace.formats.golden import golden_folder, with_golden
from optrace.formats.load import estimate_case_count, read_cases
from optrace.model.errors import CaseError
from optrace.replay.checking.verdict import FAILURES, Verdict, exit_status
from optrace.replay.distributed.launch import LaunchedProcesses, join_launch
from optrace.replay.distributed.sharing import SharedCorpus
from optrace.replay.options import ReplayOptions
from optrace.replay.replayer import Replayer
from optrace.report.conflicts import ConflictFinder
from optrace.report.junit import write_junit
from optrace.report.overwriting import check_report_paths
from optrace.store.case import Case


@expand_option_groups
def command(
    choice: CaseChoice,
    kernel_flags: KernelFlags,
    backend: Annotated[str | None, Option(metavar="B", help="For collectives, in place of gloo or NCCL.")] = None,
    jobs: Annotated[int, Option("-j", "--jobs", min=1, max=1024, help="Worker processes.")] = 1,
    strict: Annotated[bool, Option("--strict", help="Fail cases that were skipped or not compared.")] = False,
    no_isolate: NoIsolate = False,
    keep_failed: Annotated[Path | None, Option(metavar="DIR", help="Copy failing cases here.")] = None,
    junit_xml: JunitXml = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the cases and verdicts as one page.")] = None,
    json: Json = False,
) -> None:
    """Run cases on an implementation, and judge the results. Under torchrun, the ranks share them."""
    options = kernel_flags.to_replay_options()
    check_report_paths(html, junit_xml)
    with join_launch() as launch:
        options = replace(options, backend=backend, local_rank=launch.local_rank)
        if html:
            options = options.for_html_report()  # The verdicts then have the details that the page shows.
        selection = select_cases(choice, quiet=launch.rank > 0)
        conflicts = ConflictFinder()  # A conflict is two cases that have equal inputs and different outputs.
        cases = _adding_each_to(conflicts, selection.runnable_cases())
        with stdout_to_stderr_if(json), Replayer(options, jobs, launch, uses_workers=not no_isolate) as replayer:
            verdicts = _judge_own_share(replayer, launch, cases, estimate_case_count(selection.files))
        unreadable = selection.unreadable_verdicts()  # one for each file that could not be read
        if launch.rank == 0:
            # A tap is a case that only records a value, so it was not run.
            notes = [*describe_what_is_proved(verdicts, conflicts.pairs, strict), *selection.describe_taps()]
            # A gap is a group of calls that the recorded program made and did not record.
            notes_on_missing_calls = [*describe_gaps(selection.find_gaps()), *selection.describe_partial_recording()]
            _print_verdicts(verdicts, unreadable, notes + notes_on_missing_calls, json)
            if junit_xml:
                write_junit(verdicts + unreadable, junit_xml, strict)
            if html:
                _write_page(html, verdicts, selection, options, notes)
            if keep_failed:
                _save_failed_cases(verdicts, keep_failed, options.golden_folder, selection)
        status = exit_status(verdicts + unreadable, strict)
        if status == 0 and selection.errors:  # An unreadable file was found while the reports were written.
            status = 2
        status = launch.agree_on_exit_status(status)
    raise Exit(status)


def _judge_own_share(
    replayer: Replayer, launch: LaunchedProcesses, cases: Iterable[Case], case_count: int
) -> list[Verdict]:
    """Judge this process's share of the cases, and return the verdicts on all of them."""
    if launch.process_count == 1:
        return _judge(replayer, cases, case_count)
    # With n ranks, each rank takes every n-th case. Every rank also takes each collective case.
    shared_cases = SharedCorpus(launch, cases)
    own_cases = shared_cases.own_cases()
    return shared_cases.merge(_judge(replayer, own_cases, len(own_cases)))


def _judge(replayer: Replayer, cases: Iterable[Case], case_count: int) -> list[Verdict]:
    """Return the verdict on each case, and show a progress bar meanwhile."""
    verdicts = replayer.judge_all(cases, case_count)
    if not replayer.uses_workers:  # A progress bar would draw over a debugger's prompt.
        return list(verdicts)
    with progress(verdicts, case_count, "replaying") as tracked:
        return list(tracked)


def _adding_each_to(conflicts: ConflictFinder, cases: Iterable[Case]) -> Iterator[Case]:
    """Yield the cases, and add each one to `conflicts` first."""
    for case in cases:
        conflicts.add(case)
        yield case


def _print_verdicts(verdicts: list[Verdict], unreadable: list[Verdict], notes: list[str], json: bool) -> None:
    for verdict in verdicts:
        if verdict.cause == "unreadable":
            complain(verdict.reason)
    if json:
        print_json(verdict.json_row() for verdict in verdicts + unreadable)
    else:
        print_summary(verdicts)
    print_note = complain if json else say  # With --json, stdout has only the array.
    for note in notes:
        print_note(note)


def _read_cases_again(verdicts: Iterable[Verdict]) -> Iterator[Case]:
    """Yield the case of each verdict. The cases were not kept, since they may not all fit in memory."""
    ids_by_path: dict[str, set[str]] = {}
    for verdict in verdicts:
        ids_by_path.setdefault(verdict.path, set()).add(verdict.id)
    for path, ids in ids_by_path.items():
        for case in read_cases(Path(path)):
            if isinstance(case, Case) and case.id in ids:
                yield case


def _write_page(
    file: Path, verdicts: list[Verdict], selection: SelectedCases, options: ReplayOptions, notes: list[str]
) -> None:
    from optrace.cli.page import write_replay_page  # jinja2 is slow to import

    write_replay_page(file, _read_cases_again(verdicts), verdicts, selection, options, notes)


def _save_failed_cases(
    verdicts: list[Verdict], folder: Path, golden_root: Path | None, selection: SelectedCases
) -> None:
    for case in _read_cases_again(verdict for verdict in verdicts if verdict.status in FAILURES):
        try:
            _save_with_golden_values(case, golden_root, folder)
        except CaseError as error:
            selection.report_error(error)


def _save_with_golden_values(case: Case, golden_root: Path | None, folder: Path) -> None:
    """Save the case with the values that it was judged on, so that it fails again without the goldens."""
    try:
        with_values = with_golden(case, golden_root) if golden_root and case.in_suite else None
    except CaseError:  # The golden is missing or wrong. The case failed for that reason, and its verdict says so.
        with_values = None
    # `world_size` is the number of ranks of a collective case, and is 0 for any other case.
    if golden_root and with_values and case.record.world_size:
        # A case file holds the values of only one rank, so the whole golden is copied beside the saved case.
        kept = case.save(folder)
        shutil.copytree(golden_folder(golden_root, case), golden_folder(kept.path.parent, kept), dirs_exist_ok=True)
    else:
        (with_values or case).save(folder)
