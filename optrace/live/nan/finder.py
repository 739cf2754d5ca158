"""Deciding, call by call, which one made the first NaN, or the first Inf that matters.

A call that makes a NaN, or a +Inf that no argument asked for, is reported at once. Any other new infinity may be a
mask, so its call is only a *suspect*. It is reported if the infinity later turns into a NaN or reaches a loss, or at
the end if no call has absorbed it: taken it in and given finite results, as softmax does.

A loss scaler, such as PyTorch's GradScaler, lets float16 gradients overflow on purpose. So the first overflow of a step
waits, and is forgotten if the scaler then lowers its scale.

A call's *effect* says what it did with NaNs and infinities.

An effect's `kind` is "finite", "made", "passed on" or "suspect". `infinite_loss` is not zero if the result looks like
an infinite loss. A *mask* is a tensor that is filled with -Inf on purpose. A `SearchedCall` is a call with the counts
of such values in its tensors, and `kept_case` copies it into a case. `InfinityTrails` remembers which suspect each
tensor's infinity came from. A suspect is *open* until it is absorbed. A *live* tensor is a framework's own object. A
call's `module` is the path of its layer, and ends with `BACKWARD_MARK` in the backward pass. A *step* is one turn of
the program's main loop.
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

_NOT_MADE_HERE = "no watched call made that"


class NanFinder:
    """The search of one watch. It ends with its first report."""

    def __init__(self, reporter: FailureReporter) -> None:
        self.is_done = False
        self.needs_every_call = False  # whether a call with finite results matters, since it may absorb an infinity
        self.non_finite_calls = 0  # the calls so far that gave a NaN or an Inf
        self.has_seen_collective = False  # whether values may have come from other ranks
        self._reporter = reporter
        self._trails = InfinityTrails()
        self._overflow: SuspectCall | None = None  # the first call of this step whose gradient overflowed
        self._can_see_scaler = False  # whether the hook that saw the overflow would also see a scaler's update
        self._lock = threading.RLock()

    @property
    def knows_only_masks(self) -> bool:
        """Whether no call is suspected, so that a -Inf which a call was given need not be traced."""
        return not self._trails.has_suspects and self._overflow is None

    def examine(self, searched: SearchedCall, is_explained_inside: bool) -> bool:
        """Follow a call that has returned. Return whether this very call was reported.

        `is_explained_inside` says that a call inside this one has given a NaN or an Inf, and was examined already.
        """
        if is_scale_update(searched.call.op.name):
            self._note_scale_update(searched)
        if not self.needs_every_call and searched.is_plainly_finite():
            return False
        with self._lock:
            if self.is_done or is_explained_inside:
                return False
            if searched.effect.kind == "finite":
                self._close_absorbed(searched)
                return False
            self.non_finite_calls += 1
            is_reported = not self._waits_for_scaler(searched) and self._follow(searched)
            self.needs_every_call = bool(self._trails.open)
            return is_reported

    def examine_failure(self, searched: SearchedCall, error: str) -> None:
        """Follow a call that raised. A NaN among its inputs may be why, as with `multinomial`."""
        with self._lock:
            counts = {name: counts for name, counts in searched.input_counts.items() if counts.nan}
            if self.is_done or self._overflow is not None:
                return
            if source := self._source_of_inputs(searched):
                self._report(source, f"it reaches {searched.call.op.name}, which raised")
            elif counts and searched.call.op.framework is not None:
                name = next(iter(counts))
                reason = f"{name} has {counts[name]}, and the call raised; {_NOT_MADE_HERE}"
                call = searched.call
                self._report(SuspectCall(searched.kept_case(error), call.place(), call.settings, reason))

    def finish(self) -> None:
        """Report what is still waiting for a later call to excuse it."""
        with self._lock:
            if self._overflow is not None and self._can_see_scaler:
                self._report(self._overflow)
            elif self._trails.open:
                self._report(self._trails.open[0], "no later call absorbed it")

    def _follow(self, searched: SearchedCall) -> bool:
        """Deal with a call that gave a NaN or an Inf. Return whether this very call was reported."""
        effect, op = searched.effect, searched.call.op
        has_nan = any(counts.nan for counts in searched.output_counts.values())
        is_inherited = effect.kind == "passed on" or effect.is_from_inf
        source = self._source_of_inputs(searched) if is_inherited else None
        is_one_number = all(counts.total == 1 for counts in searched.output_counts.values())
        if source is not None and effect.kind == "made":
            self._report(source, f"{op.name} makes NaN of it")
        elif source is not None and (effect.infinite_loss or (has_nan and is_one_number)):
            self._report(source, f"it reaches the result of {op.name}")
        elif effect.kind == "made":
            return self._report(_suspect(searched, effect.reason))
        elif source is None and (effect.infinite_loss > 0 or (has_nan and (is_one_number or op.framework is None))):
            return self._report(_suspect(searched, f"{effect.reason}; {_NOT_MADE_HERE}"))
        else:
            self._mark_outputs(searched, source, has_nan)
        return False

    def _mark_outputs(self, searched: SearchedCall, source: SuspectCall | None, has_nan: bool) -> None:
        """Note where the call's NaNs and infinities came from, so that later calls can be traced back."""
        effect = searched.effect
        if source is not None and effect.negates_inf:  # -Inf became +Inf, as in a loss for each sample.
            self._trails.reopen(source)
        elif source is None and effect.kind == "suspect" and not searched.was_asked_for_inf:
            source = _suspect(searched, effect.reason)
            self._trails.add_suspect(source)
        elif source is None and has_nan:  # It may be uninitialised memory, which a later call masks out.
            source = _suspect(searched, f"{effect.reason}; {_NOT_MADE_HERE}")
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

    def _close_absorbed(self, searched: SearchedCall) -> None:
        if not self._trails.open:
            return
        for live in searched.inputs.tensors:
            source = self._trails.source_of(live)
            before = searched.value_before(live)
            if source not in self._trails.open or is_finite(before):  # The suspect's memory may have been reused.
                continue
            if before is live or is_finite(live):  # An input that is updated in place may keep its infinity.
                self._trails.close(source)
        self.needs_every_call = bool(self._trails.open)

    def _waits_for_scaler(self, searched: SearchedCall) -> bool:
        """Return whether the call's NaN or Inf may be, or may come from, an overflow that a loss scaler will undo."""
        call, effect = searched.call, searched.effect
        is_backward = call.module.endswith(BACKWARD_MARK)
        is_forward = bool(call.module) and not is_backward
        is_inherited = effect.kind == "passed on" or effect.is_from_inf
        if (
            self._overflow is not None
            and not self._can_see_scaler
            and stack.current_step > self._overflow.place.step + 1
        ):
            self._overflow = None  # The model has run again, unharmed.
        if self._overflow is not None:
            if is_forward and any(counts.nan for counts in searched.output_counts.values()):
                self._report(self._overflow)  # No scaler skipped the step, and the parameters are spoilt.
                return True
            return not is_forward and (is_inherited or searched.is_overflow())
        if is_inherited:
            # The overflow may have happened on another rank, or in an op that is not watched.
            may_be_foreign = not is_forward if self.has_seen_collective else is_backward and call.op.framework is None
            is_waiting = may_be_foreign and self._is_gradient_like(searched) and not self._source_of_inputs(searched)
        else:
            is_waiting = is_backward and searched.is_overflow()
        if is_waiting:
            self._overflow = _suspect(searched, f"{effect.reason}; {_NOT_MADE_HERE}" if is_inherited else effect.reason)
            self._can_see_scaler = call.op.framework is not None
        return is_waiting

    def _is_gradient_like(self, searched: SearchedCall) -> bool:
        """Return whether the outputs have a NaN or a +Inf. A mask, which is made outside any layer too, has neither."""
        return any(counts.nan or counts.plus_inf for counts in searched.output_counts.values())

    def _note_scale_update(self, searched: SearchedCall) -> None:
        with self._lock:
            overflow, self._overflow = self._overflow, None
            if overflow is None:
                return
            scale = searched.call.args[0]
            if not has_lowered_scale(_largest(searched.value_before(scale)), _largest(scale)):
                self._report(overflow)

    def _report(self, suspect: SuspectCall, consequence: str = "") -> bool:
        """End the search with this call. Return True."""
        if not self.is_done:
            self.is_done = True
            self.needs_every_call = False
            self._trails = InfinityTrails()
            self._overflow = None
            reason = f"{suspect.reason}; {consequence}" if consequence else suspect.reason
            self._reporter.report(
                Verdict("fail", reason, cause="values"), suspect.case, suspect.place, suspect.settings
            )
        return True


def _suspect(searched: SearchedCall, reason: str) -> SuspectCall:
    return SuspectCall(searched.kept_case(), searched.call.place(), searched.call.settings, reason)


def _largest(live: Any) -> float:
    return float(read_values(live).max())
