"""`optrace log`: list a run's calls, or only those that touch an address, or the one that made a NaN."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from optrace.cli.log_address import calls_covering, parse_address, tensors_covering
from optrace.cli.options import Json, Ops, Run
from optrace.cli.output import complain, print_json, say
from optrace.cli.selection import default_path
from optrace.model.descriptor import format_tensor
from optrace.model.errors import UsageError, did_you_mean
from optrace.model.mask import Mask
from optrace.store.log.event_log import is_event_log, read_event_log
from optrace.store.log.logged_call import LoggedCall, shorten_site
from optrace.store.log.runs import read_calls
from optrace.store.log.tensor_summary import TensorSummary

_LINES_PER_PRINT = 256  # Printing each line by itself would take much of the command's time.


def command(
    path: Annotated[Path | None, Argument(metavar="[PATH]", help="Recorded cases, or a GEN_CASE_LOG file.")] = None,
    address: Annotated[str | None, Option(metavar="0x...", help="Only calls whose tensors cover this address.")] = None,
    nan: Annotated[bool, Option("--nan", help="Only the first call that made a NaN or an Inf.")] = False,
    tail: Annotated[int | None, Option(min=0, metavar="N", help="Only the last N calls.")] = None,
    ops: Ops = None,
    run: Run = None,
    json: Json = False,
) -> None:
    """List a run's calls in order."""
    path = default_path(path)
    if nan:
        if address is not None or tail is not None:
            raise UsageError("--nan names one call, so it takes neither --address nor --tail")
        from optrace.cli.log_nan import print_nan_origins  # A plain listing starts sooner without the metrics.

        raise Exit(print_nan_origins(path, ops, run, json))
    wanted_address = None if address is None else parse_address(address)
    all_calls = read_event_log(path, run) if is_event_log(path) else read_calls(path, run)
    calls: Iterable[LoggedCall] = _select_ops(all_calls, ops)
    if wanted_address is not None:
        calls = calls_covering(calls, wanted_address)
    if tail is not None:
        calls = deque(calls, maxlen=tail)
    if json:
        print_json(_json_row(call, wanted_address) for call in calls)
    else:
        _print_lines(_format_line(call, wanted_address) for call in calls)


def _select_ops(calls: Iterable[LoggedCall], ops: str | None) -> Iterator[LoggedCall]:
    """Yield the calls of the ops in the mask. If there are none, say so on stderr."""
    mask = Mask(ops)
    is_selected: dict[str, bool] = {}  # for each op that was seen
    for call in calls:
        op = call.begin.op
        if op not in is_selected:
            is_selected[op] = op in mask
        if is_selected[op]:
            yield call
    if not any(is_selected.values()):
        hints = "".join(did_you_mean(name, is_selected) for name in mask.unmatched(is_selected))
        complain(f"no call matches {ops!r}{hints}" if ops else "there are no calls here in this run")


def _json_row(call: LoggedCall, address: int | None) -> dict[str, Any]:
    begin = call.begin
    tensors = []
    for tensor, start in call.tensors():
        fields = _tensor_fields(tensor).copy()
        fields["address"] = hex(start)
        tensors.append(fields)
    row = {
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
    parts += [f"{_format_tensor(tensor)}@{start:#x}" for tensor, start in call.tensors()]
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
