"""`optrace ls`: counting each op's test cases, calls and bytes, and naming any call that never finished.

A case is a file with one saved call of an op. Its *usage* is how often the recorded program made that call, and from
where, as the program's logs say. A *run* is one execution of that program. A *gap* is a group of calls that are missing
from the logs. A *value file* has the values of a tensor that are not in the case's own file. `say` prints to stdout,
and `complain` prints to stderr.
"""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from optrace.cli.gap_notes import describe_gaps
from optrace.cli.option_groups import CaseChoice, expand_option_groups
from optrace.cli.options import Json
from optrace.cli.output import ByteCount, complain, format_count, print_json, print_table, say
from optrace.cli.selection import SelectedCases, select_cases
from optrace.model.elements import count_stored_elements
from optrace.model.errors import CaseError
from optrace.model.mask import OpMask
from optrace.model.record import Tensor
from optrace.runtime import adapters
from optrace.store.case import Case
from optrace.store.files import safe_name
from optrace.store.log.case_usage import CaseUsage
from optrace.store.log.logged_call import LoggedCall, shorten_site
from optrace.store.log.runs import case_path_prefix, find_log_folder, list_latest_runs
from optrace.store.values import stat_value_file

# The sizes of files by their device and inode, so that a value file with several hard links counts only once.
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


@expand_option_groups
def command(choice: CaseChoice, json: Json = False) -> None:
    """List ops, cases, calls and bytes, and name any call that never finished."""
    selection = select_cases(choice)
    usage = selection.usage
    print_note = complain if json else say
    try:
        if json:
            print_json(_json_rows(selection))
        else:
            _print_text(selection, usage)
    finally:
        notes = [
            *selection.describe_partial_recording(),
            *describe_gaps(usage.gaps),
            *_describe_missing_cases(selection, choice.ops),
        ]
        for note in notes:
            print_note(note)
    has_damaged_log = any(gap.is_damage for gap in usage.gaps)
    selection.exit(2 if has_damaged_log else 0)


def _describe_missing_cases(selection: SelectedCases, ops: str | None) -> Iterator[str]:
    """Yield lines about the selected cases that the logs name, but whose files are missing."""
    usage = selection.usage
    selected_ops = OpMask(ops)  # the parsed text of `--ops`
    selected_prefix = case_path_prefix(selection.path)  # how the path of each case under the user's path begins
    folder = os.path.abspath(find_log_folder(selection.path))
    missing_count = 0
    for case_id in usage.calls.keys() - {file.stem for file in selection.files}:
        first_call = usage.first_call[case_id]
        case_path = f"{folder}/{safe_name(first_call.op)}/{case_id}.json"
        if first_call.op in selected_ops and case_path.startswith(selected_prefix):
            missing_count += 1
            if call := usage.unfinished_call.get(case_id):
                yield f"unfinished: {first_call.op}{_describe_site(call)}; its case is missing"
    if missing_count:
        yield f"missing: {format_count(missing_count, 'logged case')}, deleted or renamed since"


def _measure_files(case: Case, selection: SelectedCases) -> _FileSizes:
    """Return the sizes of the case's file and of its value files. A damaged value file is reported as an error."""
    stats = [os.stat(case.path)]
    tensor_by_file = {tensor.stored_values.file: (name, tensor) for name, tensor in case.record.all_tensors}
    for name, tensor in tensor_by_file.values():
        try:
            if file_stat := stat_value_file(tensor, case.path):
                stats.append(file_stat)
                if _has_wrong_size(tensor, file_stat.st_size):
                    case.read_tensor(name, tensor)  # This raises the error that names the cause.
        except CaseError as error:
            selection.report_error(error)
    return {(stat.st_dev, stat.st_ino): stat.st_size for stat in stats}


def _has_wrong_size(tensor: Tensor, file_size: int) -> bool:
    """Return whether a tensor's value file is too short or too long. A compressed file may have any size."""
    stored = tensor.stored_values
    is_compressed = str(stored.file).endswith(".zst")
    return not is_compressed and file_size != count_stored_elements(tensor, stored.order) * tensor.itemsize


def _has_values(case: Case) -> bool:
    return any(tensor.has_values for _, tensor in case.record.all_tensors)


def _json_rows(selection: SelectedCases) -> Iterator[dict[str, Any]]:
    """Yield a row for each case, and then one for each file that cannot be read."""
    for case in selection:
        yield _json_row(case, selection.usage, _measure_files(case, selection))
    for verdict in selection.unreadable_verdicts():
        yield {
            "op": verdict.op,
            "id": verdict.id,
            "path": str(verdict.path),
            "calls": selection.usage.calls[verdict.id],
            "status": "unreadable",
            "values": False,
            "bytes": 0,
            "reason": verdict.reason,
        }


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


def _print_text(selection: SelectedCases, usage: CaseUsage) -> None:
    """Print a table with a row for each op, and then the runs and the calls that never finished."""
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
    site = "" if call is None else _describe_site(call)
    yield f"unfinished: {case.op}{site}"
    # `--impl` names the module with the user's kernels. A framework's built-in op can be replayed without one.
    impl_option = "" if adapters.is_builtin(case.op) else " --impl MODULE"
    yield f"  replay it:          optrace replay {shlex.quote(str(case.path))}{impl_option}"
    if not case.record.has_exact_inputs:  # Some of its input values were not kept.
        # In this list, `+` asks for the values of this op, and `-*` leaves out all other ops.
        op_list = shlex.quote(f"+{case.op};-*")
        # Only the call's own step (turn of the main loop) is recorded, since the earlier steps could fill the disk.
        steps = f" GEN_CASE_STEPS={call.begin.step}" if call is not None and call.begin.step else ""
        yield f"  capture its values: GEN_CASE=2 GEN_CASE_OP_NAME={op_list}{steps} <your command>"


def _describe_site(call: LoggedCall) -> str:
    """Return the end of a sentence that names the file, the line and the process that made the call."""
    return f", called at {shorten_site(call.begin.site)} by process {call.process.pid}"
