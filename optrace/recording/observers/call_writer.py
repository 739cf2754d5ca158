"""The observer that puts calls on disk: each as a case, and as a `begin` and an `end` line in the call log."""

from contextlib import suppress
from threading import get_ident
from time import time_ns

from optrace.recording import identity
from optrace.recording.observers.case_writer import CaseWriter, OpenCase
from optrace.recording.observers.open_call import OpenCall
from optrace.recording.settings import Settings
from optrace.store.folder import CaseFolder, open_folder
from optrace.store.log.entries import CallBegin, CallEnd, ProcessInfo, encode_lines


def folder_for(settings: Settings) -> CaseFolder:
    """Return the folder in which this process records under these settings."""
    return open_folder(settings.folder, ProcessInfo(identity.run_name(), identity.rank()))


class CallWriter:
    """A `CallObserver` that writes each call to the `gen_case` folder before it runs, so that it outlives a crash."""

    def __init__(self, settings: Settings) -> None:
        self._mode = settings.mode
        self._folder = folder_for(settings)
        self._folder.add_user(self)
        self._folder.budget.set_limit(settings.max_bytes)
        self._cases = CaseWriter(self._folder, settings)

    def begin(self, call: OpenCall) -> OpenCase | None:
        """Write the call's inputs and its `begin` line. Mode 3 writes only the ops that the mask marks with `+`."""
        wants_values = self._mode == 2 or call.choice.with_values
        if self._mode == 3 and not wants_values:
            return None
        log = self._folder.log or self._folder.open_log()
        case = self._begin_with_values(call) if wants_values else self._cases.begin_bare(call.signature, "mode 1")
        entry = CallBegin(
            call.number, time_ns(), get_ident(), call.signature.op.name, case.id, call.input_addresses,
            call.file, call.line, call.module, call.parent_number,
        )  # fmt: skip
        try:
            log.write(encode_lines((entry,)))
        except OSError:
            self._cases.abandon(case)
            raise
        return case

    def _begin_with_values(self, call: OpenCall) -> OpenCase:
        call.track_stored_tensors()
        case = self._cases.begin(call.signature, call.input_tensors())
        if case.why_no_values is None:
            call.mark_values_kept(outputs_too=case.why_no_outputs is None)
        return case

    def end(self, call: OpenCall, case: OpenCase) -> None:
        """Finish the case with the call's outcome, and write its `end` line."""
        try:
            if call.raised is not None:
                case_id = self._cases.finish_raised(case, call.describe_error())
            elif case.why_no_values is not None:
                case_id = case.finished_ids.get(call.outputs) or self._cases.finish_bare(case, call.outputs)
            else:
                case_id = self._cases.finish(case, call.outputs, call.input_tensors(), call.output_tensors())
        except BaseException:
            self.abandon(call, case)
            raise
        addresses = call.output_addresses if call.raised is None else []
        log = self._folder.log or self._folder.open_log()
        log.write(encode_lines((CallEnd(call.number, time_ns(), case_id, addresses, call.raised is not None),)))

    def abandon(self, call: OpenCall, case: OpenCase) -> None:
        """Delete the unfinished case, and log an end that names no case, so that the call does not look fatal."""
        with suppress(OSError):
            self._cases.abandon(case)
        with suppress(OSError):
            log = self._folder.log or self._folder.open_log()
            log.write(encode_lines((CallEnd(call.number, time_ns(), None, [], call.raised is not None),)))
