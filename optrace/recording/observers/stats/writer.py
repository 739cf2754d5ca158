"""Capture mode 1 with `--stats`: writing cases without values, and logging a fingerprint of each result.

A fingerprint is a few statistics of a tensor's values, such as their norm and a hash. A `Fingerprinter` computes them,
and a `CallWriter` writes the cases and the log. The two could run one after the other, and would give the same log.
They are joined here so that they can offer a *shortcut*: an object that quickly logs the calls which repeat an earlier
call.
"""

from collections.abc import Callable, Sequence
from functools import partial
from time import time_ns
from typing import Any

from optrace.model.fingerprints import CallFingerprints, ValueFingerprint
from optrace.recording.observers.call_writer import CallWriter, CaseShortcut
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
        if any(state):  # Something was read before the call.
            self._states[call.number] = state
        return case

    def make_shortcut(self, call: RunningCall) -> RepeatShortcut | None:
        """Return a shortcut for the later calls that are like this one, which has just begun.

        Return None unless an earlier call's case with the same inputs is on disk, and no inputs need to be read.
        """
        case: CaseInProgress = call.observer_state
        if case.earlier_case is None or case.earlier_outputs is None or call.number in self._states:
            return None
        if not self._fingerprinter.reads_no_inputs(call.signature):
            return None
        shortcut = _FingerprintingShortcut(
            call, case.earlier_outputs, case.earlier_case, self._cases, self._append_to_log
        )
        shortcut.find_readers = partial(self._fingerprinter.result_readers_of, case.earlier_outputs)
        return shortcut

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


class _FingerprintingShortcut(CaseShortcut):
    """A shortcut that also logs the fingerprints of the results.

    It ends a call only if the results are new tensors on the CPU, with no NaN or Inf. Otherwise `_write_end` returns
    False, and the `FingerprintingWriter` ends the call.
    """

    # This returns each result's name and the function that takes its fingerprint, or None if those are not yet known.
    find_readers: Callable[[], ResultReaders | None]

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
                # The writer must read the inputs too, and will read this result again. To avoid such double reads,
                # leave all later calls to the writer.
                self._has_met_non_finite = True
                return False
        # `CallEnd.stats` is declared as JSON. A struct gives the same line, and saves a call of the encoder.
        stats: Any = CallFingerprints(outputs, {}, self._signature.op.random)
        self._append_to_log(CallEnd(number, time_ns(), self._on_disk.id, [*addresses], stats=stats))
        return True
