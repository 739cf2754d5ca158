"""What a case, and the adapter of its framework, say about the results that an op may rightly give.

A `Record` is the content of a case. An *adapter* is the module that teaches optrace about one framework. An
`ObservedCall` holds all that one call returned or changed, each as an `ObservedValue`. An `OutputPair` pairs one output
of the kernel (`actual`) with the output that is `expected`. An output with the role "scratch" is a workspace, which is
not compared.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import cast

from msgspec.structs import replace as replace_fields

from optrace.metrics.arithmetic import TFLOAT32_KINDS
from optrace.model.dtypes import DTYPES, numpy_dtype
from optrace.model.errors import Unsupported
from optrace.model.nodes import find_tagged
from optrace.model.protocols import CoarseSums
from optrace.model.record import Record, Tensor
from optrace.replay.checking.matching import FormMismatch, OutputPair, pair_results
from optrace.replay.checking.observation import CallInputs, ObservedCall, ObservedValue
from optrace.replay.checking.ties import with_tied_indices_replaced
from optrace.replay.checking.ties_at_cut import with_ties_at_cut_reordered
from optrace.runtime import adapters
from optrace.runtime.adapters.launch_precision import launch_dtypes_in

_SCRATCH_TENSOR = Tensor(role="scratch")
_HALF_PRECISION_DTYPES = ("float16", "bfloat16")


def declared_compute_dtype(record: Record, device: str | None, launch_dtypes: Iterable[str] = ()) -> str | None:
    """Return the lowest precision in which the kernel or the recorded call was allowed to compute, if any is declared.

    `device` is where the kernel runs, if that is not the recorded device. `launch_dtypes` are the lower precisions
    that were seen in use when the call launched a kernel of a language such as Triton.
    """
    declared = list(launch_dtypes)
    float32_devices = set()
    for _, tensor in record.all_tensors:
        # `onchip_dtype` is the dtype in which the case says that the kernel computes this tensor.
        if tensor.onchip_dtype and DTYPES[tensor.onchip_dtype].is_float_or_complex:
            declared.append(tensor.onchip_dtype)
        if tensor.framework and tensor.dtype == "float32":
            float32_devices.update([(tensor.framework, tensor.device), (tensor.framework, device or tensor.device)])
    for framework, float32_device in sorted(float32_devices):
        # `state` has the settings of each framework that were not at their defaults, such as allowing TF32.
        is_on_cpu_with_default_settings = float32_device == "cpu" and framework not in record.state
        if not is_on_cpu_with_default_settings and (
            allowed := _float32_precision_allowed_by(framework, record, float32_device)
        ):
            declared.append(allowed)
    return max(declared, key=_eps_of, default=None)


def recorded_autocast_dtype(record: Record) -> str | None:
    """Return the dtype of `active_autocast_dtype`, if the call's inputs look like the factors of a matrix product."""
    if not record.state:
        return None
    shapes = [tensor.shape for tensor in record.tensors.values() if len(tensor.shape) >= 2]
    # Two tensors of one shape are seldom factors. More often they are added, as a residual is.
    has_factors = len(shapes) >= 2 and shapes != [shapes[0]] * 2
    return active_autocast_dtype(record) if has_factors else None


def active_autocast_dtype(record: Record) -> str | None:
    """Return the 16-bit dtype to which the framework cast the factors of any matrix products in the call."""
    for framework in record.state:  # `state` has the settings of each framework that were not at their defaults.
        with suppress(Unsupported):  # The recorded framework is not installed, and the case runs in another one.
            adapter = adapters.autocasting(framework)
            if adapter and (dtype := adapter.autocast_dtype(record)):
                return dtype
    return None


def recorded_launch_dtypes(record: Record) -> set[str]:
    """Return the lower precisions, such as TF32, in which kernels such as Triton's computed the recorded results."""
    return {name for name in TFLOAT32_KINDS if name in launch_dtypes_in(record.meta)}


def _float32_precision_allowed_by(framework: str, record: Record, device: str) -> str | None:
    """Return the lower precision, such as tfloat32, that the framework allows for this call's float32, or None."""
    try:
        adapter = adapters.reduced_precision(framework)
    except Unsupported:  # The recorded framework is not installed, and the case runs in another one.
        return None
    return adapter.compute_dtype(record, device) if adapter else None


def _eps_of(dtype_name: str) -> float:
    return (TFLOAT32_KINDS.get(dtype_name) or DTYPES[dtype_name]).eps


def is_known_to_sum_coarsely(record: Record, device: str | None) -> bool:
    """Return whether the framework's own kernel for this call keeps its running sums in 16 bits.

    `device` is where the kernel runs, if that is not the recorded device.
    """
    tensors = record.tensors.values()
    has_16_bits = any(tensor.dtype in _HALF_PRECISION_DTYPES for tensor in tensors)
    is_on_cpu = all((device or tensor.device) == "cpu" for tensor in tensors)
    builtins = adapters.builtins_of(record.op)
    if not (has_16_bits and is_on_cpu and hasattr(builtins, "sums_coarsely_on_cpu")):
        return False
    return cast("CoarseSums", builtins).sums_coarsely_on_cpu(record.op)


def promises_new_tensors(op: str) -> bool:
    """Return whether the op's schema says that its results share no memory with its inputs."""
    return any(adapter.promises_new_tensors(op) for adapter in adapters.adapters_with_op_semantics())


def without_device_differences(
    record: Record, actual: ObservedCall, expected: ObservedCall
) -> tuple[ObservedCall, ObservedCall]:
    """Return both observations of a built-in op, without the differences that come only from their devices.

    For example, a normalisation of bfloat16 also returns its means: as bfloat16 on the CPU, and as float32 on CUDA.
    """
    # This is the adapter that knows how the op differs between devices, if there is one. Only an op with several
    # results has such differences.
    portable_ops = adapters.portable_ops(record.op) if len(expected.returned_values) > 1 else None
    if portable_ops is None:
        return actual, expected
    try:
        pairs = pair_results(actual, expected)
    except FormMismatch:  # The results differ in structure, which is reported later.
        return actual, expected
    # A result whose freedom is "unused" may be anything. One whose freedom is "precision" may have either of two
    # dtypes.
    freedom_by_position = portable_ops.device_dependent_results(record)
    actual_results, expected_results = {}, {}
    for position, (path, actual_output, expected_output) in enumerate(pairs):
        is_scratch = expected_output.description is not None and expected_output.description.role == "scratch"
        if is_scratch or freedom_by_position.get(position) == "unused":
            actual_output = expected_output = ObservedValue(printed_form="unused", declared_in_case=_SCRATCH_TENSOR)
        elif freedom_by_position.get(position) == "precision":
            actual_output, expected_output = _in_narrower_dtype(record, actual_output, expected_output)
        actual_results[path] = actual_output
        expected_results[path] = expected_output
    return replace(actual, returned_values=actual_results), replace(expected, returned_values=expected_results)


def _in_narrower_dtype(
    record: Record, actual: ObservedValue, expected: ObservedValue
) -> tuple[ObservedValue, ObservedValue]:
    """If one output is float32 and the other has the first input's 16-bit dtype, return both in that dtype."""
    first_input = next(iter(record.tensors.values()), None)
    dtypes = {output.description.dtype for output in (actual, expected) if output.description}
    if (
        first_input is None
        or first_input.dtype not in _HALF_PRECISION_DTYPES
        or dtypes != {"float32", first_input.dtype}
    ):
        return actual, expected
    return _rounded(actual, first_input.dtype), _rounded(expected, first_input.dtype)


def _rounded(output: ObservedValue, dtype: str) -> ObservedValue:
    assert output.description
    array = None if output.array is None else output.array.astype(numpy_dtype(dtype))
    return replace(output, description=replace_fields(output.description, dtype=dtype), array=array)


def with_equivalent_answers(record: Record, pairs: list[OutputPair], inputs: CallInputs) -> list[OutputPair]:
    """Return the pairs, with each kernel result replaced by the equally right answer nearest to the expected one.

    Some ops have several right answers. For example, `topk` may pick any of two equal values.
    """
    # The pairs begin with the tensors that the call returned. Changed inputs follow.
    result_count = len(find_tagged(record.outcome.result, "tensor")) if record.outcome else 0
    pairs = _with_equivalents_from_adapters(record, pairs[:result_count], inputs) + pairs[result_count:]
    if _asks_for_stable_order(record):
        return pairs
    return [with_ties_at_cut_reordered(pair, inputs) for pair in with_tied_indices_replaced(record.op, pairs, inputs)]


def _asks_for_stable_order(record: Record) -> bool:
    """Return whether the call is a stable sort, which keeps equal values in order and so has one right answer."""
    arguments = record.params | dict(record.named_arguments)
    return arguments.get("stable") is True or "stable" in arguments.values() or "stable" in record.op.lower()


def _with_equivalents_from_adapters(record: Record, results: list[OutputPair], inputs: CallInputs) -> list[OutputPair]:
    """Let each framework's adapter replace the kernel's results by equivalent ones nearer to the expected results."""
    actual = [pair.actual.array for pair in results if pair.actual.array is not None]
    expected = [pair.expected.array for pair in results if pair.expected.array is not None]
    if not len(results) == len(actual) == len(expected):
        return results
    for adapter in adapters.adapters_with_op_semantics():
        actual = adapter.nearest_equivalent(record, inputs.values_before, actual, expected)
    return [
        pair if array is pair.actual.array else pair._replace(actual=replace(pair.actual, array=array))
        for pair, array in zip(results, actual, strict=True)
    ]
