"""What is worked out once for all the calls of a signature: which functions to run on them, and which calls to judge.

A signature describes a call's inputs without their values. An `Implementation` wraps a kernel or a reference. The
program's *own* function is the one that it called. A `Trial` is replay's way to run and judge one case.

`UserFunctions` has the user's modules, and its `replay_options` are for replay. A `LiveCall` is a call that the program
is making, and a `LiveCaller` calls one function with its arguments. A `Record` is the content of a case. *Criteria* are
the user's thresholds for errors. A kernel is *swapped in* if it runs in the op's place. A call passes *plainly* if a
quick test is enough to show it. An `InputLayout` says how the inputs are copied, and `one_index_per_device` has the
indices of those on a device. A tensor's `role` is "out" if the op only writes it. `reference_in_double` is the function
that replay runs in float64.
"""

import inspect
from functools import cached_property
from typing import Any

from optrace.live.judging.calling import LiveCaller
from optrace.live.judging.functions import UserFunctions, with_programs_classes
from optrace.live.judging.layout import InputLayout
from optrace.live.live_call import LiveCall
from optrace.live.options import WatchOptions
from optrace.live.reporting.results import CallCounter
from optrace.live.reporting.unjudged import RandomResult
from optrace.model.errors import Unsupported
from optrace.model.record import Record
from optrace.recording.signature.signatures import Signature
from optrace.replay.binding.implementation import Implementation
from optrace.replay.binding.lookup import NoImplementation, find_builtin_on
from optrace.replay.executor import Executor
from optrace.replay.gradients.request import inputs_needing_gradients
from optrace.replay.trial import Trial
from optrace.runtime import adapters
from optrace.store.case import Case


class _OneImplementation:
    """A stand-in for the user's modules, in which replay finds the same function for every case."""

    def __init__(self, implementation: Implementation) -> None:
        self._implementation = implementation

    def find(self, case: Case) -> Implementation:
        return self._implementation


def find_functions(
    call: LiveCall, record: Record, functions: UserFunctions, options: WatchOptions
) -> tuple[Implementation | None, Implementation | None]:
    """Return the user's kernel and reference for a call. Raises `Unsupported` if the call cannot be judged."""
    kernel = functions.find_kernel(record)
    reference = functions.find_reference(record)
    if record.uninitialised or adapters.is_collective(record.op):
        raise Unsupported("its result is uninitialised, or is filled in later by other ranks")
    if inspect.iscoroutinefunction(call.function) or _is_generator(call.function):
        raise Unsupported("watch does not judge async functions or generators; record and replay them")
    if kernel is None and reference is None:
        # This raises for a built-in op that must not be run again, such as one that reads a file.
        is_builtin = find_builtin_on("cpu" if options.ref else None, record) is not None
        if options.ref and not (is_builtin and functions.replay_options.has_float64_reference):
            raise NoImplementation(f"--ref does not implement {record.op}")
        if record.random:
            raise RandomResult("its result is random")
    return kernel, reference


def _is_generator(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


class SignaturePlan:
    """How the calls of one signature are judged. Making it raises `Unsupported` if they cannot be."""

    def __init__(
        self,
        call: LiveCall,
        signature: Signature,
        found: tuple[Implementation | None, Implementation | None],
        functions: UserFunctions,
        options: WatchOptions,
    ) -> None:
        """`found` has the user's kernel and reference, each of which may be None."""
        self.signature = signature
        self.functions = functions
        record = signature.record
        self._is_frameworks_op = call.op.framework is not None
        kernel, reference = found
        self.kernel = None if kernel is None else self._caller_for(kernel)
        self.reference = None if reference is None else self._caller_for(reference)
        self.swaps = options.swap
        if self.swaps and self.kernel is not None and not self._can_call_directly(self.kernel):
            raise Unsupported("a kernel that takes outputs=, or another framework's tensors, cannot be swapped in")
        self.asks_for_reference = bool(options.ref)
        self.has_criteria = bool(functions.replay_options.criteria or record.criteria or (kernel and kernel.criteria))
        self.pass_counter: CallCounter | None = None  # of the calls that pass plainly, once there is one
        self.is_first_call = True
        self._own: LiveCaller | None = None
        self._calls = 0
        self._sample = options.sample
        self._last_sampled = 0

    def is_next_call_sampled(self) -> bool:
        """Count a call, and return whether to judge it. With a sample of 3, the calls 1, 2, 3, 7, 15, 31... are.

        Those numbers are not multiples of each other, so they do not all fall on the same layer of a model.
        """
        if self._sample is None:
            return True
        self._calls += 1
        if self._calls > self._sample and self._calls <= 2 * self._last_sampled:
            return False
        self._last_sampled = self._calls
        return True

    def _caller_for(self, implementation: Implementation) -> LiveCaller:
        record = self.signature.record
        if not self._is_frameworks_op:
            implementation = with_programs_classes(implementation, record)
        return LiveCaller(implementation, record, self._is_frameworks_op)

    def own_function(self, call: LiveCall) -> LiveCaller:
        """Return the caller of the program's own function. A hook may make a new function for each call."""
        own = self._own
        if own is None or own.implementation.function is not call.function:
            is_builtin = self._is_frameworks_op and adapters.is_builtin(call.op.name)
            own = self._own = self._caller_for(Implementation(call.function, is_builtin=is_builtin))
        return own

    @cached_property
    def layout(self) -> InputLayout:
        return InputLayout(self.signature)

    @cached_property
    def devices(self) -> dict[str, list[str]]:
        """The devices of the inputs other than the host, by framework."""
        devices: dict[str, list[str]] = {}
        for index in self.signature.one_index_per_device:
            tensor = self.signature.descriptions[index]
            devices.setdefault(tensor.framework or "", []).append(tensor.device)
        return devices

    @cached_property
    def needs_gradients(self) -> bool:
        """Whether the backward pass is judged too. That of a framework's own op consists of other such ops."""
        return not self._is_frameworks_op and bool(inputs_needing_gradients(self.signature.record, insists=False))

    @cached_property
    def needs_whole_trial(self) -> bool:
        """Whether only replay can call the functions, because they want other tensors than copies of the program's."""
        # A framework resizes an empty buffer for the result, and the memory of a copy cannot grow.
        has_empty_output = any(tensor.role == "out" and not tensor.count for tensor in self.signature.tensors.values())
        callers = [caller for caller in (self.kernel, self.reference) if caller is not None]
        return has_empty_output or not all(map(self._can_call_directly, callers))

    def _can_call_directly(self, caller: LiveCaller) -> bool:
        """Return whether the function takes the program's kind of tensors, and wants no buffers for its results."""
        implementation, record = caller.implementation, self.signature.record
        frameworks = {tensor.framework for tensor in record.tensors.values()}
        wants_other_framework = implementation.framework is not None and frameworks != {implementation.framework}
        return not (wants_other_framework or implementation.takes_outputs(record))

    def executor(self, call: LiveCall) -> Executor:
        """Return the part of replay that makes trials and verdicts, set up with this signature's functions."""
        kernel = (self.kernel or self.own_function(call)).implementation
        references = None if self.reference is None else _OneImplementation(self.reference.implementation)
        return Executor(self.functions.replay_options, kernels=_OneImplementation(kernel), references=references)

    def trial(self, call: LiveCall, case: Case) -> Trial:
        """Return replay's trial of the kernel on a case whose outcome is that of the program's own function."""
        trial = self.executor(call).trial(case)
        trial.checks_gradients = self.needs_gradients
        if trial.reference is None and self.kernel is None and self.asks_for_reference:
            raise NoImplementation(f"--ref cannot run {case.op} on the CPU")
        if trial.reference is None and trial.reference_in_double is None:
            # The program's function then gives the gradients to expect, and results in float64 where there is doubt.
            own = _OneImplementation(self.own_function(call).implementation)
            trial.reference_in_double = (
                Executor(self.functions.replay_options, kernels=own, references=own).trial(case).reference
            )
        return trial
