"""The content of a case, as its file holds it. docs/formats.md describes each field."""

from typing import Any, Literal, TypeAlias

from msgspec import field
from msgspec.structs import force_setattr

from optrace.model.criteria import Criteria, parse_criteria
from optrace.model.descriptor import CaseStruct, Descriptor
from optrace.model.distributions import Distribution, Minstd
from optrace.model.errors import UsageError
from optrace.model.op import Role

FORMAT = 1
MAX_WORLD_SIZE = 1024

Node: TypeAlias = Any  # an argument tree in JSON: see `optrace.model.nodes`
Trait: TypeAlias = Literal[
    "big_endian", "readonly", "conj", "neg", "requires_grad", "non_leaf", "parameter", "weak_type", "host"
]
Order: TypeAlias = Literal["memory", "rows", "span"]


class Values(CaseStruct, frozen=True):
    """A tensor's values in one of three encodings, or why they were not kept."""

    numbers: Any = None  # always row-major
    hex: str | None = None
    file: str | None = None
    xxh3: str | None = None
    order: Order = "memory"
    omitted: str | None = None


class Tensor(Descriptor, frozen=True):
    """A descriptor, a place in a storage group, and values."""

    framework: str | None = None
    traits: tuple[Trait, ...] = ()
    group: str | None = None  # the tensor whose storage it shares; `offset` counts from that storage's start
    role: Role | None = None
    real: bool = False
    distribution: Distribution | None = None
    criteria: Criteria | None = None
    unsupported: str | None = None  # why no tensor like it can be built
    values: Values | list[Any] | None = None  # a bare list is short for `numbers`

    @property
    def encoded(self) -> Values:
        if isinstance(self.values, list):
            return Values(numbers=self.values)
        return self.values or _NOT_GIVEN

    @property
    def has_values(self) -> bool:
        stored = self.values
        if not isinstance(stored, Values):
            return stored is not None
        return stored.hex is not None or stored.file is not None or stored.numbers is not None


_NOT_GIVEN = Values(omitted="the case gives none")


class Outcome(CaseStruct, frozen=True):
    """How the call ended."""

    result: Node = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    changed: dict[str, Tensor] = field(default_factory=dict)  # inputs, as the call left them
    stored: dict[str, Node] = field(default_factory=dict)  # tensors that the call put into its arguments, by path
    raised: str | None = None
    unfinished: bool = False
    ignored: str | None = None  # why the outputs' values are not the expected ones


def positional_names(names: tuple[str, ...], count: int) -> tuple[str, ...]:
    """A name for each of `count` positional arguments."""
    return (*names[:count], *(f"args[{i}]" for i in range(len(names), count)))


class Record(CaseStruct, frozen=True):
    format: int
    op: str
    source: str = ""
    names: tuple[str, ...] = ()  # of the positional arguments
    args: list[Node] = field(default_factory=list)
    kwargs: dict[str, Node] = field(default_factory=dict)
    params: dict[str, Node] = field(default_factory=dict)  # passed only to an implementation that names them
    state: dict[str, dict[str, Any]] = field(default_factory=dict)  # by framework
    criteria: Criteria = field(default_factory=dict)
    random: bool = False
    uninitialised: bool = False
    flat: bool = False  # from a format that only lists inputs, outputs and params: see `optrace.replay.binding.flat`
    world_size: int = 0  # the ranks of a collective case, each of which has tensors like these
    meta: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    outcome: Outcome | None = None

    def __post_init__(self) -> None:
        if self.criteria:
            force_setattr(self, "criteria", parse_criteria(self.criteria))
        if not 0 <= self.world_size <= MAX_WORLD_SIZE:
            raise UsageError(f"world_size is {self.world_size}, outside the limits of 1 and {MAX_WORLD_SIZE}")

    @property
    def status(self) -> Literal["ok", "raised", "unfinished"]:
        if self.outcome and self.outcome.unfinished:
            return "unfinished"
        return "raised" if self.outcome and self.outcome.raised else "ok"

    @property
    def named_arguments(self) -> list[tuple[str, Node]]:
        """Each argument with its name: the positional ones, then the keywords."""
        return [*zip(positional_names(self.names, len(self.args)), self.args, strict=True), *self.kwargs.items()]

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The tensors that the call made or changed."""
        return self.outcome.changed | self.outcome.tensors if self.outcome else {}

    @property
    def all_tensors(self) -> list[tuple[str, Tensor]]:
        return [*self.tensors.items(), *self.outputs.items()]

    @property
    def has_exact_inputs(self) -> bool:
        """Or else drawn again, bit for bit, as the case's maker drew them."""
        tensors = self.tensors.values()
        return all(
            t.has_values or t.role == "out" or 0 in t.shape or isinstance(t.distribution, Minstd) for t in tensors
        )
