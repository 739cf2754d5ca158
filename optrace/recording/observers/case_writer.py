"""Turning calls into case files. A call whose case is on disk already costs no write.

A case's text is a head, which has the inputs and is known before the call, and a tail, which has the outcome. An
unfinished case is a head that is written before the call runs, so that it is on disk if the process crashes. A call's
signature describes its inputs without their values, and has the head as a template into which those are filled. Large
values go to value files beside the case. `now` is always the time in nanoseconds.
"""

import errno
import os
from typing import Any

from msgspec.structs import replace

from optrace.model.record import OLDEST_FORMAT, CallOutcome, StoredValues
from optrace.recording import notices
from optrace.recording.observers.case_in_progress import CaseInProgress
from optrace.recording.observers.case_index import CaseIndex
from optrace.recording.observers.trusted_case import TrustedCase
from optrace.recording.observers.value_policy import CaseLimit, ValuePolicy
from optrace.recording.settings import Settings
from optrace.recording.signature.caches import SignatureCache
from optrace.recording.signature.reader import TensorReader
from optrace.recording.signature.rows import CallRows
from optrace.recording.signature.signatures import ChangedInputs, OutputSignature, Signature
from optrace.recording.summary_data import run_summary
from optrace.store.budget import BLOCK_BYTES, PAST_DISK_LIMIT, WritePriority, whole_blocks
from optrace.store.case_file import CaseTemplate, case_id, render_tail
from optrace.store.folder import CaseFolder
from optrace.store.values import ValueFiles, name_value_file
from optrace.store.versions import declare_version

_PAST_CASE_LIMIT = "past GEN_CASE_LIMIT"


class CaseWriter:
    """Writes the cases of one period of capture, such as a `capture` block.

    The methods that finish a case return its id, or None if the disk limit has no room for it.
    """

    def __init__(self, folder: CaseFolder, settings: Settings) -> None:
        self._folder = folder
        self._policy = ValuePolicy(settings)  # reads those of the values that the settings keep
        # This applies GEN_CASE_LIMIT: how many cases of each signature may keep their values.
        self._limit = (
            None if settings.cases_per_signature is None else CaseLimit(settings.dir, settings.cases_per_signature)
        )
        self.index = CaseIndex(folder)
        self._cases_without_values: SignatureCache[Signature, CaseInProgress] = SignatureCache(4096)
        # The signatures whose values did not fit, each with how often files had been deleted from the folder by
        # then. A later deletion may have made room.
        self._too_large: SignatureCache[Signature, int] = SignatureCache(4096)

    def begin(self, signature: Signature, inputs: list[Any], now: int, rows: CallRows | None = None) -> CaseInProgress:
        """Begin a case with the values of these input tensors, or a case without values if a limit has been reached.

        `rows` says which rows the call touches, if only those of some tensors are to be kept.
        """
        if signature in self._too_large:
            self._folder.check_for_deletion()
            if self._too_large.get(signature) == self._folder.deletions:
                return self._begin_past_disk_limit(signature, now)
        if self._limit is not None and not self._limit.has_room(signature.template.digest):
            return self._begin_past_case_limit(signature, now)
        files: ValueFiles = {}
        copies: dict[int, bytes] = {}
        if rows is not None and not self._policy.keeps_all_indices(signature.readers):
            rows.forget_indices()
        call_signature = signature if rows is None else rows.signature
        case = CaseInProgress(
            call_signature, self._policy.read_inputs(call_signature.readers, inputs, files, copies), None
        )
        if self._limit is not None and not self._limit.take_place(signature.template.digest, case.digest):
            return self._begin_past_case_limit(signature, now)
        self.index.find_earlier_case(case, now)
        # `files` has the values that are too large for the case's text. A call that does not check its files trusts
        # that they are on disk. `true_hashes` is None if they do not fit, and otherwise usually empty.
        if case.checks_its_files and (files or not self._has_ample_room(len(case.head))):
            text_bytes = 0
            if case.earlier_case is None:
                text_bytes = whole_blocks(len(case.head))
                self._folder.check_for_deletion()  # Writing the values would make the op's folder again, and hide that.
            true_hashes = self._folder.store_values(signature.op.name, files, text_bytes)
            if true_hashes is None:
                self._too_large.put(signature, self._folder.deletions)
                return self._begin_past_disk_limit(signature, now)
            if true_hashes:
                case = CaseInProgress(call_signature, _correct_hashes(case.input_values, true_hashes), None)
        case.input_copies = copies
        case.rows = rows
        case.why_no_outputs = self._policy.why_no_outputs(signature.op, case.input_values)
        self._write_head(case)
        return case

    def begin_without_values(self, signature: Signature, reason: str, now: int) -> CaseInProgress:
        """Begin a case without values. Once it is on disk, all calls of the signature share one `CaseInProgress`."""
        case = self._cases_without_values.get(signature)
        if case is not None and case.why_no_values == reason:
            on_disk = case.earlier_case
            assert on_disk is not None
            # The user may delete a case at any time, so it is looked for again whenever a check is due.
            if not on_disk.is_due_at_use(now) or self.index.is_still_on_disk(on_disk, now):
                return case
        case = CaseInProgress(signature, [], reason)
        self.index.find_earlier_case(case, now)
        self._write_head(case)
        return case

    def begin_again(self, case: CaseInProgress, signature: Signature, now: int) -> CaseInProgress:
        """Return a case that takes the place of this one, whose call has turned out to have this signature."""
        if case.why_no_values is not None:
            new_case = self.begin_without_values(signature, case.why_no_values, now)
        else:
            new_case = CaseInProgress(signature, case.input_values, None)
            new_case.input_copies = case.input_copies
            new_case.rows = case.rows
            new_case.why_no_outputs = case.why_no_outputs
            self._write_head(new_case)
        self.abandon(case)
        return new_case

    def _has_ample_room(self, text_bytes: int) -> bool:
        """Return whether the limit surely has room for a text with values. That saves working out its exact cost."""
        return text_bytes + BLOCK_BYTES <= self._folder.account.budget.room(WritePriority.VALUES)

    def _begin_past_disk_limit(self, signature: Signature, now: int) -> CaseInProgress:
        _report_disk_limit()
        return self.begin_without_values(signature, PAST_DISK_LIMIT, now)

    def _begin_past_case_limit(self, signature: Signature, now: int) -> CaseInProgress:
        run_summary.calls_without_values[_PAST_CASE_LIMIT] += 1
        return self.begin_without_values(signature, _PAST_CASE_LIMIT, now)

    def _write_head(self, case: CaseInProgress) -> None:
        """Write an unfinished case, unless a case with the same inputs is on disk. Either one gives `case` its id."""
        if case.earlier_case is None:
            head = declare_version(case.head, case.signature.template.version)
            case.unfinished = self._folder.begin_case(case.signature.op.name, head)
            case.id = case.unfinished.name.id
        else:
            case.id = case.earlier_case.id

    def finish(
        self, case: CaseInProgress, returned: OutputSignature, inputs: list[Any], outputs: list[Any]
    ) -> str | None:
        """Finish a case that has values, given its input and output tensors as they are after the call."""
        if case.rows is not None:
            returned = case.rows.describe_outputs(returned, outputs)
        readers = returned.readers
        changes: ChangedInputs = ()
        for name, description, tensor in self._policy.find_changed_inputs(case, inputs):
            changes += ((name, description),)
            readers = [*readers, TensorReader(description)]
            outputs = [*outputs, tensor]
        template = returned.template(changes)
        reason = case.why_no_outputs
        if reason is None:
            files: ValueFiles = {}
            output_values = self._policy.read_outputs(readers, outputs, files)
            if finished_id := self._finish_with_values(case, template, output_values, files):
                return finished_id
            _report_disk_limit()
            reason = PAST_DISK_LIMIT
        return self._finish_with(case, template.fill_with_omission(reason), template.version)

    def _finish_with_values(
        self, case: CaseInProgress, template: CaseTemplate, output_values: list[StoredValues], files: ValueFiles
    ) -> str | None:
        """Finish a case with its outputs' values. If those do not fit, the case stays unfinished."""
        op = case.signature.op.name
        tail = template.fill(output_values)
        finished_id = case_id(op, case.digest, tail)
        if finished_id == case.id and not case.checks_its_files:
            return finished_id
        if not files and self._has_ample_room(len(case.head) + len(tail)):
            return self._finish_with(case, tail, template.version, finished_id)
        text_bytes = whole_blocks(len(case.head) + len(tail))
        if case.unfinished is not None:
            text_bytes -= whole_blocks(len(case.head))
        elif finished_id == case.id or self._folder.has_case(op, finished_id):
            text_bytes = 0
        true_hashes = self._folder.store_values(op, files, text_bytes)
        if true_hashes is None:
            return None
        if true_hashes:
            return self._finish_with(case, template.fill(_correct_hashes(output_values, true_hashes)), template.version)
        return self._finish_with(case, tail, template.version, finished_id)

    def finish_without_values(self, case: CaseInProgress, returned: OutputSignature) -> str | None:
        """Finish a case without values whose call has returned."""
        assert case.why_no_values is not None
        template = returned.template(())
        tail = template.fill_with_omission(case.why_no_values)
        finished_id = self._finish_with(case, tail, template.version)
        if finished_id is not None:
            self._share(case, finished_id, returned)
        return finished_id

    def _share(self, case: CaseInProgress, finished_id: str, returned: OutputSignature) -> None:
        """Let the next calls of a signature share this case without values, which has just got these outputs."""
        if (
            case.earlier_case is not None and case.earlier_outputs is not None
        ):  # Other calls may be using this `CaseInProgress`.
            case.earlier_case.is_outdated = True
            case.earlier_case.next_check = 0  # A shortcut for repeated calls sees the flag when a check is due.
            case = CaseInProgress(case.signature, case.input_values, case.why_no_values)
        case.id = finished_id
        case.earlier_outputs = returned
        case.earlier_case = self.index.remember(case, finished_id)
        case.unfinished = None
        self._cases_without_values.put(case.signature, case)

    def restore_lost_cases(self) -> None:
        """Write again each case without values that calls have trusted to be on disk, and that is not."""
        for case in list(self._cases_without_values.values()):
            if (
                isinstance(case.earlier_case, TrustedCase)
                and case.earlier_outputs is not None
                and case.earlier_case.is_lost()
            ):
                again = CaseInProgress(case.signature, case.input_values, case.why_no_values)
                self._write_head(again)
                self.finish_without_values(again, case.earlier_outputs)

    def finish_raised(self, case: CaseInProgress, error: str) -> str | None:
        """Finish a case whose call has raised this error."""
        return self._finish_with(case, render_tail(CallOutcome(raised=error)), OLDEST_FORMAT)

    def _finish_with(
        self, case: CaseInProgress, tail: bytes, tail_version: int, finished_id: str | None = None
    ) -> str | None:
        """Make sure that the case with this tail is on disk. The caller may know its id already.

        `tail_version` is the oldest format version that can hold the tail.
        """
        op = case.signature.op.name
        finished_id = finished_id or case_id(op, case.digest, tail)
        head = declare_version(case.head, max(case.signature.template.version, tail_version))
        if case.unfinished is not None:
            is_kept = self._folder.finish_case(case.unfinished, finished_id, head, tail)
        elif finished_id == case.id or self._folder.has_case(op, finished_id):
            return finished_id
        else:
            self._check_input_files(case)
            is_kept = self._folder.write_case(op, finished_id, head, tail)
        if not is_kept:
            return None
        run_summary.count_case(finished_id)
        self.index.latest_cases.put(case.digest, finished_id)
        return finished_id

    def _check_input_files(self, case: CaseInProgress) -> None:
        """Raise `FileNotFoundError` if a value file was deleted during the call, which may have changed the input."""
        for values in case.input_values:
            if values.file is not None and not self._folder.has_value_file(case.signature.op.name, values.file):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), values.file)

    def leave_unfinished(self, case: CaseInProgress) -> None:
        """Keep the case that was on disk before its call ran, and add no outcome."""
        if case.unfinished is not None:
            self._folder.close_case(case.unfinished)
        run_summary.count_case(case.id)

    def abandon(self, case: CaseInProgress) -> None:
        """Delete the unfinished case that was written for a call, if there is one."""
        if case.launch_watch is not None:
            case.launch_watch.stop()
        if case.unfinished is not None:
            self._folder.discard_case(case.unfinished)


def _correct_hashes(all_values: list[StoredValues], true_hashes: dict[str, str]) -> list[StoredValues]:
    """Return the values with the names and hashes that their files really got.

    Another thread may change a tensor before its file is written. `true_hashes` has each such file's hash, by old name.
    """
    corrected = []
    for values in all_values:
        xxh3 = true_hashes.get(values.file or "")
        corrected.append(values if xxh3 is None else replace(values, file=name_value_file(xxh3), xxh3=xxh3))
    return corrected


def _report_disk_limit() -> None:
    """Count a call that kept no values because of the disk limit, and warn if it is the first."""
    run_summary.calls_without_values[PAST_DISK_LIMIT] += 1
    if run_summary.calls_without_values[PAST_DISK_LIMIT] == 1:
        notices.say("warning", f"{PAST_DISK_LIMIT}; capture goes on without values")
