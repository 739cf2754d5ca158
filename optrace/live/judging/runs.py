"""The runs of one call: the *program's run*, on its own tensors, and *second runs* of other functions, on copies.

A *group* is those inputs that share memory, or one input by itself. Groups are numbered, and a *handle* refers to a
group's memory in one run. A *live* tensor is a framework's own object. An input's `role` is "out" if the op only writes
it, and "scratch" if it is workspace.

A *pool* is a large input of which a call touches only some rows, such as a paged KV cache. It is not copied. A second
run gets the pool itself, with the rows as they were before the call. Afterwards the rows that the program's run left
are put back.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, cast

import msgspec

from optrace.live.judging.calling import LiveCaller
from optrace.live.judging.copy_buffer import CopyBuffer
from optrace.live.judging.layout import InputLayout
from optrace.live.live_call import DescribedInputs, LiveCall
from optrace.live.live_case import CallOutputs, make_case
from optrace.live.live_values import adapter_for, allows_raw_access, copy_values, have_same_values, read_values
from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.model.protocols import Copyable
from optrace.replay.checking.observation import is_read_float_of_shape
from optrace.runtime import adapters
from optrace.runtime.rows.live import read_rows, write_rows
from optrace.store.case import Case

_NO_POOLS: Mapping[int, Array] = MappingProxyType({})


class FunctionRun(msgspec.Struct, gc=False):
    """The inputs that one function gets. After the function has run, this also has what it returned and changed."""

    input_tensors: list[Any]
    memory_handles: list[Any]  # one for each group, or None for a group that was not copied
    copy_buffer: CopyBuffer | None = None  # the host memory with the copies. It is None in the program's run.
    result: Any = None
    stored_in_arguments: dict[str, Any] | None = None  # the tensors that the function put into its arguments, by path
    overrun_message: str | None = None  # says where the function wrote outside its inputs, if it did
    # the numbers of the groups whose copies now differ from what the program's run left in the originals
    groups_differing_from_program: tuple[int, ...] = ()
    pool_rows: Mapping[int, Array] = _NO_POOLS  # the touched rows after the run, by the pool's index among the inputs
    described_outputs: CallOutputs | None = None  # It is made when it is first needed.


class CallRuns:
    """The inputs of one call, with methods to run the call again and to tell what each run did.

    Make this before the program's run. The constructor raises `Unsupported` if the inputs cannot be read.
    """

    # Most calls leave these as they are.
    groups_written_by_program: tuple[int, ...] = ()  # the numbers of the groups that the program's run may have written
    has_reallocated_input = False  # whether the program's run gave an input other memory, or another shape
    _rows_before = _NO_POOLS  # the touched rows of each pool before the call

    def __init__(self, call: LiveCall, inputs: DescribedInputs, layout: InputLayout) -> None:
        self.call = call
        self.inputs = inputs
        self.layout = layout  # says which inputs form groups, and which are pools
        tensors, addresses = inputs.tensors, inputs.addresses
        # `op.framework` is set for a framework's built-in op. Its tensors are readable, unless their address is 0.
        if call.op.framework is None or 0 in addresses:
            self._check_readable()
        if layout.uses_addresses_as_handles:
            self.programs_run = FunctionRun(tensors, addresses)
        else:
            self.programs_run = FunctionRun(tensors, [group.find_handle(tensors, addresses) for group in layout.groups])
        self._values_before = tensors  # for each input, a live tensor with the values that it had before the call
        if layout.pool_indices:
            self._rows_before = self._read_pools()

    def _check_readable(self) -> None:
        """Raise `Unsupported` if an input has no memory to read, as after PyTorch's FSDP has freed a parameter's."""
        for name, tensor, live, address in zip(
            self.layout.names, self.layout.descriptions, self.inputs.tensors, self.inputs.addresses, strict=True
        ):
            if adapters.is_tracer(live):  # It is a compiler's stand-in for a tensor.
                raise Unsupported("it was traced, and the traced code runs where optrace cannot see it")
            if tensor.device == "cpu" and tensor.count and allows_raw_access(tensor.framework):
                read_values(live)  # This raises if the tensor cannot be read.
                if not address:
                    raise Unsupported(f"{name} has no memory")

    def copy_inputs(self, buffer: CopyBuffer, only_written: bool = False) -> FunctionRun:
        """Return the inputs for a second run. Call this before the program's run has changed any.

        With `only_written`, the inputs that the op only reads are the program's own tensors, and not copies.
        """
        layout = self.layout
        if buffer.size < layout.buffer_bytes:
            buffer.reserve(layout.buffer_bytes)
        tensors = self.inputs.tensors.copy()
        handles = self.programs_run.memory_handles.copy()
        for number, group in enumerate(layout.groups):
            is_copied = group.is_declared_written or not only_written
            handles[number] = group.copy(handles[number], buffer, tensors) if is_copied else None
        for index in layout.pool_indices:
            if allows_raw_access(layout.descriptions[index].framework):
                # A new view of the pool hides the second run's writes from autograd. They will be undone.
                tensors[index] = cast("Copyable", adapter_for(tensors[index])).new_view(tensors[index])
        return FunctionRun(tensors, handles, buffer)

    def note_programs_writes(self, pristine_copy: FunctionRun, only_declared: bool) -> None:
        """Find the inputs that the program's run wrote, and keep their old values.

        `pristine_copy` is a result of `copy_inputs` on which no function has run yet. With `only_declared`, the run is
        trusted to have written only the inputs that the op declares that it writes.
        """
        for number, group in enumerate(self.layout.groups):
            if only_declared and not group.is_declared_written:
                continue
            is_reallocated = any(map(self._is_reallocated, group.members))  # The handle may then be of freed memory.
            self.has_reallocated_input |= is_reallocated
            handles = self.programs_run.memory_handles[number], pristine_copy.memory_handles[number]
            if group.is_declared_written or is_reallocated or not group.are_equal(*handles):
                self.groups_written_by_program += (number,)
                self._values_before = self._values_before.copy()
                for index, tensor in group.members.items():
                    if tensor.role != "out":
                        self._values_before[index] = copy_values(pristine_copy.input_tensors[index])
        if self.layout.pool_indices:
            self._values_before = [self._rows_before.get(index, live) for index, live in enumerate(self._values_before)]
            self._save_pool_rows_and_outputs(self.programs_run)

    def _is_reallocated(self, index: int) -> bool:
        """Return whether the program's input with this index now has another address, shape or strides."""
        live, old = self.inputs.tensors[index], self.layout.descriptions[index]
        if not allows_raw_access(old.framework):
            return False
        new = adapters.describe(live)
        _, address = adapters.load(old.framework).locate(live)
        return address != self.inputs.addresses[index] or (new.shape, new.strides) != (old.shape, old.strides)

    def run_with_pools(self, caller: LiveCaller, run: FunctionRun) -> None:
        """Make a second run of a call that has pools, and put what it gave into `run`. No exception is caught."""
        self._write_pools(self._rows_before)
        try:
            run.result, run.stored_in_arguments = caller.call_on(self.call, self.inputs, run.input_tensors)
            self._save_pool_rows_and_outputs(run)
        finally:
            self._write_pools(self.programs_run.pool_rows)

    def check_copies(self, run: FunctionRun) -> None:
        """Note where a second run wrote outside its copies, and which of them differ from the program's inputs."""
        buffer = run.copy_buffer
        assert buffer is not None
        run.groups_differing_from_program = ()
        for number, group in enumerate(self.layout.groups):
            copy, original = run.memory_handles[number], self.programs_run.memory_handles[number]
            if copy is None:
                continue
            if number not in self.groups_written_by_program and group.is_copy_intact(copy, original, buffer):
                continue
            if group.is_overrun(copy, buffer):
                names = " and ".join([self.layout.names[index] for index in group.members])
                run.overrun_message = f"wrote outside {names}"
            if self.has_reallocated_input or not group.are_equal(copy, original):
                run.groups_differing_from_program += (number,)

    def _save_pool_rows_and_outputs(self, run: FunctionRun) -> None:
        """Keep in `run` the rows that it left in the pools, and its outputs, before those rows are overwritten."""
        run.pool_rows = self._read_pools()
        self._describe_outputs(run)

    def _rows_of_pool(self, index: int) -> tuple[int, ...]:
        """Return the indices of the rows that the call touches in the pool with this index among the inputs."""
        tensor = self.inputs.signature.tensors[self.layout.names[index]]
        if tensor.rows is None:  # The call touches every row.
            return tuple(range(tensor.shape[0]))
        if tensor.touched_rows is None:
            raise Unsupported(f"it is not known which rows of {self.layout.names[index]} the call touches")
        return tensor.touched_rows

    def _read_pools(self) -> dict[int, Array]:
        tensors = self.inputs.tensors
        return {index: read_rows(tensors[index], self._rows_of_pool(index)) for index in self.layout.pool_indices}

    def _write_pools(self, rows_by_index: Mapping[int, Array]) -> None:
        for index, rows in rows_by_index.items():
            write_rows(self.inputs.tensors[index], self._rows_of_pool(index), rows)

    def _describe_outputs(self, run: FunctionRun) -> CallOutputs:
        if run.described_outputs is None:
            run.described_outputs = CallOutputs.describe(
                self.inputs, run.input_tensors, run.result, run.stored_in_arguments
            )
        return run.described_outputs

    def inputs_of_shape(self, shape: tuple[int, ...]) -> dict[str, Any]:
        """Return, by name, a live tensor with the values before the call of each float input of this shape."""
        inputs = zip(self.layout.names, self.layout.descriptions, self._values_before, strict=True)
        return {name: live for name, tensor, live in inputs if is_read_float_of_shape(tensor, shape)}

    def case_of(self, run: FunctionRun) -> Case:
        """Return a test case with the inputs from before the call, and with this run's outcome.

        The case refers to the live tensors, so it is valid only until they change.
        """
        return make_case(self.inputs, self._values_before, self._describe_outputs(run), self.inputs_changed_by(run))

    def inputs_changed_by(self, run: FunctionRun) -> dict[int, Any]:
        """Return, by index, a live tensor with the new values of each input that the run wrote, except workspace."""
        candidates = dict(run.pool_rows)
        for number in {*self.groups_written_by_program, *run.groups_differing_from_program}:
            candidates |= {index: run.input_tensors[index] for index in self.layout.groups[number].members}
        changed = {}
        for index, live in sorted(candidates.items()):
            role = self.layout.descriptions[index].role
            if role == "out" or (role != "scratch" and not have_same_values(self._values_before[index], live)):
                changed[index] = live
        return changed

    def undo_writes(self, source: FunctionRun, group_numbers: list[int]) -> None:
        """Give these groups of the program's inputs the bits that their copies have in the run `source`."""
        originals = self.programs_run.memory_handles
        for number in group_numbers:
            self.layout.groups[number].overwrite(originals[number], source.memory_handles[number])

    def undo_all_writes(self, pristine_copy: FunctionRun) -> None:
        """Give the program's inputs their values from before the call, which `pristine_copy` still has."""
        numbers = [
            number
            for number, group in enumerate(self.layout.groups)
            if not all(tensor.role == "out" for tensor in group.members.values())
            and not group.are_equal(self.programs_run.memory_handles[number], pristine_copy.memory_handles[number])
        ]
        self.undo_writes(pristine_copy, numbers)
        self._write_pools(self._rows_before)
