"""The format of `expected.json`, which has the generated inputs and the reference's answers for a repro script.

A *repro script* shows a kernel's failure where optrace is not installed. With this file beside its case, it needs
neither a random generator nor the *reference*: the trusted function with which the kernel is compared.

`CaseFileStruct` is a msgspec struct. A `Tensor` describes one tensor, and `StoredValues` has its elements or names the
file that has them.
"""

from msgspec import field

from optrace.model.descriptor import CaseFileStruct
from optrace.model.record import StoredValues, Tensor

CASE_FILE = "case.json"
EXPECTED_FILE = "expected.json"


class SavedOutput(CaseFileStruct, frozen=True):
    """One value that the reference gave: a tensor or number with its values, or else the text of another value."""

    description: Tensor | None = None
    printed_form: str | None = None
    why_no_values: str | None = None  # why there are no values to compare
    is_python_number: bool = False


class SavedObservation(CaseFileStruct, frozen=True):
    """What one call of the reference returned, changed in its inputs, and stored in its arguments."""

    returned_values: dict[str, SavedOutput]
    changed_inputs: dict[str, SavedOutput]
    stored_in_arguments: dict[str, SavedOutput]


class SavedGradients(CaseFileStruct, frozen=True):
    """What one backward pass of the reference gave, or else why it gave nothing."""

    gradients: dict[str, SavedOutput] = field(default_factory=dict)  # by input
    outputs_with_graph: tuple[str, ...] = ()  # the outputs from which a backward pass can start
    changed: tuple[str, ...] = ()  # the inputs that were written to
    refusal: str | None = None  # why the reference gave no gradients, if it gave none


class Expectations(CaseFileStruct, frozen=True):
    """The whole file. `reference_call` is filled in only if the case had a reference."""

    generated_inputs: dict[str, StoredValues] = field(default_factory=dict)  # the inputs whose values the case lacks
    reference_call: SavedObservation | None = None
    # The reference's calls in double precision. Some have slightly changed inputs, to show how sensitive the op is.
    # Each key is the text of that change, or "None".
    reference_calls_in_double: dict[str, SavedObservation] = field(default_factory=dict)
    gradients: dict[str, SavedGradients] = field(default_factory=dict)  # Each key says which gradients were asked for.
    is_builtin_reference: bool = False  # The reference was a framework's own op.
    reference_names: tuple[str, ...] = ()  # It is ("float64",) if the user passed `--ref float64`, and else empty.
