"""Where optrace meets the user's program: it runs each call of an op, and passes the call to the observers.

An observer is told when each call begins and ends, and writes it down. A session has the settings and the observers of
the process, or of one `capture` block. A hook is an adapter's code that sees all the ops of one framework. A session
may also have an interceptor, which gets the calls themselves, and may change the function that one runs. A
`RunningCall` is a call that the observers are recording.

No failure inside optrace gets past this module into the program. The program's signal handlers wait while `_enter`
and `leave` run, so an exception that is caught there is never the program's own. `counts_as_work_of` marks them for
that, and `signals.run_deferred_handlers` runs the handlers afterwards.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from optrace.model.mask import OpSelection
from optrace.model.op import Op
from optrace.recording.isolation import forks, signals
from optrace.recording.isolation.deferring import deferring_signals_and_forks
from optrace.recording.isolation.places import CodePlace, counts_as_work_of
from optrace.recording.losses import pending_notes, report_dropped, report_invisible_call, write_pending_notes
from optrace.recording.summary_data import run_summary
from optrace.runtime import stack
from optrace.runtime.layers import TapOp, is_tap_or_only_inside_layers

if TYPE_CHECKING:
    from optrace.recording.observers.interceptor import Interception
    from optrace.recording.observers.running_call import RunningCall

_NO_BLOCK: Any = object()  # stands for the block's session in a thread or task that has entered no `capture` block


class OpFrame:
    """One call of an op, recorded or not, on the stack of its thread or task.

    A frame is marked as done instead of being popped, because tasks that were started during the call have their
    own copy of the stack. The class has no `__init__`, which would slow every call: `Dispatcher._enter` fills it.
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
                report_invisible_call(
                    call.settings, f"{call.signature.op.name} where traced code runs", call.signature.op.name
                )
        except BaseException as error:
            report_dropped(call.settings, call.signature.op.name, error)  # counts the call as not recorded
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


class Dispatcher:
    """Runs and records ops for the decorator and for hooks. It uses the session of the current thread or task."""

    def __init__(self, hook_thread: int | None = None) -> None:
        """The dispatcher for the hooks of a `capture` block is given the thread that has entered that block."""
        self._hook_thread = hook_thread

    def wants(self, op: Op) -> bool:
        """Return whether the current session's settings select the op for recording."""
        session = stack.block_session.get(_NO_BLOCK)
        if session is _NO_BLOCK:
            # A thread that Python started uses the process's session. One that a framework started, as for a backward
            # pass, uses the session of the thread that waits for it.
            if self._hook_thread is None and stack.is_python_thread.get():
                session = stack.process_session
            else:
                session = stack.surroundings_outside_blocks(self._hook_thread).session
        if session is None:
            return False
        # A selection says whether, and how, the user's list of ops selects this op.
        selection: OpSelection = session.selection_by_op.get(op.name) or session.select_op(op)
        return selection.selected

    def call(
        self,
        op: Op,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller: FrameType | None = None,
        module: str = "",
        params: Mapping[str, Any] | None = None,
    ) -> Any:
        """Return `function(*args, **kwargs)`, and pass the call to the observers if it is selected.

        `caller` is the Python frame that made the call, and `module` is the place in the model, such as "layers.3.mlp".
        `params` are named values to record beside the arguments.
        """
        __tracebackhide__ = True
        frame = OpFrame()
        try:
            function = self._enter(frame, op, function, args, kwargs, caller, module, params)
            if signals.deferred_handlers:
                signals.run_deferred_handlers()
            result = function(*args, **kwargs)
        except BaseException as raised:
            frame.leave(None, raised)
            raise
        else:
            return frame.leave(result)
        finally:
            if signals.deferred_handlers:
                signals.run_deferred_handlers()

    async def call_async(
        self,
        op: Op,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller: FrameType | None,
    ) -> Any:
        """Do what `call` does, for an `async def` op. The observers get the awaited result."""
        frame = OpFrame()
        try:
            function = self._enter(frame, op, function, args, kwargs, caller, "", None)
            if signals.deferred_handlers:
                signals.run_deferred_handlers()
            result = await function(*args, **kwargs)
        except BaseException as raised:
            frame.leave(None, raised)
            raise
        else:
            return frame.leave(result)
        finally:
            if signals.deferred_handlers:
                signals.run_deferred_handlers()

    @deferring_signals_and_forks
    def start_generator(
        self,
        op: Op,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller: FrameType | None,
    ) -> tuple[Any, int | None]:
        """Record the call that makes a generator. Return the generator, and the number for `push_unrecorded_op`."""
        frame = OpFrame()
        try:
            function = self._enter(frame, op, function, args, kwargs, caller, "", None)
            generator = function(*args, **kwargs)  # this runs none of the generator's code
        except BaseException as raised:
            frame.leave(None, raised)
            raise
        return frame.leave(generator), frame.recorded_number

    @counts_as_work_of(CodePlace.OPTRACE)
    def _enter(
        self,
        frame: OpFrame,
        op: Op,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller: FrameType | None,
        module: str,
        params: Mapping[str, Any] | None,
    ) -> Callable[..., Any]:
        """Fill and push the call's frame, and tell the observers that it begins. This is one function for speed.

        Returns the function to run, which only an interceptor changes.
        """
        parent = stack.top_frame.get()
        while parent is not None and parent.is_done:
            parent = parent.parent
        session = stack.block_session.get(_NO_BLOCK)
        if session is _NO_BLOCK:
            if self._hook_thread is None and stack.is_python_thread.get():
                session = stack.process_session
            else:
                session, parent = stack.surroundings_outside_blocks(self._hook_thread)
        parent_number = None if parent is None else parent.recorded_number

        frame.op = op
        frame.parent = parent
        frame.call = None
        frame.interception = None
        frame.recorded_number = parent_number
        frame.is_inside_optrace = True
        frame.is_done = False
        stack.top_frame.set(frame)
        if parent is not None and parent.is_inside_optrace:
            return function

        if session is not None:
            try:
                if forks.forking_threads:
                    forks.wait_for_forks()
                selection = session.selection_by_op.get(op.name) or session.select_op(op)
                is_chosen = selection.selected
                # Find the call's module, unless a hook has done that, or the current step or rank is not recorded. An
                # op that is not chosen needs it too, since the ops of the backward pass get their module from it.
                if (
                    stack.find_module is not None
                    and op.framework is None
                    and not module
                    and not session.is_outside_chosen_steps
                ):
                    module = stack.find_module(caller)
                # A tap is an op that only records one value under a name.
                if not module and type(op) is TapOp:  # Outside all modules, its name is its place in the model.
                    module = op.name
                if session.is_module_chosen is not None and is_chosen:
                    is_chosen = session.is_module_chosen(module)
                if session.interceptor is not None and is_chosen:
                    interception = frame.interception = session.interceptor.begin(
                        op, function, args, kwargs, params, caller, module, session.settings
                    )
                    if interception is not None:
                        function = interception.function
                    is_chosen = session.has_observers
                # An op inside another op is recorded only if it was selected by name, or if all such ops are wanted.
                # It counts as outermost if it is a tap, or if the calls around it are all layers of a model.
                if is_chosen and (
                    parent is None
                    or selection.by_exact_name
                    or session.settings.records_nested_ops
                    or is_tap_or_only_inside_layers(op, parent)
                ):
                    observers = session.observers or session.load_observers()
                    call = observers.begin(op, function, args, kwargs, params, selection, caller, module, parent_number)
                    frame.call = call
                    frame.recorded_number = call.number
                    if pending_notes:  # the disk works again, so the calls that were lost earlier can be noted there
                        write_pending_notes()
            except BaseException as error:
                report_dropped(session.settings, op.name, error)
                if not isinstance(error, Exception):
                    raise
        frame.is_inside_optrace = False
        return function


def _forget_open_calls() -> None:
    """Stop recording, in a forked child, the calls that had begun before the fork. The parent records their ends."""
    frame = stack.top_frame.get()
    while frame is not None:
        frame.call = None
        frame.interception = None
        frame.recorded_number = None
        frame = frame.parent


os.register_at_fork(after_in_child=_forget_open_calls)
