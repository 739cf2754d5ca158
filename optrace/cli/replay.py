"""`optrace replay`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from optrace.cli.options import CasePath, Compile, CriteriaText, Device, Impl, Json, OnlyRun, Ops, Ref, Timeout
from optrace.cli.output import complain, print_json, progress, say, stdout_reserved
from optrace.cli.replay_summary import notes, print_summary
from optrace.cli.selection import Selection
from optrace.formats.load import estimate_case_count, read_cases
from optrace.model.criteria import parse_criteria
from optrace.model.errors import CaseError, UsageError
from optrace.replay.checking.verdict import FAILURES, Verdict, exit_status
from optrace.replay.distributed.launch import Team, joined
from optrace.replay.distributed.sharing import Share
from optrace.replay.golden import GoldenExecutor
from optrace.replay.plan import TIMEOUT, Plan
from optrace.replay.workers.pool import Pool
from optrace.report.conflicts import Conflicts
from optrace.report.junit import write_junit
from optrace.store.case import Case


def command(
    path: CasePath = None,
    impl: Impl = None,
    ref: Ref = None,
    ops: Ops = None,
    run: OnlyRun = None,
    device: Device = None,
    compile: Compile = False,
    criteria: CriteriaText = None,
    golden: Annotated[Path | None, Option(metavar="DIR", help="Take suites' values from these goldens.")] = None,
    backend: Annotated[str | None, Option(metavar="B", help="For collectives, in place of gloo or NCCL.")] = None,
    jobs: Annotated[int, Option("-j", "--jobs", min=1, max=1024, help="Worker processes.")] = 1,
    timeout: Timeout = TIMEOUT,
    strict: Annotated[bool, Option("--strict", help="Fail cases that were skipped or not compared.")] = False,
    no_isolate: Annotated[bool, Option("--no-isolate", help="Run in this process, as for a debugger.")] = False,
    keep_failed: Annotated[Path | None, Option(metavar="DIR", help="Copy failing cases here.")] = None,
    junit_xml: Annotated[Path | None, Option(metavar="FILE", help="Write a JUnit report.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the cases and verdicts as one page.")] = None,
    json: Json = False,
) -> None:
    """Run cases on an implementation, and judge the results. Under torchrun, the ranks share them."""
    if golden and not golden.is_dir():
        raise UsageError(f"{golden}: no such folder; write goldens with optrace golden")
    plan = Plan(tuple(impl or ()), tuple(ref or ()), device, compile, parse_criteria(criteria), timeout)
    with joined() as team:
        plan = replace(plan, maps_errors=bool(html), golden=golden, backend=backend, local_rank=team.local_rank)
        selection, conflicts = Selection(path, ops, run, quiet=team.rank > 0), Conflicts()
        with stdout_reserved(json):
            verdicts = _replay(
                _noted(selection, conflicts), estimate_case_count(selection.files), plan, jobs, no_isolate, team
            )
        unreadable = [Verdict("skipped", str(e), cause="unreadable", id="unreadable file") for e in selection.errors]
        if team.rank == 0:
            _print(verdicts, conflicts, strict, json)
            if junit_xml:
                write_junit(verdicts + unreadable, junit_xml, strict)
            if html:
                _write_page(html, verdicts, selection)
            if keep_failed:
                _keep(verdicts, keep_failed, selection)
        status = team.agree(exit_status(verdicts + unreadable, strict) or 2 * bool(selection.errors))
    raise Exit(status)


def _replay(cases: Iterable[Case], total: int, plan: Plan, jobs: int, no_isolate: bool, team: Team) -> list[Verdict]:
    share = Share(team, cases) if team.size > 1 else None
    if share is not None:
        cases, total = share, len(share)
    with Pool(plan, jobs, team=team) as pool:
        if no_isolate:
            here = cache(lambda device: GoldenExecutor(replace(plan, device=device)))
            verdicts = [(pool if c.record.world_size else here(plan.device_for(c.record))).verdict(c) for c in cases]
        else:
            with progress(pool.verdicts(cases, total), total, "replaying") as tracked:
                verdicts = list(tracked)
    return verdicts if share is None else share.merged(verdicts)


def _print(verdicts: list[Verdict], conflicts: Conflicts, strict: bool, json: bool) -> None:
    for verdict in verdicts:
        if verdict.cause == "unreadable":
            complain(verdict.reason)
    if json:
        print_json(verdict.row() for verdict in verdicts)
    else:
        print_summary(verdicts)
    for note in notes(verdicts, conflicts.pairs, strict):
        (complain if json else say)(note)


def _noted(cases: Iterable[Case], conflicts: Conflicts) -> Iterator[Case]:
    for case in cases:
        conflicts.note(case)
        yield case


def _cases_of(verdicts: Iterable[Verdict]) -> Iterator[Case]:
    """Read again, since a corpus need not fit in memory."""
    wanted = dict.fromkeys((verdict.path, verdict.id) for verdict in verdicts)
    for path in dict.fromkeys(path for path, _ in wanted):
        yield from (case for case in read_cases(Path(path)) if isinstance(case, Case) and (path, case.id) in wanted)


def _write_page(file: Path, verdicts: list[Verdict], selection: Selection) -> None:
    from optrace.report.page import write_report  # jinja2 is slow to import

    write_report(file, _cases_of(verdicts), selection.usage, verdicts)


def _keep(verdicts: list[Verdict], folder: Path, selection: Selection) -> None:
    for case in _cases_of(verdict for verdict in verdicts if verdict.status in FAILURES):
        try:
            case.save(folder)
        except CaseError as error:
            selection.report(error)
