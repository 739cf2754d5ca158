"""The state of one period of capture: one `with optrace.capture(...)` block, or the process under one mode.

An observer is an object that is told when each call begins and ends, and that writes the call down. The user chooses
the ops to record with a *mask*, which is a list of op names and patterns. The user may also choose a *scope*: some
steps (turns of the program's main loop), some modules (layers of the model), and some ranks (processes of a distributed
job).
"""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakSet

from optrace.model.mask import OpMask, OpSelection
from optrace.model.op import Op
from optrace.recording import child_counts, identity, notices
from optrace.recording.choosing.counter import StepSource
from optrace.recording.choosing.gate import ScopeGate
from optrace.recording.choosing.step_signal import step_signal
from optrace.recording.isolation.deferring import deferring_signals_and_forks
from optrace.recording.losses import report_unseen_call
from optrace.recording.observers.interceptor import CallInterceptor
from optrace.recording.settings import Settings
from optrace.recording.summary_data import run_summary
from optrace.recording.wrapping.calls import let_compiled_code_report_calls
from optrace.runtime import stack

if TYPE_CHECKING:
    from optrace.recording.observers.group import ObserverGroup
    from optrace.recording.observers.running_call import CallObserver

ExtraObserver: TypeAlias = "CallObserver[Any] | CallInterceptor"

_NOT_SELECTED = OpSelection(False)

_sessions: WeakSet[Session] = WeakSet()


class Session:
    """A set of settings, the ops that their mask selects, and the observers that get the calls of those ops.

    `settings.mode` decides which built-in observers there are, and mode 0 has none. The `extra_observers` are added in
    any mode. One of them may be an interceptor, which can replace the function that a call runs, as `optrace watch`
    does. If there are several interceptors, only the last one is used.
    """

    def __init__(self, settings: Settings, extra_observers: tuple[ExtraObserver, ...] = ()) -> None:
        self.settings = settings
        self.extra_observers = extra_observers
        interceptors = [extra for extra in extra_observers if isinstance(extra, CallInterceptor)]
        self.interceptor = interceptors[-1] if interceptors else None
        self._plain_observers = [extra for extra in extra_observers if not isinstance(extra, CallInterceptor)]
        self.has_observers = bool(settings.mode or self._plain_observers)
        self.is_active = bool(settings.mode or extra_observers)
        self.selection_by_op: dict[str, OpSelection] = {}  # the results of `select_op`, by op name
        self.observers: ObserverGroup | None = None  # None until `load_observers` is called
        self._mask = OpMask(settings.ops)
        self._compiled_ops: set[str] = set()  # the ops that `note_compiled_op` has reported
        self._lock = threading.Lock()
        _sessions.add(self)
        if settings.mode:  # mode 0 is off
            # Choose now the name of this run of the program, and the process that prints the summary at exit. Children
            # that are forked later then inherit both choices.
            identity.run_name()
            child_counts.counts_folder()
            notices.send_to(settings.log)  # warnings and the summary go to this file, or else to stderr
            run_summary.add_settings(settings)
        if self.is_active:
            let_compiled_code_report_calls(settings.inside_jit)
        scope = settings.scope
        # The gate is open while the current step and rank are in the scope. Without a scope there is no gate.
        self._gate = ScopeGate(scope) if scope and self.is_active else None
        # This function takes a module's path, and returns whether its calls are recorded. None means that all are.
        self.is_module_chosen = self._gate.is_module_chosen if self._gate and scope.modules else None
        self.switch_for_current_step(step_source=StepSource.NOTHING)
        if self._gate and scope.steps.has_signal:  # `--steps signal` records the step that follows each SIGUSR2
            step_signal.listen()
            if not step_signal.is_listening:
                notices.warn_once("--steps signal works only if capture starts in the main thread")

    @property
    def is_outside_chosen_steps(self) -> bool:
        """Whether the user's choice of steps or ranks leaves out all calls for now."""
        return self._gate is not None and self._gate.is_outside_chosen_steps

    def switch_for_current_step(self, step_source: StepSource) -> None:
        """Start or stop recording, depending on whether the current step is in the scope.

        `step_source` is the kind of event by which the steps are counted, such as an optimiser's updates.
        """
        if self._gate is not None and self._gate.refresh(step_source):
            self.selection_by_op = {}

    def note_recount(self, start_time: int) -> None:
        """Write to the logs that all the calls since `start_time`, in nanoseconds, belong to step 0.

        That happens when a better way to count steps appears, such as the program's first call of `optrace.step()`.
        """
        if self.observers is None:
            return
        from optrace.recording.choosing.logged_scope import log_recount  # imports NumPy

        log_recount(self.settings, start_time, last_counted_step=stack.current_step)

    @deferring_signals_and_forks
    def select_op(self, op: Op) -> OpSelection:
        """Decide whether the op's calls are recorded, and keep the answer in `selection_by_op`."""
        # Some ops, such as those that only make a view, are recorded only on request: the mask must have their name.
        is_eligible = self.is_active and (not op.on_request or self._is_named_by_mask(op))
        # Another thread may end the step meanwhile, and replace the dict. The answer must then go to the old dict.
        selection_by_op = self.selection_by_op
        selection = self._mask.choose(op.name) if is_eligible and self._is_in_scope() else _NOT_SELECTED
        selection_by_op[op.name] = selection
        if selection.selected and self._gate is not None:
            self._gate.note_selected_op()
        run_summary.note("called op", op.name)
        return selection

    def _is_in_scope(self) -> bool:
        return self._gate is None or self._gate.is_open_now()

    def _is_named_by_mask(self, op: Op) -> bool:
        entry = self._mask.entry_for(op.name)
        return entry is not None and not entry.is_pattern

    @deferring_signals_and_forks
    def report_missed_calls(self, what: str) -> None:
        """Count one call that optrace could not see. `what` describes it, as in "the ops inside torch.cond"."""
        if self._is_in_scope():
            self._report_unseen(what)

    def _report_unseen(self, what: str, op: str = "") -> None:
        report_unseen_call(self.settings, what, op)
        if self.interceptor is not None:
            self.interceptor.report_missed_calls(what)

    @deferring_signals_and_forks
    def note_compiled_op(self, name: str, place: str, is_nested: bool) -> None:
        """Tell the user, once, that a selected op runs unrecorded inside compiled code.

        `place` names that code, such as "torch.compile". `is_nested` says that the op runs inside another op.
        """
        # An op inside another op is recorded only if the mask has its exact name, or all nested ops are wanted.
        selection = self.selection_by_op.get(name) or self.select_op(Op(name))
        is_wanted = selection.selected and (
            not is_nested or selection.by_exact_name or self.settings.records_nested_ops
        )
        if is_wanted and name not in self._compiled_ops:
            self._compiled_ops.add(name)
            self._report_unseen(f"{name} inside {place}", name)

    def load_observers(self) -> ObserverGroup:
        """Create the observers if they do not exist yet, and return them.

        This is not called before the first recorded call, because it imports NumPy. An earlier import could change the
        program's behaviour, since the program may yet set variables that NumPy reads as it loads, such as
        OMP_NUM_THREADS.
        """
        from optrace.recording.choosing.logged_scope import log_scope
        from optrace.recording.observers.group import ObserverGroup

        with self._lock:
            if self.observers is None:
                run_summary.open_counts_file()  # a child process reports its counts to the summary through a file
                log_scope(self.settings)
                self.observers = ObserverGroup(self.settings, self._plain_observers)
            return self.observers

    def renew_after_fork(self) -> None:
        """Drop the parent's observers and lock, so that the child writes files of its own."""
        self.observers = None
        self.selection_by_op = {}  # The child may have another rank.
        self._lock = threading.Lock()


def _renew_sessions() -> None:
    for session in _sessions:
        session.renew_after_fork()


os.register_at_fork(after_in_child=_renew_sessions)
