"""How a child process died while it worked on a case, and what that says about the kernel."""

import signal
from dataclasses import dataclass

from optrace.model.errors import UsageError
from optrace.replay.checking.verdict import CrashTrace, Verdict
from optrace.replay.monitor import ProcessStage
from optrace.replay.options import ReplayOptions
from optrace.replay.trial import GUESSED_INTEGERS_CLAUSE
from optrace.store.case import Case


@dataclass(frozen=True)
class WorkerDeath:
    """How a worker process died or hung. A pool of workers returns this in place of the result for `case`."""

    case: Case
    exit_code: int | None  # For a signal, this is its number, negated. It is None if the process ran out of time.
    stage: ProcessStage  # what the process was doing, such as running the kernel or the reference
    timeout: float  # the seconds that a call was allowed
    device_fault: str = ""  # the error that left a device unusable, if the process ended itself because of one
    trace: CrashTrace | None = None  # its stack and its last output, if they were kept

    @property
    def is_in_reference(self) -> bool:
        return self.stage in (
            ProcessStage.RUNNING_REFERENCE,
            ProcessStage.REFERENCE_BACKWARD,
            ProcessStage.REFERENCE_IN_DOUBLE,
        )

    def describe(self) -> str:
        """Say how the process ended, in words that follow "the kernel" or "the reference"."""
        if self.device_fault:
            return f"faulted its device ({self.device_fault})"
        if self.exit_code is None:
            return f"ran past the timeout of {self.timeout:g} s"
        if -self.exit_code in list(signal.Signals):
            return f"killed its process with {signal.Signals(-self.exit_code).name}"
        return f"ended its process with exit code {self.exit_code}"

    def verdict(self) -> Verdict:
        """Return the verdict on the case: `crash`, or `skipped` if the reference was running."""
        if self.is_in_reference:
            verdict = Verdict("skipped", f"the reference {self.describe()}", cause="reference")
        elif self.stage is ProcessStage.RUNNING_KERNEL_ON_GUESSED_INTEGERS:
            # optrace generated the integer inputs, such as indices, and they may be invalid. The message says so.
            verdict = Verdict("crash", f"{self.describe()} {GUESSED_INTEGERS_CLAUSE}", cause="guessed inputs")
        else:
            where = " in the backward pass" if self.stage is ProcessStage.KERNEL_BACKWARD else ""
            verdict = Verdict("crash", self.describe() + where, cause="timeout" if self.exit_code is None else "signal")
        # Deaths of the same kind get the same `crash_or_exception` text.
        verdict.crash_or_exception = f"exit code {self.exit_code}"
        verdict.crash_trace = self.trace
        return verdict.for_case(self.case)

    def as_import_error(self, options: ReplayOptions) -> UsageError:
        """Return the error for a death while the user's modules were imported. No case can run after that."""
        modules = " or ".join(dict.fromkeys((*options.kernel_modules, *options.reference_modules)))
        if self.exit_code is None:
            # This is how long an import may go without making progress.
            seconds = options.seconds_to_import
            return UsageError(
                f"cannot import {modules}: it stood still for {seconds:g} s; if it needs more, raise --timeout"
            )
        return UsageError(f"cannot import {modules}: it {self.describe()}")
