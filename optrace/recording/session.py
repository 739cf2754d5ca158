"""Turning capture on and off: from the environment, for the process, or for a block."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from optrace.model.errors import Unsupported, UsageError
from optrace.model.mask import MaskLike
from optrace.recording import identity
from optrace.recording.recorder import BlockTap, Recorder
from optrace.recording.settings import Settings, absolute, checked_mask, checked_mode
from optrace.recording.summary import tally
from optrace.runtime import adapters, stack

_process_settings: Settings | None = None  # read once, so that a later `chdir` moves nothing


def start_from_environment() -> None:
    if os.environ.get("GEN_CASE", "").strip() not in ("", "0") and (settings := _read()):
        _start(settings)
        # Children belong to this run and write to this folder, wherever they start.
        os.environ.update({identity.RUN: identity.run(), "GEN_CASE_DIR": settings.dir})
        if settings.log:
            os.environ["GEN_CASE_LOG"] = settings.log


def stop_for_good(keep_variables: bool) -> None:
    """For optrace's own commands, which are often started from a shell that still has GEN_CASE set."""
    stack.set_process(None)
    tally.settings.clear()
    if not keep_variables:
        os.environ.pop("GEN_CASE", None)


def set_mode(mode: int) -> None:
    """Set the mode of the whole process. It may change at any time, even during a call."""
    mode = checked_mode(mode)
    if mode == 0:
        stack.set_process(None)
    elif settings := _process_settings or _read(mode=mode):
        _start(replace(settings, mode=mode))


def capture(
    mode: int, *, dir: str | os.PathLike[str] | None = None, ops: MaskLike = None, hooks: Iterable[str] = ()
) -> AbstractContextManager[None]:
    """Record the calls of this thread or task inside a `with` block. Mode 0 pauses.

    What is not given comes from the enclosing block, or else from the `GEN_CASE*` variables.
    """
    given: dict[str, Any] = {"mode": checked_mode(mode)}
    if dir is not None:
        given["dir"] = absolute(dir)
    if ops is not None:
        given["ops"] = checked_mask(ops if isinstance(ops, str) else ";".join(ops))
    return _block(given, [load_hook(name) for name in ([hooks] if isinstance(hooks, str) else hooks)])


def load_hook(name: str) -> Any:
    try:
        return adapters.hook(name)
    except Unsupported as error:
        raise UsageError(str(error)) from None


@contextmanager
def _block(given: dict[str, Any], hooks: list[Any]) -> Iterator[None]:
    outer = stack.scope.get(stack.process)
    settings = replace(outer.settings, **given) if outer else _read(**given)
    # A paused block keeps its settings, for the blocks inside it.
    recorder = Recorder(settings) if settings else None
    with stack.scoped(recorder), ExitStack() as attached:
        for hook in hooks:
            if recorder and given["mode"]:
                attached.enter_context(hook.attach(BlockTap(recorder), everywhere=False))
        yield


def _start(settings: Settings) -> None:
    global _process_settings
    _process_settings = settings
    stack.set_process(Recorder(settings))


def _read(**given: Any) -> Settings | None:
    try:
        return Settings.read(os.environ, **given)
    except (UsageError, OSError) as error:
        _complain(f"optrace: {error}. Capture is off.")
        return None


@cache
def _complain(message: str) -> None:
    print(message, file=sys.stderr)
