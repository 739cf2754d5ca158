"""The entries on optrace's own stack of running ops. They are not Python's frames.

When a call ends, its frame tells the observers, which write calls down, and any interceptor, which may replace the
result. The program's signal handlers are deferred meanwhile, and no failure inside optrace reaches the program.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from optrace.model.op import Op
from optrace.recording.isolation import forks
from optrace.recording.isolation.places import CodePlace, counts_as_work_of
from optrace.recording.losses import report_dropped, report_invisible_call
from optrace.recording.summary_data import run_summary
from optrace.runtime import stack

if TYPE_CHECKING:
    from optrace.recording.observers.interceptor import Interception
    from optrace.recording.observers.running_call import RunningCall


class OpFrame:
    """One call of an op, recorded or not, on the stack of its thread or task.

    A frame is marked as done instead of being popped, because tasks that were started during the call have their
    own copy of the stack. The class has no `__init__`, which would slow every call: the dispatcher fills it.
    """

    __slots__ = ("call", "interception", "is_done", "is_inside_optrace", "op", "parent", "recorded_number")

    op: Op | None  # None for a step of a generator
    parent: OpFrame | None
    call: RunningCall | None  # None if this call is not being recorded
    interception: Interception | None  # None unless the session's interceptor awaits the end of this call
    recorded_number: int | None  # the number of this call, or else of the nearest recorded call around it
    is_inside_optrace: bool  # while it is set, any op that runs was called by optrace and not by the program
    is_done: bool

    @counts_as_work_of(CodePlace.OPTRACE)
    def leave(self, result: Any, raised: BaseException | None = None) -> Any:
        """Tell the observers how the call ended, and return the result for the program."""
        if self.interception is not None:
            result = self._end_interception(self.interception, result, raised)
        call = self.call
        if call is None:
            self.is_done = True
            return result
        self.call = None
        self.is_inside_optrace = True
        try:
            # optrace starts no work while another thread forks, or the child could inherit a held lock.
            if forks.forking_threads:
                forks.wait_for_forks()
            repeat = call.repeat
            if repeat is not None:  # a shortcut that logs calls which are like an earlier one
                if repeat.end(call, result):
                    run_summary.call_counter[0] += 1  # for the summary at exit
                    return result
                repeat.hand_over(call)  # the result is not like the earlier one, so the observers must end the call
            result = call.end(result, raised)
            # A traced call, as under `jax.jit`, only built a graph. The user is told that its runs cannot be seen.
            if call.raised is None and call.outputs.is_traced:
                name = call.signature.op.name
                report_invisible_call(call.settings, f"{name} where traced code runs", name)
        except BaseException as error:
            report_dropped(call.settings, call.signature.op.name, error)
            if not isinstance(error, Exception):
                raise
        finally:
            self.is_done = True
            del call  # closes its files while signals still wait: a handler's exception in a finaliser would be lost
        return result

    def _end_interception(self, interception: Interception, result: Any, raised: BaseException | None) -> Any:
        self.interception = None
        self.is_inside_optrace = True
        try:
            if forks.forking_threads:
                forks.wait_for_forks()
            return interception.end(result, raised)
        except BaseException as interruption:  # such as a second Ctrl-C, which does not wait for optrace
            self.leave(None, interruption)
            raise


def push_unrecorded_op(call_number: int | None) -> OpFrame:
    """Push a frame for one step, up to the next `yield`, of the generator that the call with this number made.

    The frame starts as done. The caller changes that inside a `try`, so that no exception can leave it running.
    """
    parent = stack.innermost_running_op()
    frame = OpFrame()
    frame.op = None
    frame.parent = parent
    frame.call = None
    frame.interception = None
    frame.recorded_number = call_number
    frame.is_inside_optrace = parent is not None and parent.is_inside_optrace
    frame.is_done = True
    stack.top_frame.set(frame)
    return frame


def _forget_open_calls() -> None:
    """Stop recording, in a forked child, the calls that had begun before the fork. The parent records their ends."""
    frame = stack.top_frame.get()
    while frame is not None:
        frame.call = None
        frame.interception = None
        frame.recorded_number = None
        frame = frame.parent


os.register_at_fork(after_in_child=_forget_open_calls)
