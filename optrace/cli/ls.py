"""`optrace ls`: count each op's cases, calls and bytes, and name any call that never finished."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from optrace.cli.options import CasePath, Json, OnlyRun, Ops
from optrace.cli.output import ByteCount, print_json, print_table, say
from optrace.cli.selection import Selection
from optrace.model.errors import CaseError
from optrace.runtime import adapters
from optrace.store.case import Case
from optrace.store.log.case_usage import CaseUsage
from optrace.store.log.logged_call import LoggedCall, shorten_site
from optrace.store.log.runs import list_latest_runs
from optrace.store.value_files import value_file_path

# The sizes of files by their device and inode, so that a value file which ops share through links counts once.
_FileSizes: TypeAlias = dict[tuple[int, int], int]


@dataclass
class _CaseTotals:
    """The sums in one row of the table."""

    cases: int = 0
    cases_with_values: int = 0
    calls: int = 0
    file_sizes: _FileSizes = field(default_factory=dict)

    def add(self, has_values: bool, calls: int, file_sizes: _FileSizes) -> None:
        self.cases += 1
        if has_values:
            self.cases_with_values += 1
        self.calls += calls
        self.file_sizes |= file_sizes

    def row(self, title: str) -> tuple[object, ...]:
        return title, self.cases, self.cases_with_values, self.calls, ByteCount(sum(self.file_sizes.values()))


def command(path: CasePath = None, ops: Ops = None, run: OnlyRun = None, json: Json = False) -> None:
    """List ops, cases, calls and bytes, and name any call that never finished."""
    selection = Selection(path, ops, run)
    usage = selection.usage
    if json:
        print_json(_json_row(case, usage, _measure_files(case, selection)) for case in selection)
    else:
        _print_text(selection, usage)
    selection.finish()


def _measure_files(case: Case, selection: Selection) -> _FileSizes:
    """Return the sizes of the case's file and of its value files. A missing one is reported to the selection."""
    stats = [os.stat(case.path)]
    for name in {tensor.encoded.file for _, tensor in case.record.all_tensors}:
        if name is None:
            continue
        try:
            stats.append(os.stat(value_file_path(case.path, name)))
        except CaseError as error:
            selection.report(error)
    return {(stat.st_dev, stat.st_ino): stat.st_size for stat in stats}


def _has_values(case: Case) -> bool:
    return any(tensor.has_values for _, tensor in case.record.all_tensors)


def _json_row(case: Case, usage: CaseUsage, file_sizes: _FileSizes) -> dict[str, Any]:
    return {
        "op": case.op,
        "id": case.id,
        "path": str(case.path),
        "calls": usage.calls[case.id],
        "status": usage.status(case),
        "values": _has_values(case),
        "bytes": sum(file_sizes.values()),
    }


def _print_text(selection: Selection, usage: CaseUsage) -> None:
    totals_by_op: dict[str, _CaseTotals] = defaultdict(_CaseTotals)
    grand_total = _CaseTotals()
    unfinished_cases = []
    for case in selection:
        file_sizes = _measure_files(case, selection)
        has_values = _has_values(case)
        for totals in (totals_by_op[case.op], grand_total):
            totals.add(has_values, usage.calls[case.id], file_sizes)
        if usage.status(case) == "unfinished":
            unfinished_cases.append(case)
    if totals_by_op:
        rows = [totals_by_op[op].row(op) for op in sorted(totals_by_op)]
        print_table(("op", "cases", "with values", "calls", "bytes"), [*rows, grand_total.row("total")])
    if len(usage.runs) > 1:
        say("", f"{len(usage.runs):,} runs; {list_latest_runs(usage.runs)}")
    for case in unfinished_cases:
        say("", *_describe_unfinished(case, usage.unfinished_call.get(case.id)))


def _describe_unfinished(case: Case, call: LoggedCall | None) -> Iterator[str]:
    """Yield lines that name a call which never ended, and what to run next. `call` is None if no log has it."""
    where = "" if call is None else f", called at {shorten_site(call.begin.site)} by process {call.process.pid}"
    yield f"unfinished: {case.op}{where}"
    impl_option = "" if adapters.builtins_of(case.op) else " --impl MODULE"
    yield f"  replay it:          optrace replay {shlex.quote(str(case.path))}{impl_option}"
    if not case.record.has_exact_inputs:
        mask = shlex.quote(f"+{case.op};-*")
        program = "PROGRAM" if call is None else shlex.join(call.process.command)
        yield f"  capture its values: GEN_CASE=2 GEN_CASE_OP_NAME={mask} {program}"
