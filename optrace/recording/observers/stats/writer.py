"""Mode 1 with `--stats`: one observer that writes calls and their fingerprints, with a shortcut for repeated calls.

An observer is told when each call begins and ends. `CallWriter` is the one that writes a call's case and its log lines,
and `Fingerprinter` the one that takes fingerprints: a few numbers that stand for a tensor's values. A chain of the two
gives the same log, but cannot use a `Repeat`, which is the shortcut that logs the calls that are like an earlier one.

An `OpenCall` is a call that is running, and an `OpenCase` is its case. That has `known` and `known_outputs` if an
earlier call has already put the same case on disk.

Mode 1 is the mode that writes cases. `CaseRepeat` is the `Repeat` of a `CallWriter`. Its `_result_fingerprint` is not
about values: it is the dtype, shape and strides that the result must have. `call.observer_state` is what `begin`
returned. `abandon` is called in place of `end` for a call whose recording is given up.
"""

from collections.abc import Callable
from functools import partial
from time import time_ns
from typing import Any

from msgspec import Raw

from optrace.model.fingerprints import CallFingerprints
from optrace.recording.observers.call_writer import CallWriter, CaseRepeat
from optrace.recording.observers.open_call import OpenCall
from optrace.recording.observers.open_case import OpenCase
from optrace.recording.observers.repeats import Repeat
from optrace.recording.observers.stats.fingerprinter import CallState, Fingerprinter, SoleResult
from optrace.recording.settings import Settings
from optrace.store.case_file import encode_json
from optrace.store.log.entries import CallEnd


class FingerprintingWriter(CallWriter):
    """A `CallWriter` that adds fingerprints to the line that ends each call."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._fingerprinter = Fingerprinter(settings)
        self._states: dict[int, CallState] = {}  # what was read before each running call, by its number

    def begin(self, call: OpenCall) -> OpenCase | None:
        state = self._fingerprinter.begin(call)
        case = super().begin(call)
        if any(state):
            self._states[call.number] = state
        return case

    def repeat_of(self, call: OpenCall) -> Repeat | None:
        """Return a shortcut for calls like this one, which has just begun, if none of their inputs need be read."""
        case: OpenCase = call.observer_state
        if case.known is None or case.known_outputs is None or call.number in self._states:
            return None
        if not self._fingerprinter.reads_no_inputs(call.signature):
            return None
        repeat = _FingerprintingRepeat(call, case.known_outputs, case.known, self._cases, self._append)
        repeat.find_sole_result = partial(self._fingerprinter.sole_result_of, case.known_outputs)
        return repeat

    def end(self, call: OpenCall, case: OpenCase) -> None:
        try:
            self._fingerprinter.end(call, self._states.pop(call.number, ({}, None)))
        except BaseException:
            self.abandon(call, case)
            raise
        super().end(call, case)

    def abandon(self, call: OpenCall, case: OpenCase) -> None:
        self._states.pop(call.number, None)
        super().abandon(call, case)


class _FingerprintingRepeat(CaseRepeat):
    """A shortcut that logs repeated calls. It also ends those whose only output is one finite tensor on the host."""

    find_sole_result: Callable[[], SoleResult | None]  # returns how to read that output, once that is known

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._sole_result: SoleResult | None = None
        self._is_quick = self._result_class is not None  # The base class sets that if the result is one tensor.
        self._stats: dict[int, Raw] = {}  # for each call that is being ended, by its number

    def end(self, call: OpenCall, result: Any) -> bool:
        """Log the end of a call. Return False if the writer must do that."""
        if not self._is_quick or type(result) is not self._result_class:
            return False
        sole_result = self._sole_result = self._sole_result or self.find_sole_result()
        if sole_result is None:
            return False
        try:
            summary, _ = self._locate(result)  # its dtype, shape and strides, and then its address
            if summary != self._result_fingerprint:
                return False
            fingerprint = sole_result.read(result)
        except Exception:  # noqa: BLE001 - the writer tries again, and deals with the failure
            return False
        if fingerprint.nan or fingerprint.plus_inf or fingerprint.minus_inf:
            self._is_quick = False  # The writer reads the inputs too, and would read each such result a second time.
            return False
        fingerprints = CallFingerprints({sole_result.name: fingerprint}, random=self._signature.op.random)
        self._stats[call.number] = Raw(encode_json(fingerprints))
        try:
            return super().end(call, result)
        finally:
            del self._stats[call.number]

    def _write_end(self, number: int, address: int) -> None:
        self._append(CallEnd(number, time_ns(), self._known.id, [address], stats=self._stats[number]))
