"""A shortcut for the calls that repeat an earlier call, when no values are kept. Such a call needs only two log lines.

Nearly all of a long run's calls are repeats, and the shortcut takes a tenth off their cost. It only recognises them.
Whatever differs from the earlier call goes the usual way, through the observer: the object that writes calls down.

A signature describes a call's inputs, or its outputs, without the tensors' values. A fingerprint is a hashable summary
of one tensor without its values. Aliasing says which tensors share memory. An `OpenCall` is a call that is running.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

from optrace.recording.observers.open_call import CallObserver, OpenCall
from optrace.recording.signature.signatures import OutputSignature
from optrace.recording.tally import tally
from optrace.runtime.types import type_cache


class Repeat(ABC):
    """Logs the calls that are like one earlier call. A subclass writes the lines of one kind of log."""

    key: Hashable  # a summary of the op and the arguments of these calls, which is set by whoever keeps the shortcut

    def __init__(self, call: OpenCall, outputs: OutputSignature) -> None:
        """`call` is a call that its observer has just begun, and `outputs` are those that it is expected to have."""
        signature = self._signature = call.signature
        self._settings = call.settings
        self._observer: CallObserver[Any] = call.observer
        self._observer_state = call.observer_state
        self._take_snapshot = signature.take_snapshot  # of the frameworks' settings, such as autocast
        self._snapshot = signature.take_snapshot()
        self._finder = signature.finder  # finds the aliasing among a call's tensors
        self._aliasing = signature.aliasing

        # Only a result that is one new tensor is recognised here.
        self._result_class: type | None = None
        self._result_fingerprint = outputs.only_new_tensor
        if self._result_fingerprint is not None:
            # A fingerprint starts with the tensor's class, whose `locate` gives a tensor's fingerprint and address.
            info = type_cache.get(self._result_fingerprint[0])
            if info is not None and info.locate is not None:
                self._result_class = self._result_fingerprint[0]
                self._locate: Callable[[Any], tuple[Any, int]] = info.locate
                self._pairs_with_result = outputs.finder.pairs_with_last()

    def begin(self, call: OpenCall) -> bool:
        """Log the start of a call whose arguments are like the earlier call's. Return False if it is no repeat."""
        addresses = call.addresses
        aliasing = self._finder.find(call.tensors, addresses)
        if aliasing != self._aliasing or self._take_snapshot() != self._snapshot:
            return False
        # With aliasing, a tensor may occur twice. `pick` keeps one address for each distinct tensor.
        return self._write_begin(call, self._signature.pick(addresses) if aliasing else addresses)

    def end(self, call: OpenCall, result: Any) -> bool:
        """Log the end of a call whose inputs are like the earlier call's. Return False if its observer must do that."""
        if type(result) is not self._result_class:
            return False
        try:
            fingerprint, address = self._locate(result)
            if fingerprint != self._result_fingerprint:
                return False
            addresses = call.addresses
            # The result may share memory with an input if the distance between their addresses is within these bounds.
            for index, _, low, high in self._pairs_with_result:
                if low < address - addresses[index] < high:
                    return False
            self._write_end(call.number, address)
        except Exception:  # noqa: BLE001 - the observer tries again, and deals with the failure
            return False
        except BaseException:
            self.hand_over(call)
            self._observer.abandon(call, self._observer_state)
            raise
        tally.call_counter[0] += 1  # for the summary at exit
        return True

    def hand_over(self, call: OpenCall) -> None:
        """Give a call that `end` has refused the fields that its observer needs to end it."""
        call.signature = self._signature
        call.settings = self._settings
        call.observer = self._observer
        call.observer_state = self._observer_state
        call.raised = None
        # No values are kept: not of tensors that the call stores in its arguments, nor of the numbers that it returns.
        call.stored_tensors = None
        call.keeps_values = False
        call.omits_scalars = True

    @abstractmethod
    def _write_begin(self, call: OpenCall, addresses: list[int]) -> bool:
        """Write the line that begins a call with inputs at these addresses, or return False and write nothing."""

    @abstractmethod
    def _write_end(self, number: int, address: int) -> None:
        """Write the line that ends the call with this number, whose result is at this address."""
