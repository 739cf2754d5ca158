"""Following the program's steps: `optrace.step()`, and the events that frameworks report.

A step is one turn of the program's main loop. The count follows the best *source* of events so far: `optrace.step()`,
an optimiser, or the calls of the outermost module. When a better one appears, all earlier calls become part of step 0.

After each event, recording is switched on or off, as the user's `--steps` requires. That concerns the sessions, which
are the captures that are running, and the hooks, through which they see all the ops of a framework.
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

_stepping_hooks: list[StepReporting] = []  # those of the frameworks that the program has imported
_do_blocks_share_count = False  # if not, each outermost `capture` block counts from 0
# The thread that ended the latest step, or else started capture. Only it switches its hooks off, since a thread cannot
# switch those of another on again.
_stepping_thread = 0


def step() -> None:
    """End the current step of the program. The first call ends step 0.

    Each recorded call is logged with its step, and `--steps` chooses among them. Without this function, the steps are
    counted by the program's optimiser, or else by the calls of its outermost module.
    """
    global _do_blocks_share_count
    if is_being_compiled():  # Counting here would break the graph.
        return
    if stack.is_capture_on:
        _handle(_counter.note_program_step)
    else:  # The program numbers its own steps, so a later block goes on with these numbers.
        if not _do_blocks_share_count:
            _counter.restart()
        _do_blocks_share_count = True
        _counter.note_program_step()


def start_counting_steps(for_whole_process: bool) -> None:
    """Count steps from here on. Capture calls this before it starts a session, for the process or for a block."""
    global _do_blocks_share_count, _stepping_thread
    _stepping_thread = get_ident()
    is_recording = any(session.is_active for session in stack.open_sessions())
    if not is_recording and not _do_blocks_share_count:
        _counter.restart()
        step_signal.forget_requests()
    if for_whole_process:
        _do_blocks_share_count = True
    _await_frameworks()


def forget_step_count() -> None:
    """Let the next capture count its steps from 0."""
    global _do_blocks_share_count
    _do_blocks_share_count = False


def switch_recording_for_step() -> None:
    """Start or stop each session for the current step, and switch this thread's hooks off if none needs them."""
    for session in stack.open_sessions():
        session.follow_step(_counter.source)
    if _stepping_hooks:
        sessions = [session for session in stack.sessions_of_thread(get_ident()) if session.is_active]
        is_outside_chosen_steps = bool(sessions) and all(session.is_outside_chosen_steps for session in sessions)
        for hook in _stepping_hooks:
            hook.switch(is_on=not is_outside_chosen_steps or get_ident() != _stepping_thread)


@deferring_signals_and_forks
def _handle(event: Callable[[], None]) -> None:
    """Pass an event to the counter, and act on the result. No failure gets past this function into the program."""
    frame = stack.innermost_running_op()
    if frame is not None and frame.is_inside_optrace:  # The event is not the program's, but a reference kernel's, say.
        return
    try:
        report_unrecorded_compiled_runs()  # Compiled code that has run so far counts for the step that may end here.
        previous_step = stack.current_step
        previous_source = _counter.source
        event()
        is_new_step = stack.current_step != previous_step
        if is_new_step or _counter.source != previous_source:
            _note_new_count(is_new_step)
        switch_recording_for_step()
        if is_new_step:
            _note_unhooked_threads()
    except Exception as error:  # noqa: BLE001
        notices.warn_once(f"could not follow the program's steps ({type(error).__name__}); the program goes on")


def _note_unhooked_threads() -> None:
    """Report that a chosen step may lack calls, for each other thread whose hooks are still off."""
    threads = {thread for hook in _stepping_hooks for thread in hook.unhooked_threads()}
    for thread in threads - {get_ident()}:
        for session in stack.sessions_of_thread(thread):
            if session.is_active and not session.is_outside_chosen_steps:
                session.report_missed_calls("any ops of a thread that was unhooked when another began a chosen step")


def _note_new_count(is_new_step: bool) -> None:
    """Pass the new count to the summary. At a new step, act on any SIGUSR2 that has come."""
    global _stepping_thread
    if is_new_step:
        _stepping_thread = get_ident()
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


_counter = StepCounter(_note_recount)


class _FrameworkListener:
    """The object to which a framework's hook reports the events that may end a step. It is a `StepListener`.

    An optimiser's `key` stands for the parameters that it updates.
    """

    def __init__(self, hook: StepReporting) -> None:
        self._hook = hook
        self.optimiser_steps = 0

    @property
    def counts_modules(self) -> bool:
        """Whether the steps are still counted by the calls of the outermost module, for lack of a better way."""
        return _counter.source <= StepSource.MODULE

    def note_optimiser(self, key: Hashable) -> None:
        _handle(partial(_counter.note_optimiser, key))

    def note_optimiser_step(self, key: Hashable) -> None:
        self.optimiser_steps += 1
        _handle(partial(_counter.note_optimiser_step, key))

    def note_outermost_call(self, module: object, has_parameters: bool) -> None:
        # Only from here on does a decorated op pay for the search for its module.
        stack.find_module = self._hook.running_module
        _handle(partial(_counter.note_outermost_call, module, has_parameters))


@cache
def _await_frameworks() -> None:
    """Listen to each framework that has tensors and a hook, as soon as the program has imported it."""
    for framework in adapters.supported_frameworks("hook"):
        if framework in adapters.supported_frameworks():
            call_after_import(framework, partial(_listen_to, framework))


@deferring_signals_and_forks
def _listen_to(framework: str) -> None:
    with suppress(Unsupported):  # A framework that is too old is reported when the program uses its tensors.
        hook = cast("StepReporting", adapters.hook(framework))
        if hasattr(hook, "report_steps"):
            hook.report_steps(_FrameworkListener(hook))
            _stepping_hooks.append(hook)
            switch_recording_for_step()


os.register_at_fork(after_in_child=step_signal.forget_requests)
