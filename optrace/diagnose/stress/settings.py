"""The options of `optrace stress` that `optrace replay` does not have.

A *family* is one way to derive calls from a recorded one, such as changing its sizes.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from optrace.model.errors import UsageError, did_you_mean

FAMILY_NAMES = ("sizes", "layout", "values", "ignored", "repeat", "memory", "grad")
DEFAULT_BUDGET = 20.0  # seconds for each op


@dataclass(frozen=True)
class StressSettings:
    """Which families to try, for how many seconds each op is tested (`budget`), and the random seed."""

    families: tuple[str, ...] = FAMILY_NAMES
    budget: float = DEFAULT_BUDGET
    seed: int = 0

    def __post_init__(self) -> None:
        if not self.budget >= 0:
            raise UsageError(f"the budget must be at least 0 seconds, not {self.budget:g}")
        if self.seed < 0:
            raise UsageError(f"the seed must be at least 0, not {self.seed}")


def parse_families(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """Return the families in a text such as "sizes,layout", or in a list. None stands for all."""
    if names is None:
        return FAMILY_NAMES
    chosen = [name.strip() for name in (names.split(",") if isinstance(names, str) else names)]
    for name in chosen or [""]:
        if name not in FAMILY_NAMES:
            families = ", ".join(FAMILY_NAMES)
            raise UsageError(
                f"there is no family {name!r}{did_you_mean(name, FAMILY_NAMES)}; the families are {families}"
            )
    return tuple(name for name in FAMILY_NAMES if name in chosen)
