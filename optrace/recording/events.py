"""Log events, on a structlog logger of optrace's own: the host program's logging is left alone."""

import os
import sys
from typing import Any

import structlog
from structlog.typing import EventDict, FilteringBoundLogger

from optrace.model.descriptor import summarise
from optrace.model.nodes import show
from optrace.recording import identity
from optrace.store.call_log import encode_lines
from optrace.store.files import Appender


class _Sink:
    def __init__(self, write: Any) -> None:
        self.info = write


def logger(path: str | None) -> FilteringBoundLogger:
    """Writes JSON lines to the file, or else text to stderr. Each line goes out at once."""
    if path is None:
        sink, render = _Sink(_to_stderr), _as_text
    else:
        path = path.replace("{pid}", str(os.getpid())).replace("{rank}", str(identity.rank()))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        sink, render = _Sink(Appender(path).write), _as_json
    return structlog.make_filtering_bound_logger(0)(sink, [render], {})  # type: ignore[call-arg]


def _to_stderr(line: bytes) -> None:
    sys.stderr.write(line.decode())
    sys.stderr.flush()


def _as_json(_: Any, __: str, event: EventDict) -> bytes:
    return encode_lines((event,))


def _as_text(_: Any, __: str, event: EventDict) -> bytes:
    words = [f"optrace: {event['event']} {event['op']} #{event['call']} thread={event['thread']}"]
    words += [f"{name}={show(node)}" for name, node in event.get("arguments", {}).items()]
    for t in event["tensors"]:
        words.append(
            f"{t['name']}={summarise(t['dtype'], t['shape'], t.get('strides'), 'cpu')} {t['device']} @{t['address']}"
        )
    if "error" in event:
        words.append(event["error"])
    return f"{' '.join(words)}\n".encode()
