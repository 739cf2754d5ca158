"""The result of judging one array against another."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Comparison:
    """Whether two arrays agree, by how much, and if they do not, where.

    `reason` is empty on a pass. `weak` is empty, or says why the expected values prove little.
    """

    passed: bool
    metrics: dict[str, float] = field(default_factory=dict)
    reason: str = ""
    weak: str = ""

    def __bool__(self) -> bool:
        return self.passed
