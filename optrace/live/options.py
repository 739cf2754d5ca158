"""The options of a watch, and the variable through which `optrace watch` passes them to the program's processes.

This module loads while the watched program starts, so it imports only the standard library.

A *watch* judges a program's calls while it runs.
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
    ref: tuple[str | ModuleType, ...] = ()  # the same for the references. One may be the word "float64".
    swap: bool = False  # whether the program goes on with the kernels' results
    nan: bool = False  # whether to look for the first call that makes a NaN or an Inf
    sample: int | None = None  # how many calls of each signature are judged before ever fewer are; None judges all
    criteria: str | None = None  # thresholds for errors, as in "diff1=3e-3", in place of the default criterion
    counts_folder: str | None = None  # where each process leaves its counts of verdicts for the command to read

    def __post_init__(self) -> None:
        if self.swap and not self.impl:
            raise UsageError("swap needs an impl: the module whose kernels the program is to go on with")
        if self.sample is not None and self.sample < 1:
            raise UsageError(f"sample must be 1 or more, not {self.sample}")

    @property
    def compares_values(self) -> bool:
        """Whether results are compared with those of a second call. If not, they are only searched for NaNs."""
        return bool(self.impl or self.ref) or not self.nan

    def to_text(self) -> str:
        """Return the options as the value of `WATCH_VARIABLE`. All modules must be given by name."""
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"impl": tuple(fields["impl"]), "ref": tuple(fields["ref"])})
