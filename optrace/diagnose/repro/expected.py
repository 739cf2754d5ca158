"""What a script is told besides its case, so that it needs neither the reference nor a random generator."""

from msgspec import field

from optrace.model.descriptor import CaseStruct
from optrace.model.record import Tensor, Values

CASE_FILE, EXPECTED_FILE = "case.json", "expected.json"


class Leaf(CaseStruct, frozen=True):
    """An `Output`, with its values in the tensor."""

    tensor: Tensor | None = None
    plain: str | None = None
    missing: str | None = None
    is_python_number: bool = False


class Answer(CaseStruct, frozen=True):
    """What came of a call of the reference."""

    result: dict[str, Leaf]
    changed: dict[str, Leaf]
    stored: dict[str, Leaf]


class Expected(CaseStruct, frozen=True):
    generated: dict[str, Values] = field(default_factory=dict)  # the inputs that the case does not hold
    answer: Answer | None = None
    precise: dict[str, Answer] = field(default_factory=dict)  # in double precision, by the nudge of the inputs
    is_builtin: bool = False  # the reference is the framework's own op
