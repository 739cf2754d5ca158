"""The quick check of a kernel's run. It passes runs that are clearly right, and never fails one.

A run passes if its results, and its inputs afterwards, have the expected bits. Floats also pass if they are very near
the expected ones. Tensors on a device are compared on that device. So False from any test here means only "not sure".
The run then goes to the *judge*: the full, slower comparison that `optrace replay` uses.

A *live* tensor is a framework's own object. A *key* is a hashable summary of a result without its tensors' values. An
`ArgumentScanner` makes keys, and collects the tensors and their addresses. A *group* is those inputs that share memory,
or one input by itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias, cast

from optrace.live.judging.assessing import passes_without_extra_runs
from optrace.live.judging.groups import compare_memory
from optrace.live.judging.layout import InputLayout
from optrace.live.judging.runs import CallRuns, FunctionRun
from optrace.live.live_values import allows_raw_access
from optrace.metrics.default.tolerance import is_float32_or_wider, rounding_limits
from optrace.model.dtypes import DTYPES, DType
from optrace.model.protocols import DeviceWatching
from optrace.model.record import JsonNode, Tensor
from optrace.runtime import adapters
from optrace.runtime.bounded_cache import BoundedCache
from optrace.runtime.flatten import ArgumentScanner, CacheKey
from optrace.runtime.key_to_json import to_node
from optrace.runtime.types import type_cache

# What the quick check demands. "same bits": exactly the expected bits. "no doubt": values that the judge would pass
# without any remark. "a pass": values that it would pass, perhaps with a note that they have more rounding error than
# the expected ones.
Closeness: TypeAlias = Literal["same bits", "no doubt", "a pass"]
# A test takes the runs of a call, the actual and the expected live tensor, and then the addresses of those two.
_TensorTest: TypeAlias = Callable[[CallRuns, Any, Any, int, int], bool]

# This limit on the mean relative error is a fraction of the dtype's eps. Two 16-bit results that were each rounded once
# differ in few elements. A kernel that truncates changes half of them.
_MAX_MEAN_ERROR_IN_16_BITS = 0.05
# This one, for float32 and float64, is a fraction of the limit on the largest relative error. Past it, in float32, the
# judge would ask for a run in float64.
_MAX_MEAN_ERROR_IN_WIDE_FLOATS = 0.09
# If a result differs from an input by a smaller share than this, the limits above could hide a wrong change.
_MAX_SMALL_CHANGE = 1 / 4

# the test for each pair of an actual and an expected tensor, by their keys
_tests: BoundedCache[tuple[CacheKey, CacheKey, Closeness], _TensorTest] = BoundedCache(4096)


def passes_quick_check(runs: CallRuns, actual: FunctionRun, expected: FunctionRun, closeness: Closeness) -> bool:
    """Return whether the actual run clearly gave what the expected one gave."""
    layout = runs.layout
    # A pool is a large input of which the call touches only some rows. Only the judge compares those rows.
    if actual.overrun_message or expected.overrun_message or runs.has_reallocated_input or layout.pool_indices:
        return False
    if actual.result is None and not runs.groups_written_by_program:
        return False  # There is nothing to compare, which is no pass.
    are_close_tensors = _are_close_single_tensors(runs, actual, expected, closeness)
    if not (are_close_tensors or _have_close_results(runs, actual, expected, closeness)):
        return False
    # Compare the inputs. A group in neither list has, in both runs, the bits that the program's own run left in it.
    for number in actual.groups_differing_from_program + expected.groups_differing_from_program:
        group = layout.groups[number]
        if not group.are_equal(actual.memory_handles[number], expected.memory_handles[number]):
            index, *other_indices = group.members
            if other_indices or not group.is_declared_written:
                return False
            if not tensors_pass_quick_check(
                runs, actual.input_tensors[index], expected.input_tensors[index], closeness
            ):
                return False
    return True


def _are_close_single_tensors(runs: CallRuns, actual: FunctionRun, expected: FunctionRun, closeness: Closeness) -> bool:
    """Return whether each run gave just one tensor, which is not an input, and the two are close.

    This is the usual case, and takes a third of the time of `_have_close_results`.
    """
    live, expected_live = actual.result, expected.result
    if actual.stored_in_arguments or expected.stored_in_arguments or type(expected_live) is not type(live):
        return False
    type_info = type_cache.get(type(live))
    if type_info is None or type_info.key_and_address_of is None:  # It is not a known class of tensors.
        return False
    key, address = type_info.key_and_address_of(live)
    expected_key, expected_address = type_info.key_and_address_of(expected_live)
    test = _tests.get((key, expected_key, closeness))
    if test is None or index_of_input_at(address, runs.layout, actual) is not None:
        return False
    return test(runs, live, expected_live, address, expected_address)


def _have_close_results(runs: CallRuns, actual: FunctionRun, expected: FunctionRun, closeness: Closeness) -> bool:
    """Return whether two runs returned close tensors in equal structures, and stored such in their arguments."""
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
        index = index_of_input_at(address, runs.layout, actual)
        if index is not None:  # The result is an input. The caller compares the inputs' values.
            if live is not actual.input_tensors[index] or expected_live is not expected.input_tensors[index]:
                return False
            continue
        test = _tests.get((key, expected_key, closeness)) or _tests.put(
            (key, expected_key, closeness), _choose_test(live, expected_live, closeness)
        )
        if not test(runs, live, expected_live, address, expected_scanner.addresses[position]):
            return False
    return True


def _pair_tensor_keys(actual: CacheKey, expected: CacheKey) -> list[tuple[CacheKey, CacheKey]] | None:
    """Return the keys of each pair of tensors in two results, or None if the results differ in anything else.

    A result's key is a tensor's key, or a plain value, or a tuple of a word for the kind of value and more keys.
    """
    if _is_key_of_tensor(actual) and _is_key_of_tensor(expected):
        return [(actual, expected)]
    if type(actual) is not tuple or type(expected) is not tuple:
        return [] if actual == expected and actual != "unknown" else None  # That word marks a value of unknown kind.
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


def _structure_without_tensors(key: CacheKey) -> JsonNode:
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
        forms.append((_structure_without_tensors(key), [(tensor.dtype, tensor.shape) for tensor in tensors]))
    return forms[0] == forms[1]


def tensors_pass_quick_check(runs: CallRuns, actual: Any, expected: Any, closeness: Closeness) -> bool:
    """Return whether a live tensor is clearly as close to the expected one as `closeness` demands."""
    scanner = ArgumentScanner()
    scanner.scan((actual, expected))
    return _choose_test(actual, expected, closeness)(runs, actual, expected, *scanner.addresses)


def _choose_test(actual: Any, expected: Any, closeness: Closeness) -> _TensorTest:
    """Return the test for all pairs of live tensors with the dtypes, shapes, strides and devices of these two."""
    tensor, other = adapters.describe(actual), adapters.describe(expected)
    adapter = adapters.load(tensor.framework)
    # An unsupported tensor, such as a sparse one, has no values that optrace can read.
    if tensor.unsupported or other.unsupported or _what_must_match(tensor) != _what_must_match(other):
        return _leave_to_judge
    if tensor.has_other_strides_than(other):  # The judge tells the user of that in a note.
        return _leave_to_judge
    if not tensor.count:  # It has no elements.
        return lambda *_: True
    if tensor.device != "cpu" and hasattr(adapter, "relative_errors"):
        return partial(_is_near_on_device, cast("DeviceWatching", adapter), DTYPES[tensor.dtype], closeness)
    has_no_gaps = tensor.relative_byte_range == other.relative_byte_range == (0, tensor.nbytes)
    if tensor.device == "cpu" and has_no_gaps and allows_raw_access(tensor.framework):
        return partial(_is_near_on_host, tensor.nbytes, closeness)
    return _leave_to_judge


def _what_must_match(tensor: Tensor) -> tuple[object, ...]:
    # These flags change which values the bits in memory stand for.
    value_traits = [trait for trait in tensor.traits if trait in ("conj", "neg", "big_endian")]
    return tensor.framework, tensor.device, tensor.dtype, tensor.shape, value_traits


def _leave_to_judge(*_: Any) -> bool:
    return False


def _is_near_on_host(
    size: int, closeness: Closeness, runs: CallRuns, actual: Any, expected: Any, address: int, expected_address: int
) -> bool:
    """Return whether two tensors of `size` bytes have the same bits, or the judge passes their values at once."""
    if not (address and expected_address):
        return False
    if not compare_memory(address, expected_address, size):
        return True
    return closeness != "same bits" and passes_without_extra_runs(
        actual, expected, runs.inputs_of_shape(expected.shape), looks_for_notes=closeness == "no doubt"
    )


def _is_near_on_device(
    adapter: DeviceWatching, dtype: DType, closeness: Closeness, runs: CallRuns, actual: Any, expected: Any, *_: int
) -> bool:
    """Return whether each error, and the mean error, are far below all the limits of the judge."""
    if adapter.have_same_bits(actual, expected):
        return True
    if closeness == "same bits" or dtype.kind != "float" or dtype.size < 2:
        return False
    if is_float32_or_wider(dtype):  # Kernels keep their sums in this dtype, so it is float32 or float64.
        # This is the strictest of the judge's limits: the one on an error that many rows or columns have in common.
        max_relative_error = rounding_limits(dtype).many_line_bias
        max_mean_relative_error = _MAX_MEAN_ERROR_IN_WIDE_FLOATS * max_relative_error
    else:
        max_relative_error = dtype.eps  # the distance between neighbouring values
        max_mean_relative_error = _MAX_MEAN_ERROR_IN_16_BITS * dtype.eps
    errors = adapter.relative_errors(actual, expected)
    # An absolute error of 1 or more is left to the judge: the floats may be whole numbers, which have to be exact.
    return (
        errors.largest_relative_error <= max_relative_error
        and errors.mean_relative_error <= max_mean_relative_error
        and errors.largest_error < 1
        and not _may_be_small_change(adapter, runs, expected)
    )


def _may_be_small_change(adapter: DeviceWatching, runs: CallRuns, expected: Any) -> bool:
    """Return whether a result on a device is near one of the inputs. The judge then looks at the change itself."""
    result = adapters.describe(expected)
    for live in runs.inputs_of_shape(result.shape).values():
        tensor = adapters.describe(live)
        is_comparable = (tensor.device, tensor.dtype) == (result.device, result.dtype)
        if is_comparable and adapter.relative_errors(live, expected).mean_relative_error < _MAX_SMALL_CHANGE:
            return True
    return False
