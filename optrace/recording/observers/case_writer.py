"""Writing the case files, each of which describes one call. Nothing is written if an equal case is on disk already.

A case's text has two parts. The *head* has the inputs, and is known before the call. The *tail* has the outputs or the
error. An *unfinished* case is a head that is written before the call runs, so that it is on disk if the process
crashes. Large values go to *value files* beside the case.

A signature describes a call without its tensors' values: it has the op, the tensors' shapes and dtypes, and the other
arguments. Its `template` is the text of a head, with a placeholder for each tensor's values. An `OutputSignature` has
the same for a result and a tail.

`now` is always the time in nanoseconds.
"""

import errno
import os
from typing import Any

from msgspec.structs import replace

from optrace.model.record import OLDEST_FORMAT_VERSION, CallOutcome, StoredValues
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
        self._value_policy = ValuePolicy(settings)  # decides which tensors' values are kept, and reads them
        # This applies GEN_CASE_LIMIT: how many cases of each signature may keep their values.
        self._case_limit = (
            None if settings.cases_per_signature is None else CaseLimit(settings.dir, settings.cases_per_signature)
        )
        self.index = CaseIndex(folder)  # remembers which cases are on disk
        self._cases_without_values: SignatureCache[Signature, CaseInProgress] = SignatureCache(4096)
        # The signatures whose values did not fit within the disk limit. Each maps to the number of times that the user
        # had deleted the folder when it did not fit. If that number has risen since, there may be room again.
        self._too_large: SignatureCache[Signature, int] = SignatureCache(4096)

    def begin(self, signature: Signature, inputs: list[Any], now: int, rows: CallRows | None = None) -> CaseInProgress:
        """Begin a case with the values of these input tensors, or a case without values if a limit has been reached.

        `rows` is given if only the touched rows of some tensors are to be kept, such as some pages of a KV cache.
        """
        if signature in self._too_large:
            self._folder.check_for_deletion()
            if self._too_large.get(signature) == self._folder.deletions:
                return self._begin_past_disk_limit(signature, now)
        if self._case_limit is not None and not self._case_limit.has_room(signature.template.digest):
            return self._begin_past_case_limit(signature, now)
        # `read_inputs` fills these two with the value files to write, and with the bytes of the small inputs.
        files: ValueFiles = {}
        copies: dict[int, bytes] = {}
        if rows is not None and not self._value_policy.keeps_all_indices(signature.readers):
            rows.forget_indices()  # Replay will generate other indices, so the recorded rows would be the wrong ones.
        call_signature = signature if rows is None else rows.signature
        input_values = self._value_policy.read_inputs(call_signature.readers, inputs, files, copies)
        case = CaseInProgress(call_signature, input_values, None)
        if self._case_limit is not None and not self._case_limit.count_new_case(signature.template.digest, case.digest):
            return self._begin_past_case_limit(signature, now)
        self.index.find_earlier_case(case, now)
        # `checks_its_files` is false if an equal case was on disk a moment ago. Its value files are then there too.
        if case.checks_its_files and (files or not self._has_ample_room(len(case.head))):
            text_bytes = 0
            if case.earlier_case is None:
                text_bytes = whole_blocks(len(case.head))
                # Notice a deleted folder now, because writing the value files would create that folder again.
                self._folder.check_for_deletion()
            # The result is None if the files do not fit. Otherwise it is usually empty: see `_with_corrected_hashes`.
            corrected_hashes = self._folder.store_values(signature.op.name, files, text_bytes)
            if corrected_hashes is None:
                self._too_large.put(signature, self._folder.deletions)
                return self._begin_past_disk_limit(signature, now)
            if corrected_hashes:
                case = CaseInProgress(call_signature, _with_corrected_hashes(case.input_values, corrected_hashes), None)
        case.input_copies = copies
        case.rows = rows
        case.why_no_outputs = self._value_policy.why_no_outputs(signature.op, case.input_values)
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
        """Return a new case with this signature, and discard `case`.

        This is for a call that has turned out to need another signature, for example because it drew random numbers.
        """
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
        """Return whether a case's text with values surely fits the disk limit. This is quicker than an exact test."""
        return text_bytes + BLOCK_BYTES <= self._folder.account.budget.room(WritePriority.VALUES)

    def _begin_past_disk_limit(self, signature: Signature, now: int) -> CaseInProgress:
        _report_disk_limit()
        return self.begin_without_values(signature, PAST_DISK_LIMIT, now)

    def _begin_past_case_limit(self, signature: Signature, now: int) -> CaseInProgress:
        run_summary.calls_without_values[_PAST_CASE_LIMIT] += 1
        return self.begin_without_values(signature, _PAST_CASE_LIMIT, now)

    def _write_head(self, case: CaseInProgress) -> None:
        """Write an unfinished case, unless a case with the same inputs is on disk. Set `case.id` to that file's id."""
        if case.earlier_case is None:
            # The head declares the oldest version of the file format that can hold it.
            head = declare_version(case.head, case.signature.template.version)
            case.unfinished = self._folder.begin_case(case.signature.op.name, head)
            case.id = case.unfinished.name.id
        else:
            case.id = case.earlier_case.id

    def finish(
        self, case: CaseInProgress, output_signature: OutputSignature, inputs: list[Any], outputs: list[Any]
    ) -> str | None:
        """Finish a case that has values, given its input and output tensors as they are after the call."""
        if case.rows is not None:
            output_signature = case.rows.describe_outputs(output_signature, outputs)
        readers = output_signature.readers
        changes: ChangedInputs = ()  # An input that the call has changed is recorded like an output.
        for name, description, tensor in self._value_policy.find_changed_inputs(case, inputs):
            changes += ((name, description),)
            readers = [*readers, TensorReader(description)]
            outputs = [*outputs, tensor]
        template = output_signature.template(changes)
        reason = case.why_no_outputs
        if reason is None:
            files: ValueFiles = {}
            output_values = self._value_policy.read_outputs(readers, outputs, files)
            if finished_id := self._finish_with_values(case, template, output_values, files):
                return finished_id
            _report_disk_limit()
            reason = PAST_DISK_LIMIT
        return self._finish_with_tail(case, template.fill_with_omission(reason), template.version)

    def _finish_with_values(
        self, case: CaseInProgress, template: CaseTemplate, output_values: list[StoredValues], files: ValueFiles
    ) -> str | None:
        """Finish a case with its outputs' values. If the values do not fit, return None and leave it unfinished."""
        op = case.signature.op.name
        tail = template.fill(output_values)
        finished_id = case_id(op, case.digest, tail)
        if finished_id == case.id and not case.checks_its_files:  # An equal case was on disk a moment ago.
            return finished_id
        if not files and self._has_ample_room(len(case.head) + len(tail)):
            return self._finish_with_tail(case, tail, template.version, finished_id)
        # Work out how much more disk space the text will take. A file takes whole blocks.
        text_bytes = whole_blocks(len(case.head) + len(tail))
        if case.unfinished is not None:
            text_bytes -= whole_blocks(len(case.head))
        elif finished_id == case.id or self._folder.has_case(op, finished_id):
            text_bytes = 0
        corrected_hashes = self._folder.store_values(op, files, text_bytes)
        if corrected_hashes is None:
            return None
        if corrected_hashes:
            corrected_tail = template.fill(_with_corrected_hashes(output_values, corrected_hashes))
            return self._finish_with_tail(case, corrected_tail, template.version)
        return self._finish_with_tail(case, tail, template.version, finished_id)

    def finish_without_values(self, case: CaseInProgress, output_signature: OutputSignature) -> str | None:
        """Finish a case without values whose call has returned."""
        assert case.why_no_values is not None
        template = output_signature.template(())  # no input is recorded as changed
        tail = template.fill_with_omission(case.why_no_values)
        finished_id = self._finish_with_tail(case, tail, template.version)
        if finished_id is not None:
            self._keep_for_reuse(case, finished_id, output_signature)
        return finished_id

    def _keep_for_reuse(self, case: CaseInProgress, finished_id: str, output_signature: OutputSignature) -> None:
        """Keep a finished case without values, so that the next calls with its signature can reuse it."""
        if case.earlier_case is not None and case.earlier_outputs is not None:
            # This call reused a case, and then had other outputs. Other calls may still use that object, so replace it.
            case.earlier_case.is_outdated = True
            case.earlier_case.next_check = 0  # Code that logs repeated calls reads the flag only when a check is due.
            case = CaseInProgress(case.signature, case.input_values, case.why_no_values)
        case.id = finished_id
        case.earlier_outputs = output_signature
        case.earlier_case = self.index.remember(case, finished_id)
        case.unfinished = None
        self._cases_without_values.put(case.signature, case)

    def restore_lost_cases(self) -> None:
        """Write again the cases that the log refers to, but that the user has deleted unnoticed.

        That can happen only to a `TrustedCase`, which has no values and whose file is not checked at each use.
        """
        for case in list(self._cases_without_values.values()):
            if (
                isinstance(case.earlier_case, TrustedCase)
                and case.earlier_outputs is not None
                and case.earlier_case.is_lost()
            ):
                rewritten = CaseInProgress(case.signature, case.input_values, case.why_no_values)
                self._write_head(rewritten)
                self.finish_without_values(rewritten, case.earlier_outputs)

    def finish_raised(self, case: CaseInProgress, error: str) -> str | None:
        """Finish a case whose call has raised this error."""
        return self._finish_with_tail(case, render_tail(CallOutcome(raised=error)), tail_version=OLDEST_FORMAT_VERSION)

    def _finish_with_tail(
        self, case: CaseInProgress, tail: bytes, tail_version: int, finished_id: str | None = None
    ) -> str | None:
        """Make sure that the case with this tail is on disk. The caller may pass its `finished_id`, if that is known.

        `tail_version` is the oldest version of the file format that can hold the tail.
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
        """Raise `FileNotFoundError` if an input's value file was deleted during the call.

        The file cannot be written again, because the call may have changed the input.
        """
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
            case.launch_watch.stop()  # It was collecting the precisions of the GPU kernels that the call launches.
        if case.unfinished is not None:
            self._folder.discard_case(case.unfinished)


def _with_corrected_hashes(all_values: list[StoredValues], corrected_hashes: dict[str, str]) -> list[StoredValues]:
    """Return the values with the names and hashes that their files really got.

    A value file is named after the hash of its tensor, but another thread may change the tensor before the file is
    written. `corrected_hashes` maps the old name of each such file to the hash of what was written. xxh3 is the hash
    function.
    """
    corrected = []
    for values in all_values:
        xxh3 = corrected_hashes.get(values.file or "")
        corrected.append(values if xxh3 is None else replace(values, file=name_value_file(xxh3), xxh3=xxh3))
    return corrected


def _report_disk_limit() -> None:
    """Count a call that kept no values because of the disk limit, and warn if it is the first."""
    run_summary.calls_without_values[PAST_DISK_LIMIT] += 1
    if run_summary.calls_without_values[PAST_DISK_LIMIT] == 1:
        notices.say("warning", f"{PAST_DISK_LIMIT}; capture goes on without values")
