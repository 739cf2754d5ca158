"""Deciding how the inputs of a signature are copied.

A signature describes a call's inputs without their values. A *group* is those inputs that share memory, or one input by
itself. A *pool* is a large input of which a call touches only some rows, such as a paged KV cache. It is never copied.

An adapter has `new_view` if its framework's tensors on the host may be read and written through their addresses, and
`bytes_around` if it can view memory on a device as bytes.

`signature.row_hints` has the names of the pools. A `Tensor` is a description, whose `count` is its number of elements.
A `HostGroup` is copied into one reused *buffer*, a `DeviceGroup` on its device, and a `RebuiltGroup` by reading its
values and making new tensors. A group's *span* is the bytes from its lowest element to its highest.
"""

from optrace.live.judging.groups import DeviceGroup, HostGroup, InputGroup, RebuiltGroup
from optrace.live.judging.large_group import LARGE_GROUP_BYTES, LargeHostGroup
from optrace.model.errors import Unsupported
from optrace.model.record import Tensor
from optrace.recording.signature.signatures import Signature
from optrace.runtime import adapters

# A group is not copied with the gaps between its elements if that takes more than this many times its own bytes.
_MOST_SPAN_PER_BYTE = 3
_SMALL_SPAN = 1 << 20


class InputLayout:
    """The groups and the pools of one signature. Making it raises `Unsupported` if an input cannot be copied."""

    def __init__(self, signature: Signature) -> None:
        self.names = list(signature.tensors)
        self.descriptions = list(signature.tensors.values())
        self.extents = [
            tensor.relative_byte_range for tensor in self.descriptions
        ]  # the bytes around each one's first element
        self.groups: list[InputGroup] = []
        self.pools: list[int] = []  # their indices among the inputs
        self.buffer_bytes = 0  # the host memory that one copy of the groups takes, without a `LargeHostGroup`
        # An op that a framework dispatches is called after autograd has dealt with its tensors.
        self._is_below_autograd = signature.op.framework is not None
        # Whether the op surely writes no large input but those that it declares. A custom op may declare too few.
        self.declares_large_writes = signature.op.declares_writes and adapters.is_builtin(signature.op.name)
        for members in _shared_memories(signature.tensors):
            if any(self.names[index] in signature.row_hints for index in members):
                self._add_pools(members, signature)
            else:
                self.groups.append(self._make_group(members))
        self.has_outputs = bool(self.pools) or any(group.is_written for group in self.groups)
        # Whether every copy lies in the one block of `buffer_bytes`.
        self.is_all_in_buffer = not self.pools and all(type(group) is HostGroup for group in self.groups)

    def _add_pools(self, members: dict[int, Tensor], signature: Signature) -> None:
        for index in members:
            if self.names[index] not in signature.row_hints:
                raise Unsupported(
                    f"{self.names[index]} shares memory with a tensor that has Arg(rows=...), and has none"
                )
            self.pools.append(index)

    def _make_group(self, members: dict[int, Tensor]) -> InputGroup:
        """Return the group that copies these inputs quickest: on their device, in the buffer, or by building them."""
        first = next(iter(members.values()))
        adapter = adapters.load(first.framework)
        is_uniform = all(tensor.framework == first.framework for tensor in members.values())
        number = len(self.groups)
        if is_uniform and first.count and first.device != "cpu" and hasattr(adapter, "bytes_around"):
            return DeviceGroup(members, number, self._is_below_autograd)
        if is_uniform and first.count and first.device == "cpu" and hasattr(adapter, "new_view"):
            group = HostGroup(members, number, self.buffer_bytes, self._is_below_autograd)
            if group.size <= max(_SMALL_SPAN, _MOST_SPAN_PER_BYTE * sum(tensor.nbytes for tensor in members.values())):
                return self._place_on_host(group, number)
        return RebuiltGroup(members, self.names, self._is_below_autograd)

    def _place_on_host(self, group: HostGroup, number: int) -> HostGroup:
        """Make room for the group's copy. The first large one that is only read is replaced by a `LargeHostGroup`."""
        is_large_and_only_read = group.size >= LARGE_GROUP_BYTES and not group.is_written
        if is_large_and_only_read and not any(isinstance(other, LargeHostGroup) for other in self.groups):
            return LargeHostGroup(group.members, number, 0, self._is_below_autograd)
        self.buffer_bytes = group.end
        return group


def _shared_memories(tensors: dict[str, Tensor]) -> list[dict[int, Tensor]]:
    """Return the tensors of each group, by their index among all."""
    groups: dict[str, dict[int, Tensor]] = {}
    for index, (name, tensor) in enumerate(tensors.items()):
        if tensor.unsupported:  # This names its kind, such as "a nested tensor".
            raise Unsupported(f"{name} is {tensor.unsupported}, which cannot be copied")
        groups.setdefault(tensor.group or name, {})[index] = tensor  # `group` names the tensor whose memory it shares
    return list(groups.values())
