"""The result of judging one array against another."""

from dataclasses import dataclass, field

NOTE_DOUBTFUL = "some tiny values are far off, which is right only if they are what is left when large values cancel"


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

    @property
    def is_doubtful(self) -> bool:
        """Whether some tiny elements passed only on the guess that large values cancelled to give them."""
        return self.passed and "doubtful_elements" in self.metrics

    def __bool__(self) -> bool:
        return self.passed
