"""Noting in a capture's logs which steps, modules and ranks were chosen, so that commands know what those leave out.

A `RecordedScope` is the part of a log's first line that says so. `tally` collects what the summary at exit says.
Importing this module imports NumPy.
"""

import time
from collections.abc import Iterator

from optrace.recording.observers.call_writer import folder_for
from optrace.recording.settings import Settings
from optrace.recording.tally import tally
from optrace.store.log.recorded_scope import StepRecount
from optrace.store.writers.call_log_writer import CallLogWriter
from optrace.store.writers.event_log_writer import EventLogWriter

_PARTIAL_STEP = "step 0 may lack calls, because steps were counted in another way before it ended"
_MISTAKEN_STEPS = "the log leaves out calls that turned out to belong to step 0, once steps were counted in another way"


def log_choice(settings: Settings) -> None:
    """Note the steps, modules and ranks that these settings choose, unless they choose all."""
    if settings.scope:
        for log in _logs_of(settings):
            log.scope.add_choices(settings.steps, settings.modules, settings.ranks)
            log.write_scope()


def log_recount(settings: Settings, start_time: int, last_counted_step: int) -> None:
    """Note that the calls since this time, in nanoseconds, all belong to step 0, though later steps were counted."""
    steps = settings.scope.steps
    is_chosen = 0 in steps or steps.has_signal
    is_partial = is_chosen and not all(step in steps for step in range(last_counted_step + 1))
    if is_partial:
        tally.add_fact("note on steps", _PARTIAL_STEP)
    elif not is_chosen:
        tally.add_fact("note on steps", _MISTAKEN_STEPS)
    for log in _logs_of(settings):
        log.scope.add_recount(StepRecount(start_time, time.time_ns(), is_chosen, is_partial))
        log.write_scope()


def _logs_of(settings: Settings) -> Iterator[CallLogWriter | EventLogWriter]:
    if settings.writes_cases:
        yield folder_for(settings).log
    if settings.mode == 3 and settings.log:  # mode 3 writes a log line for each call
        from optrace.recording import json_log  # structlog is slow to import

        yield json_log.writer_for(settings.log, settings.max_bytes)
