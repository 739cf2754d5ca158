"""Logging calls to a file in capture mode 3, with one line of JSON before an op runs and one when it ends.

A signature describes a call without its tensors' values: it has the op, the tensors' shapes and dtypes, and the other
arguments. A `TensorTable` is the part of such a description that lists the input tensors, or the output tensors. The
text that all calls with one signature have in common is rendered once, as a template with a placeholder for each
tensor's address.

Warnings go to the same file through the library structlog. These lines do not, because structlog would add about half
to the cost of a call.
"""

import atexit
import os
from collections.abc import Sequence
from threading import Lock, get_ident
from time import time_ns
from typing import Any, TypeAlias

from msgspec import Raw

from optrace.model.record import Tensor
from optrace.recording.observers.repeats import RepeatShortcut
from optrace.recording.observers.running_call import RunningCall
from optrace.recording.signature.caches import SignatureCache
from optrace.recording.signature.signatures import OutputSignature, Signature
from optrace.recording.signature.tensor_table import TensorTable
from optrace.runtime import stack
from optrace.store.case_file import encode_json
from optrace.store.log.call_text import plain_arguments
from optrace.store.log.events import CalledEvent, RaisedEvent, ReturnedEvent

_CACHED_TEMPLATES = 4096
_ADDRESS_PLACEHOLDER: Any = Raw(b"\0")  # This byte never occurs in JSON. `Raw` is encoded as it is.

# An op's name, the JSON of its arguments that contain no tensor, and the template for its input tensors.
_InputTemplate: TypeAlias = tuple[str, Raw, bytes]


class JsonEventWriter:
    """An observer that appends JSON lines to the GEN_CASE_LOG file.

    For each call, optrace calls `begin`, and then either `end` or `abandon` with what `begin` returned: the op's name.
    """

    def __init__(self, path: str, max_bytes: int | None) -> None:
        from optrace.recording import json_log  # structlog is slow to import

        self.file = json_log.open_log(path, max_bytes)
        self.pid = os.getpid()
        self.unwritten_ends: list[RaisedEvent | ReturnedEvent] = []
        self._retry_lock = Lock()
        self._input_templates: SignatureCache[Signature, _InputTemplate] = SignatureCache(_CACHED_TEMPLATES)
        self._output_templates: SignatureCache[TensorTable, bytes] = SignatureCache(_CACHED_TEMPLATES)

    def begin(self, call: RunningCall) -> str:
        signature = call.signature
        op, arguments, template = self._input_templates.get(signature) or self._render_inputs(signature)
        tensors = Raw(template % tuple(call.input_addresses))
        event = CalledEvent(
            self.pid, op, call.number, get_ident(), time_ns(),
            call.parent_number, call.file, call.line, call.module, arguments, tensors, stack.current_step,
        )  # fmt: skip
        if self.unwritten_ends:
            self._retry_ends()
        self.file.write(event)
        return op

    def make_shortcut(self, call: RunningCall) -> RepeatShortcut | None:
        """Return an object that quickly logs the later calls that are like this one, which has just begun.

        Return None if no call with this signature has returned yet, since the outputs are then unknown.
        """
        outputs = call.signature.latest_outputs
        if outputs is None:
            return None
        inputs = self._input_templates.get(call.signature) or self._render_inputs(call.signature)
        return _EventShortcut(call, outputs, self, inputs)

    def end(self, call: RunningCall, op: str) -> None:
        event: RaisedEvent | ReturnedEvent
        now = time_ns()
        if call.raised is not None:
            event = RaisedEvent(self.pid, op, call.number, get_ident(), now, call.describe_error())
        else:
            template = self._output_templates.get(call.outputs) or self._render_outputs(call.outputs)
            tensors = Raw(template % tuple(call.output_addresses))
            event = ReturnedEvent(self.pid, op, call.number, get_ident(), now, tensors, call.stats)
        try:
            self.file.write(event)
        except OSError:  # a call with no end would look like a crash, so the end is written when the disk allows
            self.unwritten_ends.append(event)
            atexit.unregister(self._retry_ends_at_exit)
            atexit.register(self._retry_ends_at_exit)

    def _retry_ends(self) -> None:
        """Write the end lines that could not be written earlier. If this raises, the new call is not logged either."""
        with self._retry_lock:
            while self.unwritten_ends:
                self.file.write(self.unwritten_ends[0])
                del self.unwritten_ends[0]

    def _retry_ends_at_exit(self) -> None:
        """At exit, write the end lines that are still unwritten, or else count their calls as missing."""
        if os.getpid() != self.pid:
            return
        try:
            self._retry_ends()
        except OSError as error:
            for event in self.unwritten_ends:
                self.file.note_missing(error.strerror or type(error).__name__, event.op)

    def abandon(self, call: RunningCall, op: str) -> None:
        """Log nothing: the log has no kind of line for a call that optrace failed to record."""

    def _render_inputs(self, signature: Signature) -> _InputTemplate:
        # The plain arguments are those that contain no tensor.
        arguments = Raw(encode_json(plain_arguments(signature.record)))
        return self._input_templates.put(signature, (signature.op.name, arguments, _json_template(signature.tensors)))

    def _render_outputs(self, outputs: TensorTable) -> bytes:
        return self._output_templates.put(outputs, _json_template(outputs.tensors))


class _EventShortcut(RepeatShortcut):
    """Quickly logs the calls that repeat an earlier call. The base class recognises those calls."""

    def __init__(
        self, call: RunningCall, outputs: OutputSignature, writer: JsonEventWriter, inputs: _InputTemplate
    ) -> None:
        super().__init__(call, outputs)
        self._unwritten_ends = writer.unwritten_ends
        self._pid = writer.pid
        self._write = writer.file.write
        self._op, self._arguments, self._input_template = inputs
        self._output_template = _json_template(outputs.tensors)

    def _write_begin(self, call: RunningCall, addresses: list[int]) -> bool:
        if self._unwritten_ends:  # The writer must try those lines again first.
            return False
        event = CalledEvent(
            self._pid, self._op, call.number, get_ident(), time_ns(), call.parent_number, call.file, call.line,
            call.module, self._arguments, Raw(self._input_template % tuple(addresses)), stack.current_step,
        )  # fmt: skip
        self._write(event)
        return True

    def _write_end(self, number: int, results: Sequence[Any], addresses: tuple[int, ...]) -> bool:
        tensors = Raw(self._output_template % addresses)
        self._write(ReturnedEvent(self._pid, self._op, number, get_ident(), time_ns(), tensors))
        return True


def _json_template(tensors: dict[str, Tensor]) -> bytes:
    """Return a JSON list that describes the tensors, as a `%` format that takes their addresses."""
    rows = []
    for name, tensor in tensors.items():
        row = {"name": name, "dtype": tensor.dtype, "shape": tensor.shape, "device": tensor.device}
        row["extent"] = tensor.relative_byte_range  # the range of bytes that it covers, counted from its address
        row["address"] = _ADDRESS_PLACEHOLDER
        if tensor.strides:
            row["strides"] = tensor.strides
        rows.append(row)
    return encode_json(rows).replace(b"%", b"%%").replace(b"\0", b'"%#x"')
