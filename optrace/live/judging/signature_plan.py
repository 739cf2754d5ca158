"""The plan for judging the calls of one signature: which functions to run on them, and how.

A *signature* is one op with one set of shapes, dtypes and other arguments, and its `record` describes such a call. The
user gives modules with kernels as `--impl`, and with references to compare them with as `--ref`. The *program's
function* is the op that the program called. A kernel is *swapped in* if it runs in that function's place. Otherwise it
makes a *second run*, on copies of the inputs.

Most calls pass a *quick check*, which accepts only results that are clearly right. For any other call, the code of
`optrace replay` runs and judges a test case in a *trial*.
"""

import inspect
from functools import cached_property, lru_cache
from typing import NamedTuple

from optrace.live.judging.calling import LiveCaller
from optrace.live.judging.functions import UserFunctions, allow_classes_in_arguments
from optrace.live.judging.layout import InputLayout
from optrace.live.judging.quick_check import Closeness
from optrace.live.live_call import LiveCall
from optrace.live.options import WatchOptions
from optrace.live.reporting.results import CallCounter
from optrace.live.reporting.unjudged import RandomResult
from optrace.model.errors import CaseError, Unsupported
from optrace.model.record import Record
from optrace.recording.signature.signatures import Signature
from optrace.replay.binding.implementation import Implementation
from optrace.replay.binding.lookup import NoImplementation, find_builtin_on
from optrace.replay.checking.verdict import Verdict
from optrace.replay.executor import Executor
from optrace.replay.gradients.request import inputs_needing_gradients
from optrace.replay.trial import Trial
from optrace.runtime import adapters
from optrace.store.case import Case

_is_collective = lru_cache(4096)(adapters.is_collective)  # cached, because it is asked for each new signature


class _OneImplementation:
    """A stand-in for the user's modules, in which replay finds the same function for every test case."""

    def __init__(self, implementation: Implementation) -> None:
        self._implementation = implementation

    def find(self, case: Case) -> Implementation:
        return self._implementation


class KernelAndReference(NamedTuple):
    """The functions that the user's modules have for a call."""

    kernel: Implementation | None
    reference: Implementation | None


def find_kernel_and_reference(
    call: LiveCall, record: Record, user_functions: UserFunctions, options: WatchOptions
) -> KernelAndReference:
    """Return the user's kernel and reference for a call. Raises `Unsupported` if the call cannot be judged."""
    kernel = user_functions.find_kernel(record)
    reference = user_functions.find_reference(record)
    if record.uninitialised or _is_collective(record.op):
        raise Unsupported("its result is uninitialised, or is filled in later by other ranks")
    if not call.op.is_dispatched_by_framework and _is_async_or_generator(call.function):
        raise Unsupported("watch does not judge async functions or generators; record and replay them")
    if kernel is None and reference is None:
        # The reference "float64" is the framework's built-in op, on the CPU and in double precision.
        # This raises for a built-in op that must not be run again, such as one that reads a file.
        is_builtin = find_builtin_on("cpu" if options.ref else None, record) is not None
        if options.ref and not (is_builtin and user_functions.replay_options.wants_builtins_in_float64):
            raise NoImplementation(f"--ref does not implement {record.op}")
        if record.random:
            raise RandomResult("its result is random")
    return KernelAndReference(kernel, reference)


def _is_async_or_generator(function: object) -> bool:
    is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    return is_generator or inspect.iscoroutinefunction(function)


class SignaturePlan:
    """How the calls of one signature are judged. Making it raises `Unsupported` if they cannot be."""

    def __init__(
        self, call: LiveCall, signature: Signature, user_functions: UserFunctions, options: WatchOptions
    ) -> None:
        op, record = call.op, signature.record
        kernel, reference = find_kernel_and_reference(call, record, user_functions, options)
        self.signature = signature
        self.user_functions = user_functions
        # such as `aten.add`, and not a decorated function or a layer
        self._is_frameworks_op = op.is_dispatched_by_framework
        self.kernel = None if kernel is None else self._caller_for(kernel)
        self.reference = None if reference is None else self._caller_for(reference)
        self._programs_function: LiveCaller | None = None
        self.is_kernel_swapped_in = options.swap
        if options.swap and kernel is not None and not self._can_call_directly(kernel):
            raise Unsupported("a kernel that takes outputs=, or another framework's tensors, cannot be swapped in")
        self.devices_by_framework = _devices_by_framework(signature)  # without the host
        # The backward pass of a framework's own op consists of other such ops, which are judged by themselves.
        self.needs_gradients = not self._is_frameworks_op and bool(
            inputs_needing_gradients(record, includes_all_floats=False)
        )
        self.needs_tensors_built_by_replay = self._needs_tensors_built_by_replay(kernel, reference)

        self.was_ref_given = bool(options.ref)
        # With a reference and no kernel, there is no second run: the program's run is judged against the reference.
        self.has_second_run = kernel is not None or not options.ref
        # If this is set, the program's run is taken to write only those inputs that the op declares that it writes.
        self.trusts_declared_writes = op.declares_writes and not options.swap
        # A function of the user's may write to any input. If only the program's function runs again, its declaration is
        # trusted in the second run too.
        self.copies_only_written_inputs = self.trusts_declared_writes and kernel is None and reference is None

        # Random results cannot be compared. If `--ref` has no function for this op, the reference may be "float64",
        # which only a trial can run.
        self.can_check_quickly = not op.random and (reference is not None or not options.ref)
        # Criteria are the user's thresholds for errors. The command line, the op or the kernel may set them.
        kernel_criteria = None if kernel is None else kernel.criteria
        self.has_user_thresholds = bool(user_functions.replay_options.criteria or record.criteria or kernel_criteria)
        self.quick_pass_counter: CallCounter | None = None  # counts the calls that pass the quick check, once one has

        # `note_first_call_ended` changes these.
        self.is_first_call = True
        self.needs_import_scope = True  # whether a function's own `sys.path` must be in force while it runs
        # What the quick check demands. "no doubt" leaves to a trial any result that might get a note for the user.
        self.needed_closeness: Closeness = "same bits" if self.has_user_thresholds else "no doubt"

    def note_first_call_ended(self) -> None:
        """Spare later calls the work that is needed only once, such as looking for a note about rounding errors."""
        self.is_first_call = False
        # A kernel for a framework's own op is called very often, and is taken to have done its imports by now.
        self.needs_import_scope = not self._is_frameworks_op
        if not self.has_user_thresholds:  # The user's thresholds may be stricter than any quick check.
            self.needed_closeness = "a pass"  # A result that a trial would pass with a note is now enough.

    @cached_property
    def layout(self) -> InputLayout:
        """How the inputs are copied. Reading this raises `Unsupported` if they cannot be."""
        return InputLayout(self.signature)

    def _caller_for(self, implementation: Implementation) -> LiveCaller:
        """Return an object that calls this function on the signature's calls."""
        if not self._is_frameworks_op:
            implementation = allow_classes_in_arguments(implementation, self.signature.record)
        return LiveCaller(implementation, self.signature)

    def programs_function(self, call: LiveCall) -> LiveCaller:
        """Return the `LiveCaller` of the program's function. A framework may make a new function for each call."""
        caller = self._programs_function
        if caller is None or caller.implementation.function is not call.function:
            is_builtin = self._is_frameworks_op and adapters.is_builtin(call.op.name)
            caller = self._programs_function = self._caller_for(Implementation(call.function, is_builtin=is_builtin))
        return caller

    def _needs_tensors_built_by_replay(self, *implementations: Implementation | None) -> bool:
        """Return whether one of these functions cannot run on plain copies of the program's tensors."""
        for tensor in self.signature.tensors.values():
            # A framework resizes an empty `out=` tensor to hold the result, but the memory of a copy cannot grow.
            if tensor.role == "out" and not tensor.count:
                return True
        return not all(map(self._can_call_directly, filter(None, implementations)))

    def _can_call_directly(self, implementation: Implementation) -> bool:
        """Return whether the function takes the tensors of the program's framework, and allocates its own results."""
        record = self.signature.record
        if implementation.wants_output_buffers(record):
            return False
        wanted = implementation.wanted_framework
        return wanted is None or {tensor.framework for tensor in record.tensors.values()} == {wanted}

    def _make_executor(self, kernel: LiveCaller, reference: LiveCaller | None) -> Executor:
        """Return the part of replay that makes trials and verdicts, set up with these functions."""
        kernels = _OneImplementation(kernel.implementation)
        references = None if reference is None else _OneImplementation(reference.implementation)
        return Executor(self.user_functions.replay_options, kernel_finder=kernels, reference_finder=references)

    def verdict_on_unjudged(self, call: LiveCall, case: Case, error: Unsupported | CaseError) -> Verdict:
        """Return replay's verdict on a case that this error kept from being judged."""
        executor = self._make_executor(self.kernel or self.programs_function(call), self.reference)
        return executor.verdict_on_unjudged(case, error)

    def make_trial(self, call: LiveCall, case: Case) -> Trial:
        """Return replay's trial of the kernel on a case whose outcome is that of the program's function."""
        trial = self._make_executor(self.kernel or self.programs_function(call), self.reference).set_up_trial(case)
        trial.checks_gradients = self.needs_gradients
        if trial.reference is None and self.kernel is None and self.was_ref_given:
            raise NoImplementation(f"--ref cannot run {case.op} on the CPU")
        if trial.reference is None and trial.float64_only_reference is None:
            # The program's function then gives the gradients to expect, and results in float64 where there is doubt.
            function = self.programs_function(call)
            trial.float64_only_reference = self._make_executor(function, function).set_up_trial(case).reference
        return trial


def _devices_by_framework(signature: Signature) -> dict[str, list[str]]:
    """Return the devices, other than the host, on which each framework has inputs of the call."""
    devices: dict[str, list[str]] = {}
    for index in signature.tensor_index_for_each_accelerator:
        tensor = signature.descriptions[index]
        devices.setdefault(tensor.framework or "", []).append(tensor.device)
    return devices
