"""Starting the watch in each process of a program that `optrace watch` runs.

The watcher is the object that judges calls. It imports NumPy and the user's kernels, which could change a program that
has yet to set variables such as OMP_NUM_THREADS. So it is made only at the first call of an op, and this module
imports only the standard library.

`observe_process` passes all the process's calls to a `CallInterceptor`, whose `begin` may return an `Interception`: an
object that is told when the call ends. `report_missed_calls` reports work that could not be watched. `run_summary`
collects what the summary at exit says. A *step* is one turn of the program's main loop.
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
    """A receiver of the program's calls, which makes the watcher at the first one, and passes all on to it."""

    def __init__(self, options: WatchOptions) -> None:
        self._options = options
        self._program_scope = ProgramScope.current()  # tells the program's imports from those of the user's kernels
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
        return self._load().begin(*arguments, **keywords)

    def report_missed_calls(self, what: str) -> None:
        self._load().report_missed_calls(what)

    def finish(self) -> None:
        report_unrecorded_compiled_runs()  # tells this object of the ops that ran inside `torch.compile`
        if self._watcher is not None:
            self._watcher.finish()


def start_from_environment() -> None:
    """Watch all the calls of this process, with the options that `optrace watch` has put into its variable."""
    watcher = _LazyWatcher(WatchOptions.from_text(os.environ[WATCH_VARIABLE]))
    run_summary.is_watched = True  # The command's summary says how steps were counted, and which calls were left out.
    observe_process(watcher)
    atexit.register(watcher.finish)
