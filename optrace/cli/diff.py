"""`optrace diff`: comparing run B with the trusted run A, and naming the call at which they begin to differ.

A *run* is one execution of a recorded program. A `CallSelection` has those calls of a run that the user's path and
options select. *Gaps* are calls that are missing from a run's logs. A *doubt* is a sentence that says why the runs
cannot be said to agree. *Criteria* are the user's limits on the error.

If the runs make the same calls, they are compared call by call, and a *finding* is the result for one call. Otherwise
their tensors are paired, and a `CurvePoint` is one such pair with its errors. `say` prints to stdout, and `complain`
prints to stderr.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Exit, Option

from optrace.cli.coverage_notes import (
    describe_left_out,
    describe_unmatched_ops,
    explain_no_calls,
    keep_what_both_recorded,
)
from optrace.cli.diff_summary import DiffSummary
from optrace.cli.diff_table import TABLE_HEADER, point_json_row, point_page_row, print_points
from optrace.cli.diff_tensors import TensorDiffSummary
from optrace.cli.gap_notes import describe_gaps
from optrace.cli.options import CriteriaText, Json, Modules, Ops, Ranks, Steps
from optrace.cli.output import complain, format_count, print_json, say
from optrace.diagnose.call_kinds import can_pair_calls
from optrace.diagnose.compact_calls import CallSelection, RecordedCall, list_runs, select_run
from optrace.diagnose.diff.compare_runs import compare_runs
from optrace.diagnose.diff.findings import AGREEING_KINDS, ComparedCall
from optrace.diagnose.pairing.comparison import compare_tensors, compare_tensors_of_paired_calls
from optrace.diagnose.pairing.curve import CurvePoint
from optrace.model.criteria import Criteria, parse_criteria
from optrace.model.errors import UsageError
from optrace.model.scope import ChosenCalls
from optrace.report.curve import write_curve
from optrace.report.overwriting import check_can_overwrite_with_page


class PairingUnit(StrEnum):
    """What `diff` pairs in the two runs."""

    CALLS = "calls"
    TENSORS = "tensors"


class RunLetter(StrEnum):
    """One of the two runs that `diff` compares."""

    A = "A"
    B = "B"


class _SelectedRuns(NamedTuple):
    """The two runs, and their selected calls."""

    a: CallSelection
    b: CallSelection
    calls_a: list[RecordedCall]
    calls_b: list[RecordedCall]
    ops: str | None  # the text of `--ops`
    # The steps, modules and ranks that the user chose. It is set only if `calls_a` and `calls_b` still have the calls
    # outside that choice, so that the choice must be applied to A's tensors after they are paired.
    scope_of_a: ChosenCalls | None = None


class _DiffOutput(NamedTuple):
    """The options that choose the form of the result."""

    json: bool
    table: bool
    html: Path | None


def command(
    a: Annotated[Path, Argument(metavar="A", help="The gen_case folder of the run to trust, or its parent.")],
    b: Annotated[Path | None, Argument(metavar="[B]", help="The other run's. By default, the same folder.")] = None,
    run: Annotated[list[str] | None, Option("--run", help="A run's name: once for A, and again for B.")] = None,
    ops: Ops = None,
    steps: Steps = None,
    modules: Modules = None,
    ranks: Ranks = None,
    criteria: CriteriaText = None,
    pair: Annotated[list[str] | None, Option("--pair", metavar="A=B", help="Compare these two tensors.")] = None,
    ignore_extra: Annotated[
        list[RunLetter] | None,
        Option("--ignore-extra", case_sensitive=False, help="Ignore rows that only this run has, such as its padding."),
    ] = None,
    by: Annotated[
        PairingUnit | None, Option("--by", help="What to pair. By default calls, if both make the same.")
    ] = None,
    table: Annotated[bool, Option("--table", help="List every pair of tensors with its error.")] = False,
    html: Annotated[Path | None, Option("--html", metavar="FILE", help="Write a page with the error curve.")] = None,
    json: Json = False,
) -> None:
    """Find the call or the layer at which two runs begin to differ."""
    if pair or ignore_extra:
        if by is PairingUnit.CALLS:
            option = "--pair" if pair else "--ignore-extra"
            raise UsageError(f"{option} applies to pairs of tensors, so it cannot be used with --by calls")
        by = PairingUnit.TENSORS
    if html is not None:
        check_can_overwrite_with_page(html)  # This raises if the page would replace any file but an earlier page.
    thresholds = parse_criteria(criteria)
    scope = ChosenCalls.parse(steps, modules, ranks)
    name_a, name_b = _choose_runs(a, b, run or [])
    selection_a = select_run(a, name_a, ops, scope)
    selection_b = select_run(b or a, name_b, ops, scope)
    if _is_same_run(selection_a, selection_b):
        raise UsageError(f"A and B are both run {selection_a.run}; name another folder, or another run with --run")
    calls_a = list(selection_a.read())
    calls_b = list(selection_b.read())
    selection_a.require_calls()  # This raises if the run recorded no call at all.
    selection_b.require_calls()
    if not calls_a and not calls_b:
        raise UsageError(explain_no_calls(ops, selection_a, selection_b))
    runs = _SelectedRuns(selection_a, selection_b, calls_a, calls_b, ops)
    output = _DiffOutput(json, table, html)
    if by is None:
        by = PairingUnit.CALLS if _have_similar_calls(runs) else PairingUnit.TENSORS
    if by is PairingUnit.CALLS:
        raise Exit(_diff_calls(runs, thresholds, output))
    if scope and not calls_b:
        # B may be a rewrite of A that has other modules and steps. So the chosen ones are looked for only in A.
        whole_a = select_run(a, name_a, ops)
        whole_b = select_run(b or a, name_b, ops)
        runs = runs._replace(calls_a=list(whole_a.read()), calls_b=list(whole_b.read()), scope_of_a=scope)
    raise Exit(_diff_tensors(runs, pair or [], ignore_extra or [], thresholds, output))


def _diff_calls(runs: _SelectedRuns, criteria: Criteria, output: _DiffOutput) -> int:
    """Compare the runs call by call, print the result, and return the exit status."""
    # This removes the calls in steps, modules and ranks that only one run recorded, and returns a doubt if it did.
    doubts_on_scope = keep_what_both_recorded(runs.a, runs.b, runs.calls_a, runs.calls_b)
    compared_calls: Iterable[ComparedCall] = compare_runs(runs.calls_a, runs.calls_b, criteria)
    gaps = _describe_gaps(runs)
    doubts = [*gaps, *doubts_on_scope, *_find_doubts(runs)]
    summary = DiffSummary(doubts, has_gaps=bool(gaps), left_out=describe_left_out(runs.b))
    points = []
    if output.table or output.html:
        compared_calls = list(compared_calls)
        # The table has a row for each tensor, even though calls were compared.
        points = compare_tensors_of_paired_calls(runs.calls_a, runs.calls_b, compared_calls).points
    if output.json and not output.table:
        print_json(_json_rows(compared_calls, summary))
    else:
        for compared in compared_calls:
            summary.add(compared)
    _show(runs, points, summary.lines, output)
    if output.json:
        _print_notes_beside_json(summary.doubts(), summary.conclusion(), summary.exit_status)
    return summary.exit_status


def _diff_tensors(
    runs: _SelectedRuns, named_pairs: list[str], ignore_extra: list[RunLetter], criteria: Criteria, output: _DiffOutput
) -> int:
    """Compare the runs tensor by tensor, print the result, and return the exit status.

    `named_pairs` has the text of each `--pair`. `ignore_extra` has the runs whose extra rows, such as padding, are
    fine.
    """
    common_a = list(runs.calls_a)
    common_b = list(runs.calls_b)
    doubts_on_scope = keep_what_both_recorded(runs.a, runs.b, common_a, common_b)
    if common_a and common_b:
        runs = runs._replace(calls_a=common_a, calls_b=common_b)
    else:  # Nothing is left, which suggests that the runs name their modules differently. So all calls are kept.
        doubts_on_scope = []
    comparison = compare_tensors(runs.calls_a, runs.calls_b, named_pairs, criteria)
    if runs.scope_of_a is not None:
        comparison = comparison.within(runs.scope_of_a)
    doubts = [*_describe_gaps(runs), *doubts_on_scope, *_find_doubts(runs)]
    left_out = describe_left_out(runs.b) or describe_left_out(runs.a)
    summary = TensorDiffSummary(comparison, doubts, left_out, runs_with_ignored_rows=ignore_extra)
    if output.json and not output.table:
        print_json(summary.json_rows())
    _show(runs, comparison.points, summary.lines, output)
    if output.json:
        _print_notes_beside_json([*summary.totals(), *summary.doubts], summary.conclusion(), summary.exit_status)
    return summary.exit_status


def _show(
    runs: _SelectedRuns, points: list[CurvePoint], summarise: Callable[[], Iterable[str]], output: _DiffOutput
) -> None:
    """Print the table and the summary's text, and write the HTML page. Skip those that the user did not ask for."""
    titles = [f"A: {_describe_run(runs.a, len(runs.calls_a))}", f"B: {_describe_run(runs.b, len(runs.calls_b))}"]
    if output.json and output.table:
        print_json(map(point_json_row, points))
    elif not output.json:
        say(*titles)
        if output.table and points:
            say("")
            print_points(points)
        say(*summarise())
    if output.html is not None:
        write_curve(output.html, list(map(point_page_row, points)), TABLE_HEADER, [*titles, *summarise()])


def _print_notes_beside_json(notes: list[str], conclusion: str, exit_status: int) -> None:
    """Print to stderr what the JSON rows do not say."""
    for note in notes:
        complain(note)
    if exit_status == 2:
        complain(conclusion)


def _have_similar_calls(runs: _SelectedRuns) -> bool:
    """Return whether the runs have equally many ranks, and call mostly the same ops."""
    if _count_ranks(runs.a) != _count_ranks(runs.b) or runs.a.called_ops.isdisjoint(runs.b.called_ops):
        return False
    return can_pair_calls(runs.calls_a, runs.calls_b)


def _count_ranks(selection: CallSelection) -> int:
    """Return how many ranks (processes of a distributed job) the run had, whether they were recorded or not."""
    return len({0, *(log.header.rank for log in selection.logs), *selection.ranks_without_log()})


def _choose_runs(a: Path, b: Path | None, names: list[str]) -> tuple[str | None, str | None]:
    """Return the names of run A and of run B. None stands for the latest run in its folder.

    `names` has the text of each `--run`. If A and B are the same folder, the default is that folder's last two runs.
    """
    if len(names) > 2:
        raise UsageError("--run names a run of A, and then one of B: give it at most twice")
    runs_a = list_runs(a)
    runs_b = list_runs(b or a)
    name_a = names[0] if names else None
    name_b = names[1] if len(names) == 2 else None
    is_same_folder = _is_same_run(select_run(a, run=None, ops=None), select_run(b or a, run=None, ops=None))
    if is_same_folder and not name_b:
        other_runs = [name for name in runs_a if name != name_a]
        if name_a and other_runs:
            name_b = other_runs[-1]
        elif len(other_runs) >= 2:
            name_a, name_b = other_runs[-2:]
        elif b is None:
            raise UsageError(f"{a} holds only one run; name another folder to compare it with")
    elif not name_b and name_a not in runs_a and name_a in runs_b:
        # The user gave one name, and only B's folder has such a run.
        name_b = name_a
        name_a = None
    return name_a, name_b


def _is_same_run(a: CallSelection, b: CallSelection) -> bool:
    # `first_process` identifies the process that began the run. A copy of the logs has the same one, but its
    # `location` (the folder or file of the logs) differs.
    return a.first_process == b.first_process and a.location.samefile(b.location)


def _describe_gaps(runs: _SelectedRuns) -> list[str]:
    gaps = [f"A: {line}" for line in describe_gaps(runs.a.find_gaps())]
    return gaps + [f"B: {line}" for line in describe_gaps(runs.b.find_gaps())]


def _find_doubts(runs: _SelectedRuns) -> list[str]:
    """Return the doubts that come from the user's choice of runs and calls."""
    doubts = list(describe_unmatched_ops(runs.ops, runs.a, runs.b))
    if runs.a.first_process == runs.b.first_process:
        doubts.append("B is a copy of A: one process wrote both logs.")
    return doubts


def _describe_run(selection: CallSelection, call_count: int) -> str:
    return f"run {selection.run} in {selection.location}, {format_count(call_count, 'call')}"


def _json_rows(compared_calls: Iterable[ComparedCall], summary: DiffSummary) -> Iterator[dict[str, Any]]:
    """Yield a row for each call on which the runs are not known to agree, and add every call to the summary."""
    for compared in compared_calls:
        summary.add(compared)
        # Calls agree if they are equal, or within the criteria.
        if compared.finding.kind not in AGREEING_KINDS:
            yield _json_row(compared)


def _json_row(compared: ComparedCall) -> dict[str, Any]:
    """Return the `--json` row of a call. Its `a` or `b` is None if that run did not make the call."""
    finding = compared.finding
    context = compared.call.context  # which op was called, from which `nn.Module`, and at which `file:line`
    return {
        "status": finding.kind,
        "op": context.op,
        "module": context.module,
        "site": context.site,
        "rank": context.rank,
        "reason": finding.reason,
        "input_error": finding.input_error,
        "output_error": finding.output_error,
        "a": None if compared.a is None else compared.a.json_row(),
        "b": None if compared.b is None else compared.b.json_row(),
    }
