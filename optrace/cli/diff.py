"""`optrace diff`: compare run B with the trusted run A, and name the call at which they begin to differ.

A *run* is one execution of a recorded program. Its *gaps* are the calls that are missing from its logs. A *finding*
is the result of comparing one call in the two runs. A *doubt* is a reason why the runs cannot be said to agree.

A `CallSelection` has those calls of a run that the user's path and options select.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from optrace.cli.coverage_notes import (
    describe_left_out,
    describe_unmatched_ops,
    explain_no_calls,
    keep_what_both_recorded,
)
from optrace.cli.diff_summary import DiffSummary
from optrace.cli.gap_notes import describe_gaps
from optrace.cli.options import CriteriaText, Json, Modules, Ops, Ranks, Steps
from optrace.cli.output import complain, format_count, print_json, say
from optrace.diagnose.compact_calls import CallSelection, list_runs, select_run
from optrace.diagnose.diff.compare_runs import compare_runs
from optrace.diagnose.diff.findings import AGREEING_KINDS, ComparedCall
from optrace.model.criteria import parse_criteria
from optrace.model.errors import UsageError
from optrace.model.scope import Scope


def command(
    a: Annotated[Path, Argument(metavar="A", help="The gen_case folder of the run to trust, or its parent.")],
    b: Annotated[Path | None, Argument(metavar="[B]", help="The other run's. By default, the same folder.")] = None,
    run: Annotated[list[str] | None, Option("--run", help="A run's name: once for A, and again for B.")] = None,
    ops: Ops = None,
    steps: Steps = None,
    modules: Modules = None,
    ranks: Ranks = None,
    criteria: CriteriaText = None,
    json: Json = False,
) -> None:
    """Find the call at which two runs begin to differ."""
    thresholds = parse_criteria(criteria)
    scope = Scope.parse(steps, modules, ranks)
    name_a, name_b = _choose_runs(a, b, run or [])
    selection_a = select_run(a, name_a, ops, scope)
    selection_b = select_run(b or a, name_b, ops, scope)
    if _is_one_run(selection_a, selection_b):
        raise UsageError(f"A and B are both run {selection_a.run}; name another folder, or another run with --run")
    calls_a = list(selection_a.read())
    calls_b = list(selection_b.read())
    selection_a.require_calls()  # This raises if the run recorded no call at all.
    selection_b.require_calls()
    if not calls_a and not calls_b:
        raise UsageError(explain_no_calls(ops, selection_a, selection_b))
    one_sided = keep_what_both_recorded(selection_a, selection_b, calls_a, calls_b)
    compared_calls = compare_runs(calls_a, calls_b, thresholds)
    summary = _start_summary(selection_a, selection_b, ops, one_sided)
    if json:
        print_json(_json_rows(compared_calls, summary))
        for doubt in summary.doubts():
            complain(doubt)
        if summary.exit_status == 2:
            complain(summary.conclusion())
    else:
        say(f"A: {_describe_run(selection_a, len(calls_a))}", f"B: {_describe_run(selection_b, len(calls_b))}")
        for compared in compared_calls:
            summary.add(compared)
        say(*summary.lines())
    raise Exit(summary.exit_status)


def _choose_runs(a: Path, b: Path | None, names: list[str]) -> tuple[str | None, str | None]:
    """Return the names of run A and of run B. None stands for the latest. One folder gives its last two by default."""
    if len(names) > 2:
        raise UsageError("--run names a run of A, and then one of B: give it at most twice")
    runs_a = list_runs(a)
    runs_b = list_runs(b or a)
    name_a = names[0] if names else None
    name_b = names[1] if len(names) == 2 else None
    is_one_folder = _is_one_run(select_run(a, None, None), select_run(b or a, None, None))
    if is_one_folder and not name_b:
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


def _is_one_run(a: CallSelection, b: CallSelection) -> bool:
    return a.first_process == b.first_process and a.location.samefile(b.location)


def _start_summary(a: CallSelection, b: CallSelection, ops: str | None, other_doubts: list[str]) -> DiffSummary:
    """Return a summary that has no calls yet, but knows all other reasons why the runs cannot be said to agree."""
    gaps = [f"A: {line}" for line in describe_gaps(a.find_gaps())]
    gaps += [f"B: {line}" for line in describe_gaps(b.find_gaps())]
    doubts = [*gaps, *other_doubts, *describe_unmatched_ops(ops, a, b)]
    if a.first_process == b.first_process:
        doubts.append("B is a copy of A: one process wrote both logs.")
    return DiffSummary(doubts, has_gaps=bool(gaps), left_out=describe_left_out(b))


def _describe_run(selection: CallSelection, call_count: int) -> str:
    return f"run {selection.run} in {selection.location}, {format_count(call_count, 'call')}"


def _json_rows(compared_calls: Iterable[ComparedCall], summary: DiffSummary) -> Iterator[dict[str, Any]]:
    """Yield a row for each call on which the runs are not known to agree, and add every call to the summary."""
    for compared in compared_calls:
        summary.add(compared)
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
