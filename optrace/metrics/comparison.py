"""The result of judging one array against another."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Comparison:
    """Whether two arrays agree, how far apart they are, and why they fail if they do. It is true on a pass."""

    passed: bool
    metrics: dict[str, float] = field(default_factory=dict)
    reason: str = ""  # why it failed; empty on a pass
    # why even a kernel that computes nothing could pass, as when all expected values are zero; or empty
    why_pass_proves_little: str = ""
    note: str = ""  # what the author of a kernel that passed should know
    could_be_rounding: bool = False  # It failed, but the op's result in float64 might have shown that it is right.

    def __bool__(self) -> bool:
        return self.passed
