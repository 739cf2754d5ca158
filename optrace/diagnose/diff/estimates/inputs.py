"""Finding out how the inputs of one call differ between run A and run B, though a log has few fingerprints of inputs.

A fingerprint is a few numbers that stand for a tensor's values. An operand is one tensor or plain value among a call's
inputs or outputs, and an `OperandPair` has it as `a` in run A and as `b` in run B. An `ErrorEstimate` says how the two
differ. The `ErrorHistory` has the errors of earlier results. The runs have *parted* once some earlier call has made a
difference that is more than rounding.

An estimate `is_inherited` if it comes from such a difference. It `is_mostly_rounding_noise` if the values are
themselves mostly rounding errors, and `has_whole_numbers` if they are integers or booleans. `largest_amplified_error`
gives the largest relative error that a correct op may make out of a given one, and `largest_rounding_of_op` the largest
that it makes by itself. The history's `precision` is the coarsest dtype that only one run has used, if any.
"""

from dataclasses import dataclass, field

from optrace.diagnose.diff.differences import OperandComparer
from optrace.diagnose.diff.estimates.errors import ErrorEstimate, PairedFingerprints, describe_error, pair_fingerprints
from optrace.diagnose.diff.estimates.explanations import error_passing_of, largest_rounding_of_op
from optrace.diagnose.diff.estimates.history import ErrorHistory
from optrace.diagnose.diff.operand_pairs import OperandPair
from optrace.diagnose.diff.rounding import largest_amplified_error
from optrace.diagnose.operands import Operand
from optrace.model.dtypes import DTYPES
from optrace.model.record import Tensor

# The size to assume for an input that nothing is known of. It is tiny, so only its relative error counts.
_UNKNOWN_MAGNITUDE = 1e-100


@dataclass
class CallCircumstances:
    """What is known about a pair of calls before their outputs are looked at."""

    op: str
    pid: int  # of the process whose addresses are followed from call to call
    traces_run_b: bool  # whether that process is run B's; it is, unless only run A has fingerprints
    has_earlier_difference: bool
    coarsest_eps: float  # of the coarsest dtype that the op may have rounded to
    allowed_relative_error: float | None  # the relative error that the user or the op allows, if either has said
    errors_of_inner_calls: list[ErrorEstimate]  # the worst result of the calls inside this one, if there are any
    inputs: dict[str, ErrorEstimate] = field(default_factory=dict)  # of the tensors, and of plain values that differ
    # the input tensors whose errors are only guessed
    inputs_without_fingerprint: list[str] = field(default_factory=list)
    changed_input_reason: str = ""  # says how the first input differs that rounding cannot explain

    def traced_operand(self, pair: OperandPair) -> Operand | None:
        """Return the operand of the run whose addresses are followed."""
        return pair.b if self.traces_run_b else pair.a

    def sources_of(self, output_name: str) -> list[ErrorEstimate]:
        """Return the errors that an output may have got its own from."""
        # An op such as `_foreach_add` works on lists, and each output depends only on the inputs with its index.
        if error_passing_of(self.op).has_lists and "[" in output_name:
            index = output_name[output_name.rindex("[") :]
            return [error for name, error in self.inputs.items() if name.endswith(index) or "[" not in name]
        return [*self.errors_of_inner_calls, *self.inputs.values()]

    def note_changed(self, estimate: ErrorEstimate, reason: str) -> None:
        """Note that an input differs by more than rounding."""
        estimate.is_inherited = True
        self.changed_input_reason = self.changed_input_reason or reason


class InputEstimator:
    """Adds the errors of a call's inputs to its circumstances."""

    def __init__(self, history: ErrorHistory) -> None:
        self._history = history
        self._plain_values = OperandComparer()

    def add(self, pair: OperandPair, call: CallCircumstances) -> None:
        """Add the error of one input: measured if both runs have its fingerprint, or else that of its source."""
        tensor_a = None if pair.a is None else pair.a.tensor
        tensor_b = None if pair.b is None else pair.b.tensor
        traced_operand = call.traced_operand(pair)
        if traced_operand is None or tensor_a is None or tensor_b is None or tensor_a.shape != tensor_b.shape:
            self._add_plain(pair, call)
            return
        self._history.note_dtypes(tensor_a.dtype, tensor_b.dtype)
        source = self._history.find_by_address(call.pid, traced_operand)
        fingerprints = None if traced_operand.fingerprint is None else pair_fingerprints(pair)
        if fingerprints is not None:
            call.inputs[pair.name] = self._measure(pair.name, fingerprints, source, call)
        elif source is not None:
            call.inputs[pair.name] = source
        else:
            call.inputs[pair.name] = self._guess(tensor_a)
            call.inputs_without_fingerprint.append(pair.name)

    def _add_plain(self, pair: OperandPair, call: CallCircumstances) -> None:
        """Add the error of an input that is not a tensor of one shape in both runs, if it has any error."""
        difference = self._plain_values.compare(pair.a, pair.b, {}, self._history.coarsest_one_sided_dtype)
        if not difference.error:
            return
        estimate = call.inputs[pair.name] = ErrorEstimate(difference.error, difference.magnitude)
        if difference.agreement == "differs" and not self._could_be_rounding(estimate, 0.0, call):
            call.note_changed(estimate, f"{pair.name}: {difference.reason}")

    def _measure(
        self, name: str, fingerprints: PairedFingerprints, source: ErrorEstimate | None, call: CallCircumstances
    ) -> ErrorEstimate:
        """Return the error of an input that has fingerprints. `source` is that of the result at its address."""
        # Runs in different dtypes fill attention masks with different values on purpose.
        estimate = fingerprints.estimate_error(may_masks_differ=self._history.coarsest_one_sided_dtype is not None)
        if not estimate.error:
            return estimate
        if same_result := self._history.find_by_hashes(fingerprints.hashes):
            return same_result
        if (
            source is not None
            and source.error
            and estimate.relative_error <= largest_amplified_error(source.relative_error)
        ):
            estimate.is_mostly_rounding_noise = source.is_mostly_rounding_noise
            estimate.is_inherited = source.is_inherited
        elif not self._could_be_rounding(estimate, call.coarsest_eps, call):
            call.note_changed(estimate, f"{name}: {describe_error(fingerprints, estimate)}")
        return estimate

    def _guess(self, tensor: Tensor) -> ErrorEstimate:
        """Return the error to assume for a tensor that has no fingerprint, and that no compared call has made."""
        if not DTYPES[tensor.dtype].is_float_or_complex:
            return ErrorEstimate(0.0, 0.0, tensor.count, has_whole_numbers=True)
        return ErrorEstimate(_UNKNOWN_MAGNITUDE * self._history.recent_rounding, _UNKNOWN_MAGNITUDE, tensor.count)

    def _could_be_rounding(self, estimate: ErrorEstimate, eps: float, call: CallCircumstances) -> bool:
        """Return whether unrecorded code could have given an input this error, by rounding or from earlier errors."""
        if estimate.has_whole_numbers:  # The smallest error can flip an index or a flag.
            return self._history.largest_rounding > 0 and not call.has_earlier_difference
        allowed = call.allowed_relative_error
        if allowed is None:
            allowed = largest_rounding_of_op(estimate, max(eps, self._history.one_sided_dtype_eps))
        if not call.has_earlier_difference:
            allowed = max(allowed, min(largest_amplified_error(self._history.largest_rounding), 1))
        return estimate.relative_error <= allowed
