"""Deciding, call by call, which call made the first NaN, or the first Inf that does harm.

A call is reported at once if it makes a NaN, or makes a +Inf although no argument was infinite. Any other new infinity
may be a *mask*, which a program fills with -Inf on purpose, so its call is only a *suspect*. A suspect is *open* until
a later call *absorbs* the infinity: takes it in and gives finite results, as softmax does. A suspect is reported if its
infinity turns into a NaN or reaches a loss, or if it is still open at the end.

A loss scaler, such as PyTorch's GradScaler, lets float16 gradients overflow on purpose. So the first overflow in a
training step is not reported at once. It is forgotten if the scaler then lowers its scale.

A `SearchedCall` is a call with the counts of the NaNs and infinities in its tensors. Its `effect.kind` says that its
outputs are "finite", that it "made" such a value or "passed on" one from an input, or that it is a "suspect". A *live*
tensor is a framework's own object.
"""

import threading
from typing import Any

from optrace.live.live_values import read_values
from optrace.live.nan.counting import is_finite
from optrace.live.nan.searched_call import SearchedCall
from optrace.live.nan.trails import InfinityTrails, SuspectCall
from optrace.live.reporting.failures import FailureReporter
from optrace.metrics.nonfinite.loss_scaling import has_lowered_scale, is_scale_update
from optrace.model.protocols import BACKWARD_MARK
from optrace.replay.checking.verdict import Verdict
from optrace.runtime import stack

_UNKNOWN_ORIGIN = "no watched call made that"


class NanFinder:
    """The search for NaNs in one run of a program. It ends with its first report."""

    def __init__(self, reporter: FailureReporter) -> None:
        self.is_done = False
        self.needs_finite_calls = False  # whether calls with finite results matter, as they may absorb an infinity
        self.non_finite_calls = 0  # the number of calls so far that gave a NaN or an Inf
        self.has_seen_collective = False  # whether values may have come from other ranks
        self._reporter = reporter
        self._trails = InfinityTrails()  # remembers from which suspect each tensor's infinity came
        self._overflow: SuspectCall | None = None  # the first call of this step whose gradient overflowed
        # A scaler's update is a built-in op. If the call that overflowed is one too, such ops are being watched.
        self._can_see_scaler = False
        self._lock = threading.RLock()

    @property
    def has_no_suspects(self) -> bool:
        """Whether no call is suspected, so that any -Inf among a call's inputs can be taken to be a mask."""
        return not self._trails.has_suspects and self._overflow is None

    def examine(self, searched: SearchedCall, has_non_finite_inner_call: bool) -> bool:
        """Examine a call that has returned. Return whether this very call was reported.

        `has_non_finite_inner_call` says that a call inside this one has given a NaN or an Inf, and was examined
        already.
        """
        if is_scale_update(searched.call.op.name):
            self._note_scale_update(searched)
        if not self.needs_finite_calls and searched.is_clearly_finite():
            return False
        with self._lock:
            if self.is_done or has_non_finite_inner_call:
                return False
            if searched.effect.kind == "finite":
                self._close_absorbed_suspects(searched)
                return False
            self.non_finite_calls += 1
            is_reported = not self._waits_for_scaler(searched) and self._trace_non_finite_outputs(searched)
            self.needs_finite_calls = bool(self._trails.open)
            return is_reported

    def examine_failure(self, searched: SearchedCall, error: str) -> None:
        """Examine a call that raised. A NaN among its inputs may be the reason, as with `multinomial`."""
        with self._lock:
            inputs_with_nan = {name: counts for name, counts in searched.input_counts.items() if counts.nan}
            if self.is_done or self._overflow is not None:
                return
            if source := self._source_of_inputs(searched):
                self._report(source, f"it reaches {searched.call.op.name}, which raised")
            elif inputs_with_nan and searched.call.op.is_dispatched_by_framework:
                name = next(iter(inputs_with_nan))
                reason = f"{name} has {inputs_with_nan[name]}, and the call raised; {_UNKNOWN_ORIGIN}"
                call = searched.call
                self._report(SuspectCall(searched.case_with_copied_values(error), call.place(), call.settings, reason))

    def finish(self) -> None:
        """Report an overflow that no scaler has undone, or else the oldest suspect that is still open."""
        with self._lock:
            if self._overflow is not None and self._can_see_scaler:
                self._report(self._overflow)
            elif self._trails.open:
                self._report(self._trails.open[0], "no later call absorbed it")

    def _trace_non_finite_outputs(self, searched: SearchedCall) -> bool:
        """Report the origin of a call's NaN or Inf, or note it for later. Return whether this call was reported."""
        effect, op = searched.effect, searched.call.op
        has_nan = any(counts.nan for counts in searched.output_counts.values())
        is_inherited = effect.kind == "passed on" or effect.is_from_inf  # An input may explain the output.
        source = self._source_of_inputs(searched) if is_inherited else None
        is_one_number = all(counts.total == 1 for counts in searched.output_counts.values())
        # `effect.infinite_loss` is +Inf or -Inf if the call turned an infinite input into an infinite scalar, else 0.
        if source is not None and effect.kind == "made":
            self._report(source, f"{op.name} makes NaN of it")
        elif source is not None and (effect.infinite_loss or (has_nan and is_one_number)):
            self._report(source, f"it reaches the result of {op.name}")
        elif effect.kind == "made":
            return self._report(_suspect_from(searched, effect.reason))
        elif source is None and (
            effect.infinite_loss > 0 or (has_nan and (is_one_number or not op.is_dispatched_by_framework))
        ):
            return self._report(_suspect_from(searched, f"{effect.reason}; {_UNKNOWN_ORIGIN}"))
        else:
            self._mark_outputs(searched, source, has_nan)
        return False

    def _mark_outputs(self, searched: SearchedCall, source: SuspectCall | None, has_nan: bool) -> None:
        """Note where the call's NaNs and infinities came from, so that later calls can be traced back."""
        effect = searched.effect
        if source is not None and effect.negates_inf:  # -Inf became +Inf, as when a loss is computed per sample.
            self._trails.reopen(source)
        elif source is None and effect.kind == "suspect" and not searched.has_infinite_scalar_argument:
            source = _suspect_from(searched, effect.reason)
            self._trails.add_suspect(source)
        elif source is None and has_nan:  # The NaN may be uninitialised memory, which a later call masks out.
            source = _suspect_from(searched, f"{effect.reason}; {_UNKNOWN_ORIGIN}")
            self._trails.add_suspect(source)
        counts = searched.output_counts
        tensors = [live for name, live in searched.output_tensors.items() if counts[name].nan or counts[name].has_inf]
        self._trails.mark(tensors, source)

    def _source_of_inputs(self, searched: SearchedCall) -> SuspectCall | None:
        """Return the suspect from which a NaN or an Inf among the call's inputs came, if there is one."""
        live_by_name = dict(zip(searched.inputs.signature.tensors, searched.inputs.tensors, strict=True))
        for name, counts in searched.input_counts.items():
            if (counts.nan or counts.has_inf) and (source := self._trails.source_of(live_by_name[name])):
                return source
        return None

    def _close_absorbed_suspects(self, searched: SearchedCall) -> None:
        """Close each open suspect whose infinity this call took in. The call's results are finite."""
        if not self._trails.open:
            return
        for live in searched.inputs.tensors:
            source = self._trails.source_of(live)
            before = searched.value_before(live)
            if source not in self._trails.open or is_finite(before):  # The suspect's memory may have been reused.
                continue
            if before is live or is_finite(live):  # An input that is updated in place may keep its infinity.
                self._trails.close(source)
        self.needs_finite_calls = bool(self._trails.open)

    def _waits_for_scaler(self, searched: SearchedCall) -> bool:
        """Return whether the call's NaN or Inf may be, or may come from, an overflow that a loss scaler will undo."""
        call, effect = searched.call, searched.effect
        # `call.module` is the path of the model's layer that made the call. It is empty outside the model.
        is_backward = call.module.endswith(BACKWARD_MARK)
        is_forward = bool(call.module) and not is_backward
        is_inherited = effect.kind == "passed on" or effect.is_from_inf
        if (
            self._overflow is not None
            and not self._can_see_scaler
            and stack.current_step > self._overflow.place.step + 1
        ):
            self._overflow = None  # A later training step has run without a NaN, so the overflow did no harm.
        if self._overflow is not None:
            if is_forward and any(counts.nan for counts in searched.output_counts.values()):
                self._report(self._overflow)  # No scaler skipped the step, and the parameters are spoilt.
                return True
            return not is_forward and (is_inherited or searched.is_overflow())
        if is_inherited:
            # The overflow may have happened on another rank, or in an op that is not watched.
            is_backward_of_users_code = is_backward and not call.op.is_dispatched_by_framework
            may_be_unseen = not is_forward if self.has_seen_collective else is_backward_of_users_code
            is_waiting = may_be_unseen and self._has_nan_or_plus_inf(searched) and not self._source_of_inputs(searched)
        else:
            is_waiting = is_backward and searched.is_overflow()
        if is_waiting:
            reason = f"{effect.reason}; {_UNKNOWN_ORIGIN}" if is_inherited else effect.reason
            self._overflow = _suspect_from(searched, reason)
            self._can_see_scaler = call.op.is_dispatched_by_framework
        return is_waiting

    def _has_nan_or_plus_inf(self, searched: SearchedCall) -> bool:
        """Return whether the outputs have a NaN or a +Inf. An overflowed gradient may, but a mask does not."""
        return any(counts.nan or counts.plus_inf for counts in searched.output_counts.values())

    def _note_scale_update(self, searched: SearchedCall) -> None:
        """Forget the pending overflow if this call of the scaler has lowered the scale, and otherwise report it."""
        with self._lock:
            overflow, self._overflow = self._overflow, None
            if overflow is None:
                return
            scale = searched.call.args[0]
            if not has_lowered_scale(_largest_value(searched.value_before(scale)), _largest_value(scale)):
                self._report(overflow)

    def _report(self, suspect: SuspectCall, consequence: str = "") -> bool:
        """Report the suspect, and end the search. `consequence` says what its NaN or Inf led to. Always return True."""
        if not self.is_done:
            self.is_done = True
            self.needs_finite_calls = False
            self._trails = InfinityTrails()
            self._overflow = None
            reason = f"{suspect.reason}; {consequence}" if consequence else suspect.reason
            self._reporter.report(
                Verdict("fail", reason, cause="values"), suspect.case, suspect.place, suspect.settings
            )
        return True


def _suspect_from(searched: SearchedCall, reason: str) -> SuspectCall:
    return SuspectCall(searched.case_with_copied_values(), searched.call.place(), searched.call.settings, reason)


def _largest_value(live: Any) -> float:
    return float(read_values(live).max())
