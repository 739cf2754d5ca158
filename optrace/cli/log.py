"""`optrace log`."""

from collections import deque
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from optrace.cli.options import Json, Ops, Run, default_path
from optrace.cli.output import print_json, say
from optrace.model.descriptor import summarise
from optrace.model.errors import UsageError
from optrace.model.mask import Mask
from optrace.store.calls import Logged, read_calls
from optrace.store.event_log import is_event_log, read_events


def command(
    path: Annotated[Path | None, Argument(metavar="[PATH]", help="A gen_case folder, or a GEN_CASE_LOG file.")] = None,
    address: Annotated[str | None, Option(metavar="0x...", help="Only calls whose tensors cover this address.")] = None,
    tail: Annotated[int | None, Option(min=0, metavar="N", help="Only the last N calls.")] = None,
    ops: Ops = None,
    run: Run = None,
    json: Json = False,
) -> None:
    """List a run's calls in order."""
    path = default_path(path)
    selects = cache(Mask(ops).__contains__)
    everything = read_events(path, run) if is_event_log(path) else read_calls(path, run)
    calls: Iterable[Logged] = (logged for logged in everything if selects(logged.call.begin.op))
    if address is not None:
        calls = _covering(calls, address)
    if tail is not None:
        calls = deque(calls, tail)
    if json:
        print_json(map(row, calls))
    else:
        for logged in calls:
            say(line(logged))


def _covering(calls: Iterable[Logged], text: str) -> Iterable[Logged]:
    try:
        address = int(text, 16)
    except ValueError:
        raise UsageError(f"--address takes a hexadecimal address, such as 0x7f3a1c000040, not {text!r}") from None
    return (logged for logged in calls if any(tensor.covers(address) for tensor in logged.located()))


def row(logged: Logged) -> dict[str, Any]:
    call, begin = logged.call, logged.call.begin
    return {
        "call": begin.call,
        "op": begin.op,
        "id": call.case or None,
        "path": logged.path,
        "status": call.status,
        "rank": logged.rank,
        "pid": logged.pid,
        "thread": begin.thread,
        "parent": begin.parent,
        "site": call.site,
        "module": begin.module,
        "time": begin.time / 1e9,
        "seconds": call.end and (call.end.time - begin.time) / 1e9,
        "tensors": logged.located(),
    }


def line(logged: Logged) -> str:
    call, begin = logged.call, logged.call.begin
    words = [
        f"{logged.pid} #{begin.call}",
        begin.op,
        *(f"{t.name}={summarise(t.dtype, t.shape, t.strides, t.device)}@{t.address}" for t in logged.located()),
        call.status != "ok" and call.status.upper(),
        begin.parent is not None and f"inside #{begin.parent}",
        logged.rank and f"rank {logged.rank}",
        begin.module and f"in {begin.module}",
        call.site,
        call.case,
    ]
    return "  ".join(str(word) for word in words if word)
