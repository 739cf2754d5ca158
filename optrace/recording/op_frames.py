"""The entries, called frames, on optrace's stack of running ops. They are not Python's frames.

When a call ends, its frame tells the observers, which are the objects that write calls down. It also tells the
interceptor, if there is one: an object that may replace the call's result, as `optrace watch` does. The program's
signal handlers are deferred meanwhile, and no failure inside optrace reaches the program.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from optrace.model.op import Op
from optrace.recording.isolation import forks
from optrace.recording.isolation.work_owner import WorkOwner, counts_as_work_of
from optrace.recording.losses import report_dropped, report_unseen_call
from optrace.recording.summary_data import run_summary
from optrace.runtime import stack

if TYPE_CHECKING:
    from optrace.recording.observers.interceptor import Interception
    from optrace.recording.observers.running_call import RunningCall


class OpFrame:
    """One call of an op, recorded or not, on the stack of its thread or task.

    A frame is marked as done instead of being popped, because tasks that were started during the call have their own
    copy of the stack. The class has no `__init__`, which would slow every call: `Dispatcher._enter` sets the fields
    when the call begins.
    """

    __slots__ = ("call", "interception", "is_done", "is_inside_optrace", "nearest_recorded_number", "op", "parent")

    op: Op | None  # None in a frame from `push_unrecorded_frame`
    parent: OpFrame | None
    call: RunningCall | None  # None if this call is not being recorded
    interception: Interception | None  # None unless an interceptor wants to be told when this call ends
    nearest_recorded_number: int | None  # the log's number for this call, or else for the nearest one around it
    is_inside_optrace: bool  # while it is set, any op that runs was called by optrace and not by the program
    is_done: bool

    @counts_as_work_of(WorkOwner.OPTRACE)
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
            # A shortcut logs a call that repeats an earlier one, more quickly than the observers would.
            shortcut = call.shortcut
            if shortcut is not None:
                if shortcut.end(call, result):
                    run_summary.call_counter[0] += 1  # counts the call for the summary that is printed at exit
                    return result
                # The result is unlike the earlier call's, so the observers must end the call.
                shortcut.prepare_for_observer(call)
            result = call.end(result, raised)
            # Under `jax.jit`, a call only builds a graph. Tell the user that optrace cannot see the runs of that graph.
            if call.raised is None and call.outputs.is_traced:
                name = call.signature.op.name  # the signature describes the call's op and inputs
                report_unseen_call(call.settings, f"{name} where traced code runs", name)
        except BaseException as error:
            report_dropped(call.settings, call.signature.op.name, error)
            if not isinstance(error, Exception):
                raise
        finally:
            self.is_done = True
            # Run the call's finalisers, which close files, while signal handlers are still deferred. Python would
            # ignore an exception that a handler raised inside a finaliser.
            del call
        return result

    def _end_interception(self, interception: Interception, result: Any, raised: BaseException | None) -> Any:
        """Tell the interceptor how the call ended, and return the result that it chooses for the program."""
        self.interception = None
        self.is_inside_optrace = True
        try:
            if forks.forking_threads:
                forks.wait_for_forks()
            return interception.end(result, raised)
        except BaseException as interruption:  # such as a repeated Ctrl-C, whose handler is not deferred
            self.leave(None, interruption)
            raise


def push_unrecorded_frame(call_number: int | None) -> OpFrame:
    """Push a frame that records nothing, so that the next ops count as called inside the call with this number.

    One use is to run a generator up to its next `yield`. The frame starts as done. The caller clears `is_done` inside a
    `try`, so that no exception can leave the frame marked as running.
    """
    parent = stack.innermost_running_op()
    frame = OpFrame()
    frame.op = None
    frame.parent = parent
    frame.call = None
    frame.interception = None
    frame.nearest_recorded_number = call_number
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
        frame.nearest_recorded_number = None
        frame = frame.parent


os.register_at_fork(after_in_child=_forget_open_calls)
