"""Log events, on a structlog logger of optrace's own: the host program's logging is left alone."""

import os
import random
import sys
from threading import get_ident
from time import time_ns
from typing import Any, NamedTuple

from msgspec import Raw

from optrace.model.descriptor import summarise
from optrace.model.nodes import show, tagged
from optrace.model.record import Node, Tensor
from optrace.recording import identity
from optrace.recording.signatures import Side, Signature
from optrace.runtime.memo import Memo
from optrace.store.call_log import encode_lines
from optrace.store.case_file import encode
from optrace.store.files import Appender

# structlog imports rich, which draws from the program's own random stream as it loads.
_stream = random.getstate()
import structlog  # noqa: E402
from structlog.typing import EventDict  # noqa: E402

random.setstate(_stream)

_ADDRESS: Any = Raw(b"\0")  # never occurs in JSON


class Logger(structlog.BoundLoggerBase):
    def say(self, event: str, facts: EventDict) -> None:
        """A dict, since keywords would be packed anew at each step on their way."""
        self._logger(*self._process_event("info", event, facts)[0])  # type: ignore[arg-type]


def logger(path: str | None) -> Logger:
    """Writes JSON lines to the file, or else text to stderr. Each line goes out at once."""
    if path is None:
        return Logger(_to_stderr, [_as_text], {})
    path = path.replace("{pid}", str(os.getpid())).replace("{rank}", str(identity.rank()))
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return Logger(Appender(path).write, [_as_json], {"event": None, "pid": os.getpid()})  # the event comes first


class _Wording(NamedTuple):
    """What is said of each call of a signature, rendered once."""

    arguments: Raw
    tensors: bytes  # with a gap for each address


class Events:
    """Mode 3's lines: one before an op runs, and one when it ends."""

    def __init__(self, path: str | None) -> None:
        self._say = logger(path).say
        self._word = _in_json if path else _in_text
        self._wordings: Memo[Side, _Wording] = Memo(8192)
        if path:
            self._say("start", {"run": identity.run(), "rank": identity.rank(), "time": time_ns()})

    def call(
        self, signature: Signature, number: int, at: list[int], file: str, line: int, module: str, parent: int | None
    ) -> None:
        arguments, tensors = self._wordings.get(signature) or self._learn(signature, signature.record.passed)
        self._say("call", {
            "op": signature.op.name, "call": number, "thread": get_ident(), "time": time_ns(), "parent": parent,
            "file": file, "line": line, "module": module, "arguments": arguments, "tensors": Raw(tensors % (*at,)),
        })  # fmt: skip

    def returned(self, op: str, number: int, outputs: Side, at: list[int]) -> None:
        tensors = Raw((self._wordings.get(outputs) or self._learn(outputs, [])).tensors % (*at,))
        self._say("return", {"op": op, "call": number, "thread": get_ident(), "time": time_ns(), "tensors": tensors})

    def raised(self, op: str, number: int, error: str) -> None:
        self._say("raise", {"op": op, "call": number, "thread": get_ident(), "time": time_ns(), "error": error})

    def _learn(self, side: Side, passed: list[tuple[str, Node]]) -> _Wording:
        arguments, tensors = self._word({n: node for n, node in passed if not tagged(node, "tensor")}, side.tensors)
        return self._wordings.put(side, _Wording(Raw(arguments), tensors))


def _in_json(arguments: dict[str, Node], tensors: dict[str, Tensor]) -> tuple[bytes, bytes]:
    listed = [
        {"name": name, "dtype": t.dtype, "shape": t.shape, "device": t.device, "extent": t.extent, "address": _ADDRESS}
        | ({"strides": t.strides} if t.strides else {})
        for name, t in tensors.items()
    ]
    return encode(arguments), encode(listed).replace(b"%", b"%%").replace(b"\0", b'"%#x"')


def _in_text(arguments: dict[str, Node], tensors: dict[str, Tensor]) -> tuple[bytes, bytes]:
    plain = "".join(f" {name}={show(node)}" for name, node in arguments.items())
    listed = (f" {name}={summarise(t.dtype, t.shape, t.strides, 'cpu')} {t.device}" for name, t in tensors.items())
    return plain.encode(), "".join(f"{text.replace('%', '%%')} @%#x" for text in listed).encode()


def _to_stderr(line: bytes) -> None:
    sys.stderr.write(line.decode())
    sys.stderr.flush()


def _as_json(_: Any, __: str, event: EventDict) -> bytes:
    return encode_lines((event,))


def _as_text(_: Any, __: str, event: EventDict) -> bytes:
    opening = f"optrace: {event['event']} {event['op']} #{event['call']} thread={event['thread']}"
    if "error" in event:
        return f"{opening} {event['error']}\n".encode()
    return b"%b%b%b\n" % (opening.encode(), event.get("arguments", b""), event["tensors"])
