"""Putting calls on disk: each as a case file, and as a `begin` and an `end` line in the folder's log of calls.

Capture mode 1 writes cases without the tensors' values, and mode 2 with them. The user can also ask for one op's values
in any mode, with `+name` in GEN_CASE_OP_NAME. Mode 3 writes cases only for such ops.

Before a call runs, its inputs are written as an *unfinished* case, unless an *earlier* case on disk has the same
inputs. The outputs or the error are added afterwards. A signature describes a call without its tensors' values: it has
the op, the tensors' shapes and dtypes, and the other arguments.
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
from optrace.runtime.adapters.launch_precision import LaunchWatch, notes_with_launch_dtypes
from optrace.store.budget import PAST_DISK_LIMIT, budget_for
from optrace.store.folder import CaseFolder, open_folder
from optrace.store.log.entries import CallBegin, CallEnd, ProcessInfo


def folder_for(settings: Settings) -> CaseFolder:
    """Return the `CaseFolder` that writes this process's cases and log of calls under these settings."""
    process = ProcessInfo(identity.run_name(), identity.rank())
    # The budget is the disk space that the run may use. A run is the program with all its child processes.
    budget = budget_for(process.run, settings.max_bytes, _shared_folder() or settings.folder)
    return open_folder(settings.folder, process, budget, notices.warn_once)


def _shared_folder() -> str | None:
    """Return the folder of cases in GEN_CASE_DIR if all of the program's processes share it, and otherwise None.

    It can differ from `settings.folder`, because a `capture` block may record elsewhere.
    """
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
    """An observer that writes each call to the `gen_case` folder before it runs, so that a crash cannot lose it."""

    def __init__(self, settings: Settings) -> None:
        self._mode = settings.mode
        self._folder = folder_for(settings)
        self._folder.add_user(self)  # keeps the folder's files open while this writer exists
        self._append_to_log = self._folder.log.append
        self._cases = CaseWriter(self._folder, settings)
        self._has_seen_fault = False  # whether a device has reported an error, such as an illegal memory access
        weakref.finalize(self, _finish_capture, self._cases, os.getpid())  # This also runs at exit.

    def begin(self, call: RunningCall) -> CaseInProgress | None:
        """Write the call's inputs and its `begin` line. Return None if the call is not to be written."""
        if self._mode == 2 or call.selection.wants_values:
            case = self._begin_with_values(call)
            now = time_ns()  # Writing the values is not part of the call's time.
        elif self._mode == 1:
            now = time_ns()
            case = self._cases.begin_without_values(call.signature, "mode 1", now)  # The case gives this as the reason.
            if case.unfinished is not None:  # A file was written, which is not part of the call's time either.
                now = time_ns()
        else:
            return None
        entry = CallBegin(
            call.number, now, get_ident(), call.signature.op.name, case.id, call.input_addresses,
            call.file, call.line, call.module, call.parent_number, stack.current_step,
        )  # fmt: skip
        try:
            self._append_to_log(entry)
        except BaseException:
            self._cases.abandon(case)
            raise
        return case

    def _begin_with_values(self, call: RunningCall) -> CaseInProgress:
        call.track_stored_tensors()  # tensors that the call puts into its arguments will count as outputs
        call.wait_for_copies_into_inputs()  # a device may still be copying data into an input
        case = self._cases.begin(call.signature, call.input_tensors(), time_ns(), call.find_rows())
        if case.why_no_values is None:
            call.mark_values_kept(outputs_too=case.why_no_outputs is None)
            # The case's notes (`meta`) must say if the call launches GPU kernels in a lower precision, such as TF32.
            # Watching the launches takes time, so it is skipped if an earlier case has the same inputs.
            if case.earlier_case is None:
                case.launch_watch = LaunchWatch(set())
        return case

    def _begin_again_with_meta(self, call: RunningCall, case: CaseInProgress, meta: dict[str, Any]) -> CaseInProgress:
        """Return a case with the notes `meta`, in place of `case`. Later calls with its signature get them too."""
        call.signature.set_meta(meta)
        case.signature.set_meta(meta)  # This is another object if the case keeps only some rows of a tensor.
        return self._cases.begin_again(case, case.signature, time_ns())

    def make_shortcut(self, call: RunningCall) -> RepeatShortcut | None:
        """Return an object that quickly logs the later calls that are like this one, which has just begun.

        Return None unless the call's case has no values and is on disk already.
        """
        case: CaseInProgress | None = call.observer_state
        if case is None or case.earlier_case is None or case.earlier_outputs is None:
            return None
        return CaseShortcut(call, case.earlier_outputs, case.earlier_case, self._cases, self._append_to_log)

    def end(self, call: RunningCall, case: CaseInProgress) -> None:
        """Finish the case with the call's outcome, and write its `end` line."""
        try:
            case_id: str | None
            if case.launch_watch is not None:
                case.launch_watch.stop()
                new_meta = notes_with_launch_dtypes(case.meta, case.launch_watch.dtypes)
                if new_meta is not None and call.raised is None:  # The kernels' precisions differ from the notes.
                    case = self._begin_again_with_meta(call, case, new_meta)
            # If the call has turned out to draw random numbers, its case must say so.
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
            self._append_to_log(entry)
        except BaseException:
            self.abandon(call, case)
            raise

    def _keep_fatal_call(self, call: RunningCall, case: CaseInProgress) -> None:
        """Leave the case unfinished, as a crash would, because the call has caused a fault on its device.

        After a fault, such as an illegal memory access, a device reports the same error for every later call. Those
        later calls are recorded as having raised it.
        """
        self._has_seen_fault = True
        self._cases.leave_unfinished(case)
        error = call.describe_error().partition("\n")[0]
        notices.say("warning", f"the device faulted during {call.signature.op.name} ({error}); its case is {case.id}")

    def abandon(self, call: RunningCall, case: CaseInProgress) -> None:
        """Delete the call's unfinished case. Log an end without a case, or the call would look like a crash."""
        with suppress(OSError):
            self._cases.abandon(case)
        entry = CallEnd(call.number, time_ns(), None, [], call.raised is not None)
        self._folder.log.append_when_possible(entry)


class CaseShortcut(RepeatShortcut):
    """Quickly logs the calls that repeat an earlier call, whose case has no values and is on disk already.

    The base class recognises those calls, and this class writes their two lines.
    """

    def __init__(
        self,
        call: RunningCall,
        outputs: OutputSignature,
        on_disk: CaseOnDisk,
        cases: CaseWriter,
        append_to_log: Callable[[CallBegin | CallEnd], None],
    ) -> None:
        super().__init__(call, outputs)
        self._op = call.signature.op.name
        self._on_disk = on_disk
        self._index = cases.index
        self._append_to_log = append_to_log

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
        self._append_to_log(entry)
        return True

    def _write_end(self, number: int, results: Sequence[Any], addresses: tuple[int, ...]) -> bool:
        self._append_to_log(CallEnd(number, time_ns(), self._on_disk.id, [*addresses]))
        return True
