"""`optrace log --follow`: listing a run's calls as they are made, until the run ends.

A *run* is one execution of a recorded program. A `CallSource` reads its logs, and returns each call twice: without an
`end` when the call begins, and with an `end` when it ends.

Calls are listed in the order in which they began, so each call *waits* until all earlier calls have ended. A *slow*
call is one that has run for so long that later calls stop waiting for it.
"""

import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from optrace.cli.output import complain
from optrace.model.errors import CaseError, UsageError
from optrace.recording.child_counts import is_process_running
from optrace.recording.identity import first_pid_of
from optrace.store.log.event_log import EventLog, is_event_log
from optrace.store.log.following.sources import CallSource, EventSource, FolderSource
from optrace.store.log.logged_call import LoggedCall, LoggedProcess
from optrace.store.log.runs import find_logs, logs_of_run

_POLL_SECONDS = 0.1
_SLOW_CALL_NANOSECONDS = 10**9  # A call that takes longer is shown while it runs, since it may be stuck.
_MOST_WAITING_CALLS = 10_000


class RunFollower:
    """Follows the named run, or else the latest. If there is none yet, creating a follower waits for one."""

    def __init__(self, path: Path, run: str | None, shows_running_calls: bool) -> None:
        """With `shows_running_calls`, a slow call is returned while it runs, and again when it ends."""
        self.run = _wait_for_run(path, run)
        self.has_ended = False  # whether the run's processes are gone
        # An event log is one file that all processes share. Otherwise each process has a log in a folder.
        self._source: CallSource = EventSource(path, self.run) if is_event_log(path) else FolderSource(path, self.run)
        self._shows_running_calls = shows_running_calls
        # Both tables are keyed by the call's process, and by `begin.call`, which is the call's number in that process.
        self._waiting: OrderedDict[tuple[LoggedProcess, int], LoggedCall] = OrderedDict()
        self._slow_calls: dict[tuple[LoggedProcess, int], LoggedCall] = {}  # slow calls that have not ended

    def read_available(self) -> Iterator[LoggedCall]:
        """Yield the calls that the logs have at present, and that were not yielded before."""
        start_time = time.time_ns()
        while (new_calls := self._source.read_new_calls()) is not None:
            for call in new_calls:
                key = (call.process, call.begin.call)
                self._slow_calls.pop(key, None)
                self._waiting[key] = call
            yield from self._release_calls(slow_if_begun_before=0)
            # Stop after catching up, since a busy program would keep this loop going for ever.
            if new_calls and new_calls[-1].begin.time > start_time:
                return
        if self._is_any_process_running():
            yield from self._release_calls(slow_if_begun_before=start_time - _SLOW_CALL_NANOSECONDS)

    def read_later(self) -> Iterator[list[LoggedCall]]:
        """Yield the new calls from time to time. Stop when the run has ended, or at Ctrl-C."""
        with suppress(KeyboardInterrupt):
            while self._is_any_process_running():
                time.sleep(_POLL_SECONDS)
                yield list(self.read_available())
            last_calls = list(self.read_available())
            self.has_ended = True
            yield [*last_calls, *self._slow_calls.values(), *self._waiting.values()]

    def _release_calls(self, slow_if_begun_before: int) -> Iterator[LoggedCall]:
        """Yield the waiting calls in order, up to the first that is still running and is not slow."""
        while self._waiting:
            key, call = next(iter(self._waiting.items()))
            is_slow = call.begin.time < slow_if_begun_before or len(self._waiting) > _MOST_WAITING_CALLS
            if call.end is None and not is_slow:
                return
            del self._waiting[key]
            if call.end is None:
                self._slow_calls[key] = call
            if call.end is not None or self._shows_running_calls:
                yield call

    def _is_any_process_running(self) -> bool:
        """Return False if the run is known to have ended. That cannot be known of a run on other machines."""
        # The run's name may contain the id of its first process, which may not have logged any call.
        pids = [*self._source.pids, first_pid_of(self.run)]
        return self._source.has_other_hosts or any(is_process_running(pid) for pid in pids if pid is not None)


def _wait_for_run(path: Path, run: str | None) -> str:
    """Return the name of the run to follow, after waiting until it has begun a log."""
    is_announced = False
    while True:
        try:
            return EventLog(path, run).run if is_event_log(path) else logs_of_run(find_logs(path), run)[0].run
        except (CaseError, UsageError) as error:
            if not is_announced:
                complain(f"{error}; waiting for it")
            is_announced = True
            time.sleep(_POLL_SECONDS)
