"""Counting the program's steps, and recording only during the steps that the user has chosen with `--steps`.

A step is one turn of the program's main loop. Steps are counted by the best *source* of events that has appeared so
far: calls of `optrace.step()`, or else an optimiser's updates, or else the calls of the model's outermost layer
(module). When a better source appears, all earlier calls become part of step 0.

After each event, sessions and hooks are switched on or off. A session is one running capture: that of the whole
process, or that of one `with optrace.capture(...)` block. A hook is code that sees all the ops of a framework such as
PyTorch. It also reports that framework's events.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from threading import get_ident
from typing import TYPE_CHECKING, cast

from optrace.model.errors import Unsupported
from optrace.recording import notices
from optrace.recording.choosing.counter import StepCounter, StepSource
from optrace.recording.choosing.step_signal import step_signal
from optrace.recording.isolation.deferring import deferring_signals_and_forks
from optrace.recording.isolation.imports import call_after_import
from optrace.recording.summary_data import run_summary
from optrace.recording.wrapping.compiled_ops import is_being_compiled, report_unrecorded_compiled_runs
from optrace.runtime import adapters, stack

if TYPE_CHECKING:
    from optrace.model.protocols import StepReporting

_hooks_that_report_steps: list[StepReporting] = []  # one for each such framework that the program has imported
_keeps_count_between_blocks = False  # if not, each outermost `capture` block counts from 0
# The thread that ended the latest step, or else started capture. Each thread can switch only its own hooks. So
# only this thread switches them off, since it will see the next step begin, and can then switch them on again.
_main_loop_thread = 0


def step() -> None:
    """End the current step of the program. The first call ends step 0.

    Each recorded call is logged with its step, and `--steps` chooses among them. Without this function, the steps are
    counted by the program's optimiser, or else by the calls of its outermost module.
    """
    global _keeps_count_between_blocks
    if is_being_compiled():  # Counting here would make `torch.compile` split its graph.
        return
    if stack.is_capture_on:
        _handle_event(_counter.note_program_step)
    else:  # Count even with capture off, so that a later `capture` block logs the program's true step numbers.
        if not _keeps_count_between_blocks:
            _counter.restart()
        _keeps_count_between_blocks = True
        _counter.note_program_step()


def start_counting_steps(for_whole_process: bool) -> None:
    """Count steps from now on. Call this before starting a session, for the whole process or for a block."""
    global _keeps_count_between_blocks, _main_loop_thread
    _main_loop_thread = get_ident()
    is_recording = any(session.is_active for session in stack.open_sessions())
    if not is_recording and not _keeps_count_between_blocks:
        _counter.restart()
        step_signal.forget_requests()
    if for_whole_process:
        _keeps_count_between_blocks = True
    _listen_to_frameworks_once_imported()


def forget_step_count() -> None:
    """Let the next capture count its steps from 0."""
    global _keeps_count_between_blocks
    _keeps_count_between_blocks = False


def switch_recording_for_step() -> None:
    """Start or stop each session for the current step, and switch this thread's hooks off if none needs them."""
    for session in stack.open_sessions():
        session.switch_for_current_step(_counter.source)
    if _hooks_that_report_steps:
        sessions = [session for session in stack.sessions_of_thread(get_ident()) if session.is_active]
        is_outside_chosen_steps = bool(sessions) and all(session.is_outside_chosen_steps for session in sessions)
        for hook in _hooks_that_report_steps:
            hook.switch(is_on=not is_outside_chosen_steps or get_ident() != _main_loop_thread)


@deferring_signals_and_forks
def _handle_event(event: Callable[[], None]) -> None:
    """Pass an event to the counter, and act on the result. No failure gets past this function into the program."""
    frame = stack.innermost_running_op()
    # Ignore an event from code that optrace has called, such as a kernel that `optrace watch` is testing.
    if frame is not None and frame.is_inside_optrace:
        return
    try:
        report_unrecorded_compiled_runs()  # ops that compiled code has run so far belong to the step that may end here
        previous_step = stack.current_step
        previous_source = _counter.source
        event()
        is_new_step = stack.current_step != previous_step
        if is_new_step or _counter.source != previous_source:
            _note_new_count(is_new_step)
        switch_recording_for_step()
        if is_new_step:
            _report_threads_with_hooks_off()
    except Exception as error:  # noqa: BLE001
        notices.warn_once(f"could not follow the program's steps ({type(error).__name__}); the program goes on")


def _report_threads_with_hooks_off() -> None:
    """Report that a chosen step may lack calls, for each other thread whose hooks are still off."""
    threads = {thread for hook in _hooks_that_report_steps for thread in hook.unhooked_threads()}
    for thread in threads - {get_ident()}:
        for session in stack.sessions_of_thread(thread):
            if session.is_active and not session.is_outside_chosen_steps:
                session.report_missed_calls("any ops of a thread that was unhooked when another began a chosen step")


def _note_new_count(is_new_step: bool) -> None:
    """Pass the new count to the summary that is printed at exit.

    With `--steps signal`, a new step is recorded if SIGUSR2 came during the step before it. That is also decided here.
    """
    global _main_loop_thread
    if is_new_step:
        _main_loop_thread = get_ident()
    source = _counter.source.name
    run_summary.counted_steps[source] = max(run_summary.counted_steps[source], _counter.counted_steps)
    if is_new_step and step_signal.is_listening:
        step_signal.listen()
        step_signal.begin_step()
        if step_signal.is_step_requested:
            notices.say("signal", f"recording step {stack.current_step}, after SIGUSR2")


def _note_recount(start_time: int) -> None:
    """Tell the sessions that all the steps since this time have turned out to be part of step 0."""
    for session in stack.open_sessions():
        session.note_recount(start_time)


_counter = StepCounter(on_recount=_note_recount)


class _FrameworkListener:
    """The object to which a framework's hook reports the events that may end a step.

    It follows the protocol `StepListener`. A `key` identifies an optimiser by the parameters that it updates.
    """

    def __init__(self, hook: StepReporting) -> None:
        self._hook = hook
        self.optimiser_steps = 0

    @property
    def counts_steps_by_module_calls(self) -> bool:
        """Whether the steps are still counted by the calls of the outermost module, for lack of a better way."""
        return _counter.source <= StepSource.MODULE

    def note_optimiser(self, key: Hashable) -> None:
        _handle_event(partial(_counter.note_optimiser, key))

    def note_optimiser_step(self, key: Hashable) -> None:
        self.optimiser_steps += 1
        _handle_event(partial(_counter.note_optimiser_step, key))

    def note_outermost_call(self, module: object, has_parameters: bool) -> None:
        # A module has run, so from now on each decorated op looks up the module that it runs in. That takes time.
        stack.find_module = self._hook.running_module
        _handle_event(partial(_counter.note_outermost_call, module, has_parameters))


@cache
def _listen_to_frameworks_once_imported() -> None:
    """Arrange to get the events of each framework that has a hook, as soon as the program has imported it."""
    for framework in adapters.supported_frameworks("hook"):
        if framework in adapters.supported_frameworks():  # This leaves out Triton, which has a hook but no tensors.
            call_after_import(framework, partial(_listen_to, framework))


@deferring_signals_and_forks
def _listen_to(framework: str) -> None:
    with suppress(Unsupported):  # A framework that is too old is reported when the program uses its tensors.
        hook = cast("StepReporting", adapters.hook(framework))
        if hasattr(hook, "report_steps"):
            hook.report_steps(_FrameworkListener(hook))
            _hooks_that_report_steps.append(hook)
            switch_recording_for_step()


os.register_at_fork(after_in_child=step_signal.forget_requests)
