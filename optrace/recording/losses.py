"""Reporting the calls that a capture lacks, both in the summary at exit and in the logs on disk.

A dropped call is one that optrace failed to record. An invisible call ran where optrace cannot look, as in compiled
code.
"""

import os
from contextlib import suppress

from optrace.recording import notices
from optrace.recording.settings import Settings
from optrace.recording.summary_data import run_summary
from optrace.runtime.adapters.loading import FrameworkTooOld

_MOST_PENDING_NOTES = 100_000  # memory stays flat even if the disk is never reached

# The settings, reason and op of each missing call that is not yet counted on disk.
pending_notes: list[tuple[Settings, str, str]] = []
os.register_at_fork(after_in_child=pending_notes.clear)


def report_dropped(settings: Settings, op: str, error: BaseException) -> None:
    """Count a call that could not be recorded, and warn if it is the first with this cause."""
    cause = _cause_of(error)
    run_summary.dropped_calls[cause] += 1
    _note_on_disk(settings, cause, op)
    if run_summary.dropped_calls[cause] == 1:
        with suppress(Exception):  # whatever dropped the call, such as a lack of memory, may stop the warning too
            notices.say("warning", f"could not record {op} ({cause} at {_location_of(error)}); the program goes on")


def report_invisible_call(settings: Settings, what: str, op: str = "") -> None:
    """Count a call that could not be seen. `what` is a noun phrase, such as "the ops inside torch.cond"."""
    if settings.mode:  # mode 0 is off
        run_summary.unseen_calls[what] += 1
        _note_on_disk(settings, f"could not see {what}", op)


def _note_on_disk(settings: Settings, reason: str, op: str) -> None:
    """Count a missing call in the logs, now or as soon as they can be written."""
    if len(pending_notes) < _MOST_PENDING_NOTES:
        pending_notes.append((settings, reason, op))
    write_pending_notes()


def write_pending_notes() -> None:
    """Count on disk the missing calls that are not yet counted there. What fails is tried again the next time."""
    if not pending_notes:
        return
    with suppress(Exception):  # even the import may fail, if the program has used up its file descriptors
        from optrace.recording.observers.missing_calls import note_missing  # imports NumPy

        while pending_notes:
            note = pending_notes.pop()
            try:
                note_missing(*note)
            except Exception:
                pending_notes.append(note)
                raise


def _cause_of(error: BaseException) -> str:
    """Return the system's words for an error, or else its type. Its message may quote the program's data or secrets."""
    if isinstance(error, FrameworkTooOld):
        return str(error)  # It has only names and versions.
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
