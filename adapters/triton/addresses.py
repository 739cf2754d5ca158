"""Recording addresses that a Triton kernel gets as integers, such as a table of `data_ptr()` values.

An address means nothing in another process. So the *case*, which is the recorded launch, keeps the offset in bytes and
the *target*: the tensor into which the address points. At replay the targets are rebuilt, and the kernel gets their new
addresses. A *live* tensor is one that exists in this process.

An integer looks like an address if it lies in the range that addresses have. An argument is recorded with targets only
if each such integer in it points into a live tensor, so large seeds and hashes stay as they are. Otherwise the case
keeps the integers themselves. Any real address among them is then *stale* at replay: it points into no tensor.
"""

import gc
import sys
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from optrace import Unsupported, register_type
from optrace.adapter_api import BoundedCache
from optrace.model.protocols import Array

_ADDRESSES = range(1 << 32, 1 << 57)  # the integers that look like addresses
_HOST_ADDRESSES = range(1 << 22, 1 << 57)  # the same in a tensor on the CPU, whose heap may start this low
_UNMISTAKABLE_ADDRESSES = range(1 << 40, 1 << 57)  # No index or size is this large.
_TABLE_DTYPES = ("int64", "uint64")  # A tensor of these dtypes may be a table of addresses.

# The tensors and integers that are known to have no stale address. Remembering them keeps the slow check out of
# launches that a benchmark times. A `BoundedCache` is a dict that is emptied when it is full.
_checked_tensors: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by their `id`
_rebuilt_addresses: BoundedCache[int, bool] = BoundedCache(4096)


class _TargetSpan(NamedTuple):
    """A live tensor, the address of its first element, and the address after its last."""

    start: int
    end: int
    tensor: Any


@dataclass(frozen=True)
class AddressArgument:
    """A wrapper for a kernel's argument that has addresses: an integer, or a tensor of integers."""

    original: Any
    fields: dict[str, Any]  # what a case keeps in place of the original: the targets and the offsets


def register_address_type() -> None:
    """Teach optrace to record an `AddressArgument`, and to rebuild the integer or the tensor from it."""
    # It takes the class, a function that gives what to record, a function that undoes that, and a name for case files.
    register_type(AddressArgument, lambda argument: argument.fields, _rebuild, "triton.addresses")


def wrap_addresses(value: Any) -> Any:
    """Return a kernel's argument, with an `AddressArgument` in place of each part of it that has addresses."""
    if type(value) is tuple:
        return tuple(map(wrap_addresses, value))
    integers = _integers_in(value)
    if integers is None:
        return value
    spans = _find_targets(_within(integers, _address_range(value)))
    return AddressArgument(value, _fields_to_record(value, integers, spans)) if spans else value


def unwrap_addresses(value: Any) -> Any:
    """Return the argument that `wrap_addresses` was given."""
    if type(value) is tuple:
        return tuple(map(unwrap_addresses, value))
    return value.original if type(value) is AddressArgument else value


def has_stale_addresses(value: Any) -> bool:
    """Return whether a kernel's argument has integers that look like addresses, but point into no live tensor."""
    if type(value) is tuple:
        return any(map(has_stale_addresses, value))
    is_known = value in _rebuilt_addresses if type(value) is int else id(value) in _checked_tensors
    integers = None if is_known else _integers_in(value)
    if integers is None:
        return False
    addresses = _within(integers, _UNMISTAKABLE_ADDRESSES)
    if addresses and not _find_targets(addresses):
        return True
    if type(value) is not int:
        _checked_tensors[id(value)] = value
    return False


def tensor_at(address: int) -> Any:
    """Return a tensor that starts at this address, or None.

    It is a live tensor, or the part of a contiguous live tensor from this address to its end.
    """
    span = _find_targets([address]).get(address)
    if span is None:
        return None
    if span.start == address:
        return span.tensor
    skipped_elements, spare_bytes = divmod(address - span.start, span.tensor.itemsize)
    if not span.tensor.is_contiguous() or spare_bytes:
        return None
    return span.tensor.detach().view(-1)[skipped_elements:]


def _tensor_classes() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    return (torch.Tensor, torch.nn.Parameter) if torch else ()


def _integers_in(value: Any) -> Array | None:
    """Return the values of an integer that looks like an address, or of a tensor of 64-bit integers, or else None."""
    if type(value) is int:
        return np.array(value) if value in _ADDRESSES else None
    if type(value) not in _tensor_classes() or _dtype_name(value) not in _TABLE_DTYPES:
        return None
    if value.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing():
        return None  # A read would break the CUDA graph.
    try:
        return np.asarray(value.to("cpu", copy=True))
    except (RuntimeError, TypeError):  # It has no values, or its device has failed. The launch will raise too.
        return None


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _address_range(value: Any) -> range:
    return _HOST_ADDRESSES if type(value) is not int and value.is_cpu else _ADDRESSES


def _within(integers: Array, bounds: range) -> list[int]:
    within: list[int] = integers[(integers >= bounds.start) & (integers < bounds.stop)].tolist()
    return within


def _find_targets(addresses: list[int]) -> dict[int, _TargetSpan]:
    """Return the span of the largest live tensor around each address. If any address has none, return `{}`."""
    spans = _outermost_spans() if addresses else []
    targets = {}
    for address in addresses:
        position = bisect_right(spans, address, key=lambda span: span.start) - 1
        if position < 0 or address >= spans[position].end:
            return {}
        targets[address] = spans[position]
    return targets


def _outermost_spans() -> list[_TargetSpan]:
    """Return the spans of the live tensors in order of address, without those that lie inside another."""
    classes = _tensor_classes()
    spans = []
    for candidate in gc.get_referrers(*classes):  # Each instance refers to its class.
        if type(candidate) in classes:
            with suppress(RuntimeError):  # A sparse or a traced tensor has no address.
                start = candidate.data_ptr()
                spans.append(_TargetSpan(start, start + _span_bytes(candidate), candidate))
    outermost: list[_TargetSpan] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end, span.tensor._is_view())):
        if span.start and (not outermost or span.end > outermost[-1].end):
            outermost.append(span)
    return outermost


def _span_bytes(tensor: Any) -> int:
    """Return the number of bytes from a tensor's first element to the end of its last."""
    if not tensor.numel():
        return 0
    last_element = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last_element + 1) * tensor.itemsize)


def _fields_to_record(value: Any, integers: Array, spans: dict[int, _TargetSpan]) -> dict[str, Any]:
    """Return what a case keeps of an argument, given its integers and the span around each address among them.

    `entries` has an item for each integer. For an address, that is its target's index in `targets`, and an offset.
    """
    targets = {span.start: span.tensor for span in spans.values()}
    numbers = {start: number for number, start in enumerate(targets)}
    entries = []
    for integer in integers.ravel().tolist():
        span = spans.get(integer)
        entries.append(integer if span is None else [numbers[span.start], integer - span.start])
    fields: dict[str, Any] = {"targets": list(targets.values()), "entries": entries}
    if type(value) is not int:
        fields |= {"dtype": _dtype_name(value), "shape": list(value.shape), "strides": list(value.stride())}
    return fields


def _rebuild(fields: dict[str, Any]) -> Any:
    """Return the integer or the tensor of integers, with the addresses of the rebuilt targets.

    A tensor also gets the attribute `targets`, which lists those targets.
    """
    targets = fields["targets"]
    if not all(type(target) in _tensor_classes() for target in targets):
        raise Unsupported("addresses can be rebuilt only for PyTorch's tensors")
    integers = [_integer_of(entry, targets) for entry in fields["entries"]]
    if "shape" not in fields:
        _rebuilt_addresses.put(integers[0], True)
        return integers[0]
    torch = sys.modules["torch"]
    values = torch.tensor(integers, dtype=torch.uint64 if fields["dtype"] == "uint64" else torch.int64)
    table = torch.empty_strided(fields["shape"], fields["strides"], dtype=values.dtype, device=targets[0].device)
    table.copy_(values.reshape(table.shape))
    table.targets = targets
    _checked_tensors[id(table)] = table
    return table


def _integer_of(entry: int | list[int], targets: list[Any]) -> int:
    """Return the integer that an item of `entries` stands for."""
    if isinstance(entry, int):
        return entry
    number, offset = entry
    if not 0 <= offset < _span_bytes(targets[number]):
        raise Unsupported("an address lies outside the tensor that it should point into")
    return int(targets[number].data_ptr() + offset)
