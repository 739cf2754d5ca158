"""Writing the scope to a recording's logs, so that the commands which read them know which calls were left out.

The scope is the user's choice of steps (turns of the program's main loop), modules (layers of the model) and ranks
(processes of a distributed job). A *recount* happens when a better way to count steps appears, such as the program's
first call of `optrace.step()`. All earlier calls then belong to step 0.

Importing this module imports NumPy.
"""

import time
from collections.abc import Iterator

from optrace.recording.observers.call_writer import folder_for
from optrace.recording.settings import Settings
from optrace.recording.summary_data import run_summary
from optrace.store.log.recorded_scope import StepRecount
from optrace.store.writers.call_log_writer import CallLogWriter
from optrace.store.writers.event_log_writer import EventLogWriter

_PARTIAL_STEP_NOTE = "step 0 may lack calls, because steps were counted in another way before it ended"
_MISTAKEN_STEPS_NOTE = (
    "the log leaves out calls that turned out to belong to step 0, once steps were counted in another way"
)


def log_scope(settings: Settings) -> None:
    """Write the scope of these settings to their logs, unless the user has chosen no scope."""
    if settings.scope:
        for log in _logs_of(settings):
            log.scope.add_choices(settings.steps, settings.modules, settings.ranks)
            log.write_scope()


def log_recount(settings: Settings, start_time: int, last_counted_step: int) -> None:
    """Write to the logs that all the calls since `start_time`, in nanoseconds, belong to step 0.

    Before the recount, those calls were counted as the steps from 0 to `last_counted_step`.
    """
    steps = settings.scope.steps
    # `--steps signal` records whichever step follows a SIGUSR2, so it may choose any step.
    is_step_0_chosen = 0 in steps or steps.has_signal
    is_step_0_partial = is_step_0_chosen and not all(step in steps for step in range(last_counted_step + 1))
    if is_step_0_partial:
        run_summary.note("note on steps", _PARTIAL_STEP_NOTE)
    elif not is_step_0_chosen:
        run_summary.note("note on steps", _MISTAKEN_STEPS_NOTE)
    for log in _logs_of(settings):
        log.scope.add_recount(StepRecount(start_time, time.time_ns(), is_step_0_chosen, is_step_0_partial))
        log.write_scope()


def _logs_of(settings: Settings) -> Iterator[CallLogWriter | EventLogWriter]:
    """Yield the writer of each log that these settings use: the one beside the cases, and the GEN_CASE_LOG file."""
    if settings.writes_cases:
        yield folder_for(settings).log
    if settings.mode == 3 and settings.log:  # mode 3 writes a log line for each call
        from optrace.recording import json_log  # structlog is slow to import

        yield json_log.writer_for(settings.log, settings.max_bytes)
