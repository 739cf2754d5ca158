"""Writing a call down: its case, its entries in the call log, and in mode 3 its log events."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextlib import suppress
from threading import get_ident
from time import time_ns
from traceback import format_exception_only
from types import FrameType
from typing import Any

from optrace.model.mask import MaskChoice
from optrace.model.op import Op
from optrace.recording.cases import Cases, Draft
from optrace.recording.settings import Settings
from optrace.recording.signature.signatures import Signature, signature_of
from optrace.recording.summary import tally
from optrace.runtime import adapters
from optrace.runtime.flatten import ArgumentWalk
from optrace.runtime.stored_tensors import StoredTensors
from optrace.store.log.entries import CallBegin, CallEnd, encode_lines

_numbers = itertools.count(1)
_LONGEST_ERROR = 500


class Entry(ArgumentWalk):
    """A call that is being recorded. One walk collects its inputs, and then its outputs."""

    __slots__ = ("draft", "holdings", "number", "scribe", "signature")

    scribe: Scribe
    signature: Signature
    number: int
    draft: Draft | None
    holdings: StoredTensors | None


class Scribe:
    def __init__(self, settings: Settings) -> None:
        self._mode = settings.mode
        self._sync = settings.sync
        self._cases = Cases(settings)
        self._folder = self._cases.folder
        self._events = None
        if settings.mode == 3:
            from optrace.recording.events import Events  # structlog is slow to import

            self._events = Events(settings.log)

    def begin(
        self,
        op: Op,
        choice: MaskChoice,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        params: Mapping[str, Any] | None,
        caller: FrameType | None,
        module: str,
        parent: int | None,
    ) -> Entry:
        entry = Entry()
        entry.scribe, entry.number = self, next(_numbers)
        entry.draft = entry.holdings = None
        entry.signature = signature = signature_of(op, args, kwargs, params, entry)
        at = entry.addresses if signature.takes_all else signature.pick(entry.addresses)
        file, line = (caller.f_code.co_filename, caller.f_lineno or 0) if caller else ("", 0)
        if self._events is not None:
            self._events.call(signature, entry.number, at, file, line, module, parent)
            if not choice.with_values:
                return entry
        log = self._folder.log
        if self._mode == 2 or choice.with_values:
            if signature.containers:
                entry.holdings = StoredTensors(signature.containers, (*args, *kwargs.values()))
            entry.draft = draft = self._cases.begin(signature, signature.pick(entry.tensors))
        else:
            entry.draft = draft = self._cases.begin_bare(signature, "mode 1")
        begin = CallBegin(entry.number, time_ns(), get_ident(), op.name, draft.case, at, file, line, module, parent)
        try:
            log.write(encode_lines((begin,)))
        except OSError:
            self._cases.abandon(draft)
            raise
        return entry

    def end(self, entry: Entry, result: Any, raised: BaseException | None) -> None:
        draft, case = entry.draft, None
        at: list[int] = []
        try:
            if self._sync and raised is None:
                raised = _wait_for_devices(entry, result)
            if raised is not None:
                case = self._raised(entry, raised)
            else:
                case, at = self._returned(entry, result)
        finally:
            if draft is not None:
                if case is None:
                    with suppress(OSError):
                        self._cases.abandon(draft)
                self._folder.log.write(encode_lines((CallEnd(entry.number, time_ns(), case, at, raised is not None),)))
        tally.calls += 1

    def _returned(self, entry: Entry, result: Any) -> tuple[str | None, list[int]]:
        signature, draft = entry.signature, entry.draft
        omitted = "mode 3" if draft is None else draft.omitted or self._cases.why_no_outputs(draft)
        entry.conceals = omitted is not None
        ending = signature.ending(result, entry.holdings.stored() if entry.holdings else None, entry)
        at = ending.pick(entry.addresses)
        if self._events is not None:
            self._events.returned(signature.op.name, entry.number, ending, at)
        if draft is None:
            return None, at
        if draft.omitted:
            return draft.ended.get(ending) or self._cases.end_bare(draft, ending), at
        return self._cases.end(draft, ending, signature.pick(entry.tensors), ending.pick(entry.tensors), omitted), at

    def _raised(self, entry: Entry, raised: BaseException) -> str | None:
        # A message may quote the data, so it is kept only where values are.
        keeps_values = entry.draft is not None and not entry.draft.omitted
        error = "".join(format_exception_only(raised)).strip() if keeps_values else type(raised).__name__
        error = error[:_LONGEST_ERROR].encode(errors="replace").decode()
        if self._events is not None:
            self._events.raised(entry.signature.op.name, entry.number, error)
        return self._cases.raised(entry.draft, error) if entry.draft else None


def _wait_for_devices(inputs: ArgumentWalk, result: Any) -> RuntimeError | None:
    """The fault that a device reports, which is then this call's."""
    outputs = ArgumentWalk()
    outputs.keys((result,))
    try:
        for tensor in inputs.tensors + outputs.tensors:
            if adapter := adapters.adapter_of(type(tensor)):
                adapter.sync(tensor)
    except RuntimeError as fault:
        return fault
    return None
