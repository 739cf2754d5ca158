"""`optrace ls`."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from optrace.cli.options import CasePath, Json, OnlyRun, Ops
from optrace.cli.output import Bytes, print_json, print_table, say
from optrace.cli.selection import Selection
from optrace.model.errors import CaseError
from optrace.runtime import adapters
from optrace.store.case import Case
from optrace.store.files import value_file_path
from optrace.store.log.calls import Usage, short_site


@dataclass
class _Totals:
    cases: int = 0
    with_values: int = 0
    calls: int = 0
    sizes: dict[tuple[int, int], int] = field(default_factory=dict)  # by inode, since ops share value files


def command(path: CasePath = None, ops: Ops = None, run: OnlyRun = None, json: Json = False) -> None:
    """List ops, cases, calls and bytes, and name any call that never finished."""
    selection = Selection(path, ops, run)
    usage = selection.usage
    if json:
        print_json(_row(case, usage, sizes) for case, sizes in _sized(selection))
    else:
        _print_totals(selection, usage)
    selection.finish()


def _sized(selection: Selection) -> Iterator[tuple[Case, dict[tuple[int, int], int]]]:
    for case in selection:
        stats = [os.stat(case.path)]
        for name in {tensor.encoded.file for _, tensor in case.record.all_tensors}:
            try:
                stats += [os.stat(value_file_path(case.path, name))] if name is not None else []
            except CaseError as error:
                selection.report(error)
        yield case, {(stat.st_dev, stat.st_ino): stat.st_size for stat in stats}


def _has_values(case: Case) -> bool:
    return any(tensor.has_values for _, tensor in case.record.all_tensors)


def _row(case: Case, usage: Usage, sizes: dict[tuple[int, int], int]) -> dict[str, Any]:
    return {
        "op": case.op,
        "id": case.id,
        "path": str(case.path),
        "calls": usage.calls[case.id],
        "status": usage.status(case),
        "values": _has_values(case),
        "bytes": sum(sizes.values()),
    }


def _print_totals(selection: Selection, usage: Usage) -> None:
    by_op, total, unfinished = defaultdict[str, _Totals](_Totals), _Totals(), []
    for case, sizes in _sized(selection):
        for totals in (by_op[case.op], total):
            totals.cases += 1
            totals.with_values += _has_values(case)
            totals.calls += usage.calls[case.id]
            totals.sizes |= sizes
        if usage.status(case) == "unfinished":
            unfinished.append(case)
    if by_op:
        rows = [*sorted(by_op.items()), ("total", total)]
        header = ("op", "cases", "with values", "calls", "bytes")
        print_table(header, ((op, t.cases, t.with_values, t.calls, Bytes(sum(t.sizes.values()))) for op, t in rows))
    if len(usage.runs) > 1:
        say("", f"{len(usage.runs):,} runs; the latest are: {', '.join(usage.runs[-5:])}")
    for case in unfinished:
        say("", *_about_unfinished(case, usage))


def _about_unfinished(case: Case, usage: Usage) -> Iterator[str]:
    call, log = usage.unfinished.get(case.id, (None, None))
    where = f", called at {short_site(call.site)} by process {log.header.pid}" if call and log else ""
    yield f"unfinished: {case.op}{where}"
    needs_module = "" if adapters.builtins_of(case.op) else " --impl MODULE"
    yield f"  replay it:          optrace replay {shlex.quote(str(case.path))}{needs_module}"
    if not case.record.has_exact_inputs:
        mask = shlex.quote(f"+{case.op};-*")
        program = shlex.join(log.header.command) if log else "PROGRAM"
        yield f"  capture its values: GEN_CASE=2 GEN_CASE_OP_NAME={mask} {program}"
