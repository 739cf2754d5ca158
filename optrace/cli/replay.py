"""`optrace replay`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from optrace.cli.options import CasePath, Compile, CriteriaText, Device, Impl, Json, Ops, Ref, Selection, Timeout
from optrace.cli.output import complain, print_json, progress, say, stdout_reserved
from optrace.cli.replay_summary import notes, print_summary
from optrace.formats.load import read
from optrace.model.criteria import parse_criteria
from optrace.model.errors import CaseError
from optrace.replay.conflicts import Conflicts
from optrace.replay.executor import Executor
from optrace.replay.junit import write_junit
from optrace.replay.plan import TIMEOUT, Plan
from optrace.replay.pool import Pool
from optrace.replay.verdict import FAILURES, Verdict, exit_status
from optrace.store.case import Case


def command(
    path: CasePath = None,
    impl: Impl = None,
    ref: Ref = None,
    ops: Ops = None,
    device: Device = None,
    compile: Compile = False,
    criteria: CriteriaText = None,
    jobs: Annotated[int, Option("-j", "--jobs", min=1, max=1024, help="Worker processes.")] = 1,
    timeout: Timeout = TIMEOUT,
    strict: Annotated[bool, Option("--strict", help="Fail cases that were skipped or not compared.")] = False,
    no_isolate: Annotated[bool, Option("--no-isolate", help="Run in this process, as for a debugger.")] = False,
    keep_failed: Annotated[Path | None, Option(metavar="DIR", help="Copy failing cases here.")] = None,
    junit_xml: Annotated[Path | None, Option(metavar="FILE", help="Write a JUnit report.")] = None,
    json: Json = False,
) -> None:
    """Run cases on an implementation, and judge the results."""
    plan = Plan(tuple(impl or ()), tuple(ref or ()), device, compile, parse_criteria(criteria), timeout)
    selection, conflicts = Selection(path, ops), Conflicts()
    cases, total = _noted(selection, conflicts), len(selection.files)
    with stdout_reserved(json), Pool(plan, jobs) as pool:
        if no_isolate:
            verdicts = list(map(Executor(plan).verdict, cases))
        else:
            with progress(pool.verdicts(cases, total), total, "replaying") as tracked:
                verdicts = list(tracked)
    unreadable = [
        Verdict("skipped", str(error), cause="unreadable", id="unreadable file") for error in selection.errors
    ]
    for verdict in verdicts:
        if verdict.cause == "unreadable":
            complain(verdict.reason)
    if json:
        print_json(verdict.row() for verdict in verdicts)
    else:
        print_summary(verdicts)
    for note in notes(verdicts, conflicts.pairs):
        (complain if json else say)(note)
    if junit_xml:
        write_junit(verdicts + unreadable, junit_xml, strict)
    if keep_failed:
        _keep(verdicts, keep_failed, selection)
    selection.finish(exit_status(verdicts + unreadable, strict))


def _noted(cases: Iterable[Case], conflicts: Conflicts) -> Iterator[Case]:
    for case in cases:
        conflicts.note(case)
        yield case


def _keep(verdicts: list[Verdict], folder: Path, selection: Selection) -> None:
    failed = {(verdict.path, verdict.id) for verdict in verdicts if verdict.status in FAILURES}
    for path in {path for path, _ in failed}:
        try:
            for case in read(Path(path)):
                if (path, case.id) in failed:
                    case.save(folder)
        except CaseError as error:
            selection.report(error)
