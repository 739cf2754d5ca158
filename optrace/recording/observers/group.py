"""Choosing the observers for a mode, and telling them that a call begins.

An observer is told when each call begins and ends, and writes it down. Modes 1 and 2 write cases, without and with
values, and mode 3 writes log lines.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

from optrace.model.mask import MaskChoice
from optrace.model.op import Op
from optrace.recording.observers.call_writer import CallWriter
from optrace.recording.observers.event_writers import JsonEventWriter, TextEventWriter
from optrace.recording.observers.open_call import CallObserver, OpenCall
from optrace.recording.settings import Settings
from optrace.recording.signature.lookup import signature_of

_call_numbers = itertools.count(1)


def _observers_for(settings: Settings) -> list[CallObserver[Any]]:
    """Return those of optrace's own observers that the settings ask for."""
    observers: list[CallObserver[Any]] = []
    if settings.mode == 3:
        observers.append(JsonEventWriter(settings.log, settings.max_bytes) if settings.log else TextEventWriter())
    if settings.writes_cases:
        observers.append(CallWriter(settings))
    return observers


class ObserverGroup:
    """The observers that the settings ask for, then the extra ones. They hear of each call in that order."""

    def __init__(self, settings: Settings, extra_observers: Iterable[CallObserver[Any]]) -> None:
        self._observers = (*_observers_for(settings), *extra_observers)
        self._settings = settings
        self._keeps_all_values = settings.mode == 2

    def begin(
        self,
        op: Op,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        params: Mapping[str, Any] | None,
        choice: MaskChoice,
        caller: FrameType | None,
        module: str,
        parent_number: int | None,
    ) -> OpenCall:
        """Describe a call that is about to run, show it to each observer, and return it.

        `params` are named values to record beside the arguments, and `choice` says how the user selected the op.
        The call's fields are set here because passing them on to a constructor would slow every call.
        """
        call = OpenCall()
        call.number = next(_call_numbers)
        call.parent_number = parent_number
        call.function = function
        call.args = args
        call.kwargs = kwargs
        call.choice = choice
        call.file = "" if caller is None else caller.f_code.co_filename
        call.line = 0 if caller is None else caller.f_lineno or 0
        call.module = module
        call.settings = self._settings
        call.stored_tensors = None
        call.observer_states = []
        call.raised = None

        # Strings inside objects may be private, so they are kept only where tensors' values are.
        keeps_texts = self._keeps_all_values or choice.with_values
        signature = call.signature = signature_of(op, args, kwargs, params, call, keeps_texts)
        # One address for each distinct tensor. If none share memory, each occurs once, and a copy is quicker.
        call.input_addresses = signature.pick(call.addresses) if signature.has_aliasing else call.addresses.copy()
        # Until an observer keeps the call's values, nothing that describes its end may quote them.
        call.keeps_values = False
        call.omits_scalars = True

        try:
            for observer in self._observers:
                state = observer.begin(call)
                if state is not None:
                    call.observer_states.append((observer, state))
        except BaseException:
            call.abandon(call.observer_states)
            raise
        return call
