"""The process of one rank, as its supervisor sees it."""

import re
from functools import partial
from pathlib import Path

from optrace.model.protocols import Seat
from optrace.replay.checking.verdict import Verdict
from optrace.replay.distributed.rank import serve_rank, wait_for_other_ranks
from optrace.replay.plan import Plan
from optrace.replay.workers.child import Child
from optrace.replay.workers.death import Death
from optrace.runtime import adapters
from optrace.store.case import Case

# A line of the stack that `faulthandler` writes, innermost frame first.
_STACK_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)')


class RankProcess:
    """Starts a rank at this seat of a process group. `folder` is for the rank's temporary file."""

    def __init__(self, plan: Plan, seat: Seat, folder: Path) -> None:
        self.rank = seat.rank
        self._timeout = plan.timeout
        self._stack_file = folder / f"stack{seat.rank}"
        self.child = Child(partial(serve_rank, plan, seat, self._stack_file))

    def poll_verdict(self, case: Case) -> Verdict | None:
        """Return the rank's verdict on the case that it was sent, or None while it is still at work."""
        answer: Verdict | None = self.child.receive()
        if answer is not None or self.child.exit_code is None:
            return answer
        _, stage = self.child.progress.read()
        verdict = Death(case, self.child.exit_code, stage, self._timeout).verdict()
        if verdict.cause == "timeout":
            self._add_place_of_timeout(verdict)
        return verdict

    def _add_place_of_timeout(self, verdict: Verdict) -> None:
        """Say where a timed-out rank was. One that had returned skipped a collective which the others called."""
        frames = list(_STACK_FRAME.finditer(self._stack_file.read_text(errors="replace")))
        if not frames:
            return
        innermost = frames[0]
        if not adapters.collectives(adapters.collective_framework()).waits_in(innermost["file"]):
            verdict.reason += f" ({innermost['file']}:{innermost['line']})"
            return
        has_returned = any(frame["function"] == wait_for_other_ranks.__name__ for frame in frames)
        verdict.reason += f" {'after' if has_returned else 'before'} it returned, waiting for other ranks"
        verdict.cause = "waiting for other ranks"
