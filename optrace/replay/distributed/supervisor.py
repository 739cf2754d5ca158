"""Starting and watching the ranks of collective cases, so that a rank that dies or hangs costs only one case.

A *collective* case is one that several processes (*ranks*) run together, and its *world size* is their number. A `Seat`
is one rank's place in such a process group.

A command that runs alone starts all the ranks. Under a launcher such as torchrun, each copy of the command starts only
the rank that has its own number. `LaunchedProcesses` lets the copies gather values and set flags for each other. Its
`launcher_key_prefix` is None without a launcher.
"""

import math
import time
from dataclasses import replace
from itertools import count
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory

from optrace.model.protocols import Seat
from optrace.replay.checking.verdict import Verdict
from optrace.replay.distributed.launch import LaunchedProcesses
from optrace.replay.distributed.merging import merge_rank_verdicts
from optrace.replay.distributed.rank_process import RankProcess
from optrace.replay.options import ReplayOptions
from optrace.replay.workers.child import preload_in_fork_server
from optrace.replay.workers.progress import POLL_SECONDS
from optrace.runtime import adapters
from optrace.store.case import Case

_MOST_RANKS_WITHOUT_LAUNCHER = 64
_GROUPS_KEPT = 3  # Consecutive cases often go back and forth between a few world sizes.
_SECONDS_TO_REPORT = 1.0  # Once a rank has crashed, raised or skipped a case, the others have this long to answer.
_STATUSES_OF_FINISHED_CALLS = ("pass", "fail", "ran")  # "ran" means that the values were not compared.


class _RankGroup:
    """This command's processes in one process group, and a temporary folder for their files."""

    def __init__(self) -> None:
        self._temporary = TemporaryDirectory(prefix="optrace-")
        self.folder = Path(self._temporary.name)
        self.processes: list[RankProcess] = []

    def close(self) -> None:
        # All are killed first, so that none has time to complain that the others are gone.
        for process in self.processes:
            process.child.kill()
        for process in self.processes:
            process.child.close()
        self._temporary.cleanup()


class RankSupervisor:
    """Judges collective cases. It keeps a group of ranks for each world size, for as long as that group is healthy.

    Under a launcher, every copy of the command must give its supervisor the same cases, in the same order.
    """

    def __init__(self, options: ReplayOptions, launch: LaunchedProcesses) -> None:
        self._options = options
        self._launch = launch
        self._groups: dict[int, _RankGroup] = {}  # by world size, oldest first
        self._serial_numbers = count()  # They give unique names, which are the same in every copy of the command.

    def judge(self, case: Case) -> Verdict:
        world_size = case.record.world_size
        if reason := self._why_too_many_ranks(world_size):
            return Verdict("error", reason).for_case(case)
        if world_size not in self._groups:
            self._start_group(case)
        own_verdicts = self._run_on_own_ranks(self._groups[world_size], case)
        by_rank: dict[int, Verdict] = {}
        for verdicts in self._launch.gather_from_all(own_verdicts, dict[int, Verdict]):
            by_rank |= verdicts
        if not _is_group_healthy(list(by_rank.values()), world_size):
            self._groups.pop(world_size).close()
        return merge_rank_verdicts(by_rank, world_size).for_case(case)

    def close(self) -> None:
        while self._groups:
            _, group = self._groups.popitem()
            group.close()

    def _why_too_many_ranks(self, world_size: int) -> str | None:
        if self._launch.launcher_key_prefix and world_size > self._launch.process_count:
            return f"the case needs {world_size} ranks, and torchrun started {self._launch.process_count}"
        if not self._launch.launcher_key_prefix and world_size > _MOST_RANKS_WITHOUT_LAUNCHER:
            return (
                f"the case needs {world_size} ranks, and without torchrun, the limit is {_MOST_RANKS_WITHOUT_LAUNCHER}"
            )
        return None

    def _start_group(self, case: Case) -> None:
        if len(self._groups) == _GROUPS_KEPT:
            oldest = next(iter(self._groups))
            self._groups.pop(oldest).close()
        # The ranks are forked from a server. Have it import these modules once, for all of them.
        preload_in_fork_server([case], [__name__, adapters.collective_framework()])
        group = self._groups[case.record.world_size] = _RankGroup()
        for seat in self._own_seats(case.record.world_size, group.folder):
            local_rank = seat.rank if seat.is_local else self._launch.local_rank
            group.processes.append(RankProcess(replace(self._options, local_rank=local_rank), seat, group.folder))

    def _own_seats(self, world_size: int, folder: Path) -> list[Seat]:
        """Return the places in a new process group that this command has to fill.

        The ranks find each other through a file in `folder`, or under a launcher, by a name in its key-value store.
        """
        launch = self._launch
        if launch.launcher_key_prefix is None:
            return [Seat(rank, world_size, str(folder / "store"), is_local=True) for rank in range(world_size)]
        group_name = f"{launch.launcher_key_prefix}/group {next(self._serial_numbers)}"
        return [Seat(launch.rank, world_size, group_name, is_local=False)] if launch.rank < world_size else []

    def _run_on_own_ranks(self, group: _RankGroup, case: Case) -> dict[int, Verdict]:
        """Return the verdicts by rank. A rank gives none if it keeps waiting for another rank that has given up.

        To *give up* is to crash, raise or skip the case.
        """
        gave_up_flag = f"gave up {next(self._serial_numbers)}"
        deadline = math.inf
        verdicts: dict[int, Verdict] = {}
        pending = list(group.processes)
        for process in pending:
            process.child.send(case)
        while pending and time.monotonic() < deadline:
            # A handle becomes ready when its rank answers or dies.
            wait([handle for process in pending for handle in process.child.wait_handles], POLL_SECONDS)
            for process in list(pending):
                verdict = process.poll_verdict(case)
                if verdict is None:
                    continue
                verdicts[process.rank] = verdict
                pending.remove(process)
                if verdict.status not in _STATUSES_OF_FINISHED_CALLS:
                    self._launch.set_flag(gave_up_flag)
            if self._launch.is_flag_set(gave_up_flag):
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_REPORT)
        return verdicts


def _is_group_healthy(verdicts: list[Verdict], world_size: int) -> bool:
    """Return whether all ranks are alive, in step with each other, and have not written out of bounds ("overrun")."""
    if len(verdicts) != world_size:
        return False
    all_finished = all(
        verdict.status in _STATUSES_OF_FINISHED_CALLS and verdict.cause != "overrun" for verdict in verdicts
    )
    none_began = all(verdict.cause == "not implemented" for verdict in verdicts)
    return all_finished or none_began
