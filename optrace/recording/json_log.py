"""The GEN_CASE_LOG file, which has one JSON object on each line.

Warnings and the summary are logged here, through structlog. The logger is given all of its configuration, so the
program's own structlog setup neither affects it nor is affected. This module also keeps the writers that add the lines
about calls to the same file. A run is a program with its child processes and ranks.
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
    """Return this process's writer of calls to the log file, and try to write the line that names its run."""
    for other_writer in list(_writers.values()):
        other_writer.close()  # A program may log to thousands of files in turn.
    writer = writer_for(path, max_bytes)
    with suppress(OSError):  # Each call tries again, and is reported as dropped if that fails.
        writer.start()
    return writer


def note_missing(path: str, max_bytes: int | None, reason: str, op: str) -> None:
    """Count, in the log file, one call of `op` that was not logged. If this raises, the call was not counted."""
    writer_for(path, max_bytes).note_missing(reason, op)


def writer_for(path: str, max_bytes: int | None) -> EventLogWriter:
    """Return this process's writer to the log file. Nothing is written yet."""
    path = _fill_in_path(path)
    process = ProcessInfo(identity.run_name(), identity.rank())
    folder = os.path.dirname(os.path.realpath(path))
    # The budget is the disk space that the whole run may take. An account charges one folder's writes to it.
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
    """Return an event as compact JSON. Its name comes first, as it does on the lines about calls."""
    return encode_json({"event": fields["event"], **fields})


def _close_logs() -> None:
    """Close the logs.

    The run's first process also deletes the ledger, the file that counts the disk space used by the run, if that would
    be left among the user's files.
    """
    for writer in list(_writers.values()):
        writer.close()
        if child_counts.is_summary_process():
            writer.account.budget.delete_unshared_ledger()


atexit.register(_close_logs)
os.register_at_fork(after_in_child=_writers.clear)
