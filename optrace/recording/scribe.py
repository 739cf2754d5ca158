"""Writing a call down: its case, its entries in the call log, and in mode 3 its log events."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from contextlib import suppress
from threading import get_ident
from time import time_ns
from traceback import format_exception_only
from types import FrameType
from typing import Any

from optrace.model.mask import Choice
from optrace.model.op import Op
from optrace.recording import events, identity
from optrace.recording.cases import Cases, Draft
from optrace.recording.settings import Settings
from optrace.recording.signatures import Side, Signature, Signatures
from optrace.recording.summary import tally
from optrace.runtime import adapters
from optrace.runtime.flatten import Walk
from optrace.runtime.holdings import Holdings
from optrace.store.call_log import Begin, End, encode_lines

_numbers = itertools.count(1)
_LONGEST_ERROR = 500


class Entry:
    """A call that is being recorded."""

    __slots__ = ("draft", "holdings", "number", "scribe", "signature", "walk")

    def __init__(self, scribe: Scribe, signature: Signature, walk: Walk) -> None:
        self.scribe = scribe
        self.signature = signature
        self.walk = walk
        self.number = next(_numbers)
        self.draft: Draft | None = None
        self.holdings: Holdings | None = None


class Scribe:
    def __init__(self, settings: Settings) -> None:
        self._mode = settings.mode
        self._sync = settings.sync
        self._signatures = Signatures()
        self._cases = Cases(settings)
        self._folder = self._cases.folder
        self._pid = os.getpid()
        self._events = events.logger(settings.log) if settings.mode == 3 else None
        if self._events and settings.log:
            self._events.info("start", pid=self._pid, run=identity.run(), rank=identity.rank(), time=time_ns())

    def begin(
        self,
        op: Op,
        choice: Choice,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        params: Mapping[str, Any] | None,
        caller: FrameType | None,
        module: str,
        parent: int | None,
    ) -> Entry:
        walk = Walk()
        signature = self._signatures.of_call(op, args, kwargs, params, walk)
        entry = Entry(self, signature, walk)
        addresses = signature.pick(walk.addresses)
        file, line = (caller.f_code.co_filename, caller.f_lineno or 0) if caller else ("", 0)
        if self._events is not None:
            self._events.info(
                "call", op=op.name, call=entry.number, pid=self._pid, thread=get_ident(), time=time_ns(),
                parent=parent, file=file, line=line, module=module, arguments=signature.arguments,
                tensors=_located(signature, addresses),
            )  # fmt: skip
        if self._mode == 3 and not choice.with_values:
            return entry
        log = self._folder.log
        if self._mode == 2 or choice.with_values:
            if signature.containers:
                entry.holdings = Holdings(signature.containers, (*args, *kwargs.values()))
            draft = entry.draft = self._cases.begin(signature, signature.pick(walk.tensors))
        else:
            draft = entry.draft = self._cases.begin_bare(signature, "mode 1")
        begin = Begin(entry.number, time_ns(), get_ident(), op.name, draft.case, addresses, file, line, module, parent)
        try:
            log.write(encode_lines((begin,)))
        except OSError:
            self._cases.abandon(draft)
            raise
        return entry

    def end(self, entry: Entry, result: Any, raised: BaseException | None) -> None:
        draft, case, addresses = entry.draft, None, list[int]()
        try:
            if self._sync and raised is None:
                raised = _wait_for_devices(entry.walk, result)
            if raised is not None:
                case = self._raised(entry, raised)
            else:
                case, addresses = self._returned(entry, result)
        finally:
            if draft is not None:
                if case is None:
                    with suppress(OSError):
                        self._cases.abandon(draft)
                self._folder.log.write(
                    encode_lines((End(entry.number, time_ns(), case, addresses, raised is not None),))
                )
        tally.calls += 1

    def _returned(self, entry: Entry, result: Any) -> tuple[str | None, list[int]]:
        signature, walk, draft = entry.signature, entry.walk, entry.draft
        omitted = "mode 3" if draft is None else draft.omitted or self._cases.why_no_outputs(draft)
        walk.conceals = omitted is not None
        stored = entry.holdings.stored() if entry.holdings else {}
        ending = self._signatures.of_result(signature, result, stored, walk)
        addresses = ending.pick(walk.addresses)
        if self._events is not None:
            self._events.info(
                "return", op=signature.op.name, call=entry.number, pid=self._pid, thread=get_ident(),
                time=time_ns(), tensors=_located(ending, addresses),
            )  # fmt: skip
        if draft is None:
            return None, addresses
        if draft.omitted:
            return self._cases.end_bare(draft, ending), addresses
        inputs = walk.tensors[: len(signature.extents.tensors)]
        return self._cases.end(draft, ending, signature.pick(inputs), ending.pick(walk.tensors), omitted), addresses

    def _raised(self, entry: Entry, raised: BaseException) -> str | None:
        # A message may quote the data, so it is kept only where values are.
        keeps_values = entry.draft is not None and not entry.draft.omitted
        error = "".join(format_exception_only(raised)).strip() if keeps_values else type(raised).__name__
        error = error[:_LONGEST_ERROR].encode(errors="replace").decode()
        if self._events is not None:
            self._events.info(
                "raise", op=entry.signature.op.name, call=entry.number, pid=self._pid, thread=get_ident(),
                time=time_ns(), tensors=[], error=error,
            )  # fmt: skip
        return self._cases.raised(entry.draft, error) if entry.draft else None


def _located(side: Side, addresses: list[int]) -> list[dict[str, Any]]:
    return [{**tensor, "address": hex(address)} for tensor, address in zip(side.logged, addresses)]  # noqa: B905


def _wait_for_devices(inputs: Walk, result: Any) -> RuntimeError | None:
    """The fault that a device reports, which is then this call's."""
    outputs = Walk()
    outputs.keys((result,))
    try:
        for tensor in inputs.tensors + outputs.tensors:
            if adapter := adapters.adapter_of(type(tensor)):
                adapter.sync(tensor)
    except RuntimeError as fault:
        return fault
    return None
