"""The process of one rank of a collective case, as its parent sees it.

A *collective* case is run by several processes together, its *ranks*. A `ChildProcess` is a child process that answers
requests, and a `WorkerDeath` says how one ended.
"""

import re
import time
from functools import partial
from pathlib import Path

from optrace.model.protocols import Seat
from optrace.replay.calling import devices
from optrace.replay.checking.verdict import Verdict
from optrace.replay.distributed.rank import WRITE_STACK_SIGNAL, serve_rank, wait_for_other_ranks
from optrace.replay.monitor import ProcessStage
from optrace.replay.options import ReplayOptions
from optrace.replay.workers.child import ChildProcess
from optrace.replay.workers.death import WorkerDeath
from optrace.replay.workers.progress import POLL_SECONDS
from optrace.runtime import adapters
from optrace.store.case import Case

_MOST_READS_OF_STACK_FILE = 20

# A line of the stack that `faulthandler` writes, innermost frame first.
_STACK_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)')


class RankProcess:
    """Starts the process of one rank.

    `seat` has the rank's number, and says how it finds the other ranks. `folder` is for the temporary file to which the
    rank writes its Python stack when it is asked to.
    """

    def __init__(self, options: ReplayOptions, seat: Seat, folder: Path) -> None:
        self.rank = seat.rank
        self._options = options
        self._stack_file = folder / f"stack{seat.rank}"
        self.child = ChildProcess(
            partial(serve_rank, options, seat, self._stack_file), traces_crashes=options.wants_crash_traces
        )

    def poll_verdict(self, case: Case) -> Verdict | None:
        """Return the rank's verdict on the case that it was sent, or None while it is still at work."""
        answer: Verdict | None = self.child.receive()
        exit_code = self.child.exit_code
        if answer is not None or (exit_code is None and not self.child.shared_progress.is_overdue()):
            return answer
        # The rank has died or run out of time. It wrote what it was doing to `shared_progress`.
        _, stage = self.child.shared_progress.read()
        death = WorkerDeath(
            case, exit_code, stage, self._options.timeout, self.child.shared_progress.read_device_fault()
        )
        if stage is ProcessStage.IMPORTING_USER_MODULES:  # No case can run without those modules.
            raise death.as_import_error(self._options)
        verdict = death.verdict()
        if verdict.cause == "timeout":
            self._add_place_of_timeout(verdict)
        if exit_code is not None:  # A rank that hangs is left running, since ending it would disturb the others.
            verdict.crash_trace = self.child.end_with_trace()
        return verdict

    def _read_stack(self) -> str:
        """Ask the rank for its Python stack. The text is empty if the kernel has replaced the signal's handler."""
        self.child.send_signal(WRITE_STACK_SIGNAL)
        stack = ""
        for _ in range(_MOST_READS_OF_STACK_FILE):
            time.sleep(POLL_SECONDS)
            earlier, stack = stack, self._stack_file.read_text(errors="replace")
            if stack and stack == earlier:
                break
        return stack

    def _add_place_of_timeout(self, verdict: Verdict) -> None:
        """Add to the verdict where the rank was when it timed out.

        If the rank's kernel had already returned, then it skipped a collective operation that the other ranks called.
        That does not hold on a device: a library such as NCCL only queues its operations, so every kernel returns, and
        each rank then waits for its device.
        """
        frames = list(_STACK_FRAME.finditer(self._read_stack()))
        if not frames:
            return
        if any(frame["file"] == devices.__file__ for frame in frames):  # The rank is waiting for its device.
            verdict.reason += " after it returned, waiting for its device, which may be waiting for other ranks"
            verdict.cause = "waiting for other ranks"
            return
        innermost = frames[0]
        is_waiting_for_ranks = adapters.collectives(adapters.collective_framework()).waits_in(innermost["file"])
        if not is_waiting_for_ranks:
            verdict.reason += f" ({innermost['file']}:{innermost['line']})"
            return
        has_returned = any(frame["function"] == wait_for_other_ranks.__name__ for frame in frames)
        verdict.reason += f" {'after' if has_returned else 'before'} it returned, waiting for other ranks"
        verdict.cause = "waiting for other ranks"
