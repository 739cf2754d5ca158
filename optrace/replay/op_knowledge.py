"""What a case, and the adapter of its framework, say about the results that an op may rightly give.

A `Match` pairs one output of the kernel (`actual`) with the output that is `expected`.
"""

from dataclasses import replace

from optrace.model.dtypes import DTYPES
from optrace.model.errors import Unsupported
from optrace.model.nodes import find_tagged
from optrace.model.record import Record
from optrace.replay.checking.matching import Match
from optrace.replay.checking.observation import CallInputs
from optrace.replay.checking.ties import with_tied_indices_replaced
from optrace.runtime import adapters


def declared_compute_dtype(record: Record, device: str | None) -> str | None:
    """Return the lowest precision in which the kernel or the recorded call was allowed to compute, if any is declared.

    `device` is where the kernel runs, if that is not the recorded device.
    """
    declared = []
    float32_devices = set()
    for _, tensor in record.all_tensors:
        if tensor.onchip_dtype and DTYPES[tensor.onchip_dtype].inexact:
            declared.append(tensor.onchip_dtype)
        if tensor.framework and tensor.dtype == "float32":
            float32_devices.update([(tensor.framework, tensor.device), (tensor.framework, device or tensor.device)])
    for framework, float32_device in sorted(float32_devices):
        is_plain_cpu_call = float32_device == "cpu" and framework not in record.state
        if not is_plain_cpu_call and (allowed := _ask_framework(framework, record, float32_device)):
            declared.append(allowed)
    return max(declared, key=_eps_of, default=None)


def _ask_framework(framework: str, record: Record, device: str) -> str | None:
    """Return the lower precision, such as tfloat32, that the framework allows for this call's float32, or None."""
    try:
        adapter = adapters.reduced_precision(framework)
    except Unsupported:  # The case runs in another framework, and its own is not installed.
        return None
    return adapter.compute_dtype(record, device) if adapter else None


def _eps_of(dtype_name: str) -> float:
    return DTYPES["float16" if dtype_name == "tfloat32" else dtype_name].eps


def promises_new_tensors(op: str) -> bool:
    """Return whether the op's schema says that its results share no memory with its inputs."""
    return any(semantics.promises_new_tensors(op) for semantics in adapters.op_semantics())


def with_equivalent_answers(record: Record, matches: list[Match], inputs: CallInputs) -> list[Match]:
    """Return the matches, with each kernel result replaced by the equally right answer nearest to the expected one.

    Some ops have several right answers. For example, `topk` may pick any of two equal values.
    """
    result_count = len(find_tagged(record.outcome.result, "tensor")) if record.outcome else 0
    matches = _changed_by_frameworks(record, matches[:result_count], inputs) + matches[result_count:]
    return matches if _asks_for_stable_order(record) else with_tied_indices_replaced(record.op, matches, inputs)


def _asks_for_stable_order(record: Record) -> bool:
    """Return whether the call is a stable sort, which keeps equal values in order and so has one right answer."""
    arguments = record.params | dict(record.named_arguments)
    return arguments.get("stable") is True or "stable" in arguments.values() or "stable" in record.op.lower()


def _changed_by_frameworks(record: Record, results: list[Match], inputs: CallInputs) -> list[Match]:
    """Let each framework's adapter replace the kernel's results by equivalent ones nearer to the expected results."""
    actual = [match.actual.array for match in results if match.actual.array is not None]
    expected = [match.expected.array for match in results if match.expected.array is not None]
    if not len(results) == len(actual) == len(expected):
        return results
    for semantics in adapters.op_semantics():
        actual = semantics.nearest_equivalent(record, inputs.values_before, actual, expected)
    return [
        match if array is match.actual.array else match._replace(actual=replace(match.actual, array=array))
        for match, array in zip(results, actual, strict=True)
    ]
