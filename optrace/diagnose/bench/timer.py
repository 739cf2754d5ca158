"""Timing calls that another process makes.

A *round* is several calls that the process makes one after another, without waiting for its parent in between. Around
each call it sends *marks*, which the operating system stamps with the time. A `DrawnCall` is a case with the values for
one call. A `TimedWork` is a case, and says whether a call includes the backward pass.
"""

import os
import random
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from time import perf_counter
from typing import NamedTuple

from optrace.diagnose.bench.caller import Caller, CallRequest, FailedCall, KernelDeclarations
from optrace.diagnose.bench.clock import CallMarks, MarkReader, seconds_waited_for_a_core
from optrace.diagnose.bench.drawing import DrawnCall
from optrace.diagnose.bench.service import ChildDied, ObjectInChild
from optrace.diagnose.bench.workload import TimedWork
from optrace.replay.checking.verdict import Verdict
from optrace.replay.gradients.request import GradientRequest
from optrace.replay.monitor import ProcessStage
from optrace.replay.options import ReplayOptions
from optrace.store.case import Case

# A call may be repeated on the same values, to learn its time with warm caches. The number of repeats varies. Otherwise
# a kernel whose every nth call is slow could keep all its slow calls among the repeats.
_REPEAT_COUNTS = (3, 4, 5)


class CallFailed(Exception):
    """The error for a call that raised, crashed or wrote outside its tensors."""

    def __init__(self, call: DrawnCall, verdict: Verdict) -> None:
        super().__init__(verdict.reason)
        self.call = call
        self.verdict = verdict


class RoundTimes(NamedTuple):
    """The times of a round, in seconds."""

    call_seconds: list[float]
    repeat_seconds: list[float]  # for each call, the last of its repeats on the same values; about 0 if there were none
    # The rest of the time from the parent's request to the answer, by the parent's own clock.
    seconds_between_calls: float
    seconds_waited_for_core: float  # how much of the round was spent waiting for a free core


class Timer:
    """Starts a child process that makes calls, and reads their times.

    The child calls the functions in `options.kernel_modules`. `stage` says whether those are kernels or references.
    """

    def __init__(self, options: ReplayOptions, stage: ProcessStage, folder: Path) -> None:
        self._marks = MarkReader()
        # The child process holds a `Caller`. `run_in_child` and `set_up_in_child` run a method of that object.
        self._child = ObjectInChild(partial(Caller, self._marks.sender, stage), options)
        self._folder = Path(mkdtemp(dir=folder))
        self._last_call: DrawnCall | None = None
        self._cases_run: set[str] = set()

    @property
    def has_run_other_cases(self) -> bool:
        """Whether the process ran other cases before this one. One of them may have damaged it."""
        return len(self._cases_run) > 1

    def find_gradients(self, case: Case) -> GradientRequest | None:
        """Return a request for the gradients that the case's function gives, or None if it gives none."""
        return self._child.set_up_in_child(case, partial(Caller.find_gradients, case=case))

    def begin_case(self, timed_work: TimedWork) -> KernelDeclarations:
        """Get ready for calls of a case. Raises `ChildDied` on a crash.

        Return what the case's function declares about itself, such as the inputs that it may overwrite.
        """
        self._last_call = None
        self._cases_run.add(timed_work.recorded_case.id)
        return self._child.set_up_in_child(timed_work.recorded_case, partial(Caller.begin_case, timed_work=timed_work))

    def observation_file(self, position: int) -> Path:
        """Return the file with all that the last round's call at this position returned or changed."""
        return self._folder / str(position)

    def run_round(self, calls: list[DrawnCall], keeps_results: bool, repeats_calls: bool = False) -> RoundTimes:
        """Make the calls, and return their times. Raises `CallFailed` if one raises or crashes.

        `keeps_results` saves what each call did in its observation file. `repeats_calls` makes each call a few more
        times on the same values, which shows its time with warm caches.
        """
        requests = self._requests_for(calls, keeps_results, repeats_calls)
        question = partial(Caller.make_calls, requests=requests)
        waiting_before = self._seconds_waited()
        start = perf_counter()
        try:
            failure = self._child.run_in_child(calls[0].case, question)
        except ChildDied as died:
            failure = FailedCall(min(died.position, len(calls) - 1), died.death.verdict())
        round_seconds = perf_counter() - start
        marks = self._marks.read_calls(len(calls))
        if failure:
            raise CallFailed(calls[failure.position], failure.verdict)
        if marks is None:
            raise CallFailed(calls[0], Verdict("error", "it interfered with the marks by which its calls are timed"))
        return RoundTimes(
            # `marks` has an item for each call, which gives the time of the call and of its last repeat.
            call_seconds=[call.seconds for call in marks],
            repeat_seconds=[call.repeat_seconds for call in marks],
            seconds_between_calls=round_seconds - sum(map(_seconds_in_function, marks)),
            seconds_waited_for_core=max(0, self._seconds_waited() - waiting_before),
        )

    def restart(self) -> None:
        """End the process, so that the next case begins in a new one."""
        self._child.close()
        self._cases_run.clear()

    def close(self) -> None:
        self._child.close()
        self._marks.close()

    def _requests_for(self, calls: list[DrawnCall], keeps_results: bool, repeats_calls: bool) -> list[CallRequest]:
        requests = []
        for position, call in enumerate(calls):
            new_inputs = call.inputs_that_differ_from(self._last_call or call)
            file = self.observation_file(position) if keeps_results else Path(os.devnull)
            repeats = random.choice(_REPEAT_COUNTS) if repeats_calls else 0
            requests.append(CallRequest(call.case, new_inputs, file, repeats))
            self._last_call = call
        return requests

    def _seconds_waited(self) -> float:
        return sum(map(seconds_waited_for_a_core, (self._child.process_id, os.getpid())))


def _seconds_in_function(call: CallMarks) -> float:
    """Return the seconds that a call and its repeats took.

    The repeats count for at most a few times the call's own time. Any more counts as time between calls.
    """
    all_repeats = (call.repeated - call.freed) / 1e9  # The repeats begin once the call's results are freed.
    return call.seconds + min(all_repeats, max(_REPEAT_COUNTS) * call.seconds)
