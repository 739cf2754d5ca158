"""Estimating how the inputs of one call differ between run A and run B, which were logged with `--stats`.

`--stats` logs a *fingerprint*, which is a few numbers, in place of the values of each result. It logs few fingerprints
of inputs. So an input is usually given the error of its *source*: the earlier result that lies at the same address. The
`ErrorHistory` has the errors of the earlier results.

An *operand* is one tensor or plain value among a call's inputs or outputs, and an `OperandPair` has it as `a` in run A
and as `b` in run B. An `ErrorEstimate` says how the two differ. It `is_inherited` if it comes from a difference that is
more than rounding. A dtype's `eps` is the distance from 1 to its next number.
"""

from dataclasses import dataclass, field

from optrace.diagnose.diff.differences import OperandComparer
from optrace.diagnose.diff.estimates.errors import ErrorEstimate, PairedFingerprints, describe_error, pair_fingerprints
from optrace.diagnose.diff.estimates.explanations import largest_rounding_of_op, propagation_of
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
    pid: int  # the id of the one process whose addresses are followed from call to call
    follows_run_b: bool  # whether that process is run B's; it is, unless only run A has fingerprints
    has_earlier_difference: bool  # whether an earlier call has made a difference that is more than rounding
    coarsest_eps: float  # of the coarsest dtype that the op may have rounded to
    allowed_relative_error: float | None  # the relative error that the user or the op allows, if either has said
    errors_of_inner_calls: list[ErrorEstimate]  # the worst error among the results of calls inside this one, if any
    # The errors of all input tensors, and of the plain values that differ, by the inputs' names.
    input_errors: dict[str, ErrorEstimate] = field(default_factory=dict)
    # The names of the input tensors that have no fingerprint and no known source. Their errors are only guessed.
    inputs_without_fingerprint: list[str] = field(default_factory=list)
    changed_input_reason: str = ""  # describes the first input that differs by more than rounding

    def followed_operand(self, pair: OperandPair) -> Operand | None:
        """Return the operand of the run whose addresses are followed."""
        return pair.b if self.follows_run_b else pair.a

    def sources_of(self, output_name: str) -> list[ErrorEstimate]:
        """Return the errors that may have reached this output: those of the inputs and of the inner calls."""
        # An op such as `_foreach_add` works on lists, and each output depends only on the inputs with its index.
        if propagation_of(self.op).works_on_lists and "[" in output_name:
            index = output_name[output_name.rindex("[") :]
            return [error for name, error in self.input_errors.items() if name.endswith(index) or "[" not in name]
        return [*self.errors_of_inner_calls, *self.input_errors.values()]

    def note_changed(self, estimate: ErrorEstimate, reason: str) -> None:
        """Note that an input differs by more than rounding."""
        estimate.is_inherited = True
        self.changed_input_reason = self.changed_input_reason or reason


class InputEstimator:
    """Estimates the errors of a call's inputs, and adds them to the call's `CallCircumstances`."""

    def __init__(self, history: ErrorHistory) -> None:
        self._history = history
        self._plain_value_comparer = OperandComparer()

    def add(self, pair: OperandPair, call: CallCircumstances) -> None:
        """Add the error of one input: measured if both runs have its fingerprint, or else that of its source."""
        tensor_a = None if pair.a is None else pair.a.tensor
        tensor_b = None if pair.b is None else pair.b.tensor
        followed_operand = call.followed_operand(pair)
        if followed_operand is None or tensor_a is None or tensor_b is None or tensor_a.shape != tensor_b.shape:
            self._add_plain(pair, call)
            return
        self._history.note_dtypes(tensor_a.dtype, tensor_b.dtype)
        source = self._history.find_by_address(call.pid, followed_operand)
        fingerprints = None if followed_operand.fingerprint is None else pair_fingerprints(pair)
        if fingerprints is not None:
            call.input_errors[pair.name] = self._measure(pair.name, fingerprints, source, call)
        elif source is not None:
            call.input_errors[pair.name] = source
        else:
            call.input_errors[pair.name] = self._guess(tensor_a)
            call.inputs_without_fingerprint.append(pair.name)

    def _add_plain(self, pair: OperandPair, call: CallCircumstances) -> None:
        """Add the error of an input that is not a tensor of one shape in both runs, if it has any error."""
        # This is the least precise dtype that one run has used where the other did not, if there is one.
        earlier_dtype = self._history.coarsest_one_sided_dtype
        difference = self._plain_value_comparer.compare(pair.a, pair.b, criteria={}, earlier_dtype=earlier_dtype)
        if not difference.error:
            return
        estimate = call.input_errors[pair.name] = ErrorEstimate(difference.error, difference.magnitude)
        if difference.agreement == "differs" and not self._could_be_rounding(estimate, eps=0.0, call=call):
            call.note_changed(estimate, f"{pair.name}: {difference.reason}")

    def _measure(
        self, name: str, fingerprints: PairedFingerprints, source: ErrorEstimate | None, call: CallCircumstances
    ) -> ErrorEstimate:
        """Return the error of an input that has fingerprints. `source` is the error of its source, if that is known."""
        # Runs in different dtypes fill attention masks with different values on purpose.
        estimate = fingerprints.estimate_error(
            may_attention_masks_differ=self._history.coarsest_one_sided_dtype is not None
        )
        if not estimate.error:
            return estimate
        if same_result := self._history.find_by_hashes(fingerprints.hashes):
            return same_result
        # The input's error counts as the source's if a correct op could have amplified the one into the other.
        if (
            source is not None
            and source.error
            and estimate.relative_error <= largest_amplified_error(source.relative_error)
        ):
            estimate.are_values_only_noise = source.are_values_only_noise
            estimate.is_inherited = source.is_inherited
        elif not self._could_be_rounding(estimate, call.coarsest_eps, call):
            call.note_changed(estimate, f"{name}: {describe_error(fingerprints, estimate)}")
        return estimate

    def _guess(self, tensor: Tensor) -> ErrorEstimate:
        """Return the error to assume for a tensor that has no fingerprint, and that no compared call has made."""
        if not DTYPES[tensor.dtype].is_float_or_complex:
            return ErrorEstimate(error=0.0, magnitude=0.0, count=tensor.count, has_whole_numbers=True)
        error = _UNKNOWN_MAGNITUDE * self._history.recent_rounding_error
        return ErrorEstimate(error, _UNKNOWN_MAGNITUDE, tensor.count)

    def _could_be_rounding(self, estimate: ErrorEstimate, eps: float, call: CallCircumstances) -> bool:
        """Return whether unrecorded code could have given an input this error, by rounding or from earlier errors."""
        if estimate.has_whole_numbers:  # The smallest error can flip an index or a flag.
            return self._history.largest_rounding_error > 0 and not call.has_earlier_difference
        allowed = call.allowed_relative_error
        if allowed is None:
            allowed = largest_rounding_of_op(estimate, max(eps, self._history.one_sided_dtype_eps))
        if not call.has_earlier_difference:
            allowed = max(allowed, min(largest_amplified_error(self._history.largest_rounding_error), 1))
        return estimate.relative_error <= allowed
