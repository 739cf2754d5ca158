"""How `optrace log` shows a call: as a line of text, or as a row of JSON.

A `LoggedCall` has `begin`, the log's entry from before the call ran, and `end`, the entry from after it. Its *case* is
the file in which its arguments and results are saved. Its *site* is the file and line that made it, and its *step* is
the turn of the program's main loop in which it was made. `end.stats` has *fingerprints*: a few numbers that summarise
each result, if the program was recorded with `--stats`.

A tensor *covers* a memory address if the address lies within the tensor's bytes.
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
from optrace.store.log.logged_call import UNKNOWN_TENSORS, CallSummary, LoggedCall, shorten_site
from optrace.store.log.tensor_summary import TensorSummary

# A terminal shows at most this many inputs of a call, and as many outputs. An optimiser's op may have hundreds.
_MOST_TENSORS_ON_TERMINAL = 8
_BOLD = "\x1b[1m"
_PLAIN = "\x1b[0m"


class LineFormatter:
    """Turns calls into lines of text. With an address, it also names the tensors that cover that address."""

    def __init__(self, address: int | None) -> None:
        self.is_run_live = False  # whether the program still runs, so that a call without an end may yet end
        self._address = address
        self._most_tensors = _MOST_TENSORS_ON_TERMINAL if sys.stdout.isatty() else sys.maxsize
        self._uses_bold = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._first_pid_by_rank: dict[int, int] = {}

    def format(self, call: LoggedCall) -> str:
        """Return the call's line, which is safe to print. On a terminal, where lines may wrap, its start is bold."""
        heading = self._format_heading(call)
        details = self._format_details(call)
        if self._uses_bold:
            return f"{_BOLD}{printable(heading)}{_PLAIN}{printable(details)}"
        return printable(heading + details)

    def _format_heading(self, call: LoggedCall) -> str:
        """Return the text that says when and where the call was made, and which op it called."""
        begin = call.begin
        process = call.process
        text = format_moment(begin.time, process.rank, begin.step)
        # A rank is a process's number in a distributed job. The pid is shown only if one rank has several processes.
        if self._first_pid_by_rank.setdefault(process.rank, process.pid) != process.pid:
            text += f"  pid {process.pid}"
        if begin.module:
            text += f"  in {begin.module}"
        return f"{text}  #{begin.call}  {begin.op}"

    def _format_details(self, call: LoggedCall) -> str:
        """Return the rest of the line. Each of its parts begins with two spaces."""
        begin = call.begin
        end = call.end
        text = ""
        if self._address is not None:
            for tensor, offset in tensors_covering(call, self._address):
                text += f"  [{tensor.name} {offset:+,} bytes]"
        text += self._format_inputs_and_outputs(call)
        if end is None:
            text += "  RUNNING" if self.is_run_live else "  UNFINISHED"
        elif end.raised:
            text += "  RAISED"
        elif end.stats and (fingerprints := decode_fingerprints(end.stats)):
            text += f"  {fingerprints}"
        if begin.parent is not None:
            text += f"  inside #{begin.parent}"
        if begin.file:
            text += f"  {_format_site(begin.file, begin.line)}"
        case_id = call.case_id
        return f"{text}  {case_id}" if case_id else text

    def _format_inputs_and_outputs(self, call: LoggedCall) -> str:
        """Return the text of the input tensors, of the other arguments, and of the output tensors."""
        summary = call.summary()
        if summary.tensors is UNKNOWN_TENSORS:
            return "  (no readable case)"
        # `at` has the address of the first element of each input, or of each output.
        input_addresses = call.begin.at
        output_addresses = () if call.end is None else call.end.at
        template = _call_template(summary, len(input_addresses), len(output_addresses), self._most_tensors)
        return template.format(*input_addresses, *output_addresses)


@lru_cache(4096)
def _call_template(summary: CallSummary, input_count: int, output_count: int, most_tensors: int) -> str:
    """Return the text of a call's inputs and outputs, with a `str.format` field for each address.

    The text is cached, since many calls differ only in their addresses.
    """
    inputs, outputs = summary.tensors
    # A case may have been edited, so it may not have as many tensors as the call has addresses.
    parts = _tensor_templates(inputs[:input_count], 0, most_tensors)
    parts += map(_escape_braces, _format_arguments(summary.arguments))
    if output_parts := _tensor_templates(outputs[:output_count], input_count, most_tensors):
        parts += ["->", *output_parts]
    return "".join(f"  {part}" for part in parts)


def _tensor_templates(tensors: tuple[TensorSummary, ...], first_field: int, most_tensors: int) -> list[str]:
    """Return the text of each tensor, with a numbered field for its address. Extra tensors are only counted."""
    templates = []
    for field, tensor in enumerate(tensors, first_field):
        text = f"{tensor.name}={format_tensor(tensor.dtype, tensor.shape, tensor.strides, tensor.device)}"
        templates.append(f"{_escape_braces(text)}@{{{field}:#x}}")
    if len(tensors) <= most_tensors:
        return templates
    shown = most_tensors - 1
    return [*templates[:shown], f"(and {len(tensors) - shown:,} more tensors)"]


def _escape_braces(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


@lru_cache(4096)
def _format_site(file: str, line: int) -> str:
    return shorten_site(without_package_folder(f"{file}:{line}"))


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
    if call.end is not None and call.end.stats and (fingerprints := decode_fingerprints(call.end.stats)):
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
