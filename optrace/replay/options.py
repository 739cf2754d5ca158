"""The options with which cases are replayed.

A *collective* is an op, such as all-reduce, that several processes run together. Those processes are its *ranks*.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from optrace.model.criteria import Criteria
from optrace.model.record import Record

FLOAT64_REFERENCE = "float64"  # As a `--ref`, this names a framework's own ops on the CPU in double precision.
DEFAULT_TIMEOUT = 300.0  # seconds
LONGEST_TIMEOUT = 1e8  # seconds
_EXTRA_SECONDS_TO_IMPORT = 5


@dataclass(frozen=True)
class ReplayOptions:
    """The user's options. They are sent to worker processes, so they have the names of modules, not the modules."""

    kernel_modules: tuple[str, ...] = ()  # the modules with the kernels to judge
    reference_names: tuple[str, ...] = ()  # the modules with the references, and perhaps `FLOAT64_REFERENCE`
    device: str | None = None
    compile: bool = False
    criteria: Criteria = field(default_factory=dict)  # thresholds for how close an output must be, by metric
    timeout: float = DEFAULT_TIMEOUT  # seconds for one call; it is enforced only in a worker process
    import_timeout: float | None = None  # seconds for which an import may stall; None means a bit more than `timeout`
    allows_float64_runs: bool = True  # The reference may be run in double precision.
    wants_error_maps: bool = False  # A failure then carries a map of where the errors lie.
    wants_crash_traces: bool = False  # A crash then carries the kernel's stack, and its last printed output.
    # The folder with the stored inputs and expected outputs (goldens) for cases whose JSON files have no values.
    golden_folder: Path | None = None
    # Every float input must get a gradient, whether or not the recorded call needed one.
    requires_gradients: bool = False
    backend: str | None = None  # the library for collectives, such as gloo; None means the device's usual one
    local_rank: int | None = None  # this process's number among the ranks on its machine

    @property
    def reference_modules(self) -> tuple[str, ...]:
        return tuple(name for name in self.reference_names if name != FLOAT64_REFERENCE)

    @property
    def wants_builtins_in_float64(self) -> bool:
        """Whether the user passed `--ref float64`, so that a framework's own ops serve as references, in float64."""
        return FLOAT64_REFERENCE in self.reference_names

    @property
    def seconds_to_import(self) -> float:
        """How long the import of a user's module may make no progress. Each nested import that ends is progress."""
        return self.import_timeout or self.timeout + _EXTRA_SECONDS_TO_IMPORT

    def for_html_report(self) -> Self:
        """Return the options with which verdicts also carry what the HTML page shows of a failure or a crash."""
        return replace(self, wants_error_maps=True, wants_crash_traces=True)

    def with_own_device_for(self, record: Record) -> Self:
        """Return the options with the device on which this process runs the case whose content is `record`.

        Where ranks share a machine, each takes its own device. Its kind, such as `cuda`, is the one that the user asked
        for, or else the recorded one. A device that the user gave with an index, such as `cuda:1`, stays as it is.
        """
        if self.local_rank is None or ":" in (self.device or ""):
            return self
        devices = [self.device] if self.device else [tensor.device for tensor in record.tensors.values()]
        for device in devices:
            kind = device.partition(":")[0]
            if kind not in ("cpu", "meta"):
                return replace(self, device=f"{kind}:{self.local_rank}")
        return self
