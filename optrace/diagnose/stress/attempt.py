"""An attempt: a variant to judge the kernel on, and the way to run it.

A *variant* is a copy of a recorded call with other sizes, layouts or values. Its results are compared with those of the
*reference*, a trusted function. A *family* is one way to derive attempts, such as changing sizes.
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
    """One attempt: a variant, how to call the kernel on it, and the verdict once it has run."""

    variant: Variant
    # What is unusual about it apart from its sizes, such as "x transposed". A failure is reported as needing this.
    what_is_unusual: str = ""
    # The function that calls the kernel, once or many times, and returns the verdict.
    procedure: Procedure = judge_once
    # Some procedures also call the kernel on a second variant. This function makes that one from `variant`.
    make_other_call: Callable[[Variant], Variant | None] | None = None
    can_shrink: bool = True  # Whether a failure may be tried again at smaller sizes, in order to find a smaller case.
    # A variant is usually skipped if the reference gives a NaN that it did not give for the recorded call, since no
    # real caller would pass such inputs. This says where such a NaN is allowed.
    where_nan_is_valid: WhereNanIsValid = "nowhere"
    # An error does not count if it is within the rounding of a result of this magnitude.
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
        """Whether the kernel or the reference raised an exception for the variant, or it was skipped as unrealistic."""
        return self.verdict is not None and self.verdict.status in ("error", "skipped")

    @property
    def is_plain_call(self) -> bool:
        """Whether the kernel is simply called once, as `optrace replay` would call it."""
        return self.procedure is judge_once


# What a family yields. It yields None after a step that gave no attempt, so that the other families get a turn.
Attempts: TypeAlias = Iterator[VariantToTry | None]


def round_robin(sources: Iterable[Attempts]) -> Attempts:
    """Yield one item from each source in turn. A source is resumed only after its previous attempt has run."""
    waiting = deque(sources)
    while waiting:
        source = waiting.popleft()
        with suppress(StopIteration):
            yield next(source)
            waiting.append(source)


class NothingToTry(Exception):
    """The reason why a family has nothing to try.

    `fails_strict_mode` says that the user could remove the reason, for example by giving a reference. The run then
    fails under `--strict`.
    """

    def __init__(self, reason: str, fails_strict_mode: bool = False) -> None:
        super().__init__(reason)
        self.fails_strict_mode = fails_strict_mode
