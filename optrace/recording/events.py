"""Log events, on a structlog logger of optrace's own: the host program's logging is left alone."""

import os
import random
import sys
from threading import get_ident
from time import time_ns
from typing import Any, TypeAlias

from msgspec import Raw

from optrace.model.descriptor import format_tensor
from optrace.model.nodes import find_tagged, format_node
from optrace.model.record import Node, Tensor
from optrace.recording import identity
from optrace.recording.signature.signatures import Side, Signature
from optrace.runtime.bounded_cache import BoundedCache
from optrace.store.case_file import encode_json
from optrace.store.files import Appender
from optrace.store.log.entries import encode_lines
from optrace.store.log.events import CalledEvent, RaisedEvent, ReturnedEvent

# structlog imports rich, which draws from the program's own random stream as it loads.
_stream = random.getstate()
import structlog  # noqa: E402
from structlog.typing import EventDict  # noqa: E402

random.setstate(_stream)

_ADDRESS: Any = Raw(b"\0")  # never occurs in JSON


class Logger(structlog.BoundLoggerBase):
    def say(self, event: Any) -> None:
        self._logger(self._process_event("info", event, {})[0][0])

    def tell(self, event: str, **facts: Any) -> None:
        self.say({"event": event, "pid": os.getpid(), **facts})


def logger(path: str | None) -> Logger:
    """Writes JSON lines to the file, or else text to stderr. Each line goes out at once."""
    if path is None:
        return Logger(_to_stderr, [_as_text], {})
    path = path.replace("{pid}", str(os.getpid())).replace("{rank}", str(identity.rank()))
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return Logger(Appender(path).write, [_as_json], {})


# What is said of each call of a signature, rendered once: its arguments, and its tensors with a gap for each address.
_Wording: TypeAlias = tuple[Raw, bytes]


class Events:
    """Mode 3's lines: one before an op runs, and one when it ends."""

    def __init__(self, path: str | None) -> None:
        self._log, self._pid = logger(path), os.getpid()
        self._word = _in_json if path else _in_text
        self._wordings: BoundedCache[Side, _Wording] = BoundedCache(8192)
        if path:
            self._log.tell("start", run=identity.run(), rank=identity.rank(), time=time_ns())

    def call(
        self, signature: Signature, number: int, at: list[int], file: str, line: int, module: str, parent: int | None
    ) -> None:
        arguments, tensors = self._wordings.get(signature) or self._learn(signature, signature.record.named_arguments)
        op, placed = signature.op.name, Raw(tensors % tuple(at))
        self._log.say(
            CalledEvent(self._pid, op, number, get_ident(), time_ns(), parent, file, line, module, arguments, placed)
        )

    def returned(self, op: str, number: int, outputs: Side, at: list[int]) -> None:
        _, tensors = self._wordings.get(outputs) or self._learn(outputs, [])
        self._log.say(ReturnedEvent(self._pid, op, number, get_ident(), time_ns(), Raw(tensors % tuple(at))))

    def raised(self, op: str, number: int, error: str) -> None:
        self._log.say(RaisedEvent(self._pid, op, number, get_ident(), time_ns(), error))

    def _learn(self, side: Side, passed: list[tuple[str, Node]]) -> _Wording:
        arguments, tensors = self._word(
            {n: node for n, node in passed if not find_tagged(node, "tensor")}, side.tensors
        )
        return self._wordings.put(side, (Raw(arguments), tensors))


def _in_json(arguments: dict[str, Node], tensors: dict[str, Tensor]) -> tuple[bytes, bytes]:
    listed = [
        {"name": name, "dtype": t.dtype, "shape": t.shape, "device": t.device, "extent": t.extent, "address": _ADDRESS}
        | ({"strides": t.strides} if t.strides else {})
        for name, t in tensors.items()
    ]
    return encode_json(arguments), encode_json(listed).replace(b"%", b"%%").replace(b"\0", b'"%#x"')


def _in_text(arguments: dict[str, Node], tensors: dict[str, Tensor]) -> tuple[bytes, bytes]:
    plain = "".join(f" {name}={format_node(node)}" for name, node in arguments.items())
    listed = (f" {name}={format_tensor(t.dtype, t.shape, t.strides, 'cpu')} {t.device}" for name, t in tensors.items())
    return plain.encode(), "".join(f"{text.replace('%', '%%')} @%#x" for text in listed).encode()


def _to_stderr(line: bytes) -> None:
    sys.stderr.write(line.decode())
    sys.stderr.flush()


def _as_json(_: Any, __: str, entry: EventDict) -> bytes:
    return encode_lines((entry["event"],))


def _as_text(_: Any, __: str, entry: EventDict) -> bytes:
    step = entry["event"]
    opening = f"optrace: {step.__struct_config__.tag} {step.op} #{step.call} thread={step.thread}"
    if isinstance(step, RaisedEvent):
        return f"{opening} {step.error}\n".encode()
    return b"%b%b%b\n" % (opening.encode(), getattr(step, "arguments", b""), step.tensors)
