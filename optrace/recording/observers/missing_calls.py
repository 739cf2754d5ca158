"""Counting on disk the calls that could not be recorded, so that later commands know that a recording is incomplete."""

from optrace.recording.observers.call_writer import folder_for
from optrace.recording.settings import Settings


def note_missing(settings: Settings, reason: str, op: str) -> None:
    """Count one missing call of `op` in the folder of cases and in the log file, as far as the settings use those.

    `op` is empty if the op is not known.
    """
    if settings.writes_cases:
        folder_for(settings).note_missing(reason, op)
    if settings.mode == 3 and settings.log:  # mode 3 writes a log line for each call
        from optrace.recording import json_log  # structlog is slow to import

        json_log.note_missing(settings.log, settings.max_bytes, reason, op)
