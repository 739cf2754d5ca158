"""How cases are to be replayed. It travels to worker processes, so it holds names, not modules."""

from dataclasses import dataclass, field

from optrace.model.criteria import Criteria

TIMEOUT = 300.0


@dataclass(frozen=True)
class Plan:
    impl: tuple[str, ...] = ()
    ref: tuple[str, ...] = ()
    device: str | None = None
    compile: bool = False
    criteria: Criteria = field(default_factory=dict)
    timeout: float = TIMEOUT  # seconds for one call; it takes a worker process to enforce it
    maps_errors: bool = False  # whether a failure carries a map of its errors
