"""Turning calls into case files. A call that is on disk already costs no write."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any

from msgspec.structs import replace

from optrace.model.record import Outcome, Values
from optrace.recording import identity
from optrace.recording.keeping import PAST_LIMIT, PAST_MAX_BYTES, Policy
from optrace.recording.settings import Settings
from optrace.recording.signature.signatures import Changes, Ending, Signature
from optrace.recording.sources import Source
from optrace.recording.summary import tally
from optrace.runtime.adapters import describe
from optrace.runtime.bounded_cache import BoundedCache
from optrace.store.case_file import case_id, head_digest, render_tail
from optrace.store.folder import Folder
from optrace.store.log.entries import ProcessInfo
from optrace.store.values import ValueFiles


class Draft:
    """A call that has begun. `case` is the id of a case with its inputs, which is on disk."""

    __slots__ = ("before", "case", "ended", "head", "inputs", "is_new", "omitted", "signature")

    signature: Signature
    case: str
    is_new: bool  # whether `case` is an unfinished one, written for this call
    head: bytes
    inputs: str  # the digest of `head`
    omitted: str | None  # why no values are kept
    before: list[Values]
    ended: Mapping[Ending, str]  # the case that the latest call with this draft became


class Cases:
    def __init__(self, settings: Settings) -> None:
        self.folder = Folder(
            settings.folder, ProcessInfo(identity.run(), identity.rank(), identity.command()), settings.max_bytes
        )
        self._policy = Policy(settings)
        self._has_limit = settings.limit is not None
        self._written: BoundedCache[str, str] = BoundedCache(32768)  # case ids, by their inputs and by themselves
        self._bare: BoundedCache[tuple[Signature, str], Draft] = BoundedCache(4096)

    def begin_bare(self, signature: Signature, omitted: str) -> Draft:
        """Begin a call that keeps no values. All such calls of a signature share one draft."""
        return self._bare.get((signature, omitted)) or self._open(
            self._draft(signature, [Values(omitted=omitted)] * len(signature.tensors), omitted)
        )

    def begin(self, signature: Signature, live: list[Any]) -> Draft:
        if self.folder.is_full:
            return self._begin_without(signature, PAST_MAX_BYTES)
        if self._has_limit and not self._policy.has_room(signature.template.name):
            return self._begin_without(signature, PAST_LIMIT)
        files: ValueFiles = {}
        draft = self._draft(signature, [*map(self._policy.input, signature.sources, live, repeat(files))], None)
        if self._has_limit and not self._policy.count(signature.template.name, draft.inputs):
            return self._begin_without(signature, PAST_LIMIT)
        if draft.inputs not in self._written and not self.folder.admit(signature.op.name, files, len(draft.head)):
            return self._begin_without(signature, PAST_MAX_BYTES)
        return self._open(draft)

    def _begin_without(self, signature: Signature, reason: str) -> Draft:
        tally.kept_no_values(reason, warn=reason == PAST_MAX_BYTES)
        return self.begin_bare(signature, reason)

    def _draft(self, signature: Signature, values: list[Values], omitted: str | None) -> Draft:
        draft = Draft()
        draft.signature, draft.before, draft.omitted, draft.ended = signature, values, omitted, {}
        draft.head = signature.template.fill(values)
        draft.inputs = head_digest(draft.head)
        return draft

    def _open(self, draft: Draft) -> Draft:
        known = self._written.get(draft.inputs)
        draft.is_new = known is None
        draft.case = known or self.folder.begin_case(draft.signature.op.name, draft.head)
        if known and draft.omitted:
            self._bare.put((draft.signature, draft.omitted), draft)
        return draft

    def end_bare(self, draft: Draft, ending: Ending) -> str:
        case = self._close(draft, ending.template(()).fill([Values(omitted=draft.omitted)] * len(ending.tensors)))
        draft.ended = {ending: case}
        return case

    def why_no_outputs(self, draft: Draft) -> str | None:
        if draft.signature.op.uninitialised:
            return "it is uninitialised memory"
        return self._policy.why_no_outputs(draft.before)

    def end(self, draft: Draft, ending: Ending, inputs: list[Any], outputs: list[Any], omitted: str | None) -> str:
        changes, sources = self._changes(draft, inputs, outputs), ending.sources
        if changes:
            sources = [*sources, *(Source(tensor) for _, tensor in changes)]
        op, template = draft.signature.op.name, ending.template(changes)
        if omitted is None:
            files: ValueFiles = {}
            tail = template.fill(map(self._policy.output, sources, outputs, repeat(files)))
            case = case_id(op, draft.inputs, tail)
            if case in self._written or self.folder.admit(op, files, len(tail), len(draft.head)):
                return self._close(draft, tail, case)
            tally.kept_no_values(omitted := PAST_MAX_BYTES, warn=True)
        return self._close(draft, template.fill([Values(omitted=omitted)] * len(outputs)))

    def _changes(self, draft: Draft, inputs: list[Any], outputs: list[Any]) -> Changes:
        """The inputs that the call changed. They are added to `outputs`."""
        changes: Changes = ()
        for (name, source, was, may_change), live, before in zip(draft.signature.watched, inputs, draft.before):  # noqa: B905
            now = describe(live)
            reshaped = now is not was and (now.dtype, now.shape, now.strides) != (was.dtype, was.shape, was.strides)
            if reshaped or (may_change and self._policy.has_changed(source, live, before)):
                place = source.tensor
                changes += ((name, now if reshaped else replace(was, group=place.group, offset=place.offset)),)
                outputs.append(live)
        return changes

    def raised(self, draft: Draft, error: str) -> str:
        return self._close(draft, render_tail(Outcome(raised=error)))

    def _close(self, draft: Draft, tail: bytes, case: str | None = None) -> str:
        op = draft.signature.op.name
        case = case or case_id(op, draft.inputs, tail)
        if draft.is_new or case not in self._written:
            self.folder.finish_case(op, draft.case if draft.is_new else None, draft.head, tail, case)
            tally.wrote(case)
            self._written.put(case, case)
            self._written.put(draft.inputs, case)
        return case

    def abandon(self, draft: Draft) -> None:
        """The call ended but cannot be recorded, so it must not look unfinished."""
        if draft.is_new:
            self.folder.discard(draft.signature.op.name, draft.case)
