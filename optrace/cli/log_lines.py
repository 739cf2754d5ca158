"""How `optrace log` shows a call: as a line of text, or as a row of JSON.

A `LoggedCall` has `begin`, the log's entry from before the call ran, and `end`, the entry from after it. A call's
*site* is the file and line that made it. Fingerprints are the few numbers that `--stats` logs of each result.
"""

import os
import sys
from functools import lru_cache
from typing import Any

import msgspec

from optrace.cli.log_address import tensors_covering
from optrace.cli.output import printable
from optrace.model.descriptor import format_tensor
from optrace.model.errors import UsageError
from optrace.model.fingerprints import decode_fingerprints
from optrace.store.log.call_text import format_arguments, format_moment, without_package_folder
from optrace.store.log.logged_call import LoggedCall, shorten_site
from optrace.store.log.tensor_summary import TensorSummary

_MOST_TENSORS_ON_TERMINAL = 8  # of the inputs, and of the outputs. An optimiser's op may have hundreds.
_BOLD = "\x1b[1m"
_PLAIN = "\x1b[0m"


class LineFormatter:
    """Turns calls into lines of text. With an address, it also names the tensors that cover that address."""

    def __init__(self, address: int | None) -> None:
        self.is_run_live = False  # whether a call that has not ended is still running
        self._address = address
        self._most_tensors = _MOST_TENSORS_ON_TERMINAL if sys.stdout.isatty() else sys.maxsize
        self._has_bold = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._first_pid_by_rank: dict[int, int] = {}

    def format(self, call: LoggedCall) -> str:
        """Return the call's line, which is safe to print. On a terminal, where lines may wrap, its start is bold."""
        heading = printable(self._format_heading(call))
        if self._has_bold:
            heading = f"{_BOLD}{heading}{_PLAIN}"
        return f"{heading}  {printable(self._format_details(call))}"

    def _format_heading(self, call: LoggedCall) -> str:
        """Return the text that says when and where the call was made, and which op it called."""
        begin = call.begin
        process = call.process
        parts = [format_moment(begin.time, process.rank, begin.step)]
        if self._first_pid_by_rank.setdefault(process.rank, process.pid) != process.pid:
            parts.append(f"pid {process.pid}")
        if begin.module:
            parts.append(f"in {begin.module}")
        return "  ".join([*parts, f"#{begin.call}", begin.op])

    def _format_details(self, call: LoggedCall) -> str:
        begin = call.begin
        parts = []
        if self._address is not None:
            parts += [f"[{tensor.name} {offset:+,} bytes]" for tensor, offset in tensors_covering(call, self._address)]
        parts += self._format_operands(call)
        parts += self._format_outcome(call)
        if begin.parent is not None:
            parts.append(f"inside #{begin.parent}")
        if begin.file:
            parts.append(_format_site(begin.file, begin.line))
        if case_id := call.case_id:
            parts.append(case_id)
        return "  ".join(parts)

    def _format_operands(self, call: LoggedCall) -> list[str]:
        """Return the texts of the input tensors, of the other arguments, and of the output tensors."""
        tensors = call.tensors()
        if not tensors and not call.has_known_tensors():
            return ["(no readable case)"]
        # `start` is the address of the tensor's first element. `at` has those of the inputs.
        texts = [f"{_format_tensor(tensor)}@{start:#x}" for tensor, start in tensors]
        input_count = len(call.begin.at)
        inputs = texts[:input_count]
        outputs = texts[input_count:]
        if len(texts) > self._most_tensors:
            inputs = self._limit(inputs)
            outputs = self._limit(outputs)
        parts = inputs + _format_arguments(call.arguments())
        return [*parts, "->", *outputs] if outputs else parts

    def _limit(self, tensors: list[str]) -> list[str]:
        if len(tensors) <= self._most_tensors:
            return tensors
        shown = self._most_tensors - 1
        return [*tensors[:shown], f"(and {len(tensors) - shown:,} more tensors)"]

    def _format_outcome(self, call: LoggedCall) -> list[str]:
        if call.end is None:
            return ["RUNNING" if self.is_run_live else "UNFINISHED"]
        if call.end.raised:
            return ["RAISED"]
        if call.end.stats and (fingerprints := decode_fingerprints(call.end.stats)):
            return [str(fingerprints)]
        return []


@lru_cache(4096)
def _format_tensor(tensor: TensorSummary) -> str:
    return f"{tensor.name}={format_tensor(tensor.dtype, tensor.shape, tensor.strides, tensor.device)}"


@lru_cache(4096)
def _format_site(file: str, line: int) -> str:
    return shorten_site(without_package_folder(f"{file}:{line}"))


@lru_cache(4096)
def _format_arguments(arguments_json: bytes) -> list[str]:
    try:
        return format_arguments(msgspec.json.decode(arguments_json, type=dict[str, Any]))
    except (msgspec.MsgspecError, UsageError, UnicodeError, RecursionError):
        return ["(unreadable arguments)"]


def json_row(call: LoggedCall, address: int | None) -> dict[str, Any]:
    """Return the call's row for `--json`. With an address, it also names the tensors that cover that address."""
    begin = call.begin
    tensors = []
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
        "step": begin.step,
        "site": begin.site,
        "module": begin.module,
        "time": begin.time / 1e9,
        "seconds": None if call.end is None else (call.end.time - begin.time) / 1e9,
        "tensors": tensors,
        "arguments": msgspec.Raw(call.arguments()),
    }
    if not tensors and not call.has_known_tensors():
        row["tensors_unknown"] = True
    if call.end is not None and (fingerprints := decode_fingerprints(call.end.stats)):
        row["stats"] = fingerprints.json_fields()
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
