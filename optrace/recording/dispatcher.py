"""Running each of the program's calls of an op, and passing the call to the observers, which write it to the call log.

A session holds the settings and the observers of the whole process, or of one `with optrace.capture(...)` block. It may
also hold an interceptor: an object that can replace the function which a call runs, as `optrace watch` does. Calls come
here from the decorator `@optrace.op`, or from a hook, which is code that sees all the ops of a framework such as
PyTorch.

No failure inside optrace gets past this module into the program. The program's signal handlers are deferred while
optrace works, so an exception that is caught here never comes from the program. Only a request to stop, such as
`KeyboardInterrupt`, is passed on.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from optrace.model.mask import OpSelection
from optrace.model.op import Op
from optrace.recording.isolation import forks, signals
from optrace.recording.isolation.deferring import deferring_signals_and_forks
from optrace.recording.isolation.work_owner import WorkOwner, counts_as_work_of
from optrace.recording.losses import log_missing_calls, missing_calls_to_log, report_dropped
from optrace.recording.op_frames import OpFrame
from optrace.runtime import stack
from optrace.runtime.layers import TapOp, is_tap_or_only_inside_layers

# The default for `stack.block_session`, which is unset in a thread or asyncio task that is in no `capture` block.
_NO_BLOCK: Any = object()


class Dispatcher:
    """Runs calls of ops, and records them in the session of the current thread or asyncio task."""

    def __init__(self, hook_thread: int | None = None) -> None:
        """Calls that arrive on a framework's own thread use the session of the thread with the id `hook_thread`."""
        self._hook_thread = hook_thread

    def wants(self, op: Op) -> bool:
        """Return whether the current session's settings select the op for recording."""
        session = stack.block_session.get(_NO_BLOCK)
        if session is _NO_BLOCK:
            # A thread that Python started uses the process's session. A thread that a framework started, as for a
            # backward pass, uses the session of the thread that waits for it.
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
        """Return `function(*args, **kwargs)`, and pass the call to the observers if the settings select it.

        `caller` is the Python frame that made the call. `module` is the path of the model's layer that is running, such
        as "layers.3.mlp". `params` are named values that are recorded with the call, but are not passed to `function`.
        """
        __tracebackhide__ = True  # tells pytest to leave this function out of tracebacks
        frame = OpFrame()  # this call's entry on optrace's stack of running ops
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
        """Record the call that makes a generator. Return the generator, and the call's number in the log.

        If the call is not recorded, the number is that of the nearest recorded call around it, or None.
        """
        frame = OpFrame()
        try:
            function = self._enter(frame, op, function, args, kwargs, caller, "", None)
            generator = function(*args, **kwargs)  # this runs none of the generator's code
        except BaseException as raised:
            frame.leave(None, raised)
            raise
        return frame.leave(generator), frame.nearest_recorded_number

    @counts_as_work_of(WorkOwner.OPTRACE)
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
        """Put the call's `frame` on the stack of running ops, and tell the observers that the call begins.

        Returns the function to run, which is `function` unless an interceptor has replaced it. For speed, this method
        is not split into smaller ones.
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
        parent_number = None if parent is None else parent.nearest_recorded_number

        frame.op = op
        frame.parent = parent
        frame.call = None
        frame.interception = None
        frame.nearest_recorded_number = parent_number
        frame.is_inside_optrace = True
        frame.is_done = False
        stack.top_frame.set(frame)
        if parent is not None and parent.is_inside_optrace:  # optrace itself has called the op, so it is not recorded
            return function

        if session is not None:
            try:
                if forks.forking_threads:
                    forks.wait_for_forks()
                selection = session.selection_by_op.get(op.name) or session.select_op(op)
                is_wanted = selection.selected
                # Find the layer in which a decorated op runs, unless `--steps` or `--ranks` leaves out all calls for
                # now. An unwanted op needs its layer too, since the ops of its backward pass get the same layer.
                if (
                    stack.find_module is not None
                    and op.framework is None  # a hook finds the layer for a framework's ops
                    and not module
                    and not session.is_outside_chosen_steps
                ):
                    module = stack.find_module(caller)
                # A tap is an op that only records one value under a name. Outside all layers, that name is its path.
                if not module and type(op) is TapOp:
                    module = op.name
                if session.is_module_chosen is not None and is_wanted:
                    is_wanted = session.is_module_chosen(module)
                if session.interceptor is not None and is_wanted:
                    interception = frame.interception = session.interceptor.begin(
                        op, function, args, kwargs, params, caller, module, session.settings
                    )
                    if interception is not None:
                        function = interception.function
                    is_wanted = session.has_observers
                # An op inside another op is recorded if the user has selected it by name or wants all nested ops. It is
                # also recorded if it is a tap, or if all the ops around it are whole layers of the model.
                if is_wanted and (
                    parent is None
                    or selection.by_exact_name
                    or session.settings.records_nested_ops
                    or is_tap_or_only_inside_layers(op, parent)
                ):
                    observers = session.observers or session.load_observers()
                    call = observers.begin(op, function, args, kwargs, params, selection, caller, module, parent_number)
                    frame.call = call
                    frame.nearest_recorded_number = call.number
                    # Writing works again, so the log can now count the calls that could not be recorded earlier.
                    if missing_calls_to_log:
                        log_missing_calls()
            except BaseException as error:
                report_dropped(session.settings, op.name, error)
                if not isinstance(error, Exception):
                    raise
        frame.is_inside_optrace = False
        return function
