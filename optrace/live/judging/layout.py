"""Deciding how the inputs of a call are copied.

This is decided once for each *signature*: one op with one set of shapes, dtypes and other arguments.

A *group* is those inputs that share memory, or one input by itself. Its *span* is the bytes from its lowest element to
its highest. Most groups on the host are copied into one reused block of memory, the *buffer*. A *pool* is a large input
of which a call touches only some rows, such as a paged KV cache. It is never copied. A `Tensor` is only the description
of an input.
"""

from functools import cached_property

from optrace.live.judging.groups import DeviceGroup, HostGroup, InputGroup, RebuiltGroup
from optrace.live.judging.large_group import LARGE_GROUP_BYTES, LargeHostGroup
from optrace.live.live_values import allows_raw_access
from optrace.model.errors import Unsupported
from optrace.model.record import Tensor
from optrace.recording.signature.signatures import Signature
from optrace.runtime import adapters

# A group is not copied with the gaps between its elements if that takes more than this many times its own bytes.
_MAX_SPAN_PER_BYTE = 3
_SMALL_SPAN = 1 << 20  # A span of at most this many bytes is always copied with its gaps.


class InputLayout:
    """The groups and the pools of one signature. Making it raises `Unsupported` if an input cannot be copied."""

    def __init__(self, signature: Signature) -> None:
        self.names = list(signature.tensors)
        self.descriptions = list(signature.tensors.values())
        self.groups: list[InputGroup] = []
        self.pool_indices: list[int] = []  # the index of each pool among the inputs
        self.buffer_bytes = 0  # how much of the buffer the copies take. A `LargeHostGroup` has other memory.
        self.has_written_inputs = False  # whether there is a pool, or an input that the op declares that it writes
        self.is_all_in_buffer = True  # whether the copy of every input lies in the buffer
        self._op = signature.op
        # A framework's built-in op is called after autograd has noted the call, so its copies need not track gradients.
        self._is_below_autograd = signature.op.is_dispatched_by_framework
        for members in _group_by_shared_memory(signature.tensors):
            # `row_hints` names the pools: the inputs for which the user has declared `Arg(rows=...)`.
            if signature.row_hints and any(self.names[index] in signature.row_hints for index in members):
                self._add_pools(members, signature)
            else:
                self._add_group(self._make_group(members))
        # A *handle* is the value by which a group refers to its memory. Usually each input is a group of its own on the
        # host, whose span starts at the input's address. The list of addresses then serves as the list of handles.
        is_each_input_a_group = len(self.groups) == len(self.names)
        self.uses_addresses_as_handles = is_each_input_a_group and all(map(_starts_at_address, self.groups))

    @cached_property
    def byte_ranges(self) -> list[tuple[int, int]]:
        """The start and the end of each input's bytes, counted from its first element."""
        return [tensor.relative_byte_range for tensor in self.descriptions]

    def _add_pools(self, members: dict[int, Tensor], signature: Signature) -> None:
        self.has_written_inputs = True
        self.is_all_in_buffer = False
        for index in members:
            if self.names[index] not in signature.row_hints:
                raise Unsupported(
                    f"{self.names[index]} shares memory with a tensor that has Arg(rows=...), and has none"
                )
            self.pool_indices.append(index)

    def _add_group(self, group: InputGroup) -> None:
        self.groups.append(group)
        self.has_written_inputs |= group.is_declared_written
        if type(group) is HostGroup:
            self.buffer_bytes = group.needed_buffer_bytes
        else:
            self.is_all_in_buffer = False

    def _make_group(self, members: dict[int, Tensor]) -> InputGroup:
        """Return the kind of group that copies these inputs quickest. `members` has them by their index.

        The span is copied on its device, or into the buffer. If neither is possible, each tensor is rebuilt from its
        values.
        """
        first, *others = members.values()
        number = len(self.groups)
        has_elements = first.count > 0
        if has_elements and all(tensor.framework == first.framework for tensor in others):
            can_view_device_memory = first.device != "cpu" and hasattr(adapters.load(first.framework), "bytes_around")
            if can_view_device_memory:
                return DeviceGroup(members, number, self._is_below_autograd)
            if first.device == "cpu" and allows_raw_access(first.framework):
                return self._make_group_on_host(members, number)
        return RebuiltGroup(members, self.names, self._is_below_autograd)

    def _make_group_on_host(self, members: dict[int, Tensor], number: int) -> InputGroup:
        group = HostGroup(members, number, self.buffer_bytes, self._is_below_autograd)
        if group.span_bytes <= _SMALL_SPAN:
            return group
        if group.span_bytes > _MAX_SPAN_PER_BYTE * sum(tensor.nbytes for tensor in members.values()):
            return RebuiltGroup(members, self.names, self._is_below_autograd)
        if group.span_bytes >= LARGE_GROUP_BYTES and not group.is_declared_written and self._can_add_large_group():
            return LargeHostGroup(members, number, free_position=0, is_below_autograd=self._is_below_autograd)
        return group

    def _can_add_large_group(self) -> bool:
        """Return whether another input may be a `LargeHostGroup`. A call can have only one.

        Such a group never looks at the program's tensor after copying it. A custom op, which a user has registered with
        a framework, may write more inputs than it declares, and such a write would go unseen.
        """
        is_custom_op = self._op.declares_writes and not adapters.is_builtin(self._op.name)
        return not (is_custom_op or any(isinstance(group, LargeHostGroup) for group in self.groups))


def _starts_at_address(group: InputGroup) -> bool:
    return isinstance(group, HostGroup) and group.start_from_first_member == 0


def _group_by_shared_memory(tensors: dict[str, Tensor]) -> list[dict[int, Tensor]]:
    """Return the tensors of each group, by their index among all."""
    groups: dict[str, dict[int, Tensor]] = {}
    for index, (name, tensor) in enumerate(tensors.items()):
        if tensor.unsupported:  # This names its kind, such as "a nested tensor".
            raise Unsupported(f"{name} is {tensor.unsupported}, which cannot be copied")
        groups.setdefault(tensor.group or name, {})[index] = tensor  # `group` names the tensor whose memory it shares
    return list(groups.values())
