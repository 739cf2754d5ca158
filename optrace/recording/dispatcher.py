"""Where optrace meets the user's program: it runs each call of an op, and passes the call to the observers.

An observer is told when each call begins and ends, and writes it down. A session has the settings and the observers of
the process, or of one `capture` block. It may also have an interceptor, which may change the function that a call runs.
A hook is an adapter's code that sees all the ops of one framework.

No failure inside optrace gets past this module into the program. The program's signal handlers are deferred while
optrace works, so an exception that is caught here is never the program's own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from optrace.model.mask import OpSelection
from optrace.model.op import Op
from optrace.recording.isolation import forks, signals
from optrace.recording.isolation.deferring import deferring_signals_and_forks
from optrace.recording.isolation.places import CodePlace, counts_as_work_of
from optrace.recording.losses import pending_notes, report_dropped, write_pending_notes
from optrace.recording.op_frames import OpFrame
from optrace.runtime import stack
from optrace.runtime.layers import TapOp, is_tap_or_only_inside_layers

if TYPE_CHECKING:
    pass

_NO_BLOCK: Any = object()  # stands for the block's session in a thread or task that has entered no `capture` block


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
