"""What all the calls of one watch share, in one process.

A *crash note* is a pair of files that keeps one running call on disk. A *buffer* is host memory for the copies of one
call's inputs. Both are used again by later calls. Calls that overlap, in threads or inside each other, get their own.

A *watch* judges a program's calls while it runs. A `LiveCall` is one such call, and `DescribedInputs` has its signature
and its tensors. An *unfinished* case has no values and no result. `RandomStreams` saves and restores the program's
random generators. A verdict `is_blocked` if something that the user should fix kept the call from being judged.
"""

from contextlib import suppress

from optrace.live.judging.copy_buffer import CopyBuffer
from optrace.live.judging.random_streams import RandomStreams
from optrace.live.live_call import DescribedInputs, LiveCall
from optrace.live.nan.finder import NanFinder
from optrace.live.options import WatchOptions
from optrace.live.reporting.crash_note import CrashNote, unfinished_case_of
from optrace.live.reporting.failures import FailureReporter, call_numbers
from optrace.live.reporting.results import WatchResults
from optrace.live.reporting.shared_counts import SharedCounters
from optrace.live.reporting.unjudged import verdict_on_unjudged
from optrace.recording import notices
from optrace.recording.signature.caches import SignatureCache
from optrace.recording.signature.signatures import Signature
from optrace.replay.binding.program_scope import ProgramScope

# The buffer of the latest watch that has ended. New pages for the next one can take as long as a model's whole step.
_spare_buffers: list[CopyBuffer] = []


class WatchState:
    """The results of a watch, and the things that its calls take turns to use. A forked child makes a new one."""

    def __init__(self, options: WatchOptions, program_scope: ProgramScope) -> None:
        self.options = options
        self.program_scope = program_scope  # tells the program's imports from those of the user's kernels
        folder = options.counts_folder
        self.results = WatchResults() if folder is None else WatchResults(SharedCounters(folder).new_counter)
        self.reporter = FailureReporter(self.results)
        self.nan_finder = NanFinder(self.reporter) if options.nan else None
        self.random_streams = RandomStreams()
        self._free_buffers: list[CopyBuffer] = []
        self._free_notes: list[CrashNote] = []
        self._all_notes: list[CrashNote] = []
        self._unfinished_cases: SignatureCache[Signature, bytes] = SignatureCache(4096)
        self._can_write_notes = True

    def take_buffer(self) -> CopyBuffer:
        for buffers in (self._free_buffers, _spare_buffers):
            try:
                return buffers.pop()
            except IndexError:  # Another thread could take the last one between a test and `pop`.
                continue
        return CopyBuffer()

    def note_running(self, call: LiveCall, inputs: DescribedInputs) -> CrashNote | None:
        """Put the call's signature on disk. Return the note for `release`, or None if none could be written."""
        signature = inputs.signature
        case = self._unfinished_cases.get(signature) or self._unfinished_cases.put(
            signature, unfinished_case_of(signature)
        )
        try:
            note: CrashNote | None = self._free_notes.pop()
        except IndexError:
            note = None
        if note is None or note.capacity < len(case):
            note = self._replace_note(note, call, len(case))
        if note is not None:
            note.write(next(call_numbers), call.op.name, case, inputs.addresses, call.place())
        return note

    def _replace_note(self, too_small: CrashNote | None, call: LiveCall, case_bytes: int) -> CrashNote | None:
        if too_small is not None:
            self._all_notes.remove(too_small)
            too_small.close()
        if not self._can_write_notes:
            return None
        try:
            note = CrashNote(call.settings.folder, case_bytes)
        except OSError as error:
            self._can_write_notes = False
            notices.warn_once(f"if the process crashes, watch cannot name the call: {error}")
            return None
        self._all_notes.append(note)
        return note

    def release(self, buffers: list[CopyBuffer], note: CrashNote | None) -> None:
        """Take back what a call has used, now that it has ended."""
        self._free_buffers += reversed(buffers)
        if note is not None:
            note.erase()
            self._free_notes.append(note)

    def count_unjudged(self, op: str, error: BaseException) -> None:
        """Count a call that this error kept from being judged."""
        verdict = verdict_on_unjudged(op, error)
        with suppress(OSError):  # The folder for the counts may be full, or gone.
            self.results.add(verdict)
        if verdict.is_blocked or verdict.fails():
            notices.warn_once(f"{verdict.reason}; the program goes on")

    def finish(self) -> None:
        """Give the last verdict of the search for NaNs, delete the crash notes, and free the buffers."""
        try:
            if self.nan_finder is not None:
                self.nan_finder.finish()
        except Exception as error:  # noqa: BLE001 - the program must end as it would have
            self.count_unjudged("", error)
        self.reporter.close()
        self._can_write_notes = False
        self._retire_buffers()
        idle_notes, self._free_notes = self._free_notes, []
        for note in self._all_notes:
            if note in idle_notes:
                note.close()
            else:  # Another thread is still in its call.
                note.delete()
        self._all_notes = []

    def _retire_buffers(self) -> None:
        buffers, self._free_buffers = self._free_buffers, []
        if buffers:
            largest = max(buffers, key=lambda buffer: buffer.size)
            largest.rest()  # The system may take its pages back meanwhile.
            _spare_buffers[:] = [largest]
