"""Putting calls on disk: each as a case, and as a `begin` and an `end` line in the call log.

Mode 1 writes cases without values, and mode 2 with values. An op that has a `+` in GEN_CASE_OP_NAME keeps its values,
and mode 3 writes only those. Before a call runs, its inputs are written as an *unfinished* case, unless an earlier case
on disk has the same inputs. The outcome is added afterwards.
"""

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import get_ident
from time import time_ns
from typing import Any

from optrace.recording import identity, notices
from optrace.recording.observers.case_in_progress import CaseInProgress, CaseOnDisk
from optrace.recording.observers.case_writer import CaseWriter
from optrace.recording.observers.repeats import RepeatShortcut
from optrace.recording.observers.running_call import RunningCall
from optrace.recording.settings import Settings
from optrace.recording.signature.signatures import OutputSignature
from optrace.runtime import stack
from optrace.runtime.adapters.launch_precision import LaunchWatch
from optrace.store.budget import PAST_DISK_LIMIT, budget_for
from optrace.store.folder import CaseFolder, open_folder
from optrace.store.log.entries import CallBegin, CallEnd, ProcessInfo


def folder_for(settings: Settings) -> CaseFolder:
    """Return the folder in which this process records under these settings."""
    process = ProcessInfo(identity.run_name(), identity.rank())
    # The budget is the disk space that the whole run may take.
    budget = budget_for(process.run, settings.max_bytes, _shared_folder() or settings.folder)
    return open_folder(settings.folder, process, budget, notices.warn_once)


def _shared_folder() -> str | None:
    """Return the folder in GEN_CASE_DIR if the whole run shares it. A `capture` block may record elsewhere."""
    directory = os.environ.get("GEN_CASE_DIR")
    if directory and os.path.isabs(directory) and identity.RUN_VARIABLE in os.environ:
        return Settings(dir=directory).folder
    return None


def _finish_capture(cases: CaseWriter, pid: int) -> None:
    """Make sure that the cases which the log names are on disk. A forked child leaves that to its parent."""
    if os.getpid() == pid:
        with suppress(OSError):  # Readers of the log report a case that is missing.
            cases.restore_lost_cases()


class CallWriter:
    """A `CallObserver` that writes each call to the `gen_case` folder before it runs, so that it outlives a crash."""

    def __init__(self, settings: Settings) -> None:
        self._mode = settings.mode
        self._folder = folder_for(settings)
        self._folder.add_user(self)  # keeps the folder's files open while this writer exists
        self._append = self._folder.log.append
        self._cases = CaseWriter(self._folder, settings)
        self._has_seen_fault = False
        weakref.finalize(self, _finish_capture, self._cases, os.getpid())  # It also runs at exit.

    def begin(self, call: RunningCall) -> CaseInProgress | None:
        """Write the call's inputs and its `begin` line. Return None if the call is not to be written."""
        if self._mode == 2 or call.selection.wants_values:
            case = self._begin_with_values(call)
            now = time_ns()  # Writing the values is not part of the call's time.
        elif self._mode == 1:
            now = time_ns()
            case = self._cases.begin_without_values(call.signature, "mode 1", now)
            if case.unfinished is not None:  # A file was written, which is not part of the call's time either.
                now = time_ns()
        else:
            return None
        entry = CallBegin(
            call.number, now, get_ident(), call.signature.op.name, case.id, call.input_addresses,
            call.file, call.line, call.module, call.parent_number, stack.current_step,
        )  # fmt: skip
        try:
            self._append(entry)
        except BaseException:
            self._cases.abandon(case)
            raise
        return case

    def _begin_with_values(self, call: RunningCall) -> CaseInProgress:
        call.track_stored_tensors()  # tensors that the call puts into its arguments will count as outputs
        call.wait_for_input_copies()
        case = self._cases.begin(call.signature, call.input_tensors(), time_ns(), call.find_rows())
        if case.why_no_values is None:
            call.mark_values_kept(outputs_too=case.why_no_outputs is None)
            if case.earlier_case is None:  # A call that repeats a case on disk is spared the cost.
                case.launch_watch = LaunchWatch(case.signature.record.meta)
        return case

    def _begin_again_with_meta(self, call: RunningCall, case: CaseInProgress, meta: dict[str, Any]) -> CaseInProgress:
        """Return a case with these notes, in place of this one. Later calls of the signature begin with them."""
        call.signature.set_meta(meta)
        case.signature.set_meta(meta)  # This is a copy if the case keeps only some rows of a tensor.
        return self._cases.begin_again(case, case.signature, time_ns())

    def repeat_of(self, call: RunningCall) -> RepeatShortcut | None:
        """Return a shortcut for calls like this one, which has just begun, if their case without values is on disk."""
        case: CaseInProgress | None = call.observer_state
        if case is None or case.earlier_case is None or case.earlier_outputs is None:
            return None
        return CaseRepeat(call, case.earlier_outputs, case.earlier_case, self._cases, self._append)

    def end(self, call: RunningCall, case: CaseInProgress) -> None:
        """Finish the case with the call's outcome, and write its `end` line."""
        try:
            case_id: str | None
            if case.launch_watch is not None:
                new_meta = case.launch_watch.stop()
                if new_meta is not None and call.raised is None:  # The launches used other precisions than noted.
                    case = self._begin_again_with_meta(call, case, new_meta)
            if call.signature.record.random and not case.signature.record.random:
                case = self._cases.begin_again(case, case.signature.copy_marked_random, time_ns())
            if call.raised is not None:
                if call.has_faulted and not self._has_seen_fault:
                    self._keep_fatal_call(call, case)
                    return
                case_id = self._cases.finish_raised(case, call.describe_error())
            elif call.outputs is case.earlier_outputs:  # The case on disk describes these outputs too.
                case_id = case.id
            elif case.why_no_values is not None:
                case_id = self._cases.finish_without_values(case, call.outputs)
            else:
                case_id = self._cases.finish(case, call.outputs, call.input_tensors(), call.output_tensors())
            addresses = call.output_addresses if call.raised is None else []
            entry = CallEnd(call.number, time_ns(), case_id, addresses, call.raised is not None, stats=call.stats)
            if case_id is None:
                entry.omitted = PAST_DISK_LIMIT
                notices.warn_once(f"{PAST_DISK_LIMIT}; a new case is kept only while its call runs")
            self._append(entry)
        except BaseException:
            self.abandon(call, case)
            raise

    def _keep_fatal_call(self, call: RunningCall, case: CaseInProgress) -> None:
        """Leave a call that has faulted its device unfinished, as a crash would.

        A fault lasts, so the device reports it again for later calls. Those are recorded as having raised it.
        """
        self._has_seen_fault = True
        self._cases.leave_unfinished(case)
        error = call.describe_error().partition("\n")[0]
        notices.say("warning", f"the device faulted during {call.signature.op.name} ({error}); its case is {case.id}")

    def abandon(self, call: RunningCall, case: CaseInProgress) -> None:
        """Delete the unfinished case, and log an end that names no case, so that it does not look like a crash."""
        with suppress(OSError):
            self._cases.abandon(case)
        entry = CallEnd(call.number, time_ns(), None, [], call.raised is not None)
        self._folder.log.append_when_possible(entry)


class CaseRepeat(RepeatShortcut):
    """A shortcut that logs the calls whose case, which has no values, is on disk already."""

    def __init__(
        self,
        call: RunningCall,
        outputs: OutputSignature,
        on_disk: CaseOnDisk,
        cases: CaseWriter,
        append: Callable[[CallBegin | CallEnd], None],
    ) -> None:
        super().__init__(call, outputs)
        self._op = call.signature.op.name
        self._on_disk = on_disk
        self._index = cases.index
        self._append = append

    def _write_begin(self, call: RunningCall, addresses: list[int]) -> bool:
        now = time_ns()
        on_disk = self._on_disk
        # From time to time, check that the case is still on disk, and that no later call has had other outputs.
        if on_disk.is_due_at_use(now) and (on_disk.is_outdated or not self._index.is_still_on_disk(on_disk, now)):
            return False
        entry = CallBegin(
            call.number, now, get_ident(), self._op, on_disk.id, addresses,
            call.file, call.line, call.module, call.parent_number, stack.current_step,
        )  # fmt: skip
        self._append(entry)
        return True

    def _write_end(self, number: int, results: Sequence[Any], addresses: tuple[int, ...]) -> bool:
        self._append(CallEnd(number, time_ns(), self._on_disk.id, [*addresses]))
        return True
