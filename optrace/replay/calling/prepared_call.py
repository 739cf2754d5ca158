"""Calling an implementation (a kernel or a reference) once, on newly built arguments, and observing what it does.

An `ObservedCall` holds all that one call returned or changed. A `Record` is the content of a case. *Poison* is a known
bit pattern that fills output buffers before the call, to show which elements were not written. *Guards* are such
patterns around the tensors, which show a write out of bounds.

A *pool* is a tensor of which a call touches only some rows. A write to one of its other rows counts as out of bounds.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from operator import attrgetter
from types import CoroutineType
from typing import Any

from msgspec.structs import replace

from optrace.model.elements import Array, apply_conj_and_neg_flags
from optrace.model.errors import Unsupported
from optrace.model.nodes import find_tagged
from optrace.model.protocols import Function
from optrace.model.record import Record, Tensor
from optrace.replay.binding import flat
from optrace.replay.binding.arguments import bind_arguments
from optrace.replay.binding.implementation import Implementation
from optrace.replay.calling.allocations import poisoned_allocations
from optrace.replay.calling.buffer import GuardedBuffer
from optrace.replay.calling.devices import DeviceInUse, accelerators_of, check_for_faults, using_first_device
from optrace.replay.calling.exceptions import FunctionRaised
from optrace.replay.calling.observing import observe_result, observe_tensor
from optrace.replay.calling.placement import place_for_implementation
from optrace.replay.calling.pools.results import PoolsAmongResults
from optrace.replay.calling.pools.rules import PoolRules
from optrace.replay.calling.widening import values_to_build_from
from optrace.replay.checking.observation import ObservedCall, ObservedValue
from optrace.replay.checking.poison import unwritten_pattern_for
from optrace.replay.monitor import StageMonitor
from optrace.runtime import stack
from optrace.runtime.build import check_buildable, restored_state
from optrace.runtime.memory import storage_groups
from optrace.runtime.stored_tensors import StoredTensors, container_arguments
from optrace.runtime.unflatten import ArgumentBuilder
from optrace.store.case import Case

_rows_of = attrgetter("rows")


class PreparedCall:
    """A case's arguments, built for one call of one implementation.

    `descriptions` describes the tensors as they were built, and `live_tensors` has the framework's own objects. Both
    include any output buffers that the implementation asks for. `stage_monitor` is told of anything that may have
    damaged this process. `is_reference` matters only if the case has pools.
    """

    def __init__(
        self,
        case: Case,
        implementation: Implementation,
        device: str | None,
        stage_monitor: StageMonitor,
        is_reference: bool = False,
    ) -> None:
        self._case = case
        recorded_outputs = case.record.outputs.values()
        self._result_sizes = [tensor.cut_to_touched_rows.nbytes for tensor in recorded_outputs]
        has_pools = any(map(_rows_of, case.record.tensors.values())) or any(map(_rows_of, recorded_outputs))
        # These rules say what a pool's other rows hold, and on which device a call with pools runs.
        self._pool_rules = PoolRules(case, is_reference) if has_pools else None
        self._poisons_pools = self._pool_rules is not None and self._pool_rules.uses_poison
        if self._pool_rules is not None:
            device = self._pool_rules.choose_device(device)
        self._implementation = implementation
        self._stage_monitor = stage_monitor
        self._device = device
        implementation.enter_import_scope()  # Imports must now find the packages that the implementation's module uses.
        self._output_buffers = _output_buffers(case.record, implementation)
        self._recorded_tensors = case.record.tensors | self._output_buffers
        # Each tensor gets the framework and the device in which the implementation will take it.
        self.descriptions = place_for_implementation(self._recorded_tensors, implementation, device)
        self.frameworks = self._frameworks_in_use()
        self._devices = self._devices_in_use(device)
        with case.errors_as_unreadable():
            self._buffers = self._build_buffers()
            self.live_tensors = {name: live for buffer in self._buffers for name, live in buffer.live_tensors.items()}
            self._build_arguments(device)

    def _frameworks_in_use(self) -> set[str]:
        if self.descriptions:
            return {tensor.framework for tensor in self.descriptions.values() if tensor.framework}
        output_frameworks = (tensor.framework for tensor in self._case.record.outputs.values() if tensor.framework)
        return {self._implementation.wanted_framework or next(output_frameworks, self._implementation.likely_framework)}

    def _devices_in_use(self, device: str | None) -> list[DeviceInUse]:
        """Return the devices, other than the CPU, of the call's tensors. Without any, return those of its results."""
        if self.descriptions:
            return accelerators_of(self.descriptions.values())
        devices = accelerators_of(
            place_for_implementation(self._case.record.outputs, self._implementation, device).values()
        )
        for result_device in devices:
            result_device.wait()  # This raises `Unsupported` if there is no such device.
        return devices

    def _build_buffers(self) -> list[GuardedBuffer]:
        check_buildable(self.descriptions)
        groups = storage_groups(self.descriptions)
        return [
            GuardedBuffer(group, self._initial_values, number, self._poisons_pools)
            for number, group in enumerate(groups)
        ]

    def _initial_values(self, name: str) -> Array:
        tensor, recorded = self.descriptions[name], self._recorded_tensors[name]
        if tensor.role == "out":
            # `cut_to_touched_rows` is the rows of a pool that the call touches. For any other tensor it is the whole.
            return unwritten_pattern_for(tensor.cut_to_touched_rows)
        initial_values = values_to_build_from(self._case, name)
        # PyTorch can flag a view (in its `traits`) as conjugated or negated without changing its memory. Another
        # framework has no such flags, so it gets values that are already conjugated or negated.
        if tensor.traits != recorded.traits:
            return apply_conj_and_neg_flags(initial_values, recorded)
        return initial_values

    def _build_arguments(self, device: str | None) -> None:
        record, implementation = self._case.record, self._implementation
        # `build` turns an argument from the case's JSON into the Python object that it stands for.
        build = ArgumentBuilder(
            self.live_tensors, implementation.modules_with_classes, implementation.wanted_framework, device
        )
        recorded_arguments = record.named_arguments
        arguments = [build(recorded) for _, recorded in recorded_arguments]
        self.args, self.kwargs = bind_arguments(implementation, record, arguments, build)
        if implementation.wants_output_buffers(record):
            self.kwargs["outputs"] = [self.live_tensors[name] for name in _result_names(record)]
        # The call may put new tensors into an argument, such as a cache object. Those count as outputs too.
        containers = container_arguments(recorded_arguments)
        self._stored_tensors = StoredTensors(containers, arguments) if containers else None

    def rebuild_arguments_with(self, live: dict[str, Any]) -> None:
        """Build `args` and `kwargs` again, with these tensors in place of those of the same names.

        What a call does to the given tensors is not observed.
        """
        self.live_tensors = self.live_tensors | live
        self._build_arguments(self._device)

    def try_to_overwrite_values(self, case: Case, names: Collection[str] | None = None) -> bool:
        """Write the values of `case` into the existing tensors. It must differ from the first case only in its values.

        Output buffers get poison again. With `names`, only the storages of those tensors are written. If this returns
        False, the tensors are immutable, or a call has resized or replaced one. The caller must then build a new
        `PreparedCall`.
        """
        if self._stored_tensors and self._stored_tensors.stored():
            return False
        self._case = case
        buffers = [
            buffer for buffer in self._buffers if names is None or not buffer.live_tensors.keys().isdisjoint(names)
        ]
        with case.errors_as_unreadable():
            return all(buffer.try_to_overwrite_values(self._initial_values) for buffer in buffers)

    @contextmanager
    def recorded_context(self) -> Iterator[None]:
        """Run the `with` block under the framework settings of the recorded call, without recording any calls.

        An exception in the block becomes `FunctionRaised`.
        """
        with self._case.errors_as_unreadable():
            recorded_settings = restored_state(self._case.record, self.frameworks)
        working_folder = os.getcwd()
        try:
            self._implementation.enter_import_scope(with_working_folder=True)
            with recorded_settings, stack.paused(), using_first_device(self._devices):
                yield
        except (Exception, SystemExit) as error:  # The user's function may raise anything.
            check_for_faults(self._devices, self._stage_monitor)
            if isinstance(error, Unsupported):
                raise
            raise FunctionRaised(error, self._explain_wrong_arguments(error)) from error
        finally:
            os.chdir(working_folder)  # The paths of cases and reports may be relative to this folder.

    def _explain_wrong_arguments(self, error: BaseException) -> str:
        """If the arguments did not fit the function's parameters, say how the case calls it."""
        if not isinstance(error, TypeError) or self._implementation.accepts(self.args, self.kwargs):
            return ""
        return f"; the case calls {self._case.format_call()}"

    def call_and_observe(self, function: Function | None = None, copy: bool = False) -> ObservedCall:
        """Call the implementation, or `function` in its place, and return what it did.

        With `copy`, the observation shares no memory that a later call could write to.
        """
        if function is None:
            function = self._implementation.function
        with self.recorded_context():
            with poisoned_allocations(self._devices, self._result_sizes):
                result = await_if_async(function(*self.args, **self.kwargs))
            for device in self._devices:
                device.wait()  # The function may have left work on other streams than the one that reads its results.
            observation = self.observe_finished_call(result, copy)
        if observation.out_of_bounds_write:
            self._stage_monitor.report_possible_damage()  # The call may also have written beyond the guards.
        return observation

    def observe_finished_call(self, result: Any, copy: bool) -> ObservedCall:
        """Return what a call on these arguments did, given what it returned. `copy` is as for `call_and_observe`."""
        has_output_buffers = any(tensor.role == "out" for tensor in self.descriptions.values())
        maybe_written_buffers = [
            buffer for buffer in self._buffers if has_output_buffers or not buffer.is_surely_untouched()
        ]
        changed = self._changed_inputs(maybe_written_buffers, copy) if maybe_written_buffers else {}
        if result is None and self._output_buffers and "outputs" in self.kwargs:
            result = self.kwargs["outputs"]
        # A flat case was not recorded from a Python call, and only lists inputs and outputs.
        if self._case.record.flat:
            result, changed = self._outputs_of_flat_case(result, changed)
        stored = self._stored_tensors.stored() if self._stored_tensors else {}
        pools_among_results = self._pools_among_results() if self._pool_rules else None
        returned_values = observe_result(
            result,
            self.live_tensors.values(),
            copy,
            pools_among_results.rows_of_result if pools_among_results else None,
        )
        for output in returned_values.values():
            output.input_sharing_memory = self._input_aliased_by(output)
        stored_rows = pools_among_results.rows_of_stored_tensors(stored) if pools_among_results else {}
        stored_outputs = {path: observe_tensor(live, copy, stored_rows.get(path)) for path, live in stored.items()}
        observation = ObservedCall(
            returned_values,
            changed,
            stored_outputs,
            _first_out_of_bounds_write(maybe_written_buffers),
            has_output_buffers,
        )
        if self._pool_rules and pools_among_results:
            stray_writes = [
                buffer.find_stray_write() for buffer in maybe_written_buffers
            ] + pools_among_results.stray_writes
            self._pool_rules.report_use_of_untouched_rows(observation, next(filter(None, stray_writes), None))
        return observation

    def _pools_among_results(self) -> PoolsAmongResults:
        """Return the object that recognises views and copies of the call's pools among its results."""
        pools = [pool for buffer in self._buffers for pool in buffer.built_pools()]
        return PoolsAmongResults(self._case.record, pools, self._poisons_pools)

    def _input_aliased_by(self, output: ObservedValue) -> str | None:
        """Return the name of the input in whose memory this result begins, if any."""
        if output.description is None or not output.address or not output.description.count:
            return None
        for buffer in self._buffers:
            name = buffer.tensor_at(output.description.device, output.address)
            if name in self._case.record.tensors:
                return name
        return None

    def _changed_inputs(self, maybe_written_buffers: list[GuardedBuffer], copy: bool) -> dict[str, ObservedValue]:
        written = {
            name: output for buffer in maybe_written_buffers for name, output in buffer.written_tensors().items()
        }
        changed = {name: written[name] for name in self._case.record.tensors if name in written}
        for output in changed.values():
            if copy and output.array is not None:
                output.array = output.array.copy("K")
        return changed

    def _outputs_of_flat_case(
        self, returned: Any, changed: dict[str, ObservedValue]
    ) -> tuple[Any, dict[str, ObservedValue]]:
        """Return the outputs, wherever the function left them, and the changed inputs that hold none of them.

        A flat case only lists inputs and outputs. It does not say whether an output is returned or written in place.
        """
        buffers = {name: self.live_tensors[name] for name in self._output_buffers}
        outputs = flat.collect_outputs(
            self._case.record, returned, buffers, [self.live_tensors[name] for name in changed]
        )
        others = [name for name in changed if not flat.contains_an_output(self.live_tensors[name], outputs)]
        return outputs, {name: changed[name] for name in others}


def _output_buffers(record: Record, implementation: Implementation) -> dict[str, Tensor]:
    """Describe the buffers that the implementation wants for its results, and that the call did not pass."""
    if implementation.wants_output_buffers(record):
        names = _result_names(record)
    else:
        names = flat.outputs_taken_as_buffers(record, implementation.parameters)
    return {
        name: replace(record.outputs[name], role="out", group=None, offset=0, traits=(), values=None)
        for name in names
        if name not in record.tensors
    }


def _result_names(record: Record) -> list[str]:
    if record.outcome is None or record.status != "ok":
        raise Unsupported("the implementation takes outputs=, and the case does not describe its outputs")
    return find_tagged(record.outcome.result, "tensor")


def _first_out_of_bounds_write(buffers: list[GuardedBuffer]) -> str | None:
    for buffer in buffers:
        if message := buffer.find_out_of_bounds_write():
            return message
    return None


def await_if_async(result: Any) -> Any:
    """Return the result of a call. If the function was an `async def`, that means running it to its end."""
    if not isinstance(result, CoroutineType):
        return result
    import asyncio  # slow to import

    return asyncio.run(result)
