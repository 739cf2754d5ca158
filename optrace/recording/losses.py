"""Reporting the calls that are missing from a recording, both in the summary at exit and in the logs on disk.

A missing call is either dropped or unseen. A dropped call is one that optrace tried and failed to record. An unseen
call ran where optrace cannot look, as in compiled code.
"""

import os
from contextlib import suppress

from optrace.recording import notices
from optrace.recording.settings import Settings
from optrace.recording.summary_data import run_summary
from optrace.runtime.adapters.loading import FrameworkTooOld

_MOST_CALLS_TO_LOG = 100_000  # limits the memory that is used if the logs can never be written

# The settings, reason and op of each missing call that is not yet counted in the logs.
missing_calls_to_log: list[tuple[Settings, str, str]] = []
os.register_at_fork(after_in_child=missing_calls_to_log.clear)


def report_dropped(settings: Settings, op: str, error: BaseException) -> None:
    """Count a call that could not be recorded, and warn if it is the first with this cause."""
    cause = _cause_of(error)
    run_summary.dropped_calls[cause] += 1
    _count_in_logs(settings, cause, op)
    if run_summary.dropped_calls[cause] == 1:
        with suppress(Exception):  # whatever dropped the call, such as a lack of memory, may stop the warning too
            notices.say("warning", f"could not record {op} ({cause} at {_location_of(error)}); the program goes on")


def report_unseen_call(settings: Settings, what: str, op: str = "") -> None:
    """Count a call that could not be seen. `what` is a noun phrase, such as "the ops inside torch.cond"."""
    if settings.mode:  # mode 0 is off
        run_summary.unseen_calls[what] += 1
        _count_in_logs(settings, f"could not see {what}", op)


def _count_in_logs(settings: Settings, reason: str, op: str) -> None:
    """Count a missing call in the logs, now or as soon as they can be written."""
    if len(missing_calls_to_log) < _MOST_CALLS_TO_LOG:
        missing_calls_to_log.append((settings, reason, op))
    log_missing_calls()


def log_missing_calls() -> None:
    """Count the calls of `missing_calls_to_log` in the logs. After a failure, the rest stay for the next try."""
    if not missing_calls_to_log:
        return
    with suppress(Exception):  # even the import may fail, if the program has used up its file descriptors
        from optrace.recording.observers.missing_calls import note_missing  # imports NumPy

        while missing_calls_to_log:
            missing_call = missing_calls_to_log.pop()
            try:
                note_missing(*missing_call)
            except Exception:
                missing_calls_to_log.append(missing_call)
                raise


def _cause_of(error: BaseException) -> str:
    """Return the operating system's description of an error, or else the name of its class.

    The error's own message is not used, because it may quote the program's data or secrets.
    """
    if isinstance(error, FrameworkTooOld):
        return str(error)  # This message has only a framework's name and versions.
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return os.strerror(error.errno)
    if isinstance(error, OSError) and type(error).__module__.startswith("optrace."):
        return str(error.strerror)
    return type(error).__name__


def _location_of(error: BaseException) -> str:
    """Return the file that an error is about, or else the line that raised it."""
    from traceback import walk_tb  # not needed while capture is off

    if isinstance(error, OSError) and error.filename:
        return str(error.filename)
    *_, (frame, line) = walk_tb(error.__traceback__)
    return f"{frame.f_code.co_filename}:{line}"
