"""Writing cases without values, and logging a fingerprint of each result: a few numbers that stand for its values.

This is mode 1 with `--stats`. A `Fingerprinter` followed by a plain `CallWriter` would give the same log, but joining
them lets the calls that repeat an earlier one take a shortcut.
"""

from collections.abc import Callable, Sequence
from functools import partial
from time import time_ns
from typing import Any

from optrace.model.fingerprints import CallFingerprints, ValueFingerprint
from optrace.recording.observers.call_writer import CallWriter, CaseRepeat
from optrace.recording.observers.case_in_progress import CaseInProgress
from optrace.recording.observers.repeats import RepeatShortcut
from optrace.recording.observers.running_call import RunningCall
from optrace.recording.observers.stats.fingerprinter import CallState, Fingerprinter, ResultReaders
from optrace.recording.settings import Settings
from optrace.store.log.entries import CallEnd


class FingerprintingWriter(CallWriter):
    """A `CallWriter` that adds fingerprints to the line that ends each call."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._fingerprinter = Fingerprinter(settings)
        self._states: dict[int, CallState] = {}  # what was read before each running call, by its number

    def begin(self, call: RunningCall) -> CaseInProgress | None:
        state = self._fingerprinter.begin(call)
        case = super().begin(call)
        if any(state):
            self._states[call.number] = state
        return case

    def repeat_of(self, call: RunningCall) -> RepeatShortcut | None:
        """Return a shortcut for calls like this one, which has just begun, if none of their inputs need be read."""
        case: CaseInProgress = call.observer_state
        if case.earlier_case is None or case.earlier_outputs is None or call.number in self._states:
            return None
        if not self._fingerprinter.reads_no_inputs(call.signature):
            return None
        repeat = _FingerprintingRepeat(call, case.earlier_outputs, case.earlier_case, self._cases, self._append)
        repeat.find_readers = partial(self._fingerprinter.result_readers_of, case.earlier_outputs)
        return repeat

    def end(self, call: RunningCall, case: CaseInProgress) -> None:
        try:
            self._fingerprinter.end(call, self._states.pop(call.number, ({}, None)))
        except BaseException:
            self.abandon(call, case)
            raise
        super().end(call, case)

    def abandon(self, call: RunningCall, case: CaseInProgress) -> None:
        self._states.pop(call.number, None)
        super().abandon(call, case)


class _FingerprintingRepeat(CaseRepeat):
    """A shortcut that logs repeated calls. It also ends those whose outputs are new, finite tensors on the host."""

    find_readers: Callable[[], ResultReaders | None]  # returns how to read those outputs, once that is known

    _readers: ResultReaders | None = None
    _has_met_non_finite = False

    def _write_end(self, number: int, results: Sequence[Any], addresses: tuple[int, ...]) -> bool:
        readers = self._readers = self._readers or self.find_readers()
        if readers is None or self._has_met_non_finite:
            return False
        outputs: dict[str, ValueFingerprint | None] = {}
        for position, (name, read) in enumerate(readers):
            fingerprint = outputs[name] = read(results[position])
            if fingerprint.nan or fingerprint.plus_inf or fingerprint.minus_inf:
                # The writer then reads the inputs too, and would read each such result a second time.
                self._has_met_non_finite = True
                return False
        # The line takes JSON here. A struct in its place gives the same text, and saves a call of the encoder.
        stats: Any = CallFingerprints(outputs, {}, self._signature.op.random)
        self._append(CallEnd(number, time_ns(), self._on_disk.id, [*addresses], stats=stats))
        return True
