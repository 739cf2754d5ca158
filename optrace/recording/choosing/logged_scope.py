"""Noting in a capture's logs which steps, modules and ranks were chosen, so that commands know what those leave out.

A step is one turn of the program's main loop. A *recount* happens when a better way to count steps shows up, and all
earlier calls then belong to step 0. Importing this module imports NumPy.
"""

import time
from collections.abc import Iterator

from optrace.recording.observers.call_writer import folder_for
from optrace.recording.settings import Settings
from optrace.recording.summary_data import run_summary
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
    is_chosen = 0 in steps or steps.has_signal  # `--steps signal` may choose any step
    is_partial = is_chosen and not all(step in steps for step in range(last_counted_step + 1))
    if is_partial:
        run_summary.note("note on steps", _PARTIAL_STEP)
    elif not is_chosen:
        run_summary.note("note on steps", _MISTAKEN_STEPS)
    for log in _logs_of(settings):
        log.scope.add_recount(StepRecount(start_time, time.time_ns(), is_chosen, is_partial))
        log.write_scope()


def _logs_of(settings: Settings) -> Iterator[CallLogWriter | EventLogWriter]:
    """Yield the writer of each log that these settings use: in the folder of cases, and in GEN_CASE_LOG."""
    if settings.writes_cases:
        yield folder_for(settings).log
    if settings.mode == 3 and settings.log:  # mode 3 writes a log line for each call
        from optrace.recording import json_log  # structlog is slow to import

        yield json_log.writer_for(settings.log, settings.max_bytes)
