"""The content of a case file. A case is one call of an op, with its arguments and how it ended.

A `Tensor` is the description of one of the call's tensors. To *replay* a case is to run its call again, on the recorded
op or on another implementation of that op. docs/formats.md describes each field.
"""

from typing import Any, Literal, TypeAlias

from msgspec import field
from msgspec.structs import force_setattr, replace

from optrace.model.criteria import Criteria, parse_criteria
from optrace.model.descriptor import CaseFileStruct, Descriptor
from optrace.model.distributions import Distribution, MluOpsUniform
from optrace.model.errors import UsageError
from optrace.model.op import Role

OLDEST_FORMAT_VERSION = (
    1  # the version of the file format that logs have, and that cases have unless they use newer features
)
MAX_WORLD_SIZE = 1024  # the most processes that may run one case together

JsonNode: TypeAlias = Any  # an argument or a result as JSON, in which `{"tensor": "x"}` stands for the tensor named x

# A flag that a framework keeps on a tensor, and that replay restores. "conj" and "neg" say that the values in memory
# have yet to be conjugated or negated. A "host" tensor stays on the CPU, whatever device the case is replayed on.
Trait: TypeAlias = Literal[
    "big_endian", "readonly", "conj", "neg", "requires_grad", "non_leaf", "parameter", "weak_type", "host"
]

# The order in which a tensor's elements are stored. "memory" is by address, without the gaps between elements. "rows"
# is row-major order. "span" is by address, with the gaps.
ElementOrder: TypeAlias = Literal["memory", "rows", "span"]


class StoredValues(CaseFileStruct, frozen=True):
    """A tensor's values as `numbers`, as `hex` text or in a `file`, or else the reason why they were `omitted`."""

    numbers: Any = None  # always row-major
    hex: str | None = None
    file: str | None = None
    xxh3: str | None = None  # the XXH3 hash of the bytes in `file`
    order: ElementOrder = "memory"
    omitted: str | None = None


class Sharding(CaseFileStruct, frozen=True):
    """How a tensor is spread over several devices, which are arranged in a grid with named axes: the mesh."""

    mesh: tuple[tuple[str, int], ...]  # the name and the size of each axis of the mesh
    devices: tuple[int, ...]  # the index of each device of the mesh, in row-major order
    split: tuple[tuple[str, ...], ...] = ()  # for each leading dimension of the tensor, the mesh axes that split it
    explicit_axes: tuple[str, ...] = ()  # the mesh axes that are part of the tensor's type, as JAX's explicit ones are


class Rows(CaseFileStruct, frozen=True):
    """The rows of a tensor's first dimension that a call reads or writes. A case stores the values of only these."""

    indices: tuple[int, ...] | None = None  # ascending; None if they were not kept, as in a case without values
    is_copy: bool = False  # the tensor is a result, and its other rows are those of an input of the same shape
    is_guess: bool = False  # replay chose the indices, because the case has none


class Tensor(Descriptor, frozen=True):
    """A tensor in a case. To the dtype, shape and strides of a `Descriptor`, it adds values and hints for replay."""

    framework: str | None = None  # such as "torch"
    traits: tuple[Trait, ...] = ()
    sharding: Sharding | None = None
    # The name of the tensor whose storage it shares. Its `offset` then counts from the start of that storage.
    group: str | None = None
    role: Role | None = None  # whether the call reads it, writes it, or uses it as scratch space
    real: bool = False  # Replay needs its real values, because random ones would be invalid, as with indices.
    distribution: Distribution | None = None  # how to generate the values if they are not stored
    criteria: Criteria | None = None  # for an output: how close another implementation's values must be
    unsupported: str | None = None  # the reason why replay cannot rebuild this tensor, if it cannot
    values: StoredValues | list[Any] | None = None  # A bare list is short for `StoredValues(numbers=...)`.
    rows: Rows | None = None  # if this has indices, then `values` has only those rows

    @property
    def touched_rows(self) -> tuple[int, ...] | None:
        """The indices of the rows that the call touches, or None if the tensor's values are those of all its rows."""
        return None if self.rows is None else self.rows.indices

    @property
    def cut_to_touched_rows(self) -> "Tensor":
        """The description of the array that holds the tensor's values: its touched rows, in row-major order.

        That is the tensor itself if the call may touch all its rows.
        """
        if self.rows is None or self.rows.indices is None:
            return self
        shape = (len(self.rows.indices), *self.shape[1:])
        return replace(self, shape=shape, strides=None, stride_unit=None, rows=None)

    @property
    def stored_values(self) -> StoredValues:
        """The field `values` as a `StoredValues`, also where it is a bare list or None."""
        if isinstance(self.values, list):
            return StoredValues(numbers=self.values)
        return self.values or _NOT_GIVEN

    @property
    def has_values(self) -> bool:
        values = self.values
        if not isinstance(values, StoredValues):
            return values is not None
        return values.hex is not None or values.file is not None or values.numbers is not None


_NOT_GIVEN = StoredValues(omitted="the case gives none")


class CallOutcome(CaseFileStruct, frozen=True):
    """How the call ended."""

    result: JsonNode = None
    tensors: dict[str, Tensor] = field(default_factory=dict)  # the new tensors that `result` and `stored` name
    changed: dict[str, Tensor] = field(default_factory=dict)  # the inputs that the call wrote, as it left them
    stored: dict[str, JsonNode] = field(default_factory=dict)  # tensors that the call put into its arguments, by path
    raised: str | None = None  # the exception, as text
    unfinished: bool = False  # the process ended during the call
    ignored: str | None = None  # the reason why replay must not compare its outputs with these values


def positional_names(names: tuple[str, ...], count: int) -> tuple[str, ...]:
    """Return a name for each of `count` positional arguments. Those beyond `names` are called like `args[3]`."""
    if count <= len(names):
        return names[:count]
    return (*names, *(f"args[{i}]" for i in range(len(names), count)))


class Record(CaseFileStruct, frozen=True):
    """All that a case file says about one call."""

    format: int  # the version of the file format
    op: str
    source: str = ""  # "module:qualname" of the recorded function
    names: tuple[str, ...] = ()  # of the positional arguments
    args: list[JsonNode] = field(default_factory=list)
    kwargs: dict[str, JsonNode] = field(default_factory=dict)
    # Extra arguments, which are passed only to an implementation that has parameters with these names.
    params: dict[str, JsonNode] = field(default_factory=dict)
    state: dict[str, dict[str, Any]] = field(default_factory=dict)  # each framework's settings, such as autocast
    criteria: Criteria = field(default_factory=dict)  # how close the outputs must be to the recorded ones
    random: bool = False  # The op draws random numbers, so its outputs are not compared.
    uninitialised: bool = False  # The outputs are uninitialised memory, so they are not compared.
    flat: bool = False  # The case only lists inputs, outputs and `params`, and does not say how to pass them to the op.
    world_size: int = 0  # for an op such as all-reduce, how many processes run the case together; 0 for other ops
    meta: dict[str, Any] = field(default_factory=dict)  # free-form notes
    tensors: dict[str, Tensor] = field(default_factory=dict)  # the input tensors, by name
    outcome: CallOutcome | None = None

    def __post_init__(self) -> None:
        if self.criteria:
            force_setattr(self, "criteria", parse_criteria(self.criteria))
        if not 0 <= self.world_size <= MAX_WORLD_SIZE:
            raise UsageError(f"world_size is {self.world_size}, outside the limits of 1 and {MAX_WORLD_SIZE}")

    @property
    def status(self) -> Literal["ok", "raised", "unfinished"]:
        """How the call ended. A case with no outcome counts as `"ok"`."""
        if self.outcome is None:
            return "ok"
        if self.outcome.unfinished:
            return "unfinished"
        return "raised" if self.outcome.raised else "ok"

    @property
    def named_arguments(self) -> list[tuple[str, JsonNode]]:
        """Each argument with its name: the positional ones, then the keywords."""
        names = positional_names(self.names, len(self.args))
        return [*zip(names, self.args, strict=True), *self.kwargs.items()]

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The tensors that the call made or changed."""
        if self.outcome is None:
            return {}
        return self.outcome.changed | self.outcome.tensors

    @property
    def all_tensors(self) -> list[tuple[str, Tensor]]:
        """The inputs and then the outputs, with their names. An input that the call changed is listed twice."""
        return [*self.tensors.items(), *self.outputs.items()]

    @property
    def has_exact_inputs(self) -> bool:
        """Whether every input can be rebuilt exactly: it is stored, write-only, empty, or drawn from a seed."""
        return all(
            tensor.has_values
            or tensor.role == "out"
            or 0 in tensor.shape
            or isinstance(tensor.distribution, MluOpsUniform)  # This distribution always has a seed.
            for tensor in self.tensors.values()
        )
