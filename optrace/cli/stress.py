"""`optrace stress`: judging a kernel on difficult calls that are derived from the recorded ones.

A *family* is one way to derive calls, such as giving them other sizes. A *try* is one derived call, or one sequence of
calls, that the kernel got. A *fault* is a wrong value, a write out of bounds, a crash or a hang. A *limit* is a valid
call on which the kernel raises. A `FamilyResult` is what one family found for one op, and its `verdict` has the overall
status and its reason. A *tap* is a recorded case that only holds a value, and has no op to run.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from optrace.cli.option_groups import CaseChoice, KernelFlags, expand_option_groups
from optrace.cli.options import Json, JunitXml, NoIsolate
from optrace.cli.output import format_count, print_json, print_table, say, stdout_to_stderr_if
from optrace.cli.selection import SelectedCases, select_cases
from optrace.diagnose.stress.jobs.runner import InProcessRunner
from optrace.diagnose.stress.many_ops import group_by_op, stress_in_workers
from optrace.diagnose.stress.one_op import OpStressTest
from optrace.diagnose.stress.results import FamilyResult
from optrace.diagnose.stress.saving import DEFAULT_FOLDER, save_faults
from optrace.diagnose.stress.settings import DEFAULT_BUDGET, FAMILY_NAMES, StressSettings, parse_families
from optrace.replay.checking.verdict import Verdict, exit_status
from optrace.replay.executor import Executor
from optrace.replay.options import ReplayOptions
from optrace.report.commands import flags_for_replay
from optrace.report.junit import write_junit
from optrace.report.overwriting import check_report_paths
from optrace.report.stress_rows import page_rows_for_stress
from optrace.store.case import Case

_REASONS_SHOWN = 12


@expand_option_groups
def command(
    choice: CaseChoice,
    kernel_flags: KernelFlags,
    only: Annotated[str | None, Option(metavar="FAMILY,...", help=f"Of {', '.join(FAMILY_NAMES)}.")] = None,
    budget: Annotated[float, Option(min=0, metavar="SECONDS", help="For each op, reducing included.")] = DEFAULT_BUDGET,
    seed: Annotated[int, Option(min=0, metavar="N", help="The same seed gives the same tries.")] = 0,
    output: Annotated[
        Path, Option("-o", "--output", "--keep-failed", metavar="DIR", help="Write the faults here.")
    ] = DEFAULT_FOLDER,
    jobs: Annotated[int, Option("-j", "--jobs", min=1, max=1024, help="Ops to stress at the same time.")] = 1,
    strict: Annotated[bool, Option("--strict", help="Also fail limits, and families that could not be tried.")] = False,
    no_isolate: NoIsolate = False,
    junit_xml: JunitXml = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the results as one page.")] = None,
    json: Json = False,
) -> None:
    """Judge a kernel on other sizes, layouts, values and sequences of calls than the recorded ones."""
    replay_options = kernel_flags.to_replay_options()
    settings = StressSettings(parse_families(only), budget, seed)
    check_report_paths(html, junit_xml)
    selection = select_cases(choice)
    cases_by_op = group_by_op(selection.runnable_cases())  # Taps are left out.
    results: list[FamilyResult] = []
    with stdout_to_stderr_if(json):
        for op_results in _stress(cases_by_op, replay_options, settings, workers=0 if no_isolate else jobs):
            save_faults(op_results, output, selection.path, replay_options, settings)
            if not json:
                _print_faults(op_results)
            results += op_results
    unreadable = selection.unreadable_verdicts()
    notes = [*_closing_notes(results, strict), *selection.describe_taps()]
    if json:
        print_json([*(result.row() for result in results), *map(_row_of_unreadable, unreadable)])
    else:
        _print_summary(results, notes)
    if junit_xml:
        write_junit([_verdict_for_junit(result, strict) for result in results] + unreadable, junit_xml, strict=False)
    if html:
        _write_page(html, results, selection, replay_options, settings, notes)
    has_failed = any(result.fails(strict) for result in results)
    raise Exit(1 if has_failed else exit_status([result.verdict for result in results] + unreadable))


def _stress(
    cases_by_op: list[list[Case]], replay_options: ReplayOptions, settings: StressSettings, workers: int
) -> Iterator[list[FamilyResult]]:
    """Yield the results of each op. With no workers, the kernels run in this process."""
    if not workers:
        runner = InProcessRunner(Executor(replay_options))  # The executor imports the user's modules, and runs cases.
        yield from (OpStressTest(cases, runner, settings).run() for cases in cases_by_op)
        return
    with _progress_bar(len(cases_by_op)) as report:
        for results in stress_in_workers(cases_by_op, replay_options, settings, workers, lambda op: report(op, False)):
            report(results[0].op, True)
            yield results


@contextmanager
def _progress_bar(op_count: int) -> Iterator[Callable[[str, bool], None]]:
    """Show a progress bar if stderr is a terminal. The context gives a function `report(op, is_op_finished)`.

    Call that function with False after each try, and with True when the op is finished.
    """
    if not sys.stderr.isatty():
        yield lambda op, is_op_finished: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    tries: Counter[str] = Counter()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("stressing", total=op_count)

        def report(op: str, is_op_finished: bool) -> None:
            if not is_op_finished:
                tries[op] += 1
            printable_op = escape(ascii(op)[1:-1])  # The slice removes the quotes that `ascii` adds.
            bar.update(task, advance=int(is_op_finished), description=f"{printable_op}: try {tries[op]:,}")

        yield report


def _print_faults(results: list[FamilyResult]) -> None:
    """Print the faults of one op. A fault that several families found is printed once."""
    families_by_fault: dict[tuple[str, str, str], list[str]] = {}
    for result in results:
        if result.fault:
            verdict = result.verdict
            families_by_fault.setdefault((verdict.status, verdict.path, verdict.reason), []).append(result.family)
    for (status, path, reason), families in families_by_fault.items():
        family = f" ({families[0]})" if len(families) == 1 else ""
        say(f"{status.upper()} {results[0].op}{family} {path}", f"  {reason}", "")
    sys.stdout.flush()


def _print_summary(results: list[FamilyResult], notes: list[str]) -> None:
    by_op: dict[str, list[FamilyResult]] = {}
    for result in results:
        if result.verdict.cause != "not implemented":
            by_op.setdefault(result.op, []).append(result)
    if by_op:
        families = list(dict.fromkeys(result.family for result in results))
        print_table(("op", *families), [(op, *map(_format_cell, op_results)) for op, op_results in by_op.items()])
        say("")
    for result in results:
        for limit in result.limits.values():
            say(f"Limit of {result.op} ({result.family}): it refuses {limit}")
    _print_reasons_for_not_trying(results)
    fault_count = len({result.verdict.path + result.verdict.reason for result in results if result.fault})
    limit_count = sum(len(result.limits) for result in results)
    tries = sum(result.tries for result in results)
    counts = f"{format_count(fault_count, 'fault')}, {format_count(limit_count, 'limit')}"
    say(f"{tries:,} {'try' if tries == 1 else 'tries'} on {format_count(len(by_op), 'op')}: {counts}.")
    for note in notes:
        say(note)


def _closing_notes(results: list[FamilyResult], strict: bool) -> Iterator[str]:
    if unfinished := {result.op for result in results if not result.is_finished}:
        yield f"The time ran out for {format_count(len(unfinished), 'op')}; a larger --budget would try more."
    if any(result.fails(strict) and not result.fault for result in results):
        yield "--strict fails the limits, and the families that could not be tried."


def _format_cell(result: FamilyResult) -> str:
    """Return the table's text for one op and family: the status, and the number of tries if none was a fault."""
    status = result.verdict.status
    if result.fault:
        return status.upper()
    return f"{status} {result.tries:,}" if result.tries else "-"


def _print_reasons_for_not_trying(results: list[FamilyResult]) -> None:
    families_by_reason: dict[str, list[str]] = {}
    for result in results:
        if result.warning:  # It names something that optrace could not try or confirm.
            families_by_reason.setdefault(result.warning, []).append(result.family)
        # The status "ran" means that the kernel returned, but nothing showed whether its values are right.
        elif result.verdict.status in ("ran", "skipped") and not result.limits:
            families_by_reason.setdefault(result.verdict.reason, []).append(result.family)
    family_count = len({result.family for result in results})
    for reason, families in list(families_by_reason.items())[:_REASONS_SHOWN]:
        names = list(dict.fromkeys(families))
        say(reason if len(names) == family_count > 1 else f"{', '.join(names)}: {reason}")
    if len(families_by_reason) > _REASONS_SHOWN:
        say(f"... and {format_count(len(families_by_reason) - _REASONS_SHOWN, 'other reason')}; --json lists them all")


def _row_of_unreadable(verdict: Verdict) -> dict[str, object]:
    """Return the `--json` row for a file that could not be read."""
    return FamilyResult(op="", family="", untried=verdict).row()  # `untried` says why nothing could be tried.


def _verdict_for_junit(result: FamilyResult, strict: bool) -> Verdict:
    """Return the family's verdict, named after the family. It becomes "fail" if `--strict` fails the family."""
    verdict = replace(result.verdict, id=result.family)
    return replace(verdict, status="fail", cause="") if result.fails(strict) and not result.fault else verdict


def _write_page(
    file: Path,
    results: list[FamilyResult],
    selection: SelectedCases,
    replay_options: ReplayOptions,
    settings: StressSettings,
    notes: list[str],
) -> None:
    from optrace.cli.page import write_page_of_selection  # jinja2 is slow to import

    with stdout_to_stderr_if(True):  # The faults run once more, and what their kernels print goes to stderr.
        rows = page_rows_for_stress(results, selection.path, replay_options, settings)
    write_page_of_selection(file, "stress", rows, selection, flags_for_replay(replay_options), notes)
