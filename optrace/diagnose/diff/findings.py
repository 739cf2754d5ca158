"""The findings of `optrace diff`: what it can say about one call, when it compares run B with the trusted run A.

A `RecordedCall` is one call as its run's log lists it. In the comments on `FindingKind`, "it" is the call.
"""

from typing import Literal, NamedTuple, TypeAlias

from optrace.diagnose.compact_calls import RecordedCall

FindingKind: TypeAlias = Literal[
    "same",  # Its inputs and outputs are equal.
    "close",  # Its values differ, but are within the limits on the error.
    "unknown",  # Its values were not recorded, or their file cannot be read.
    "cause",  # Its inputs agree, and its outputs do not.
    "inputs",  # Its inputs differ, and no compared call made them differ.
    "random",  # It draws random numbers, and its outputs differ.
    "unexplained",  # Its outputs differ, and its inputs could not be compared.
    "drift",  # Its outputs are outside the limits, but rounding in its inputs could explain that.
    "inherited",  # It differs because another call did.
    "only_a",  # Run B has no such call.
    "only_b",  # Run A has no such call.
]

AGREEING_KINDS = ("same", "close")
NEW_DIFFERENCE_KINDS = ("cause", "inputs", "random", "unexplained")  # A new difference begins at such a call.
UNPAIRED_KINDS = ("only_a", "only_b")


class Finding(NamedTuple):
    """The result of comparing one call in the two runs."""

    kind: FindingKind
    reason: str = ""
    input_error: float = 0.0  # the largest relative error among the inputs
    output_error: float = 0.0  # the largest relative error among the outputs
    has_values: bool = True  # False if the call has no outputs or input tensors to compare, as with `torch.empty`
    # If this finding replaces an earlier finding about the same call: the kind of that earlier finding.
    replaced_kind: FindingKind | None = None
    # `--stats` logs a few numbers, a fingerprint, in place of values. Nothing is known of these input tensors.
    inputs_without_fingerprint: tuple[str, ...] = ()

    @property
    def error_added_by_call(self) -> float:
        """How much larger the relative error is in the outputs than in the inputs."""
        return self.output_error - self.input_error


class ComparedCall(NamedTuple):
    """A call as each run made it, and the finding about it. `a` or `b` is None if that run lacks the call."""

    a: RecordedCall | None
    b: RecordedCall | None
    finding: Finding

    @property
    def call(self) -> RecordedCall:
        """The call of run B, or that of run A if only A has it."""
        call = self.a if self.b is None else self.b
        assert call is not None
        return call
