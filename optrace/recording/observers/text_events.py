"""Printing each call to stderr before it runs, and then its result. This is capture mode 3 without a log file.

A signature describes a call without its tensors' values: it has the op, the tensors' shapes and dtypes, and the other
arguments. A `TensorTable` is the part of such a description that lists the input tensors, or the output tensors. The
text that all calls with one signature have in common is rendered once, as a template with a placeholder for each
tensor's address.
"""

import os
import sys
from contextlib import suppress
from threading import RLock, get_ident
from time import time_ns
from typing import NamedTuple

from optrace.model.descriptor import format_tensor
from optrace.model.fingerprints import decode_fingerprints
from optrace.model.record import Tensor
from optrace.recording import identity
from optrace.recording.observers.running_call import RunningCall
from optrace.recording.signature.caches import SignatureCache
from optrace.recording.signature.tensor_table import TensorTable
from optrace.runtime import stack
from optrace.store.log.call_text import format_arguments, format_moment, plain_arguments, without_package_folder

_CACHED_TEMPLATES = 8192


class _PrintedCall(NamedTuple):
    """What the line that ends a call repeats from the line that began it."""

    label: str  # the op's name and the call's number
    step: int  # the turn of the program's main loop in which the call began


class TextEventWriter:
    """An observer that prints calls to stderr.

    For each call, optrace calls `begin`, and then either `end` or `abandon` with what `begin` returned.

    On a terminal, a call's result or error completes the line that began the call. Otherwise it has a line of its own.
    That is also so in a distributed job, whose other processes (ranks) may write to the same terminal.
    """

    def __init__(self) -> None:
        self._templates: SignatureCache[TensorTable, str] = SignatureCache(_CACHED_TEMPLATES)
        self._rank = identity.rank()
        self._working_folder = ""
        with suppress(FileNotFoundError):  # The program may have deleted its working folder.
            self._working_folder = os.path.join(os.getcwd(), "")
        # The program may have replaced stderr with an object that only writes.
        is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
        self._joins_lines = is_terminal and not identity.has_rank()
        self._open_line: _PrintedCall | None = None  # the call whose line has no newline yet
        self._lock = RLock()

    def begin(self, call: RunningCall) -> _PrintedCall:
        signature = call.signature
        template = self._templates.get(signature)
        if template is None:
            # The plain arguments are those that contain no tensor.
            arguments = format_arguments(plain_arguments(signature.record))
            template = self._templates.put(signature, _make_template(signature.tensors, arguments))
        printed = _PrintedCall(f"{signature.op.name} #{call.number}", stack.current_step)
        details = self._format_origin(call) + template % tuple(call.input_addresses)
        with self._lock:
            self._start_line("call", printed, details, is_whole=not self._joins_lines)
        return printed

    def end(self, call: RunningCall, printed: _PrintedCall) -> None:
        if call.raised is None:
            event, mark, details = "return", "->", self._format_outputs(call)
        else:
            event, mark, details = "raise", "RAISED", f"  {call.describe_error()}"
        with self._lock:
            if self._open_line is printed:
                self._open_line = None
                _write(f"  {mark}{details}\n")
            else:
                self._start_line(event, printed, details, is_whole=True)

    def abandon(self, call: RunningCall, printed: _PrintedCall) -> None:
        """End the line of a call that optrace failed to record, if that line is still open. Print no result."""
        with self._lock, suppress(OSError, ValueError):
            if self._open_line is printed:
                self._open_line = None
                _write("\n")

    def _start_line(self, event: str, printed: _PrintedCall, details: str, is_whole: bool) -> None:
        """Print a line, or its start. Any line that is still open, such as an enclosing call's, is ended first."""
        moment = format_moment(time_ns(), self._rank, printed.step)
        text = f"optrace: {moment}  thread={get_ident()}  {event} {printed.label}{details}"
        if self._open_line is not None:
            text = f"\n{text}"
        self._open_line = None if is_whole else printed
        _write(f"{text}\n" if is_whole else text)

    def _format_origin(self, call: RunningCall) -> str:
        """Return the model's layer and the source line that made the call, as far as they are known."""
        text = f"  in {call.module}" if call.module else ""
        if call.file:
            text += f"  {without_package_folder(call.file).removeprefix(self._working_folder)}:{call.line}"
        return text

    def _format_outputs(self, call: RunningCall) -> str:
        template = self._templates.get(call.outputs)
        if template is None:
            template = self._templates.put(call.outputs, _make_template(call.outputs.tensors, []))
        text = template % tuple(call.output_addresses)
        fingerprints = decode_fingerprints(call.stats)  # statistics of the outputs' values, if `--stats` is on
        return text if fingerprints is None else f"{text}  {fingerprints}"


def _make_template(tensors: dict[str, Tensor], arguments: list[str]) -> str:
    """Return text that describes the tensors and the arguments, as a `%` format that takes the tensors' addresses."""
    parts = []
    for name, tensor in tensors.items():
        # These lines always show the device last. Passing "cpu" keeps `format_tensor` from showing it too.
        text = f"  {name}={format_tensor(tensor.dtype, tensor.shape, tensor.strides, 'cpu')} {tensor.device}"
        parts.append(text.replace("%", "%%") + " @%#x")
    parts += [f"  {argument}".replace("%", "%%") for argument in arguments]
    return "".join(parts)


def _write(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()
