"""The options of `optrace watch`, which judges a program's operator calls while the program runs.

The command passes them to the program's processes in an environment variable. This module loads while the program
starts, so it imports no third-party package.
"""

import json
from dataclasses import asdict, dataclass
from types import ModuleType
from typing import Self

from optrace.model.errors import UsageError

WATCH_VARIABLE = "GEN_CASE_WATCH"


@dataclass(frozen=True)
class WatchOptions:
    """What to judge, and how."""

    impl: tuple[str | ModuleType, ...] = ()  # the modules with the kernels to judge, or their names or files
    # the modules with the reference functions. The word "float64" stands for the same op in double precision.
    ref: tuple[str | ModuleType, ...] = ()
    swap: bool = False  # whether the program goes on with the kernels' results
    nan: bool = False  # whether to look for the first call that makes a NaN or an Inf
    # How many calls of an op with the same shapes, dtypes and other arguments are all judged. Later ones are judged
    # less and less often. With None, every call is judged.
    sample: int | None = None
    criteria: str | None = None  # thresholds for errors, as in "diff1=3e-3", in place of the default limits
    counts_folder: str | None = None  # where each process writes its counts of verdicts, for the command to read

    def __post_init__(self) -> None:
        if self.swap and not self.impl:
            raise UsageError("swap needs an impl: the module whose kernels the program is to go on with")
        if self.sample is not None and self.sample < 1:
            raise UsageError(f"sample must be 1 or more, not {self.sample}")

    @property
    def compares_values(self) -> bool:
        """Whether each result is compared with another function's result. If not, it is only searched for NaNs."""
        return bool(self.impl or self.ref) or not self.nan

    def to_text(self) -> str:
        """Return the options as the value of `WATCH_VARIABLE`. All modules must be given by name."""
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"impl": tuple(fields["impl"]), "ref": tuple(fields["ref"])})
