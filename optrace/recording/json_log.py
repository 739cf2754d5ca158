"""The log file that the user names in GEN_CASE_LOG, which has one JSON object on each line.

Warnings and the summary at exit are written to it through structlog. The logger gets all of its configuration from
here, so it is independent of how the program sets up structlog. The lines about calls go to the same file through an
`EventLogWriter`, of which this module keeps one for each path.

A run is one execution of a program, with all its child processes. `max_bytes` is the most disk space that the run may
use.
"""

import atexit
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from optrace.recording import child_counts, identity
from optrace.recording.isolation.private_structlog import import_structlog
from optrace.store.budget import DiskAccount, budget_for
from optrace.store.case_file import encode_json
from optrace.store.log.entries import ProcessInfo
from optrace.store.writers.event_log_writer import EventLogWriter

if TYPE_CHECKING:
    from structlog.typing import EventDict, WrappedLogger

structlog = import_structlog()


_writers: dict[str, EventLogWriter] = {}  # by path


def open_log(path: str, max_bytes: int | None = None) -> EventLogWriter:
    """Return this process's writer for the log file, and try to write the first line, which names the run."""
    for other_writer in list(_writers.values()):
        other_writer.close()  # This frees its file descriptor. A program may log to thousands of files in turn.
    writer = writer_for(path, max_bytes)
    # If this fails, the writer tries again for each call. A call that it cannot log is then reported to the user.
    with suppress(OSError):
        writer.start()
    return writer


def note_missing(path: str, max_bytes: int | None, reason: str, op: str) -> None:
    """Count, in the log file, one call of `op` that could not be logged. If this raises, nothing was counted."""
    writer_for(path, max_bytes).note_missing(reason, op)


def writer_for(path: str, max_bytes: int | None) -> EventLogWriter:
    """Return this process's writer to the log file. Nothing is written yet."""
    path = _fill_in_path(path)
    process = ProcessInfo(identity.run_name(), identity.rank())
    folder = os.path.dirname(os.path.realpath(path))
    # The budget is the disk space that the whole run may use. A `DiskAccount` counts one folder's writes against it.
    budget = budget_for(process.run, max_bytes, folder)
    if path not in _writers:
        _writers.setdefault(path, EventLogWriter(path, process, DiskAccount(folder, budget)))
    _writers[path].account.budget = budget
    return _writers[path]


def _fill_in_path(path: str) -> str:
    return path.replace("{pid}", str(os.getpid())).replace("{rank}", str(identity.rank()))


def log_event(path: str, event: str, **fields: Any) -> None:
    """Append one event to the log file."""
    path = _fill_in_path(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "ab", buffering=0) as file:
        logger = structlog.wrap_logger(
            structlog.BytesLogger(file),
            processors=[_render_json],
            wrapper_class=structlog.BoundLogger,
            context_class=dict,
            cache_logger_on_first_use=False,
        )
        logger.bind(pid=os.getpid()).info(event, **fields)


def _render_json(_logger: "WrappedLogger", _level: str, fields: "EventDict") -> bytes:
    """Return an event as compact JSON. The key "event" comes first, as it does on the lines about calls."""
    return encode_json({"event": fields["event"], **fields})


def _close_logs() -> None:
    """Close the log files.

    The run's processes count the disk space that they use in a file called the ledger. If that file would be left among
    the user's files, the process in which capture started deletes it.
    """
    for writer in list(_writers.values()):
        writer.close()
        if child_counts.is_summary_process():
            writer.account.budget.delete_unshared_ledger()


atexit.register(_close_logs)
os.register_at_fork(after_in_child=_writers.clear)
