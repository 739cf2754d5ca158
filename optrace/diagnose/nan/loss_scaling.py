"""Recognising the overflows that loss scaling, such as PyTorch's GradScaler, causes on purpose.

A *scaler* multiplies the loss by as large a number as it can, so that float16 gradients do not underflow. When a
gradient overflows, the scaler skips that step and lowers the scale. A *step* here is a process's calls up to and
including an *update*, which is the call that sets the next scale.

A call's *effect* says what it did with NaNs and infinities, its `number` is its place among the calls of its process,
and its *operands* are its arguments and results. A *fingerprint* is the few numbers that `--stats` logs in place of a
tensor's values. A *rank* is one process of a distributed run.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.fingerprinted_calls import fingerprint_of, read_fingerprinted
from optrace.diagnose.operands import CallOperands, Operand
from optrace.metrics.nonfinite.effects import CallEffect
from optrace.metrics.nonfinite.loss_scaling import has_lowered_scale, is_division, is_float16_overflow, is_scale_update
from optrace.model.errors import CaseError
from optrace.model.protocols import BACKWARD_MARK


class ScalerOverflows:
    """Decides which NaNs and infinities come from a scaler's overflows. It must be given the calls in order."""

    def __init__(self, read_all_calls: Callable[[], Iterable[RecordedCall]]) -> None:
        """`read_all_calls` gives all the run's calls. It is called at most once, and only if float16 overflows."""
        self.first_overflow_by_step: dict[int, RecordedCall] = {}
        self._read_all_calls = read_all_calls

    def explains(self, call: RecordedCall, effect: CallEffect) -> bool:
        """Return whether the call overflowed in a step that the scaler skipped, or inherited such an overflow.

        The effect's `kind` is "made" or "suspect" if the NaN or Inf began here, and "passed on" if an input had it.
        """
        if effect.kind not in ("made", "suspect", "passed on"):  # Only these kinds can be reported as faults.
            return False
        # `module` is the path of the model's layer that made the call. In a backward pass it has this suffix.
        is_backward = call.context.module.endswith(BACKWARD_MARK)
        if effect.kind == "passed on" or effect.infinite_inputs:
            # A call may have inherited the overflow of any rank in the same step. A call of the forward pass cannot
            # have, because it gets no gradients.
            is_forward = bool(call.context.module) and not is_backward
            if is_forward or not self.first_overflow_by_step:
                return False
            return self._find_skipped_step(call) in self.first_overflow_by_step
        if not (is_backward and _could_smaller_scale_prevent(call, effect)):
            return False
        step = self._find_skipped_step(call)
        if step is not None:
            self.first_overflow_by_step.setdefault(step, call)
        return step is not None

    def _find_skipped_step(self, call: RecordedCall) -> int | None:
        """Return the number of the call's step if the scaler skipped that step, and else None."""
        updates = self._updates_by_process[call.context.rank, call.context.pid]
        step = bisect_left(updates, call.number, key=lambda update: update.number)
        previous_update = updates[step - 1] if step else None
        return step if step < len(updates) and _lowers_scale(updates[step], previous_update) else None

    @cached_property
    def _updates_by_process(self) -> dict[tuple[int, int], list[RecordedCall]]:
        """The calls that update the scale, for each rank and process id."""
        updates = defaultdict(list)
        for call in self._read_all_calls():
            if is_scale_update(call.context.op):
                updates[call.context.rank, call.context.pid].append(call)
        return updates


def _lowers_scale(update: RecordedCall, previous_update: RecordedCall | None) -> bool:
    """Return whether an update lowered a scale that was above 1. A smaller scale cannot have caused an overflow."""
    try:
        before, after = _read_scales(update)
        if before is None and previous_update is not None:  # `--stats` seldom logs the fingerprint of an input.
            _, before = _read_scales(previous_update)
    except CaseError:
        return False  # The overflow is then reported like any other.
    return before is not None and after is not None and has_lowered_scale(before, after)


def _read_scales(update: RecordedCall) -> tuple[float | None, float | None]:
    """Return the scale before an update, and after it if the update wrote it. Each is None if it was not kept."""
    operands = read_fingerprinted(update)  # the call's inputs and outputs, by name
    if operands is None or not operands.inputs:
        return None, None
    before = next(iter(operands.inputs.values()))  # The first input is the scale, which the update changes in place.
    after = next((output for output in operands.outputs.values() if output.name == before.name), None)
    return _largest_value(before), None if after is None else _largest_value(after)


def _largest_value(operand: Operand) -> float | None:
    fingerprint = fingerprint_of(operand)  # a few numbers about the values, which are logged or computed
    return None if fingerprint is None else fingerprint.max


def _could_smaller_scale_prevent(call: RecordedCall, effect: CallEffect) -> bool:
    """Return whether a smaller scale could have prevented the NaN or Inf that a call made from finite inputs."""
    operands = read_fingerprinted(call)
    if operands is None:
        return False
    dtypes = [output.tensor.dtype for output in operands.outputs.values() if output.tensor]
    has_inf = bool(effect.infinite_outputs)
    return is_float16_overflow(call.context.op, dtypes, has_inf, _divides_by_zero(operands))


def _divides_by_zero(operands: CallOperands) -> bool:
    """Return whether the op makes an Inf out of a zero, as division does, and its last input tensor has a zero."""
    if not is_division(operands.record.op):
        return False
    tensors = [operand for operand in operands.inputs.values() if operand.tensor]
    if not tensors:
        return False
    divisor = tensors[-1]
    if divisor.fingerprint is not None:  # A fingerprint shows a zero only if that is the minimum or the maximum.
        return 0 in (divisor.fingerprint.min, divisor.fingerprint.max)
    return divisor.has_values and not divisor.read().all()
