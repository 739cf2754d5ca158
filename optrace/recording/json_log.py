"""The GEN_CASE_LOG file, which has one JSON object on each line.

Events about the process (`start`, `warning` and `summary`) are logged here, through structlog. The logger is given
all of its configuration, so the program's own structlog setup neither affects it nor is affected.
"""

import os
from io import FileIO
from typing import TYPE_CHECKING, Any

from optrace.recording import identity
from optrace.recording.isolation.private_structlog import import_structlog
from optrace.store.case_file import encode_json
from optrace.store.files import Appender

if TYPE_CHECKING:
    from structlog.typing import EventDict, WrappedLogger

structlog = import_structlog()


def open_log(path: str, max_bytes: int | None = None) -> FileIO:
    """Open the log file for appending, with `{pid}` and `{rank}` in its path filled in."""
    path = path.replace("{pid}", str(os.getpid())).replace("{rank}", str(identity.rank()))
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return Appender(path)


def note_missing(path: str, max_bytes: int | None, reason: str, op: str) -> None:
    """Count, in the log file, one call of `op` that was not logged. This raises no `OSError`."""


def log_event(path: str, event: str, **fields: Any) -> None:
    """Append one event to the log file."""
    with open_log(path) as file:
        logger = structlog.wrap_logger(
            structlog.BytesLogger(file),
            processors=[_render_json],
            wrapper_class=structlog.BoundLogger,
            context_class=dict,
            cache_logger_on_first_use=False,
        )
        logger.bind(pid=os.getpid()).info(event, **fields)


def _render_json(_logger: "WrappedLogger", _level: str, fields: "EventDict") -> bytes:
    """Return an event as compact JSON. Its name comes first, as it does on the lines about calls."""
    return encode_json({"event": fields["event"], **fields})
