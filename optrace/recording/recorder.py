"""Where optrace meets the user's program: what to record, and keeping every failure away from the program."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from threading import get_ident
from types import FrameType
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from optrace.model.mask import Mask, MaskChoice
from optrace.model.op import Op
from optrace.recording import identity
from optrace.recording.settings import Settings
from optrace.recording.summary import tally
from optrace.runtime import stack

if TYPE_CHECKING:
    from optrace.recording.scribe import Entry, Scribe

_recorders: WeakSet[Recorder] = WeakSet()


class Recorder:
    """One mode, mask and folder."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.choices: dict[str, MaskChoice] = {}
        self._mask = Mask(settings.ops)
        _recorders.add(self)
        if settings.mode:
            identity.run()  # named now, so that forked children share it
            tally.watch(settings)

    @cached_property
    def scribe(self) -> Scribe:
        # Loading NumPy any earlier could change the program, which may yet set OMP_NUM_THREADS and the like.
        from optrace.recording.scribe import Scribe

        return Scribe(self.settings)

    def choose(self, op: Op) -> MaskChoice:
        choice = self._mask.choose(op.name)
        entry = self._mask.entry_for(op.name)
        unasked = op.on_request and (entry is None or entry.is_pattern)
        self.choices[op.name] = choice = MaskChoice(False) if unasked or not self.settings.mode else choice
        tally.ops.add(op.name)
        return choice


class Call:
    """A frame of the mode stack. Leaving marks it as done, so tasks that outlive it need not be told."""

    __slots__ = ("busy", "done", "entry", "number", "parent")

    parent: Call | None
    number: int | None  # of the innermost call that is being recorded
    entry: Entry | None
    busy: bool  # ops that are called now are the recorder's own doing
    done: bool

    def leave(self, result: Any, raised: BaseException | None = None) -> None:
        entry, self.entry, self.busy = self.entry, None, True
        try:
            if entry is not None:
                entry.scribe.end(entry, result, raised)
        except Exception as error:  # noqa: BLE001 - nothing that goes wrong in optrace may reach the program
            tally.failed(entry.signature.op.name if entry else "", error)
        finally:
            self.done = True


class Tap:
    """Passes calls to the recorder of the current thread or task."""

    recorder: Any = stack.scope.get  # from the process's recorder to the current one

    def wants(self, op: Op) -> bool:
        recorder = self.recorder(stack.process)
        return recorder is not None and bool((recorder.choices.get(op.name) or recorder.choose(op)).selected)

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
        __tracebackhide__ = True
        call = self._enter(op, args, kwargs, caller, module, params)
        try:
            result = function(*args, **kwargs)
        except BaseException as raised:
            call.leave(None, raised)
            raise
        call.leave(result)
        return result

    async def call_async(
        self,
        op: Op,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller: FrameType | None,
    ) -> Any:
        call = self._enter(op, args, kwargs, caller, "", None)
        try:
            result = await function(*args, **kwargs)
        except BaseException as raised:
            call.leave(None, raised)
            raise
        call.leave(result)
        return result

    def _enter(
        self,
        op: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        caller: FrameType | None,
        module: str,
        params: Mapping[str, Any] | None,
    ) -> Call:
        call, parent, recorder = Call(), stack.running.get(), self.recorder(stack.process)
        while parent is not None and parent.done:
            parent = parent.parent
        call.parent, call.number, call.entry = parent, None if parent is None else parent.number, None
        call.busy, call.done = True, False
        stack.running.set(call)
        if parent is not None and parent.busy:
            return call
        try:
            if recorder is not None:
                choice = recorder.choices.get(op.name) or recorder.choose(op)
                if choice.selected and (parent is None or choice.by_name or recorder.settings.internal):
                    call.entry = recorder.scribe.begin(op, choice, args, kwargs, params, caller, module, call.number)
                    call.number = call.entry.number
        except Exception as error:  # noqa: BLE001 - as in `Call.leave`
            tally.failed(op.name, error)
        except BaseException:
            call.done = True
            raise
        call.busy = False
        return call


class BlockTap(Tap):
    """For a block's hooks, which a framework carries into threads of its own, such as autograd's."""

    def __init__(self, recorder: Recorder) -> None:
        thread = get_ident()
        self.recorder = lambda _: stack.scope.get(None if get_ident() == thread else recorder)


def _renew_in_child() -> None:
    """A forked child writes a log of its own, and leaves the calls that were in flight to its parent."""
    for recorder in _recorders:
        vars(recorder).pop("scribe", None)
    call = stack.running.get()
    while call is not None:
        call.entry = call.number = None
        call = call.parent


os.register_at_fork(after_in_child=_renew_in_child)
