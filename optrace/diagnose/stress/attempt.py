"""An attempt: one derived call, and how to run it.

A variant is a copy of a recorded call with other sizes, layouts or values. A *procedure* makes the calls and returns
the verdict. Usually it calls the kernel once, as replay does.
A *family* is a source of attempts, such as the one that tries other sizes.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

from optrace.diagnose.stress.jobs.judging import Procedure, WhereNanIsValid, judge_once
from optrace.diagnose.variants.variant import Variant
from optrace.replay.checking.verdict import Verdict


@dataclass
class VariantToTry:
    """A variant to judge the kernel on."""

    variant: Variant
    description: str = ""  # what is special about it apart from its sizes, in words that follow "needs"
    procedure: Procedure = judge_once
    # makes a second call, if the procedure takes one
    make_other_call: Callable[[Variant], Variant | None] | None = None
    can_shrink: bool = True  # It is false if the second call does not follow from the first.
    # where the reference may give a new NaN, and the call is still valid
    where_nan_is_valid: WhereNanIsValid = "nowhere"
    # of a result; errors that are within the rounding of such a value do not count
    typical_result_magnitude: float = 0.0
    checks_gradients: bool = False
    uses_protected_memory: bool = False  # A buffer lies beside protected memory, so a stray access ends the process.
    # These are set once the attempt has run.
    verdict: Verdict | None = field(default=None, init=False)
    seconds: float = field(default=0.0, init=False)

    @property
    def has_passed(self) -> bool:
        """Whether the kernel ran and was not found wrong. With the status "ran", its values could not be compared."""
        return self.verdict is not None and self.verdict.status in ("pass", "ran")

    @property
    def was_refused(self) -> bool:
        """Whether the kernel or the reference would not take the variant."""
        return self.verdict is not None and self.verdict.status in ("error", "skipped")

    @property
    def is_plain_call(self) -> bool:
        """Whether replay would do the same with this variant."""
        return self.procedure is judge_once


# What a family yields. None means that it has done some work that gave no attempt, and others may have a turn.
Attempts: TypeAlias = Iterator[VariantToTry | None]


def round_robin(sources: Iterable[Attempts]) -> Attempts:
    """Yield from each source in turn. Each goes on only after its last attempt has run."""
    waiting = deque(sources)
    while waiting:
        source = waiting.popleft()
        with suppress(StopIteration):
            yield next(source)
            waiting.append(source)


class NothingToTry(Exception):
    """The reason why a family has nothing to try. It fails `--strict` if the user could remove it, as with `--ref`."""

    def __init__(self, reason: str, fails_strict_mode: bool = False) -> None:
        super().__init__(reason)
        self.fails_strict_mode = fails_strict_mode
