"""The state that all calls share in one process of a *watch*, which judges a program's calls while it runs."""

from contextlib import suppress

from optrace.live.judging.copy_buffer import CopyBuffer, keep_as_spare
from optrace.live.judging.random_streams import RandomStreams
from optrace.live.nan.finder import NanFinder
from optrace.live.options import WatchOptions
from optrace.live.reporting.crash_note import CrashNotes
from optrace.live.reporting.failures import FailureReporter
from optrace.live.reporting.results import WatchResults
from optrace.live.reporting.shared_counts import SharedCounters
from optrace.live.reporting.unjudged import verdict_on_unjudged
from optrace.recording import notices
from optrace.replay.binding.program_scope import ProgramScope


class WatchState:
    """The results of a watch, and the objects that its calls share. A forked child makes a new one."""

    def __init__(self, options: WatchOptions, program_scope: ProgramScope) -> None:
        self.options = options
        # the program's `sys.path` and packages, which are kept apart from those of the user's kernels
        self.program_scope = program_scope
        folder = options.counts_folder  # If it is set, the counts are kept in files there, for the command to read.
        self.results = WatchResults() if folder is None else WatchResults(SharedCounters(folder).new_counter)
        self.reporter = FailureReporter(self.results)
        self.nan_finder = NanFinder(self.reporter) if options.nan else None
        self.random_streams = RandomStreams()  # saves and restores the program's random generators
        self.crash_notes = CrashNotes()  # keeps each running call on disk, so that it can be named after a crash
        # Each buffer has host memory for the copies of one call's inputs. Calls that overlap take one each.
        self.free_buffers: list[CopyBuffer] = []

    def count_unjudged(self, op: str, error: BaseException) -> None:
        """Count a call that this error kept from being judged."""
        verdict = verdict_on_unjudged(op, error)
        with suppress(OSError):  # The folder for the counts may be full, or gone.
            self.results.add(verdict)
        if verdict.needs_user_action or verdict.fails_the_command():
            notices.warn_once(f"{verdict.reason}; the program goes on")

    def finish(self) -> None:
        """Give the last verdict of the search for NaNs, close the files, and free all buffers but the largest."""
        try:
            if self.nan_finder is not None:
                self.nan_finder.finish()
        except Exception as error:  # noqa: BLE001 - the program must end as it would have
            self.count_unjudged("", error)  # The error belongs to no particular op.
        self.reporter.close()
        self.crash_notes.close()
        buffers, self.free_buffers = self.free_buffers, []
        if buffers:
            keep_as_spare(max(buffers, key=lambda buffer: buffer.size))  # The next watch can use it again.
