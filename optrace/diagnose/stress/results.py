"""What one family of a stress test found for one op.

A *family* is one way to derive calls from a recorded one, such as changing its sizes. A *try* is one such call, or one
sequence of calls. A *fault* is a wrong value, a write outside a buffer, a crash or a hang. A *limit* is a call on which
the kernel raised an exception, although the trusted reference did not.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from optrace.diagnose.stress.faults import Fault
from optrace.replay.checking.verdict import Verdict


@dataclass
class FamilyResult:
    """The tries of one family on one op, and what came of them."""

    op: str
    family: str
    tries: int = 0  # the calls, or sequences of calls, that the kernel was given
    passes: int = 0
    fault: Fault | None = None
    limits: dict[str, str] = field(default_factory=dict)  # a description of each limit, by the line that raised
    untried: Verdict | None = None  # why the family had nothing to try, or could judge nothing
    warning: str = ""  # names the first thing that optrace could not try or confirm
    # Something was not tried, and the user could change that, for example by giving a reference. `--strict` fails this.
    fails_strict_mode: bool = False
    is_finished: bool = True  # It is false if the time ran out first.
    _is_stopped: bool = False

    @property
    def needs_more_tries(self) -> bool:
        """Whether more tries could find anything new.

        A family ends at its first fault. Only the family `repeat`, which makes sequences of calls, goes on if that
        fault depends on earlier calls, since it may find which calls those are.
        """
        if self.fault:
            return self.family == "repeat" and self.fault.depends_on_earlier_calls
        return not self._is_stopped

    def note_untried(self, why: Verdict, fails_strict_mode: bool = False) -> None:
        """Note why something was not tried. An earlier reason is kept if it needs action, as a damaged file does."""
        if not self._needs_user_action:
            self.untried = why
        self.fails_strict_mode |= fails_strict_mode

    def note_warning(self, warning: str) -> None:
        """Note something that optrace could not try or confirm. It is reported even if the other tries pass."""
        self.warning = self.warning or warning
        self.fails_strict_mode = True

    @property
    def _needs_user_action(self) -> bool:
        """Whether the kernel could not be judged, for a reason that the user has to remove."""
        return self.untried is not None and self.untried.needs_user_action

    def stop(self, why: Verdict) -> None:
        """Allow no more tries, and count none so far as a pass. `why` says why they cannot be trusted."""
        self.passes = 0
        self.note_untried(why)
        self._is_stopped = True

    @property
    def verdict(self) -> Verdict:
        """The verdict on the family as a whole. It is "skipped" if the kernel raised an exception on every try."""
        remarks = [f"it refuses {limit}" for limit in self.limits.values()]
        if self.warning:
            remarks.append(self.warning)
        if self.fault:
            verdict = self.fault.verdict
        elif self.passes and not self._needs_user_action:
            verdict = Verdict("pass", "; ".join(remarks))
        elif remarks and not self._needs_user_action:
            verdict = Verdict("skipped", "; ".join(remarks))
        elif self.untried is not None:
            verdict = self.untried
        else:
            verdict = Verdict("skipped", "it found nothing to try" if self.is_finished else "the time ran out")
        return replace(verdict, op=self.op)

    def fails(self, strict: bool) -> bool:
        """Return whether this result fails the run.

        With `strict`, it also does if there is a limit, if the time ran out before the first try, or if
        `fails_strict_mode` is set.
        """
        has_no_tries = not (self.tries or self.is_finished)
        return self.verdict.fails_the_command() or (
            strict and (bool(self.limits) or self.fails_strict_mode or has_no_tries)
        )

    def row(self) -> dict[str, Any]:
        """Return the result as `--json` prints it."""
        verdict = self.verdict
        return {
            "op": self.op,
            "family": self.family,
            "status": verdict.status,
            "tries": self.tries,
            "reason": verdict.reason,
            "path": verdict.path,
            "limits": list(self.limits.values()),
            "finished": self.is_finished,
        }
