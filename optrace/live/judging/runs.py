"""The runs of one call: the program's, on its own tensors, and *second runs* of other functions, on copies.

A *group* is those inputs that share memory, or one input by itself, and a *handle* stands for its memory in one run.
A *pool* is a large input of which a call touches only some rows. A second run gets the pool itself, with the rows as
they were before the call, and afterwards the rows that the program left are put back.

A *live* tensor is a framework's own object. An input's `role` is "out" if the op only writes it, and "scratch" if it is
workspace. An adapter has `new_view` if its framework's tensors may be read and written through their addresses.

`DescribedInputs` has a call's signature and its live tensors. `InputLayout` has their names, descriptions, groups and
pools. Its `declares_large_writes` says that the op surely writes no large input but those that it declares. In a
description, `rows` is set if the call touches only some rows, and `touched_rows` lists them if they are known.
`keep_values` copies a live tensor. A *tracer* is a compiler's stand-in for a tensor, and has no values.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, cast

import msgspec

from optrace.live.judging.copy_buffer import CopyBuffer
from optrace.live.judging.layout import InputLayout
from optrace.live.live_call import DescribedInputs
from optrace.live.live_case import CallOutputs, make_case
from optrace.live.live_values import adapter_for, have_same_values, keep_values, read_values
from optrace.model.elements import Array
from optrace.model.errors import Unsupported
from optrace.model.protocols import Copyable
from optrace.runtime import adapters
from optrace.runtime.rows.live import read_rows, write_rows
from optrace.store.case import Case

# Calls a function with these live tensors for its inputs. Returns the result, and the tensors that the function put
# into its arguments, by path.
CallOnTensors: TypeAlias = Callable[[list[Any]], tuple[Any, dict[str, Any] | None]]


class FunctionRun(msgspec.Struct, gc=False):
    """The inputs that one function gets, and then what it gave."""

    given: list[Any]  # a live tensor for each input
    handles: list[Any]  # one for each group, or None for a group that was not copied
    buffer: CopyBuffer | None = None  # which has the copies. It is None in the program's run.
    result: Any = None
    stored: dict[str, Any] | None = None  # the tensors that the function put into its arguments, by path
    overrun: str | None = None  # where it wrote outside its inputs
    differing_groups: list[int] = []  # the indices of those whose copy it left unlike the program's own inputs
    pool_rows: dict[int, Array] = {}  # the rows of each pool afterwards, by the pool's index among the inputs
    outputs: CallOutputs | None = None  # the description of `result` and `stored`, once it has been made


class CallRuns:
    """Keeps what is needed to run a call again, and to tell what each run did. Make it before the program's run.

    Making it raises `Unsupported` if the inputs cannot be read.
    """

    def __init__(self, inputs: DescribedInputs, layout: InputLayout) -> None:
        self._inputs = inputs
        self._layout = layout
        tensors, addresses = inputs.tensors, inputs.addresses
        if inputs.signature.op.framework is None or 0 in addresses:
            self._check_readable()
        self.program = FunctionRun(tensors, [group.find(tensors, addresses) for group in layout.groups])
        self.before = tensors  # for each input, a live tensor with the values that it had before the call
        self.changed_groups: list[int] = []  # the indices of those that the program's run may have written
        self.has_moved = False  # whether the program's run gave an input other memory, or another shape
        self._knows_large_changes = layout.declares_large_writes  # whether `changed_groups` surely lacks no large one
        self._rows_before = self._read_pools() if layout.pools else {}

    def _check_readable(self) -> None:
        """Raise `Unsupported` for a tensor on the host whose address may not be followed, as after FSDP frees it."""
        for name, tensor, live, address in zip(
            self._layout.names, self._layout.descriptions, self._inputs.tensors, self._inputs.addresses, strict=True
        ):
            if adapters.is_tracer(live):
                raise Unsupported("it was traced, and the traced code runs where optrace cannot see it")
            if tensor.device == "cpu" and tensor.count and hasattr(adapters.load(tensor.framework), "new_view"):
                read_values(live)
                if not address:
                    raise Unsupported(f"{name} has no memory")

    def copy_inputs(self, buffer: CopyBuffer, only_written: bool = False) -> FunctionRun:
        """Return the inputs for a second run. Call this before the program's run has changed any.

        With `only_written`, the inputs that the op only reads are the program's own tensors, and not copies.
        """
        buffer.reserve(self._layout.buffer_bytes)
        tensors = self._inputs.tensors.copy()
        handles = [
            None if only_written and not group.is_written else group.copy(handle, buffer, tensors)
            for group, handle in zip(self._layout.groups, self.program.handles, strict=True)
        ]
        for index in self._layout.pools:
            adapter = adapter_for(tensors[index])
            if hasattr(adapter, "new_view"):  # Autograd must not learn of the writes, which will be undone.
                tensors[index] = cast("Copyable", adapter).new_view(tensors[index])
        return FunctionRun(tensors, handles, buffer)

    def note_changes(self, untouched: FunctionRun, trusts_roles: bool) -> None:
        """Find the inputs that the program's run wrote, and keep their old values from a copy that has not been used.

        With `trusts_roles`, they are just those that the op declares to be outputs.
        """
        self._knows_large_changes |= not trusts_roles
        for number, group in enumerate(self._layout.groups):
            if trusts_roles and not group.is_written:
                continue
            has_moved = any(map(self._has_moved, group.members))  # The handle may then stand for freed memory.
            self.has_moved |= has_moved
            handles = self.program.handles[number], untouched.handles[number]
            if group.is_written or has_moved or not group.are_equal(*handles):
                self.changed_groups.append(number)
                self.before = self.before.copy()
                for index, tensor in group.members.items():
                    if tensor.role != "out":
                        self.before[index] = keep_values(untouched.given[index])
        if self._layout.pools:
            self.before = [self._rows_before.get(index, live) for index, live in enumerate(self.before)]
            self._finish_with_pools(self.program)

    def _has_moved(self, index: int) -> bool:
        live, old = self._inputs.tensors[index], self._layout.descriptions[index]
        adapter = adapters.load(old.framework)
        if not hasattr(adapter, "new_view"):
            return False
        new = adapters.describe(live)
        _, address = adapter.locate(live)
        return address != self._inputs.addresses[index] or (new.shape, new.strides) != (old.shape, old.strides)

    def run_on_copies(self, run: FunctionRun, call: CallOnTensors) -> None:
        """Make a second run, after the program's, and fill in what it gave. Its exceptions pass through."""
        if self._layout.pools:
            self._write_pools(self._rows_before)
            try:
                run.result, run.stored = call(run.given)
                self._finish_with_pools(run)
            finally:
                self._write_pools(self.program.pool_rows)
        else:
            run.result, run.stored = call(run.given)
        self.check_copies(run)

    def check_copies(self, run: FunctionRun) -> None:
        """Note where a second run wrote outside its copies, and which of them differ from the program's inputs."""
        assert run.buffer is not None
        run.differing_groups = []
        for number, group in enumerate(self._layout.groups):
            copy, original = run.handles[number], self.program.handles[number]
            if copy is None:
                continue
            if group.is_overrun(copy, run.buffer):
                run.overrun = f"wrote outside {' and '.join(self._layout.names[index] for index in group.members)}"
            if number in self.changed_groups or not self._knows_large_changes:
                is_same = not self.has_moved and group.are_equal(copy, original)
            else:
                is_same = group.is_copy_intact(copy, original, run.buffer)
            if not is_same:
                run.differing_groups.append(number)

    def _finish_with_pools(self, run: FunctionRun) -> None:
        """Read all that a run has left in the pools, before those get other rows."""
        run.pool_rows = self._read_pools()
        self._describe_outputs(run)

    def _rows_of_pool(self, index: int) -> tuple[int, ...]:
        tensor = self._inputs.signature.tensors[self._layout.names[index]]
        if tensor.rows is None:  # The call names every row.
            return tuple(range(tensor.shape[0]))
        if tensor.touched_rows is None:
            raise Unsupported(f"it is not known which rows of {self._layout.names[index]} the call touches")
        return tensor.touched_rows

    def _read_pools(self) -> dict[int, Array]:
        return {
            index: read_rows(self._inputs.tensors[index], self._rows_of_pool(index)) for index in self._layout.pools
        }

    def _write_pools(self, rows_by_index: dict[int, Array]) -> None:
        for index, rows in rows_by_index.items():
            write_rows(self._inputs.tensors[index], self._rows_of_pool(index), rows)

    def _describe_outputs(self, run: FunctionRun) -> CallOutputs:
        if run.outputs is None:
            run.outputs = CallOutputs.describe(self._inputs, run.given, run.result, run.stored)
        return run.outputs

    def case_of(self, run: FunctionRun) -> Case:
        """Return a case with the inputs before the call, and this run's outcome. It reads the live tensors."""
        return make_case(self._inputs, self.before, self._describe_outputs(run), self.inputs_changed_by(run))

    def inputs_changed_by(self, run: FunctionRun) -> dict[int, Any]:
        """Return, by index, a live tensor with the new values of each input that the run wrote, except workspace."""
        candidates = dict(run.pool_rows)
        for number, group in enumerate(self._layout.groups):
            if number in self.changed_groups or number in run.differing_groups:
                candidates |= {index: run.given[index] for index in group.members}
        changed = {}
        for index, live in sorted(candidates.items()):
            role = self._layout.descriptions[index].role
            if role == "out" or (role != "scratch" and not have_same_values(self.before[index], live)):
                changed[index] = live
        return changed

    def undo_writes(self, source: FunctionRun, numbers: list[int]) -> None:
        """Give these groups of the program's inputs the bits that they have in a second run."""
        for number in numbers:
            self._layout.groups[number].overwrite(self.program.handles[number], source.handles[number])

    def undo_all_writes(self, untouched: FunctionRun) -> None:
        """Give the program's inputs their values from before the call, from a copy that has not been used."""
        groups = self._layout.groups
        numbers = [
            number
            for number, group in enumerate(groups)
            if not all(tensor.role == "out" for tensor in group.members.values())
            and not group.are_equal(self.program.handles[number], untouched.handles[number])
        ]
        self.undo_writes(untouched, numbers)
        self._write_pools(self._rows_before)
