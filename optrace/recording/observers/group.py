"""Choosing the observers for a capture mode, and telling them that a call begins.

An observer is told when each call begins and ends, and writes it down. Modes 1 and 2 write cases, without and with the
tensors' values, and mode 3 writes log lines.

A signature describes a call without its tensors' values: it has the op, the tensors' shapes and dtypes, and the other
arguments. It is looked up by the call's *key*, which is a hashable form of the same facts. A *shortcut* logs the calls
that repeat an earlier call, more quickly than an observer would.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, TypeAlias

from optrace.model.mask import OpSelection
from optrace.model.op import Op
from optrace.recording.observers.call_writer import CallWriter
from optrace.recording.observers.event_writers import JsonEventWriter
from optrace.recording.observers.repeats import RepeatShortcut
from optrace.recording.observers.running_call import CallObserver, RunningCall
from optrace.recording.observers.stats.fingerprinter import Fingerprinter
from optrace.recording.observers.stats.writer import FingerprintingWriter
from optrace.recording.observers.text_events import TextEventWriter
from optrace.recording.settings import Settings
from optrace.recording.signature.caches import SignatureCache
from optrace.recording.signature.lookup import CallKeyFields, full_key, signature_of

_ObserverStates: TypeAlias = list[tuple[CallObserver[Any], Any]]  # each observer, with what its `begin` returned

_call_numbers = itertools.count(1)


class _CallSite:
    """A place in the program that calls an op. One place usually makes the same kind of call again and again."""

    __slots__ = ("code", "file", "latest_shortcut", "line")

    def __init__(self, caller: FrameType | None) -> None:
        self.code = None if caller is None else caller.f_code
        self.file = "" if caller is None else caller.f_code.co_filename
        self.line = 0 if caller is None else caller.f_lineno or 0
        self.latest_shortcut: RepeatShortcut | None = None  # the shortcut that logged the latest call from here


class _ObserverChain:
    """A `CallObserver` that passes each call to several others, in order."""

    def __init__(self, observers: list[CallObserver[Any]]) -> None:
        self._observers = observers

    def begin(self, call: RunningCall) -> _ObserverStates:
        states: _ObserverStates = []
        try:
            for observer in self._observers:
                state = observer.begin(call)
                if state is not None:
                    states.append((observer, state))
        except BaseException:
            self.abandon(call, states)
            raise
        return states

    def end(self, call: RunningCall, states: _ObserverStates) -> None:
        for position, (observer, state) in enumerate(states):
            try:
                observer.end(call, state)
            except BaseException:
                self.abandon(call, states[position + 1 :])
                raise

    def abandon(self, call: RunningCall, states: _ObserverStates) -> None:
        for observer, state in states:
            observer.abandon(call, state)


def _observers_for(settings: Settings) -> list[CallObserver[Any]]:
    """Return the built-in observers that the settings ask for."""
    # With `settings.stats`, the log gets a fingerprint of each result: a few statistics, such as its norm and its hash.
    if settings.stats and settings.mode == 1:
        return [FingerprintingWriter(settings)]
    observers: list[CallObserver[Any]] = []
    if settings.stats and settings.mode == 3:  # This comes first, because the next observers log its fingerprints.
        observers.append(Fingerprinter(settings))
    if settings.mode == 3:
        observers.append(JsonEventWriter(settings.log, settings.max_bytes) if settings.log else TextEventWriter())
    if settings.writes_cases:
        observers.append(CallWriter(settings))
    return observers


class ObserverGroup:
    """The built-in observers that the settings ask for, and then the extra ones. They get each call in that order."""

    def __init__(self, settings: Settings, extra_observers: Iterable[CallObserver[Any]]) -> None:
        observers = [*_observers_for(settings), *extra_observers]
        self._observer: CallObserver[Any] = observers[0] if len(observers) == 1 else _ObserverChain(observers)
        self._settings = settings
        self._keeps_all_values = settings.mode == 2
        # Recent call sites, by the offset of the call in its code. Python finds a frame's line by decoding a table from
        # its start, which in a long function costs more than writing a log line.
        self._sites: SignatureCache[int, _CallSite] = SignatureCache(4096)
        # Shortcuts are used only if no values are kept, and the only observer is a writer that can make shortcuts.
        self._shortcuts: SignatureCache[CallKeyFields, RepeatShortcut] = SignatureCache(4096)
        self._writer_with_shortcuts: CallWriter | JsonEventWriter | None = None
        # A shortcut cannot wait for the device after each op, which `settings.syncs_after_each_op` asks for.
        if (
            isinstance(self._observer, CallWriter | JsonEventWriter)
            and settings.mode != 2
            and not settings.syncs_after_each_op
        ):
            self._writer_with_shortcuts = self._observer

    def begin(
        self,
        op: Op,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        params: Mapping[str, Any] | None,
        selection: OpSelection,
        caller: FrameType | None,
        module: str,
        parent_number: int | None,
    ) -> RunningCall:
        """Describe a call that is about to run, show it to each observer, and return it.

        `params` are named values that are recorded with the call, but are not passed to `function`. `selection` says
        whether the user asked for this op's values. `module` is the path of the model's layer that is running, and
        `parent_number` is the number of the recorded call around this one.

        The call's fields are set here, because passing them to a constructor would slow every call.
        """
        call = RunningCall()
        call.number = next(_call_numbers)
        call.parent_number = parent_number
        call.module = module
        if type(caller) is FrameType:
            site = self._sites.get(caller.f_lasti)
            if site is None or site.code is not caller.f_code:
                site = self._sites.put(caller.f_lasti, _CallSite(caller))
        else:
            site = _CallSite(caller)
        call.file = site.file
        call.line = site.line

        if op.has_plain_arguments and not kwargs and not params:  # the usual case, for which a short key is enough
            # `scan` describes the arguments as a tuple. It also lists their tensors and addresses in `call`.
            key: CallKeyFields = (op, call.scan(args))
        else:
            key = full_key(op, args, kwargs, params, call)
        if self._writer_with_shortcuts is not None:
            shortcut = site.latest_shortcut
            if shortcut is None or shortcut.key != key:  # Comparing a key is quicker than hashing it.
                shortcut = site.latest_shortcut = self._shortcuts.get(key)
            if shortcut is not None and shortcut.begin(call):
                call.shortcut = shortcut
                return call
            site.latest_shortcut = None

        call.shortcut = None
        call.function = function
        call.args = args
        call.kwargs = kwargs
        call.selection = selection
        self._show_to_observer(call, key)
        return call

    def _show_to_observer(self, call: RunningCall, key: CallKeyFields) -> None:
        """Find the signature of a call that has this key, and tell the observers that it begins."""
        call.settings = self._settings
        # An observer sets this if it wants the tensors that the call puts into its arguments, such as a cache.
        call.stored_tensors = None
        call.raised = None
        # A string in an argument's attributes may be private, so it is recorded only if tensor values are too.
        keeps_private_strings = self._keeps_all_values or call.selection.wants_values
        signature = call.signature = signature_of(key, call, keeps_private_strings)
        # A tensor may occur twice among the arguments, but its address is listed only once.
        call.input_addresses = signature.without_repeated_tensors(call.addresses)
        # The description of the result must reveal none of the program's data, unless an observer records the values.
        call.keeps_values = False
        call.omits_numbers_and_strings = True

        call.observer = self._observer
        call.observer_state = self._observer.begin(call)
        if self._writer_with_shortcuts is not None and not keeps_private_strings:
            # The new shortcut is for later calls, but it can log the end of this call too.
            shortcut = call.shortcut = self._writer_with_shortcuts.make_shortcut(call)
            if shortcut is not None:
                shortcut.key = key
                self._shortcuts.put(key, shortcut)
