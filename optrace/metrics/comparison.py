"""The result of judging one array against another."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Comparison:
    """Whether two arrays agree, how far apart they are, and why they fail if they do. It is true on a pass.

    `reason` is empty on a pass. `weak` is empty, or says why a kernel that computes nothing could have passed.
    """

    passed: bool
    metrics: dict[str, float] = field(default_factory=dict)
    reason: str = ""
    weak: str = ""
    note: str = ""  # what the author of a kernel that passed should know
    could_be_rounding: bool = False  # It failed, but a result in double precision might have shown that it is right.

    def __bool__(self) -> bool:
        return self.passed
