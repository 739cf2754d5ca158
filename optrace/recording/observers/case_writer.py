"""Turning calls into case files. A call whose case is on disk already costs no write.

A case's text is a head, which has the inputs and is known before the call, and a tail, which has the outcome.
A bare case is one that describes its tensors and keeps none of their values.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from optrace.model.record import Outcome, Tensor, Values
from optrace.recording import notices
from optrace.recording.observers.value_policy import CaseLimit, ValuePolicy
from optrace.recording.settings import Settings
from optrace.recording.signature.caches import SignatureCache
from optrace.recording.signature.reader import TensorReader
from optrace.recording.signature.signatures import ChangedInputs, OutputSignature, Signature
from optrace.recording.tally import tally
from optrace.runtime.adapters import describe
from optrace.runtime.bounded_cache import BoundedCache
from optrace.store.budget import count_blocks
from optrace.store.case_file import case_id, head_digest, render_tail
from optrace.store.folder import CaseFolder
from optrace.store.values import ValueFiles

_PAST_DISK_LIMIT = "past the disk limit, GEN_CASE_MAX_BYTES"
_PAST_CASE_LIMIT = "past GEN_CASE_LIMIT"


class OpenCase:
    """The case of a call that has begun and not yet ended."""

    __slots__ = (
        "digest", "finished_ids", "head", "id", "input_values", "is_new", "signature", "why_no_outputs",
        "why_no_values",
    )  # fmt: skip

    id: str  # of a case on disk that has these inputs, and that stands for the call if the process dies
    is_new: bool  # whether that case is an unfinished one that was written for this call

    def __init__(self, signature: Signature, input_values: list[Values], why_no_values: str | None) -> None:
        self.signature = signature
        self.input_values = input_values
        self.why_no_values = why_no_values  # None unless the case is bare
        self.why_no_outputs = why_no_values  # None if the outputs' values are to be kept
        self.head = signature.template.fill(input_values)
        self.digest = head_digest(self.head)
        # For a bare case, the outputs of its latest call and the id that they gave, so that a repeat renders nothing.
        self.finished_ids: Mapping[OutputSignature, str] = {}


class CaseWriter:
    """Writes the cases of one stretch of capture, such as a `capture` block.

    Each writer has its own list of the cases on disk, because the user may delete any of them between two blocks.
    """

    def __init__(self, folder: CaseFolder, settings: Settings) -> None:
        self._folder = folder
        self._policy = ValuePolicy(settings)
        self._limit = None if settings.limit is None else CaseLimit(settings.dir, settings.limit)
        self._written_ids: BoundedCache[str, str] = BoundedCache(32768)  # by the head's digest, and by the id itself
        self._bare_cases: SignatureCache[Signature, OpenCase] = SignatureCache(4096)

    def begin(self, signature: Signature, inputs: list[Any]) -> OpenCase:
        """Begin a case with the values of these live tensors, or a bare case if a limit has been reached."""
        if self._folder.budget.is_used_up:
            return self._begin_past_disk_limit(signature)
        if self._limit is not None and not self._limit.has_room(signature.template.digest):
            return self._begin_past_case_limit(signature)
        files: ValueFiles = {}
        case = OpenCase(signature, self._policy.read_inputs(signature.readers, inputs, files), None)
        if self._limit is not None and not self._limit.take_place(signature.template.digest, case.digest):
            return self._begin_past_case_limit(signature)
        is_on_disk = case.digest in self._written_ids
        if not is_on_disk and not self._folder.store_values(signature.op.name, files, count_blocks(len(case.head))):
            return self._begin_past_disk_limit(signature)
        case.why_no_outputs = self._policy.why_no_outputs(signature.op, case.input_values)
        self._write_head(case)
        return case

    def begin_bare(self, signature: Signature, reason: str) -> OpenCase:
        """Begin a bare case. Once it is on disk, all calls of the signature share one `OpenCase`."""
        case = self._bare_cases.get(signature)
        if case is None or case.why_no_values != reason:
            case = OpenCase(signature, [Values(omitted=reason)] * len(signature.tensors), reason)
            self._write_head(case)
            if not case.is_new:
                self._bare_cases.put(signature, case)
        return case

    def _begin_past_disk_limit(self, signature: Signature) -> OpenCase:
        _report_disk_limit()
        return self.begin_bare(signature, _PAST_DISK_LIMIT)

    def _begin_past_case_limit(self, signature: Signature) -> OpenCase:
        tally.calls_without_values[_PAST_CASE_LIMIT] += 1
        return self.begin_bare(signature, _PAST_CASE_LIMIT)

    def _write_head(self, case: OpenCase) -> None:
        """Write an unfinished case, unless a case with the same inputs is on disk. Either one gives `case` its id."""
        written_id = self._written_ids.get(case.digest)
        case.is_new = written_id is None
        case.id = written_id or self._folder.begin_case(case.signature.op.name, case.head)

    def finish(self, case: OpenCase, returned: OutputSignature, inputs: list[Any], outputs: list[Any]) -> str:
        """Finish a case that has values, given the live tensors after the call, and return its id."""
        readers = returned.readers
        changes: ChangedInputs = ()
        for name, description, tensor in self._find_changed_inputs(case, inputs):
            changes += ((name, description),)
            readers = [*readers, TensorReader(description)]
            outputs = [*outputs, tensor]
        template = returned.template(changes)
        reason = case.why_no_outputs
        if reason is None:
            files: ValueFiles = {}
            tail = template.fill(self._policy.read_outputs(readers, outputs, files))
            if finished_id := self._finish_within_budget(case, tail, files):
                return finished_id
            _report_disk_limit()
            reason = _PAST_DISK_LIMIT
        return self._finish_with(case, template.fill([Values(omitted=reason)] * len(outputs)))

    def _finish_within_budget(self, case: OpenCase, tail: bytes, files: ValueFiles) -> str | None:
        """Finish a case with a tail that has values. Return its id, or None if that would pass the disk limit."""
        op = case.signature.op.name
        finished_id = case_id(op, case.digest, tail)
        if finished_id not in self._written_ids:
            added_blocks = count_blocks(len(case.head) + len(tail)) - count_blocks(len(case.head))
            if not self._folder.store_values(op, files, added_blocks):
                return None
        return self._finish_with(case, tail, finished_id)

    def _find_changed_inputs(self, case: OpenCase, inputs: list[Any]) -> list[tuple[str, Tensor, Any]]:
        """Return the name, the new description and the live tensor of each input that the call changed."""
        changed = []
        for index, check in enumerate(case.signature.input_checks):
            tensor = inputs[index]
            old = check.description
            new = describe(tensor)
            if new is not old and (new.dtype, new.shape, new.strides) != (old.dtype, old.shape, old.strides):
                changed.append((check.name, new, tensor))
            elif check.may_change and self._policy.has_changed(check.reader, tensor, case.input_values[index]):
                placed = check.reader.tensor
                changed.append((check.name, replace(old, group=placed.group, offset=placed.offset), tensor))
        return changed

    def finish_bare(self, case: OpenCase, returned: OutputSignature) -> str:
        """Finish a bare case, and return its id."""
        values = [Values(omitted=case.why_no_values)] * len(returned.tensors)
        finished_id = self._finish_with(case, returned.template(()).fill(values))
        case.finished_ids = {returned: finished_id}
        return finished_id

    def finish_raised(self, case: OpenCase, error: str) -> str:
        """Finish the case of a call that raised, and return its id."""
        return self._finish_with(case, render_tail(Outcome(raised=error)))

    def _finish_with(self, case: OpenCase, tail: bytes, finished_id: str | None = None) -> str:
        """Make sure that the case with this tail is on disk, and return its id, which the caller may know already."""
        op = case.signature.op.name
        finished_id = finished_id or case_id(op, case.digest, tail)
        if case.is_new:
            self._folder.finish_case(op, case.id, finished_id, case.head, tail)
        elif finished_id not in self._written_ids:
            self._folder.write_case(op, finished_id, case.head + tail)
        else:
            return finished_id
        tally.count_case(finished_id)
        self._written_ids.put(finished_id, finished_id)
        self._written_ids.put(case.digest, finished_id)
        return finished_id

    def abandon(self, case: OpenCase) -> None:
        """Delete the unfinished case that was written for a call, if there is one."""
        if case.is_new:
            self._folder.discard_case(case.signature.op.name, case.id)


def _report_disk_limit() -> None:
    """Count a call that kept no values because of the disk limit, and warn if it is the first."""
    tally.calls_without_values[_PAST_DISK_LIMIT] += 1
    if tally.calls_without_values[_PAST_DISK_LIMIT] == 1:
        notices.say("warning", f"{_PAST_DISK_LIMIT}; capture goes on without values")
