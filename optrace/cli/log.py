"""`optrace log`: list a run's calls, or only those that touch an address, or the one that made a NaN.

A *run* is one execution of a recorded program. Its *gaps* are the calls that are missing from its logs. A call's
*site* is the file and line that made it.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from optrace.cli.gap_notes import complain_of_gaps
from optrace.cli.log_address import AddressSearch, parse_address, tensors_covering
from optrace.cli.options import Json, Modules, Ops, Ranks, Run, Steps
from optrace.cli.output import complain, print_json, say
from optrace.cli.selection import default_path
from optrace.model.descriptor import format_tensor
from optrace.model.errors import UsageError, did_you_mean
from optrace.model.mask import Mask
from optrace.model.scope import Scope
from optrace.store.log.event_log import EventLog, is_event_log
from optrace.store.log.gaps import Gap, find_gaps
from optrace.store.log.logged_call import LoggedCall, shorten_site
from optrace.store.log.runs import find_logs, logs_of_run, read_calls
from optrace.store.log.tensor_summary import TensorSummary

_LINES_PER_PRINT = 256  # Printing each line by itself would take much of the command's time.


def command(
    path: Annotated[Path | None, Argument(metavar="[PATH]", help="Recorded cases, or a GEN_CASE_LOG file.")] = None,
    address: Annotated[str | None, Option(metavar="0x...", help="Only calls whose tensors cover this address.")] = None,
    nan: Annotated[bool, Option("--nan", help="Only the first call that made a NaN or an Inf.")] = False,
    tail: Annotated[int | None, Option(min=0, metavar="N", help="Only the last N calls.")] = None,
    ops: Ops = None,
    steps: Steps = None,
    modules: Modules = None,
    ranks: Ranks = None,
    run: Run = None,
    json: Json = False,
) -> None:
    """List a run's calls in order."""
    path = default_path(path)
    scope = Scope.parse(steps, modules, ranks)
    if nan:
        if address is not None or tail is not None:
            raise UsageError("--nan names one call, so it takes neither --address nor --tail")
        from optrace.cli.log_nan import print_nan_origins  # A plain listing starts sooner without the metrics.

        raise Exit(print_nan_origins(path, ops, run, json, scope))
    wanted_address = None if address is None else parse_address(address)
    all_calls, read_gaps = _open_run(path, run)
    op_filter = _OpFilter(ops)
    calls: Iterable[LoggedCall] = op_filter.select(all_calls)
    search = None if wanted_address is None else AddressSearch(wanted_address)
    if search is not None:
        calls = search.select(calls)
    if tail is not None:
        calls = deque(calls, maxlen=tail)
    if json:
        print_json(_json_row(call, wanted_address) for call in calls)
    else:
        _print_lines(_format_line(call, wanted_address) for call in calls)
    raise Exit(_report_exit_status(op_filter, search, read_gaps()))


def _open_run(path: Path, run: str | None) -> tuple[Iterator[LoggedCall], Callable[[], list[Gap]]]:
    """Return a run's calls, and a function that returns its gaps, which is quickest once the calls have been read."""
    # An event log is a GEN_CASE_LOG file. Otherwise each process has a log in the folder of cases.
    if is_event_log(path):
        event_log = EventLog(path, run)
        return event_log.calls(), event_log.gaps
    logs = logs_of_run(find_logs(path), run)
    return read_calls(logs, path), partial(find_gaps, logs)


class _OpFilter:
    """Selects the calls of the ops that `--ops` matches, and remembers which ops it saw."""

    def __init__(self, ops: str | None) -> None:
        self._ops = ops
        # A `Mask` is the parsed list of op names and patterns. `op in mask` says whether it selects the op.
        self._mask = Mask(ops)
        self._is_selected: dict[str, bool] = {}  # for each op that was seen

    def select(self, calls: Iterable[LoggedCall]) -> Iterator[LoggedCall]:
        is_selected = self._is_selected
        for call in calls:
            # `begin` is the line that was logged before the call ran.
            op = call.begin.op
            if op not in is_selected:
                is_selected[op] = op in self._mask
            if is_selected[op]:
                yield call

    @property
    def has_selected(self) -> bool:
        return any(self._is_selected.values())

    def explain_no_calls(self, has_gaps: bool) -> str:
        """Return the message for a selection that came out empty."""
        if self._ops:
            hints = "".join(did_you_mean(name, self._is_selected) for name in self._mask.unmatched(self._is_selected))
            text = f"matches {self._ops!r}{hints}"
            return f"the log is not complete, and lists nothing that {text}" if has_gaps else f"no call {text}"
        return "the log is not complete, and lists nothing here" if has_gaps else "there are no calls here in this run"


def _report_exit_status(op_filter: _OpFilter, search: AddressSearch | None, gaps: list[Gap]) -> int:
    """Report what the listing lacks, and return the exit status.

    It is 2 if a log is damaged, or if nothing was found though some calls could not be looked at.
    """
    complain_of_gaps(gaps)
    is_in_doubt = False
    if not op_filter.has_selected:
        complain(op_filter.explain_no_calls(has_gaps=bool(gaps)))
        is_in_doubt = bool(gaps)
    elif search is not None:
        # This says on stderr what the search for the address missed.
        is_in_doubt = search.conclude(has_gaps=bool(gaps))
    return 2 if is_in_doubt or any(gap.is_damage for gap in gaps) else 0


def _json_row(call: LoggedCall, address: int | None) -> dict[str, Any]:
    begin = call.begin
    tensors = []
    # `start` is the address of the tensor's first element.
    for tensor, start in call.tensors():
        fields = _tensor_fields(tensor).copy()
        fields["address"] = hex(start)
        tensors.append(fields)
    row = {
        # `call` is the call's number in its process, and `parent` is the number of the call that it ran inside.
        "call": begin.call,
        "op": begin.op,
        "id": call.case_id,
        "path": call.case_path,
        "status": call.status,
        "rank": call.process.rank,
        "pid": call.process.pid,
        "thread": begin.thread,
        "parent": begin.parent,
        "site": begin.site,
        "module": begin.module,
        "time": begin.time / 1e9,
        "seconds": None if call.end is None else (call.end.time - begin.time) / 1e9,
        "tensors": tensors,
    }
    if not tensors and not call.has_known_tensors():
        row["tensors_unknown"] = True
    if address is not None:
        row["covers"] = {tensor.name: offset for tensor, offset in tensors_covering(call, address)}
    return row


@lru_cache(4096)
def _tensor_fields(tensor: TensorSummary) -> dict[str, Any]:
    """Return the summary as a dict for JSON. Many calls share the dict, so copy it before changing it."""
    fields = {name: getattr(tensor, name) for name in TensorSummary.__struct_fields__}
    if tensor.strides is None:
        del fields["strides"]
    return fields


def _print_lines(lines: Iterator[str]) -> None:
    while batch := list(islice(lines, _LINES_PER_PRINT)):
        say(*batch)


def _format_line(call: LoggedCall, address: int | None) -> str:
    begin = call.begin
    parts = [f"{call.process.pid} #{begin.call}", begin.op]
    if address is not None:
        parts += [f"[{tensor.name} {offset:+,} bytes]" for tensor, offset in tensors_covering(call, address)]
    tensors = call.tensors()
    parts += [f"{_format_tensor(tensor)}@{start:#x}" for tensor, start in tensors]
    if not tensors and not call.has_known_tensors():
        parts.append("(no readable case)")
    if call.status != "ok":
        parts.append(call.status.upper())
    if begin.parent is not None:
        parts.append(f"inside #{begin.parent}")
    if call.process.rank:
        parts.append(f"rank {call.process.rank}")
    if begin.module:
        parts.append(f"in {begin.module}")
    if begin.file:
        parts.append(shorten_site(begin.site))
    if case_id := call.case_id:
        parts.append(case_id)
    return "  ".join(parts)


@lru_cache(4096)
def _format_tensor(tensor: TensorSummary) -> str:
    return f"{tensor.name}={format_tensor(tensor.dtype, tensor.shape, tensor.strides, tensor.device)}"
