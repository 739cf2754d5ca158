"""Searching a run for the call at which a NaN or an Inf began.

The search stops at the first call that makes a NaN, or that makes a +Inf without being given one as an argument. Any
other new infinity may be an attention mask, so its call is only a *suspect*. A suspect is reported if its infinity
later turns into a NaN or reaches a loss, or if no later call *absorbs* it: takes the infinity in and gives finite
results, as softmax does.

An *origin* is a call to report. Either it "made" the NaN or Inf, or the value "arrived" there: it was already in an
input, and no checked call had made it.

A `CallEffect` says what a call did with NaNs and infinities. Its `kind` is "finite", "made" (a new NaN or Inf that
cannot be a mask), "suspect", "mask", "passed on" (an input had it), "absorbed" or "unknown". A call's *case* is the
file with its values. A *fingerprint* is the few numbers that `--stats` logs in place of a tensor's values.
"""

from collections import defaultdict

from optrace.diagnose.compact_calls import CallSelection, RecordedCall
from optrace.diagnose.nan.effects import EffectFinder
from optrace.diagnose.nan.fingerprint_effects import FingerprintEffects
from optrace.diagnose.nan.loss_scaling import ScalerOverflows
from optrace.diagnose.nan.suspects import InfSuspects, NanOrigin
from optrace.diagnose.operands import read_operands
from optrace.diagnose.outlines import is_known_to_be_finite
from optrace.metrics.nonfinite.effects import CallEffect
from optrace.model.errors import CaseError
from optrace.runtime.bounded_cache import BoundedCache

_FINITE = CallEffect("finite")


class NanSearch:
    """One search of one run. After `find_origins`, its public attributes say how much was checked.

    `selection` has the logged calls to search.
    """

    def __init__(self, selection: CallSelection) -> None:
        self.checked_calls = 0
        self.unchecked_calls = 0
        self.why_unchecked = ""  # why the first unchecked call could not be checked
        self.mask_calls = 0  # how many calls made infinities that proved to be masks
        # PyTorch's GradScaler lets gradients overflow on purpose. Those overflows are no faults.
        self.scaler_overflows = ScalerOverflows(selection.read_all)
        self._selection = selection
        self._finder = EffectFinder()
        self._fingerprint_finder = FingerprintEffects()  # for the calls that `--stats` has logged fingerprints of
        self._effects_by_case: BoundedCache[str | None, CallEffect] = BoundedCache(1 << 18)
        # The key is the process's rank in a distributed run, and its process id.
        self._suspects_by_process: dict[tuple[int, int], InfSuspects] = defaultdict(InfSuspects)
        self._first_arrival: NanOrigin | None = None  # the first call that passed on a NaN that no checked call made

    def find_origins(self) -> list[NanOrigin]:
        """Return up to two origins: the first call that made a NaN or an Inf, and the first at which one arrived."""
        for call in self._selection.read():
            # This shortcut only saves time. Most calls repeat a case that is known to be finite.
            if call.status == "ok" and self._effects_by_case.get(call.case_path) is _FINITE:
                self.checked_calls += 1
                continue
            effect = self._check(call)
            if effect.kind in ("finite", "unknown") or self.scaler_overflows.explains(call, effect):
                continue
            suspects = self._suspects_by_process[call.context.rank, call.context.pid]
            if origin := suspects.find_origin_of_loss(call, effect):  # The call gives an infinite loss.
                return self._first_of_each_kind([origin])
            if effect.kind == "made":
                return self._first_of_each_kind(_origins_to_report(call, effect, suspects))
            self._note_effect(call, effect, suspects)
        never_absorbed: list[NanOrigin] = []
        for suspects in self._suspects_by_process.values():
            never_absorbed += suspects.open.values()  # A suspect is open until its infinity is absorbed.
        return self._first_of_each_kind(never_absorbed)

    def _first_of_each_kind(self, origins: list[NanOrigin]) -> list[NanOrigin]:
        """Return the first origin that "made" a NaN or an Inf, and the first at which one "arrived", if any."""
        made = [origin for origin in origins if origin.kind == "made"]
        arrived = [origin for origin in origins if origin.kind == "arrived"]
        if self._first_arrival is not None:
            arrived.append(self._first_arrival)
        return made[:1] + arrived[:1]

    def _note_effect(self, call: RecordedCall, effect: CallEffect, suspects: InfSuspects) -> None:
        """Note the effect of a call that does not end the search."""
        match effect.kind:
            case "suspect":
                suspects.add_suspect(NanOrigin("made", call, effect.reason), effect)
            case "mask":
                suspects.note_mask(NanOrigin("made", call, effect.reason), effect)
                self.mask_calls += 1
            case "absorbed":
                self.mask_calls += suspects.clear_absorbed(effect)
            case "passed on" if effect.is_from_inf:  # An input had an infinity.
                suspects.note_passed_on(call, effect)
            case "passed on" if self._first_arrival is None:  # An input had a NaN, or may have had one.
                self._first_arrival = NanOrigin("arrived", call, effect.reason)

    def _check(self, call: RecordedCall) -> CallEffect:
        """Return what the call did with NaNs and infinities, and count the call as checked or unchecked."""
        effect = self._read_effect(call)
        if effect.kind == "unknown":
            self.unchecked_calls += 1
            self.why_unchecked = self.why_unchecked or effect.reason
        else:
            self.checked_calls += 1
        return effect

    def _read_effect(self, call: RecordedCall) -> CallEffect:
        effect = self._effects_by_case.get(call.case_path) if call.status == "ok" else None
        if effect is not None:
            return effect
        try:
            if call.logged_fingerprints is not None:
                return self._fingerprint_finder.find_effect(call)
            if call.event_log_summary is not None:  # A run with `--mode 3` logs only a summary, without values.
                return CallEffect("unknown", "mode 3" if call.status == "ok" else "a call did not return")
            # This quick check of the case only saves time. If it fails, the full check follows.
            if call.status == "ok" and is_known_to_be_finite(call.case_path):
                return self._effects_by_case.put(call.case_path, _FINITE)
            operands = read_operands(call.case_path)  # the call's inputs and outputs
            if operands is None:
                return CallEffect("unknown", "a case is missing")
            if call.status != "ok":
                return self._finder.find_effect_of_failure(operands, has_raised=call.status == "raised")
            effect = self._finder.find_effect(operands)
            return self._effects_by_case.put(call.case_path, _FINITE if effect == _FINITE else effect)
        except CaseError as error:
            return CallEffect("unknown", str(error))


def _origins_to_report(call: RecordedCall, effect: CallEffect, suspects: InfSuspects) -> list[NanOrigin]:
    """Return the origins to report for a call that made a NaN or an Inf.

    If the call made a NaN out of an infinity that a suspect had made, the suspect is reported in its place.
    """
    maker = NanOrigin("made", call, effect.reason)
    source = suspects.find_suspect_behind(effect) if effect.is_from_inf else None
    if source is None:
        return [maker]
    if source.kind == "made":
        return [source._replace(reason=f"{source.reason}; {call} makes NaN of it")]
    return [maker, source]
