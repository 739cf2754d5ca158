"""A shortcut that logs the calls which repeat an earlier call, when tensors' values are not recorded.

Such a call needs only two log lines, one for its start and one for its end. Nearly all of a long program's calls are
repeats, and the shortcut takes a tenth off their cost. A call that differs from the earlier one in any way goes to the
observer, which is the object that usually writes calls down.

A signature describes a call without its tensors' values: it has the op, the tensors' shapes and dtypes, and the other
arguments. An `OutputSignature` describes a result in the same way. A *key* is a hashable form of such a description.
*Aliasing* says which of a call's tensors share memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from optrace.recording.observers.running_call import CallObserver, RunningCall
from optrace.recording.signature.signatures import OutputSignature
from optrace.runtime.flatten import ArgumentScanner
from optrace.runtime.types import type_cache


class RepeatShortcut(ABC):
    """Recognises the calls that are like one earlier call. A subclass writes their lines to one kind of log."""

    key: Hashable  # the key of these calls' op and arguments. The code that stores the shortcut sets it.

    def __init__(self, call: RunningCall, outputs: OutputSignature) -> None:
        """`call` is the call to be repeated, which has just begun. `outputs` describes its expected result."""
        signature = self._signature = call.signature
        self._settings = call.settings
        self._observer: CallObserver[Any] = call.observer
        self._observer_state = call.observer_state
        # A repeat must run under the same framework settings, such as autocast, and have the same aliasing.
        self._snapshot_framework_settings = signature.snapshot_framework_settings
        self._settings_snapshot = signature.snapshot_framework_settings()
        self._alias_finder = signature.alias_finder
        self._aliasing = signature.aliasing

        # The shortcut ends a call only if its result is one new tensor, or a tuple of new tensors. A new tensor is one
        # that shares no memory with the call's other tensors. For any other result, `_result_class` is None.
        self._outputs = outputs
        self._result_class: type | None = None if outputs.keys_of_new_tensor_tuple is None else tuple
        self._result_tensor_key = outputs.key_of_lone_new_tensor
        if self._result_tensor_key is not None:
            # A tensor's key starts with its class. `type_cache` has the function that makes the keys for that class.
            handlers = type_cache.get(self._result_tensor_key[0])
            if handlers is not None and handlers.key_and_address_of is not None:
                self._result_class = self._result_tensor_key[0]
                self._key_and_address_of: Callable[[Any], tuple[Any, int]] = handlers.key_and_address_of
                self._overlap_bounds = outputs.alias_finder.overlap_bounds_of_last()

    def begin(self, call: RunningCall) -> bool:
        """Log the start of a call that has this shortcut's `key`. Return False if it differs in another way."""
        addresses = call.addresses
        aliasing = self._alias_finder.find(call.tensors, addresses)
        if aliasing != self._aliasing or self._snapshot_framework_settings() != self._settings_snapshot:
            return False
        # With aliasing, one tensor may occur twice among the arguments, and the log lists its address only once.
        return self._write_begin(call, self._signature.without_repeated_tensors(addresses) if aliasing else addresses)

    def end(self, call: RunningCall, result: Any) -> bool:
        """Log the end of a repeated call. Return False if the observer must do that, as when the result differs."""
        if type(result) is not self._result_class:
            return False
        try:
            if self._result_tensor_key is None:
                return self._end_with_tuple(call, result)
            key, address = self._key_and_address_of(result)
            if key != self._result_tensor_key:
                return False
            addresses = call.addresses
            # The result may share memory with an input if the distance between their addresses is within these bounds.
            for index, _, low, high in self._overlap_bounds:
                if low < address - addresses[index] < high:
                    return False
            return self._write_end(call.number, (result,), (address,))
        except Exception:  # noqa: BLE001 - the observer tries again, and deals with the failure
            return False
        except BaseException:
            self.prepare_for_observer(call)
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

    def prepare_for_observer(self, call: RunningCall) -> None:
        """Set the fields that the observer needs in order to end a call for which `end` has returned False."""
        call.signature = self._signature
        call.settings = self._settings
        call.observer = self._observer
        call.observer_state = self._observer_state
        call.raised = None
        # These three fields say that none of the call's values are recorded.
        call.stored_tensors = None
        call.keeps_values = False
        call.omits_numbers_and_strings = True

    @abstractmethod
    def _write_begin(self, call: RunningCall, addresses: list[int]) -> bool:
        """Write the line that begins a call with inputs at these addresses, or return False and write nothing."""

    @abstractmethod
    def _write_end(self, number: int, results: Sequence[Any], addresses: tuple[int, ...]) -> bool:
        """Write the line that ends the call with this number and these results, or return False and write nothing."""
