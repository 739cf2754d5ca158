"""What runs in a timed process: calling a kernel or a reference between marks, and saving what each call did.

A *mark* is a byte that is written to a socket, and that the operating system stamps with the time. A *glimpse* is a few
elements of each result, which can be read within microseconds of the call's return. If the results change after the
first glimpse, the call had not finished its work.

An *implementation* is a kernel or a reference, with what it declares about itself. A `TimedWork` is a case, and says
whether a call includes the backward pass. A `PreparedCall` has the arguments that were built for a call. Its
`live_tensors` are the framework's own tensors, by name. An *observation* (`ObservedCall`) is all that a call returned
or changed.
"""

import os
import pickle
import random
import socket
from collections.abc import Iterable
from contextlib import nullcontext
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optrace.diagnose.bench.workload import TimedWork
from optrace.model.criteria import Criteria
from optrace.model.errors import CaseError, Unsupported
from optrace.replay.calling.exceptions import FunctionRaised
from optrace.replay.calling.observing import observe_tensor
from optrace.replay.calling.prepared_call import PreparedCall, await_if_async
from optrace.replay.checking.observation import ObservedCall
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.gradients.request import GradientRequest
from optrace.replay.monitor import ProcessStage
from optrace.replay.options import ReplayOptions
from optrace.replay.trial import compile_function
from optrace.replay.workers.progress import ChildMonitor
from optrace.runtime import adapters
from optrace.runtime.adapters.launch_precision import noting_launch_dtypes
from optrace.runtime.flatten import ArgumentScanner
from optrace.store.case import Case

_LARGEST_REUSED_BLOCK = 31 << 20  # glibc never keeps a freed block of 32 MiB or more.
_LARGEST_KEPT_BYTES = 128 << 20
_GLIMPSED_PER_AXIS = 8
_GLIMPSED_AXES = 2  # Along each other axis of a result, a glimpse takes one position.


class CallRequest(NamedTuple):
    """One call to make."""

    case: Case
    new_inputs: list[str]  # the inputs whose values may differ from those of the call before
    observation_file: Path
    repeats: int  # how often to repeat the call afterwards, on the same values


class KernelDeclarations(NamedTuple):
    """What a function's `@optrace.implements` asks for."""

    own_criteria: Criteria  # its own thresholds for errors
    overwritable_inputs: set[str]  # the inputs that it may overwrite
    wanted_framework: str | None  # the framework of its tensors, if that is not the recorded one


class SavedCall(NamedTuple):
    """The content of an observation file."""

    observation: ObservedCall
    was_unfinished: bool  # The results went on changing after the call had returned.
    launch_dtypes: set[str]  # the lower precisions, such as TF32, in which its GPU kernels compute


class FailedCall(NamedTuple):
    """The verdict on a call that raised or crashed, and the call's position among those that were asked for."""

    position: int
    verdict: Verdict


class Caller:
    """Calls the functions in `options.kernel_modules`, on one case after another.

    `stage` says whether those functions are kernels or references. `clock` is the socket for the marks. `stage_monitor`
    tells the parent process which stage of the work has begun, so that the parent can enforce timeouts and explain a
    crash.
    """

    def __init__(
        self, clock: socket.socket, stage: ProcessStage, options: ReplayOptions, stage_monitor: ChildMonitor
    ) -> None:
        self._mark = partial(os.write, clock.fileno(), b".")
        _settle_allocator()
        self._stage = stage
        self._stage_monitor = stage_monitor
        self._executor = Executor(
            options, stage_monitor
        )  # It imports the user's modules, and finds each case's function.
        # These arguments are used again for the next call, unless a call has altered them.
        self._reusable_arguments: PreparedCall | None = None

    def find_gradients(self, case: Case) -> GradientRequest | None:
        """Run the case's kernel, and return a request for the gradients that it gives, or None if it gives none."""
        try:
            # A trial is a case together with its kernel, ready to run.
            return self._executor.set_up_trial(case, with_reference=False).find_gradients_of_kernel()
        except FunctionRaised as error:
            raise Unsupported(f"on a repeated call: {error}") from error

    def begin_case(self, timed_work: TimedWork) -> KernelDeclarations:
        """Find the function for a case. Later calls must be of this case, or of it with other values."""
        case = timed_work.recorded_case
        self._timed_work = timed_work
        self._implementation = implementation = self._executor.find_kernel(case)
        self._function: Any = None
        self._launch_dtypes: set[str] = set()
        self._reusable_arguments = None
        # A tensor's role says whether a call reads it ("in"), writes it ("out"), does both, or uses it as "scratch".
        self._written_inputs = {name for name, tensor in case.record.tensors.items() if tensor.role == "inout"}
        self._written_inputs |= case.record.tensors.keys() & case.record.outputs.keys()
        self._glimpse_seed = random.SystemRandom().getrandbits(32)
        overwritable = implementation.overwritable_inputs(case.record)
        return KernelDeclarations(implementation.criteria, overwritable, implementation.wanted_framework)

    def make_calls(self, requests: list[CallRequest]) -> FailedCall | None:
        """Make the calls, and stop at the first that raises or writes outside its tensors."""
        for position, request in enumerate(requests):
            self._stage_monitor.position_in_batch = (
                position  # If the process dies, this tells the parent in which call.
            )
            try:
                if overrun := self._make_call(request):
                    return FailedCall(position, Verdict("fail", overrun, cause="overrun"))
            except FunctionRaised as error:
                return FailedCall(position, Verdict("error", f"on a repeated call: {error}"))
            except (Unsupported, CaseError) as error:
                return FailedCall(position, self._executor.verdict_on_unjudged(request.case, error))
        if self._reusable_arguments and _size_of_arguments(self._reusable_arguments) > _LARGEST_KEPT_BYTES:
            self._reusable_arguments = None  # The other processes need that memory until the next calls.
        return None

    def _make_call(self, request: CallRequest) -> str | None:
        """Make one call. If it wrote outside its tensors, say where."""
        prepared_call = self._prepare_arguments(request)
        structure_before = _summarise_arguments(prepared_call)
        # Noting the precisions of GPU kernels slows them down, so that is done only in a case's first call, which is
        # a warm-up.
        noting = noting_launch_dtypes(self._launch_dtypes) if self._function is None else nullcontext()
        self._enter_call_stage(prepared_call)
        with noting, prepared_call.recorded_context():  # The latter applies the recorded settings, such as autocast.
            results = self._call_between_marks(prepared_call)
            changed, overrun = self._save(prepared_call, results, request)
            is_reusable = not _are_inputs_altered(prepared_call, changed)
            is_reusable &= _summarise_arguments(prepared_call) == structure_before
            self._mark()  # Freeing the results is timed too.
            results.clear()
            self._mark()
            self._repeat(prepared_call, request.repeats if is_reusable else 0)
        self._stage_monitor.begin_stage(ProcessStage.OPTRACE_WORK)
        if is_reusable:
            self._reusable_arguments = prepared_call
        return overrun

    def _prepare_arguments(self, request: CallRequest) -> PreparedCall:
        """Return the call's arguments. If possible they are the last call's, so that the caches are warm."""
        prepared_call = self._reusable_arguments
        self._reusable_arguments = None
        if prepared_call:
            output_buffers = [name for name, tensor in prepared_call.descriptions.items() if tensor.role == "out"]
            # `try_to_overwrite_values` writes new values into the same tensors, and returns False if it cannot.
            if prepared_call.try_to_overwrite_values(request.case, [*request.new_inputs, *output_buffers]):
                return prepared_call
        del prepared_call  # The old arguments are freed before the new ones are built.
        device = self._executor.options.device
        implementation = self._timed_work.timed_implementation(self._implementation, device)
        return PreparedCall(request.case, implementation, device, self._stage_monitor)

    def _enter_call_stage(self, prepared_call: PreparedCall) -> None:
        """Tell the monitor that a call begins. Before a case's first call, set up the function that is timed."""
        is_compiling = self._function is None and self._executor.options.compile
        if self._function is None:
            implementation = copy(self._implementation)
            implementation.parameters = self._implementation.parameters  # A compiled function may not show them.
            if is_compiling:
                implementation.function = compile_function(implementation.function, prepared_call.frameworks)
            self._function = self._timed_work.timed_implementation(
                implementation, self._executor.options.device
            ).function
        self._stage_monitor.begin_stage(ProcessStage.COMPILING if is_compiling else self._stage)

    def _call_between_marks(self, prepared_call: PreparedCall) -> list[Any]:
        """Make a call between two marks. Return a list that holds the only reference to its result.

        Work that is queued on a device is waited for, both before the first mark and before the second.
        """
        one_tensor_per_device = {
            prepared_call.descriptions[name].device: live for name, live in prepared_call.live_tensors.items()
        }
        one_tensor_per_device.pop("cpu", None)
        on_devices = list(one_tensor_per_device.values())
        function, mark = self._function, self._mark
        args, kwargs = prepared_call.args, prepared_call.kwargs
        _wait_for_devices(prepared_call.live_tensors.values())
        mark()
        results = [await_if_async(function(*args, **kwargs))]
        _wait_for_devices(results + on_devices)
        mark()
        return results

    def _repeat(self, prepared_call: PreparedCall, count: int) -> None:
        """Repeat a call on the host `count` times, with marks around the last."""
        function, mark = self._function, self._mark
        args, kwargs = prepared_call.args, prepared_call.kwargs
        for _ in range(count - 1):
            _wait_for_devices([await_if_async(function(*args, **kwargs))])
        mark()
        if count:
            _wait_for_devices([await_if_async(function(*args, **kwargs))])
        mark()

    def _save(
        self, prepared_call: PreparedCall, results: list[Any], request: CallRequest
    ) -> tuple[list[str], str | None]:
        """Write what the call did to its file. Return the inputs that it changed, and where it wrote outside them."""
        first_glimpse = self._glimpse(prepared_call, results)
        self._mark()
        self._glimpse(prepared_call, results)  # A second glimpse shows how long one takes if no work is pending.
        self._mark()
        observation = prepared_call.observe_finished_call(results[0], copy=False)
        with request.case.errors_as_unreadable(), request.observation_file.open("wb") as file:
            pickle.dump(observation, file, protocol=5)  # This protocol writes an array without copying it.
            pickle.dump(self._glimpse(prepared_call, results) != first_glimpse, file)
            pickle.dump(self._launch_dtypes, file)
        return list(observation.changed_inputs), observation.out_of_bounds_write

    def _glimpse(self, prepared_call: PreparedCall, results: list[Any]) -> list[bytes]:
        """Return a few elements of each tensor that the call returned or should have written."""
        written = [
            prepared_call.live_tensors[name]
            for name, tensor in prepared_call.descriptions.items()
            if tensor.role == "out" or (name in self._written_inputs and tensor.role != "scratch")
        ]
        return [_read_some_elements(tensor, self._glimpse_seed) for tensor in _tensors_in(results + written)]


def _settle_allocator() -> None:
    """Bring `malloc` into the state that it has in a program which has freed a large tensor.

    Until then, glibc gives large freed blocks back to the system, and the next call pays for new pages. That can triple
    a call's time. Whether it happens depends on chance, so the same function could get very different times.
    """
    np.empty(_LARGEST_REUSED_BLOCK, np.uint8)


def read_saved_call(path: Path) -> SavedCall:
    """Return the content of an observation file, and delete the file."""
    with path.open("rb") as file:
        path.unlink()
        return SavedCall(pickle.load(file), pickle.load(file), pickle.load(file))


def _are_inputs_altered(prepared_call: PreparedCall, changed: list[str]) -> bool:
    """Return whether a call overwrote or freed one of its inputs. Output buffers do not count."""
    for name, tensor in prepared_call.descriptions.items():
        was_overwritten = tensor.role == "scratch" or (name in changed and tensor.role != "out")
        # `why_no_values` is set if the tensor's values cannot be read. `rows` are the only rows to read, if it is set.
        after = observe_tensor(prepared_call.live_tensors[name], rows=tensor.rows)
        was_freed = after.why_no_values is not None  # as when JAX donates a buffer
        if was_overwritten or was_freed:
            return True
    return False


def _size_of_arguments(prepared_call: PreparedCall) -> int:
    return sum(tensor.nbytes for tensor in prepared_call.descriptions.values())


def _summarise_arguments(prepared_call: PreparedCall) -> object:
    """Return a summary of the arguments, without the values of tensors. It shows whether a call altered them."""
    return ArgumentScanner().scan([prepared_call.args, prepared_call.kwargs])


def _tensors_in(values: Iterable[Any]) -> list[Any]:
    """Return the tensors in these nested values."""
    scanner = ArgumentScanner()
    scanner.scan(values)  # Only the side effect is wanted: this visits the values, and collects their tensors.
    return scanner.tensors


def _wait_for_devices(values: Iterable[Any]) -> None:
    """Wait until the devices of all tensors in these nested values have finished their work."""
    for value in values:
        # Only a tensor's type has an adapter. Most values are single tensors, and searching inside them would add time.
        if adapter := adapters.adapter_of(type(value)):
            adapter.sync(value)
        elif tensors := _tensors_in([value]):
            _wait_for_devices(tensors)


def _read_some_elements(live: Any, seed: int) -> bytes:
    """Return a grid of a tensor's elements, at positions that the seed decides. It is empty if they cannot be read."""
    tensor = adapters.describe(live)
    if tensor.unsupported or not tensor.count:
        return b""
    longest_axes = sorted(range(len(tensor.shape)), key=tensor.shape.__getitem__)[-_GLIMPSED_AXES:]
    slices = []
    for axis, size in enumerate(tensor.shape):
        step = size // _GLIMPSED_PER_AXIS + 1 if axis in longest_axes else size
        slices.append(slice(seed % step, None, step))
    grid: Any = (*slices, ...)
    adapter = adapters.load(tensor.framework)
    try:
        # Reading a whole tensor is free on the host, and a copy on any other device.
        elements = adapter.read(live)[grid] if tensor.device == "cpu" else adapter.read(live[grid])
    except Unsupported:
        return b""
    return elements.tobytes()
