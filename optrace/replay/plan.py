"""How cases are to be replayed. It travels to worker processes, so it holds names, not modules."""

from dataclasses import dataclass, field
from pathlib import Path

from optrace.model.criteria import Criteria
from optrace.model.record import Record

TIMEOUT = 300.0
LONGEST_TIMEOUT = 1e8  # that an alarm can be set to


@dataclass(frozen=True)
class Plan:
    impl: tuple[str, ...] = ()
    ref: tuple[str, ...] = ()
    device: str | None = None
    compile: bool = False
    criteria: Criteria = field(default_factory=dict)
    timeout: float = TIMEOUT  # seconds for one call; it takes a worker process to enforce it
    maps_errors: bool = False  # whether a failure carries a map of its errors
    golden: Path | None = None  # the folder that suite cases take their values from
    backend: str | None = None  # for collectives, if not the device's usual one
    local_rank: int | None = None  # picks this process's device, where ranks share a machine

    def device_for(self, record: Record) -> str | None:
        """Each rank takes its own device of the kind that is asked for, or else recorded. An index is obeyed."""
        if self.local_rank is None or ":" in (self.device or ""):
            return self.device
        kinds = (
            [self.device] if self.device else [tensor.device.partition(":")[0] for tensor in record.tensors.values()]
        )
        return next((f"{kind}:{self.local_rank}" for kind in kinds if kind not in ("cpu", "meta")), self.device)
