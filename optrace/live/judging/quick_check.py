"""The quick check of a kernel's run. It never fails one: whatever it cannot pass goes to replay's judge.

A run passes if its results and its inputs have the expected bits. Its outputs may also be floats that are so near the
expected ones that the judge would certainly pass them. On a device, that is found out on the device.

A *live* tensor is a framework's own object. A *key* is a hashable summary of a result without its tensors' values, and
a scanner makes one while it collects those tensors. A *group* is those inputs that share memory, or one input by
itself. A *share* is an error relative to the size of the values.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias, cast

from optrace.live.judging.assessing import passes_without_evidence
from optrace.live.judging.groups import compare_memory
from optrace.live.judging.layout import InputLayout
from optrace.live.judging.runs import CallRuns, FunctionRun
from optrace.live.live_values import allows_raw_access
from optrace.metrics.default.tolerance import accumulates_in, limits_of
from optrace.model.dtypes import DTYPES, DType
from optrace.model.protocols import DeviceWatching
from optrace.model.record import JsonNode, Tensor
from optrace.runtime import adapters
from optrace.runtime.bounded_cache import BoundedCache
from optrace.runtime.flatten import ArgumentScanner, CacheKey
from optrace.runtime.key_to_json import to_node
from optrace.runtime.types import type_cache

# What the quick check demands: the expected bits; or values about which the judge would have no doubt; or values that
# it would pass, though it might note that they have more rounding error than the expected ones.
Closeness: TypeAlias = Literal["same bits", "no doubt", "a pass"]
# Takes the actual and the expected live tensor, and then their addresses. False decides nothing.
_TensorTest: TypeAlias = Callable[[Any, Any, int, int], bool]

# Two results of 16 bits that were each rounded once differ in few elements. Truncation changes half of them.
_MEAN_SHARE_IN_16_BITS = 0.05  # of the dtype's eps
_MEAN_SHARE_OF_LARGEST = 0.09  # Past this, in float32, the judge would ask for a result in float64.

_tests: BoundedCache[tuple[CacheKey, CacheKey, Closeness], _TensorTest] = BoundedCache(4096)  # by the two keys


def passes_quick_check(runs: CallRuns, actual: FunctionRun, expected: FunctionRun, closeness: Closeness) -> bool:
    """Return whether the actual run clearly gave what the expected one gave."""
    layout = runs.layout
    if actual.overrun_message or expected.overrun_message or runs.has_reallocated_input or layout.pool_indices:
        return False
    if actual.result is None and not runs.groups_written_by_program:
        return False  # There is nothing to compare, which is no pass.
    is_same_new_tensor = _is_same_new_tensor(layout, actual, expected, closeness)
    if not (is_same_new_tensor or _have_same_results(layout, actual, expected, closeness)):
        return False
    # The other groups are as the program left them, in both runs.
    for number in actual.groups_unlike_programs + expected.groups_unlike_programs:
        group = layout.groups[number]
        if not group.are_equal(actual.memory_handles[number], expected.memory_handles[number]):
            index, *other_indices = group.members
            if other_indices or not group.is_declared_written:
                return False
            if not tensors_pass_quick_check(actual.input_tensors[index], expected.input_tensors[index], closeness):
                return False
    return True


def _is_same_new_tensor(layout: InputLayout, actual: FunctionRun, expected: FunctionRun, closeness: Closeness) -> bool:
    """Return whether each run gave just one tensor, which is no input, and the two are close.

    This is the usual case, and takes a third of the time of `_have_same_results`. False decides nothing.
    """
    live, expected_live = actual.result, expected.result
    if actual.stored_in_arguments or expected.stored_in_arguments or type(expected_live) is not type(live):
        return False
    type_info = type_cache.get(type(live))
    if type_info is None or type_info.key_and_address_of is None:  # It is no class of tensors that was met before.
        return False
    key, address = type_info.key_and_address_of(live)
    expected_key, expected_address = type_info.key_and_address_of(expected_live)
    test = _tests.get((key, expected_key, closeness))
    if test is None or index_of_input_at(address, layout, actual) is not None:
        return False
    return test(live, expected_live, address, expected_address)


def _have_same_results(layout: InputLayout, actual: FunctionRun, expected: FunctionRun, closeness: Closeness) -> bool:
    actual_scanner, expected_scanner = ArgumentScanner(), ArgumentScanner()
    outputs, expected_outputs = actual.result, expected.result
    if actual.stored_in_arguments or expected.stored_in_arguments:
        outputs = (outputs, actual.stored_in_arguments)
        expected_outputs = (expected_outputs, expected.stored_in_arguments)
    (actual_key,) = actual_scanner.scan([outputs])
    (expected_key,) = expected_scanner.scan([expected_outputs])
    tensors, expected_tensors = actual_scanner.tensors, expected_scanner.tensors
    keys = _pair_tensor_keys(actual_key, expected_key)
    if keys is None:
        return False
    for position, (key, expected_key) in enumerate(keys):
        live, expected_live, address = tensors[position], expected_tensors[position], actual_scanner.addresses[position]
        index = index_of_input_at(address, layout, actual)
        if index is not None:  # An input that both runs return is compared with the other inputs.
            if live is not actual.input_tensors[index] or expected_live is not expected.input_tensors[index]:
                return False
            continue
        test = _tests.get((key, expected_key, closeness)) or _tests.put(
            (key, expected_key, closeness), _choose_test(live, expected_live, closeness)
        )
        if not test(live, expected_live, address, expected_scanner.addresses[position]):
            return False
    return True


def _pair_tensor_keys(actual: CacheKey, expected: CacheKey) -> list[tuple[CacheKey, CacheKey]] | None:
    """Return the keys of each pair of tensors in two results, or None if the results differ in anything else.

    A result's key is that of a tensor, or a plain value, or a tuple of a tag and more keys.
    """
    if _is_key_of_tensor(actual) and _is_key_of_tensor(expected):
        return [(actual, expected)]
    if type(actual) is not tuple or type(expected) is not tuple:
        return [] if actual == expected and actual != "unknown" else None  # That tag marks what cannot be compared.
    if len(actual) != len(expected):
        return None
    pairs = []
    for part, expected_part in zip(actual, expected, strict=True):
        pairs_in_part = _pair_tensor_keys(part, expected_part)
        if pairs_in_part is None:
            return None
        pairs += pairs_in_part
    return pairs


def _is_key_of_tensor(key: CacheKey) -> bool:
    return type(key) is tuple and bool(key) and isinstance(key[0], type)  # It starts with the tensor's class.


def _outline(key: CacheKey) -> JsonNode:
    """Return a result's structure and its plain values as JSON, without anything about its tensors."""
    return to_node(key, name_tensor=lambda path: "")


def index_of_input_at(address: int, layout: InputLayout, run: FunctionRun) -> int | None:
    """Return the index of an input of the run in whose memory this address lies, or None."""
    buffer = run.copy_buffer
    if buffer is not None and layout.is_all_in_buffer and not 0 <= address - buffer.address < buffer.size:
        return None
    scanner = ArgumentScanner()
    scanner.scan(run.input_tensors)
    for index, (start, (low, high)) in enumerate(zip(scanner.addresses, layout.byte_ranges, strict=True)):
        if low <= address - start < high:
            return index
    return None


def have_same_form(first: Any, second: Any) -> bool:
    """Return whether two results have the same structure, dtypes and shapes."""
    forms = []
    for result in (first, second):
        scanner = ArgumentScanner()
        scanner.omits_numbers_and_strings = True
        (key,) = scanner.scan([result])
        tensors = map(adapters.describe, scanner.tensors)
        forms.append((_outline(key), [(tensor.dtype, tensor.shape) for tensor in tensors]))
    return forms[0] == forms[1]


def tensors_pass_quick_check(actual: Any, expected: Any, closeness: Closeness) -> bool:
    """Return whether a live tensor is clearly as close to the expected one as is demanded."""
    scanner = ArgumentScanner()
    scanner.scan((actual, expected))
    return _choose_test(actual, expected, closeness)(actual, expected, *scanner.addresses)


def _choose_test(actual: Any, expected: Any, closeness: Closeness) -> _TensorTest:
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
        return partial(_is_near_on_device, cast("DeviceWatching", adapter), DTYPES[tensor.dtype], closeness)
    has_no_gaps = tensor.relative_byte_range == other.relative_byte_range == (0, tensor.nbytes)
    if tensor.device == "cpu" and has_no_gaps and allows_raw_access(tensor.framework):
        return partial(_is_near_on_host, tensor.nbytes, closeness)
    return _leave_to_judge


def _form_of(tensor: Tensor) -> tuple[object, ...]:
    value_traits = [trait for trait in tensor.traits if trait in ("conj", "neg", "big_endian")]
    return tensor.framework, tensor.device, tensor.dtype, tensor.shape, value_traits


def _leave_to_judge(*_: Any) -> bool:
    return False


def _is_near_on_host(
    size: int, closeness: Closeness, actual: Any, expected: Any, address: int, expected_address: int
) -> bool:
    """Return whether two tensors of `size` bytes have the same bits, or else leave the judge of values in no doubt."""
    if not (address and expected_address):
        return False
    if not compare_memory(address, expected_address, size):
        return True
    return closeness != "same bits" and passes_without_evidence(
        actual, expected, looks_for_notes=closeness == "no doubt"
    )


def _is_near_on_device(
    adapter: DeviceWatching, dtype: DType, closeness: Closeness, actual: Any, expected: Any, *_: int
) -> bool:
    """Return whether each error, and their mean, are far below all the limits of the default criterion."""
    if adapter.have_same_bits(actual, expected):
        return True
    if closeness == "same bits" or dtype.kind != "float" or dtype.size < 2:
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
