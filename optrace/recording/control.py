"""Turning capture on and off, for the whole process or for a `with` block.

The process and each block have a *session*, which holds their settings and their observers. An observer is an object
that is told when each call of an op begins and ends. A hook is code that sees all the ops of a framework such as
PyTorch, with no need for decorators.

Mode 0 is off, mode 1 writes cases without the tensors' values, mode 2 writes cases with values, and mode 3 writes log
lines.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

from optrace.model.errors import Unsupported, UsageError
from optrace.model.mask import MaskLike
from optrace.model.scope.modules import ModulesLike
from optrace.model.scope.numbers import NumbersLike
from optrace.recording import child_counts, identity, summary
from optrace.recording.choosing.steps import start_counting_steps, switch_recording_for_step
from optrace.recording.dispatcher import Dispatcher
from optrace.recording.isolation.deferring import (
    SignalDeferringBlock,
    deferring_signals_and_forks,
    start_deferring_signals_and_forks,
)
from optrace.recording.isolation.hook_exceptions import hook_module_names
from optrace.recording.session import ExtraObserver, Session
from optrace.recording.settings import Settings, absolute_path, checked_mask, checked_mode, checked_scope
from optrace.recording.wrapping.compiled_ops import report_unrecorded_compiled_runs
from optrace.runtime import adapters, stack

if TYPE_CHECKING:
    from optrace.model.protocols import Hook

_process_settings: Settings | None = None  # read once, so that a later `chdir` does not move the folder
_process_observers: list[ExtraObserver] = []  # those that `observe_process` has added


def start_from_environment() -> None:
    """Start capture for the whole process if GEN_CASE asks for it."""
    if os.environ.get("GEN_CASE", "").strip() in ("", "0"):
        return
    _start_run()


def observe_process(observer: ExtraObserver) -> None:
    """Pass the calls of all threads to `observer` from now on, even in mode 0.

    The `GEN_CASE*` variables say which calls are selected.
    """
    _process_observers.append(observer)
    _start_run()


def _start_run() -> None:
    """Start the process's session with the settings of the environment, and pass those on to child processes."""
    start_deferring_signals_and_forks(for_all_threads=True)
    settings = _process_settings or _read_settings()
    if settings is None:
        return
    _start_process_session(settings)
    # Child processes get the same name for the run, and report their counts to the same summary. They also write to the
    # same paths, whichever directory they start in.
    os.environ[identity.RUN_VARIABLE] = identity.run_name()
    os.environ[child_counts.FOLDER_VARIABLE] = child_counts.counts_folder()
    os.environ["GEN_CASE_DIR"] = settings.dir
    if settings.log:
        os.environ["GEN_CASE_LOG"] = settings.log


def set_mode(mode: int) -> None:
    """Set the mode of the whole process. It may change at any time, even during a call."""
    start_deferring_signals_and_forks(for_all_threads=True)
    _change_process_mode(checked_mode(mode))


@deferring_signals_and_forks
def _change_process_mode(mode: int) -> None:
    report_unrecorded_compiled_runs()  # ops that compiled code has run so far belong to the session that is ending
    if mode == 0 and not _process_observers:
        stack.turn_off()
        return
    settings = _process_settings or _read_settings(mode=mode)
    if settings is not None:
        _start_process_session(replace(settings, mode=mode))


def stop_without_summary(keep_variables: bool) -> None:
    """End the process's session, and print no summary of it at exit.

    Unless `keep_variables` is true, this also unsets GEN_CASE, so that child processes do not record either. The
    `optrace` command calls this, since it is often started from a shell that still has GEN_CASE set.
    """
    stack.turn_off()
    _process_observers.clear()
    summary.cancel()
    if not keep_variables:
        os.environ.pop("GEN_CASE", None)


def capture(
    mode: int,
    *,
    dir: str | os.PathLike[str] | None = None,
    ops: MaskLike = None,
    hooks: Iterable[str] = (),
    steps: NumbersLike = None,
    modules: ModulesLike = None,
    ranks: NumbersLike = None,
    stats: bool | None = None,
) -> AbstractContextManager[None]:
    """Record the calls of this thread or asyncio task inside a `with` block. Mode 0 pauses the recording.

    Cases go to the folder `gen_case` in `dir`. `ops` has the names or patterns of the ops to record, and `hooks` names
    frameworks whose built-in ops are recorded too.

    Three arguments limit where calls are recorded. `steps` chooses turns of the program's main loop, as in
    "150-152,900". `modules` chooses layers of the model, as in "layers.3;-attn", where `-` leaves one out. `ranks`
    chooses processes of a distributed job.

    With `stats`, modes 1 and 3 log a few statistics of each result, such as its norm and its hash. An argument that is
    not given comes from the enclosing block, or else from the `GEN_CASE*` variables.
    """
    start_deferring_signals_and_forks()
    overrides = {"mode": checked_mode(mode), **_checked_overrides(dir, ops), **checked_scope(steps, modules, ranks)}
    if stats is not None:
        overrides["stats"] = stats
    return SignalDeferringBlock(partial(_capture_block, overrides, _load_hooks(hooks)))


def observe(
    observer: ExtraObserver,
    *,
    dir: str | os.PathLike[str] | None = None,
    ops: MaskLike = None,
    hooks: Iterable[str] = (),
    steps: NumbersLike = None,
    modules: ModulesLike = None,
    ranks: NumbersLike = None,
) -> AbstractContextManager[None]:
    """Pass the calls of this thread or asyncio task to `observer` inside a `with` block.

    Any capture that is on goes on recording. The other arguments mean the same as for `capture`, and inside the block
    they apply to that recording too.
    """
    start_deferring_signals_and_forks()
    overrides = _checked_overrides(dir, ops) | checked_scope(steps, modules, ranks)
    return SignalDeferringBlock(partial(_observer_block, observer, overrides, _load_hooks(hooks)))


def _checked_overrides(dir: str | os.PathLike[str] | None, ops: MaskLike) -> dict[str, Any]:
    """Return the arguments that are not None as fields of `Settings`. Raises `UsageError` if one is not valid."""
    overrides = {}
    if dir is not None:
        overrides["dir"] = absolute_path(dir)
    if ops is not None:
        overrides["ops"] = checked_mask(ops if isinstance(ops, str) else ";".join(ops))
    return overrides


@contextmanager
def _observer_block(observer: ExtraObserver, overrides: dict[str, Any], hooks: list[Hook]) -> Iterator[None]:
    """Run a block with the enclosing session's settings and observers, these overrides, and one more observer."""
    outer = stack.current_session()
    settings = replace(outer.settings, **overrides) if outer else _read_settings(mode=0, **overrides)
    outer_observers = outer.extra_observers if outer else ()
    with _session_block(settings, (*outer_observers, observer), hooks):
        yield


def load_hook(framework: str) -> Hook:
    """Return the hook that sees all of a framework's ops. Raises `UsageError` if there is none."""
    try:
        hook = adapters.hook(framework)
    except Unsupported as error:
        raise UsageError(str(error)) from None
    # A framework may drop an exception that a signal handler raises inside a hook. optrace prevents that for the
    # modules in this set.
    hook_module_names.add(getattr(hook, "__name__", hook.attach.__module__))
    return hook


@deferring_signals_and_forks
def _load_hooks(frameworks: Iterable[str]) -> list[Hook]:
    if isinstance(frameworks, str):
        return [load_hook(frameworks)]
    return [load_hook(framework) for framework in frameworks]


@contextmanager
def _capture_block(overrides: dict[str, Any], hooks: list[Hook]) -> Iterator[None]:
    """Run a block with the enclosing settings and these overrides.

    A paused block has a session too, so that the blocks inside it can inherit its settings.
    """
    outer = stack.current_session()
    settings = replace(outer.settings, **overrides) if outer else _read_settings(**overrides)
    is_pause = overrides["mode"] == 0
    observers = outer.extra_observers if outer and not is_pause else ()
    with _session_block(settings, observers, hooks):
        yield


@contextmanager
def _session_block(
    settings: Settings | None, extra_observers: tuple[ExtraObserver, ...], hooks: list[Hook]
) -> Iterator[None]:
    """Run a block in a new session, with the hooks attached. Without settings, nothing is recorded."""
    if settings and (settings.mode or extra_observers):
        start_counting_steps(for_whole_process=False)
    session = Session(settings, extra_observers) if settings else None
    report_unrecorded_compiled_runs()  # ops that compiled code has run so far belong to the enclosing session
    with ExitStack() as block:
        # Hooks are off during the steps that no session records. After the block, the enclosing session decides again.
        block.callback(switch_recording_for_step)
        block.enter_context(stack.using_session(session))
        if session is not None and session.is_active:
            for hook in hooks:
                # The hook hands each op of this thread to a `Dispatcher`, which runs it and tells the observers.
                block.enter_context(hook.attach(Dispatcher(hook_thread=get_ident()), everywhere=False))
        switch_recording_for_step()
        yield
        report_unrecorded_compiled_runs()


def _start_process_session(settings: Settings) -> None:
    global _process_settings
    _process_settings = settings
    start_counting_steps(for_whole_process=True)
    stack.set_process_session(Session(settings, tuple(_process_observers)))
    switch_recording_for_step()


def _read_settings(**overrides: Any) -> Settings | None:
    """Return the settings of the environment. If a variable is not valid, say so and return None."""
    try:
        return Settings.read(os.environ, **overrides)
    except (UsageError, OSError) as error:
        _print_once(f"optrace: {error}. Capture is off.")
        return None


@cache
def _print_once(message: str) -> None:
    print(message, file=sys.stderr)
