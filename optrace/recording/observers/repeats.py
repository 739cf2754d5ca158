"""A shortcut for the calls that repeat an earlier call, when no values are kept. Such a call needs only two log lines.

Nearly all of a long run's calls are repeats, and the shortcut takes a tenth off their cost. It only recognises them.
Whatever differs from the earlier call goes the usual way, through the observer: the object that writes calls down.

A signature describes a call's inputs, or its outputs, without the tensors' values. A key is a hashable form of one
argument or result, also without those values. Aliasing says which tensors share memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from optrace.recording.observers.running_call import CallObserver, RunningCall
from optrace.recording.signature.signatures import OutputSignature
from optrace.runtime.flatten import ArgumentScanner
from optrace.runtime.types import type_cache


class RepeatShortcut(ABC):
    """Logs the calls that are like one earlier call. A subclass writes the lines of one kind of log."""

    key: Hashable  # a summary of the op and the arguments of these calls, which is set by whoever keeps the shortcut

    def __init__(self, call: RunningCall, outputs: OutputSignature) -> None:
        """`call` is a call that its observer has just begun, and `outputs` are those that it is expected to have."""
        signature = self._signature = call.signature
        self._settings = call.settings
        self._observer: CallObserver[Any] = call.observer
        self._observer_state = call.observer_state
        self._snapshot_framework_settings = signature.snapshot_framework_settings
        self._snapshot = signature.snapshot_framework_settings()
        self._alias_finder = signature.alias_finder
        self._aliasing = signature.aliasing

        # Only a result that is one new tensor, or a tuple of new tensors, is recognised here.
        self._outputs = outputs
        self._result_class: type | None = None if outputs.keys_of_new_tensor_tuple is None else tuple
        self._tensor_key = outputs.key_of_lone_new_tensor
        if self._tensor_key is not None:
            # A tensor's key starts with its class, whose handlers can make such keys.
            handlers = type_cache.get(self._tensor_key[0])
            if handlers is not None and handlers.key_and_address_of is not None:
                self._result_class = self._tensor_key[0]
                self._key_and_address_of: Callable[[Any], tuple[Any, int]] = handlers.key_and_address_of
                self._pairs_with_result = outputs.alias_finder.overlap_bounds_of_last()

    def begin(self, call: RunningCall) -> bool:
        """Log the start of a call whose arguments are like the earlier call's. Return False if it is no repeat."""
        addresses = call.addresses
        aliasing = self._alias_finder.find(call.tensors, addresses)
        if aliasing != self._aliasing or self._snapshot_framework_settings() != self._snapshot:
            return False
        # With aliasing, a tensor may occur twice.
        return self._write_begin(call, self._signature.one_per_tensor(addresses) if aliasing else addresses)

    def end(self, call: RunningCall, result: Any) -> bool:
        """Log the end of a call whose inputs are like the earlier call's. Return False if its observer must do that."""
        if type(result) is not self._result_class:
            return False
        try:
            if self._tensor_key is None:
                return self._end_with_tuple(call, result)
            key, address = self._key_and_address_of(result)
            if key != self._tensor_key:
                return False
            addresses = call.addresses
            # The result may share memory with an input if the distance between their addresses is within these bounds.
            for index, _, low, high in self._pairs_with_result:
                if low < address - addresses[index] < high:
                    return False
            return self._write_end(call.number, (result,), (address,))
        except Exception:  # noqa: BLE001 - the observer tries again, and deals with the failure
            return False
        except BaseException:
            self.hand_over(call)
            self._observer.abandon(call, self._observer_state)
            raise

    def _end_with_tuple(self, call: RunningCall, result: Any) -> bool:
        """Do what `end` does, for a result that is a tuple."""
        scanner = ArgumentScanner()
        if scanner.scan(result) != self._outputs.keys_of_new_tensor_tuple:
            return False
        tensors, addresses = call.tensors + scanner.tensors, call.addresses + scanner.addresses
        if self._outputs.alias_finder.find(tensors, addresses, self._aliasing) != self._aliasing:
            return False
        return self._write_end(call.number, scanner.tensors, tuple(scanner.addresses))

    def hand_over(self, call: RunningCall) -> None:
        """Give a call that `end` has refused the fields that its observer needs to end it."""
        call.signature = self._signature
        call.settings = self._settings
        call.observer = self._observer
        call.observer_state = self._observer_state
        call.raised = None
        # No values are kept: not of tensors that the call stores in its arguments, nor of the numbers that it returns.
        call.stored_tensors = None
        call.keeps_values = False
        call.omits_numbers_and_strings = True

    @abstractmethod
    def _write_begin(self, call: RunningCall, addresses: list[int]) -> bool:
        """Write the line that begins a call with inputs at these addresses, or return False and write nothing."""

    @abstractmethod
    def _write_end(self, number: int, results: Sequence[Any], addresses: tuple[int, ...]) -> bool:
        """Write the line that ends the call with this number and these results, or return False and write nothing."""
