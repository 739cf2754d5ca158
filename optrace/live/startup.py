"""Starting to judge calls in each process of a program that `optrace watch` runs.

The `Watcher` judges the calls. It imports NumPy and the user's kernels, which could change a program that has not yet
set variables such as OMP_NUM_THREADS. So the watcher is made only at the first call of an op, and this module imports
no third-party package.
"""

from __future__ import annotations

import atexit
import os
import threading
from typing import TYPE_CHECKING, Any

from optrace.live.options import WATCH_VARIABLE, WatchOptions
from optrace.recording.control import observe_process
from optrace.recording.observers.interceptor import CallInterceptor, Interception
from optrace.recording.summary_data import run_summary
from optrace.recording.wrapping.compiled_ops import report_unrecorded_compiled_runs
from optrace.replay.binding.program_scope import ProgramScope

if TYPE_CHECKING:
    from optrace.live.watcher import Watcher


class _LazyWatcher(CallInterceptor):
    """A stand-in that makes the real `Watcher` when it is first needed, and passes each call on to it."""

    def __init__(self, options: WatchOptions) -> None:
        self._options = options
        # the program's `sys.path` and packages, which are kept apart from those of the user's kernels
        self._program_scope = ProgramScope.current()
        self._watcher: Watcher | None = None
        self._lock = threading.RLock()

    def _load(self) -> Watcher:
        from optrace.live.watcher import Watcher

        with self._lock:
            if self._watcher is None:
                self._watcher = Watcher(self._options, self._program_scope)
                vars(self)["begin"] = self._watcher.begin  # Later calls skip this object, which makes each quicker.
            return self._watcher

    def begin(self, *arguments: Any, **keywords: Any) -> Interception | None:
        """Get ready for a call of an op. Return an object that must be told when the call ends, or None."""
        return self._load().begin(*arguments, **keywords)

    def report_missed_calls(self, what: str) -> None:
        """Count calls that ran where they could not be watched. `what` describes them for the user."""
        self._load().report_missed_calls(what)

    def finish(self) -> None:
        """End the watch, when the process exits."""
        report_unrecorded_compiled_runs()  # This reaches `report_missed_calls` if ops ran inside compiled code.
        if self._watcher is not None:
            self._watcher.finish()


def start_from_environment() -> None:
    """Watch all the calls of this process, with the options that `optrace watch` has put into the environment."""
    watcher = _LazyWatcher(WatchOptions.from_text(os.environ[WATCH_VARIABLE]))
    # With this, the process notes how steps were counted and which calls were left out, for the command's summary.
    run_summary.is_watched = True
    observe_process(watcher)  # From here on, the watcher gets every call of an op.
    atexit.register(watcher.finish)
