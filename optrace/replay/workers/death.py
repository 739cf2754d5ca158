"""How a child process died while it worked on a case, and what that says about the kernel."""

import signal
from dataclasses import dataclass

from optrace.replay.checking.verdict import Verdict
from optrace.replay.monitor import Stage
from optrace.replay.trial import ON_GUESSED_INTEGERS
from optrace.store.case import Case


@dataclass(frozen=True)
class Death:
    """The end of a process, in place of the result for `case`."""

    case: Case
    exit_code: int  # For a signal, this is its number, negated.
    stage: Stage
    timeout: float  # the seconds that a call was allowed

    @property
    def timed_out(self) -> bool:
        return self.exit_code == -signal.SIGALRM

    def describe(self) -> str:
        """Say what the function did, in words that follow "the kernel" or "the reference"."""
        if self.timed_out:
            return f"ran past the timeout of {self.timeout:g} s"
        if -self.exit_code in list(signal.Signals):
            return f"killed its process with {signal.Signals(-self.exit_code).name}"
        return f"ended its process with exit code {self.exit_code}"

    def verdict(self) -> Verdict:
        """Return a crash, or a skip if the kernel may not be at fault."""
        if self.stage is Stage.REFERENCE:
            verdict = Verdict("skipped", f"the reference {self.describe()}")
        elif self.stage is Stage.RUNNING_ON_GUESSES:
            verdict = Verdict("skipped", f"{self.describe()} {ON_GUESSED_INTEGERS}")
        else:
            verdict = Verdict("crash", self.describe(), origin=f"exit code {self.exit_code}")
            verdict.cause = "timeout" if self.timed_out else "signal"
        return verdict.for_case(self.case)
