"""`optrace log`."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from optrace.cli.options import Json, Ops, Run
from optrace.cli.output import complain, count, print_json, say
from optrace.cli.selection import default_path
from optrace.model.descriptor import format_tensor
from optrace.model.errors import UsageError, did_you_mean
from optrace.model.mask import Mask
from optrace.store.log.call_log import logs_of_run
from optrace.store.log.calls import Logged, Slot, all_logs, read_calls, scope_of, short_site
from optrace.store.log.event_log import is_event_log, read_events

_HEADLINES = {
    "made": "The first NaN or Inf is made by",
    "arrived": "A NaN or Inf that no checked call made first shows at",
}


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
        raise Exit(_find_nan(path, ops, run, json))
    target = None if address is None else _parse_address(address)
    everything = read_events(path, run) if is_event_log(path) else read_calls(path, run)
    calls: Iterable[Logged] = _selected(everything, ops)
    if target is not None:
        calls = _covering(calls, target)
    if tail is not None:
        calls = deque(calls, tail)
    if json:
        print_json(_row(logged, target) for logged in calls)
    else:
        lines = (_line(logged, target) for logged in calls)
        while batch := list(islice(lines, 256)):
            say(*batch)


def _selected(calls: Iterable[Logged], ops: str | None) -> Iterator[Logged]:
    mask, selected = Mask(ops), dict[str, bool]()
    for logged in calls:
        if (op := logged.call.begin.op) not in selected:
            selected[op] = op in mask
        if selected[op]:
            yield logged
    if not any(selected.values()):
        hints = "".join(did_you_mean(name, selected) for name in mask.unmatched(selected))
        complain(f"no call matches {ops!r}{hints}" if ops else "there are no calls here in this run")


def _find_nan(path: Path, ops: str | None, run: str | None, json: bool) -> int:
    from optrace.diagnose.nan import Search
    from optrace.diagnose.steps import steps_of

    if is_event_log(path):
        raise UsageError(f"{path} has no values; --nan needs a run that was captured with GEN_CASE=2")
    search, note = Search(), complain if json else say
    origins = search.origins(steps_of(logs_of_run(all_logs(path), run), ops, scope_of(path)))
    if json:
        print_json({**step.row(), "kind": kind, "reason": reason} for kind, step, reason in origins)
    else:
        for kind, step, reason in origins:
            say(f"{_HEADLINES[kind]} {step}", f"  {reason}", f"  {step.path}")
    if not origins and (search.checked or not search.unchecked):
        note(f"No NaN or Inf was made in the {count(search.checked, 'call')} that could be checked.")
    if search.masks:
        note(f"Passed over: {count(search.masks, 'call')} whose infinities serve as a mask.")
    if search.unchecked:
        unchecked = count(search.unchecked, "call")
        note(f"{unchecked} could not be checked ({search.why_unchecked}); GEN_CASE=2 keeps values.")
    return 0 if origins or (search.checked and not search.unchecked) else 2


def _parse_address(text: str) -> int:
    try:
        return int(text, 16)
    except ValueError:
        raise UsageError(f"--address takes a hexadecimal address, such as 0x7f3a1c000040, not {text!r}") from None


def _covering(calls: Iterable[Logged], address: int) -> Iterator[Logged]:
    """If there is none, names the tensor that comes nearest: an overrun faults just outside its buffer."""
    found, nearest = False, None
    for logged in calls:
        if logged.covering(address):
            found = True
            yield logged
        for slot, at in () if found else logged.tensors():
            miss = max(at + slot.extent[0] - address, address - at - slot.extent[1])
            if at and (nearest is None or miss <= nearest[0]):
                nearest = (miss, "before the start" if address < at else "past the end", slot.name, logged.call.begin)
    if not found:
        complain(f"no logged tensor covers {address:#x}")
    if not found and nearest:
        miss, side, name, begin = nearest
        complain(f"it is {count(miss, 'byte')} {side} of {name}, last seen in {begin.op} #{begin.call} {begin.site}")


def _row(logged: Logged, address: int | None) -> dict[str, Any]:
    call, begin = logged.call, logged.call.begin
    row = {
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
        "tensors": [{**_facts(slot), "address": hex(at)} for slot, at in logged.tensors()],
    }
    return row if address is None else row | {"covers": {slot.name: at for slot, at in logged.covering(address)}}


@lru_cache(4096)
def _facts(slot: Slot) -> dict[str, Any]:
    return {name: value for name in Slot.__struct_fields__ if (value := getattr(slot, name)) is not None}


@lru_cache(4096)
def _label(slot: Slot) -> str:
    return f"{slot.name}={format_tensor(slot.dtype, slot.shape, slot.strides, slot.device)}"


def _line(logged: Logged, address: int | None) -> str:
    call, begin = logged.call, logged.call.begin
    covering = () if address is None else logged.covering(address)
    words = [
        f"{logged.pid} #{begin.call}",
        begin.op,
        *[f"[{slot.name} {distance:+,} bytes]" for slot, distance in covering],
        *[f"{_label(slot)}@{at:#x}" for slot, at in logged.tensors()],
        call.status != "ok" and call.status.upper(),
        begin.parent is not None and f"inside #{begin.parent}",
        logged.rank and f"rank {logged.rank}",
        begin.module and f"in {begin.module}",
        short_site(call.site),
        call.case,
    ]
    return "  ".join([word for word in words if word])
