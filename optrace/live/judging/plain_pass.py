"""The quick test of whether a run plainly passes. It never fails one: whatever it cannot pass goes to replay's judge.

A run passes plainly if its results and its inputs have the expected bits. Its outputs may also be floats that are so
near the expected ones that the judge would certainly pass them. On a device, that is found out on the device.

A *fingerprint* is a hashable summary of a tensor without its values, and a walk collects the tensors in a result. A
*live* tensor is a framework's own object. A *group* is those inputs that share memory, or one input by itself. A *pool*
is a large input of which a call touches only some rows. An *overrun* is a write just outside an input.

`walk.scan` returns a *key* for each value: a hashable summary of it, without tensors' values. `locate` returns a
tensor's fingerprint and address. A `FunctionRun` has the tensors that one function was `given`, the `handles` that
stand for each group's memory, and the tensors that it `stored` in its arguments. `changed_groups` are those that the
program's run may have written, and `differing_groups` those that a run left unlike the program's. `has_moved` says that
an input got other memory or another shape. A *share* is an error relative to the size of the values.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias, cast

from optrace.live.judging.assessing import passes_without_evidence
from optrace.live.judging.groups import compare_memory
from optrace.live.judging.layout import InputLayout
from optrace.live.judging.runs import CallRuns, FunctionRun
from optrace.metrics.default.tolerance import accumulates_in, limits_of
from optrace.model.dtypes import DTYPES, DType
from optrace.model.protocols import DeviceWatching
from optrace.model.record import JsonNode, Tensor
from optrace.runtime import adapters
from optrace.runtime.bounded_cache import BoundedCache
from optrace.runtime.flatten import ArgumentScanner, CacheKey
from optrace.runtime.key_to_json import to_node
from optrace.runtime.types import type_cache

# What a plain pass needs: the expected bits; or values about which the judge would have no doubt; or values that it
# would pass, though it might note that they have more rounding error than the expected ones.
Demand: TypeAlias = Literal["same bits", "no doubt", "a pass"]
# Takes the actual and the expected live tensor, and then their addresses. False decides nothing.
_TensorTest: TypeAlias = Callable[[Any, Any, int, int], bool]

# Two results of 16 bits that were each rounded once differ in few elements. Truncation changes half of them.
_MEAN_SHARE_IN_16_BITS = 0.05  # of the dtype's eps
_MEAN_SHARE_OF_LARGEST = 0.09  # Past this, in float32, the judge would ask for a result in float64.

_tests: BoundedCache[tuple[CacheKey, CacheKey, Demand], _TensorTest] = BoundedCache(4096)  # by the two fingerprints


def plainly_passes(
    runs: CallRuns, layout: InputLayout, actual: FunctionRun, expected: FunctionRun, demand: Demand
) -> bool:
    """Return whether the actual run gave what the expected one gave."""
    if actual.overrun or expected.overrun or runs.has_moved or layout.pools:
        return False
    if actual.result is None and not runs.changed_groups:
        return False  # There is nothing to compare, which is no pass.
    if not (
        _is_same_new_tensor(layout, actual, expected, demand) or _have_same_results(layout, actual, expected, demand)
    ):
        return False
    for number in {*actual.differing_groups, *expected.differing_groups}:  # The others are as the program left them.
        group = layout.groups[number]
        if not group.are_equal(actual.handles[number], expected.handles[number]):
            is_one_output = group.is_written and len(group.members) == 1
            index = next(iter(group.members))
            if not is_one_output or not are_plainly_alike(actual.given[index], expected.given[index], demand):
                return False
    return True


def _is_same_new_tensor(layout: InputLayout, actual: FunctionRun, expected: FunctionRun, demand: Demand) -> bool:
    """Return whether each run gave just one new tensor, and those pass a test that was chosen for earlier ones.

    This is the usual case, and takes a third of the time of `_have_same_results`. False decides nothing.
    """
    live, expected_live = actual.result, expected.result
    info = type_cache.get(type(live))  # It has `locate` if this is a class of tensors that has been met before.
    if (
        info is None
        or info.key_and_address_of is None
        or type(expected_live) is not type(live)
        or actual.stored
        or expected.stored
    ):
        return False
    key, address = info.key_and_address_of(live)
    expected_key, expected_address = info.key_and_address_of(expected_live)
    test = _tests.get((key, expected_key, demand))
    if test is None or input_around(address, layout, actual) is not None:
        return False
    return test(live, expected_live, address, expected_address)


def _have_same_results(layout: InputLayout, actual: FunctionRun, expected: FunctionRun, demand: Demand) -> bool:
    actual_walk, expected_walk = ArgumentScanner(), ArgumentScanner()
    has_stored = bool(actual.stored or expected.stored)
    (actual_key,) = actual_walk.scan([(actual.result, actual.stored) if has_stored else actual.result])
    (expected_key,) = expected_walk.scan([(expected.result, expected.stored) if has_stored else expected.result])
    tensors, expected_tensors = actual_walk.tensors, expected_walk.tensors
    keys = _pair_fingerprints(actual_key, expected_key)
    if keys is None:
        return False
    for position, (key, expected_key) in enumerate(keys):
        live, expected_live, address = tensors[position], expected_tensors[position], actual_walk.addresses[position]
        index = input_around(address, layout, actual)
        if index is not None:  # An input that both runs return is compared with the other inputs.
            if live is not actual.given[index] or expected_live is not expected.given[index]:
                return False
            continue
        test = _tests.get((key, expected_key, demand)) or _tests.put(
            (key, expected_key, demand), _choose_test(live, expected_live, demand)
        )
        if not test(live, expected_live, address, expected_walk.addresses[position]):
            return False
    return True


def _pair_fingerprints(actual: CacheKey, expected: CacheKey) -> list[tuple[CacheKey, CacheKey]] | None:
    """Return the fingerprints of each pair of tensors in two results, or None if the results differ in anything else.

    A result's key is a tensor's fingerprint, a plain value, or a tuple of a tag and more keys.
    """
    if _is_fingerprint(actual) and _is_fingerprint(expected):
        return [(actual, expected)]
    if type(actual) is not tuple or type(expected) is not tuple:
        return [] if actual == expected and actual != "unknown" else None  # That tag marks what cannot be compared.
    if len(actual) != len(expected):
        return None
    pairs = []
    for part, expected_part in zip(actual, expected, strict=True):
        found = _pair_fingerprints(part, expected_part)
        if found is None:
            return None
        pairs += found
    return pairs


def _is_fingerprint(key: CacheKey) -> bool:
    return type(key) is tuple and bool(key) and isinstance(key[0], type)  # It starts with the tensor's class.


def _outline(key: CacheKey) -> JsonNode:
    """Return a result's structure and its plain values as JSON, without anything about its tensors."""
    return to_node(key, name_tensor=lambda path: "")


def input_around(address: int, layout: InputLayout, run: FunctionRun) -> int | None:
    """Return the index of an input of the run in whose memory this address lies, or None."""
    buffer = run.buffer
    if buffer is not None and layout.is_all_in_buffer and not 0 <= address - buffer.address < buffer.size:
        return None
    walk = ArgumentScanner()
    walk.scan(run.given)
    for index, (start, (low, high)) in enumerate(zip(walk.addresses, layout.extents, strict=True)):
        if low <= address - start < high:
            return index
    return None


def have_same_form(first: Any, second: Any) -> bool:
    """Return whether two results have the same structure, dtypes and shapes."""
    forms = []
    for result in (first, second):
        walk = ArgumentScanner()
        walk.omits_numbers_and_strings = True
        (key,) = walk.scan([result])
        tensors = map(adapters.describe, walk.tensors)
        forms.append((_outline(key), [(tensor.dtype, tensor.shape) for tensor in tensors]))
    return forms[0] == forms[1]


def are_plainly_alike(actual: Any, expected: Any, demand: Demand) -> bool:
    """Return whether a live tensor plainly passes for the expected one."""
    walk = ArgumentScanner()
    walk.scan((actual, expected))
    return _choose_test(actual, expected, demand)(actual, expected, *walk.addresses)


def _choose_test(actual: Any, expected: Any, demand: Demand) -> _TensorTest:
    """Return the test for all live tensors that are described as these two are."""
    tensor, other = adapters.describe(actual), adapters.describe(expected)
    adapter = adapters.load(tensor.framework)
    if tensor.unsupported or other.unsupported or _form_of(tensor) != _form_of(other):
        return _leave_to_judge
    if tensor.has_other_strides_than(other):  # The judge has a note for that.
        return _leave_to_judge
    if not tensor.count:
        return lambda *_: True
    if tensor.device != "cpu" and hasattr(adapter, "error_shares"):
        return partial(_is_near_on_device, cast("DeviceWatching", adapter), DTYPES[tensor.dtype], demand)
    has_no_gaps = tensor.relative_byte_range == other.relative_byte_range == (0, tensor.nbytes)
    if tensor.device == "cpu" and has_no_gaps and hasattr(adapter, "new_view"):
        return partial(_is_near_on_host, tensor.nbytes, demand)
    return _leave_to_judge


def _form_of(tensor: Tensor) -> tuple[object, ...]:
    value_traits = [trait for trait in tensor.traits if trait in ("conj", "neg", "big_endian")]
    return tensor.framework, tensor.device, tensor.dtype, tensor.shape, value_traits


def _leave_to_judge(*_: Any) -> bool:
    return False


def _is_near_on_host(
    size: int, demand: Demand, actual: Any, expected: Any, address: int, expected_address: int
) -> bool:
    """Return whether two tensors of `size` bytes have the same bits, or else leave the judge of values in no doubt."""
    if not (address and expected_address):
        return False
    if not compare_memory(address, expected_address, size):
        return True
    return demand != "same bits" and passes_without_evidence(actual, expected, looks_for_notes=demand == "no doubt")


def _is_near_on_device(
    adapter: DeviceWatching, dtype: DType, demand: Demand, actual: Any, expected: Any, *_: int
) -> bool:
    """Return whether each error, and their mean, are far below all the limits of the default criterion."""
    if adapter.have_same_bits(actual, expected):
        return True
    if demand == "same bits" or dtype.kind != "float" or dtype.size < 2:
        return False
    if accumulates_in(dtype):  # float32 or float64
        most_share = limits_of(dtype).many_line_bias  # the strictest of its limits
        most_mean_share = _MEAN_SHARE_OF_LARGEST * most_share
    else:
        most_share = dtype.eps  # the distance between neighbouring values
        most_mean_share = _MEAN_SHARE_IN_16_BITS * dtype.eps
    shares = adapter.error_shares(actual, expected)
    # An error of 1 or more may be one between whole numbers, which may have to be exact.
    return shares.largest_share <= most_share and shares.mean_share <= most_mean_share and shares.largest_error < 1
