"""The result of timing a case, and totals that weight each case by how often the recorded program called it.

A kernel's *speed-up* is measured against its *reference*, the trusted function with which it is compared.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from optrace.model.elements import count_stored_elements
from optrace.model.record import Record
from optrace.replay.checking.verdict import Verdict

# A kernel's speed-up is computed from its mean time, and not from its median, if the mean is larger both by this factor
# and by this time.
_MOST_MEAN_FACTOR = 1.25
_MOST_MEAN_EXCESS_SECONDS = 100e-6


class Timing(NamedTuple):
    """The seconds that one call takes.

    `interquartile_range` is the distance between the quartiles. `mean` also covers work that the median misses: that of
    rare slow calls, and that done between calls.
    """

    median: float
    interquartile_range: float
    sample_count: int
    mean: float

    @classmethod
    def from_samples(cls, samples: list[float], mean: float) -> Self:
        lower_quartile, median, upper_quartile = statistics.quantiles(samples, method="inclusive")
        return cls(median, upper_quartile - lower_quartile, len(samples), mean)


def kernel_seconds_for_speed_up(kernel: Timing, reference: Timing) -> float:
    """Return the kernel's time to compare with the reference's: its median, or its mean if that is much larger.

    A large mean shows work that the median misses. But a busy machine raises the means of both functions. So the
    kernel's mean is first divided by the reference's ratio of mean to median.
    """
    mean = kernel.mean / max(1, reference.mean / reference.median)
    is_uneven = mean > max(kernel.median * _MOST_MEAN_FACTOR, kernel.median + _MOST_MEAN_EXCESS_SECONDS)
    return mean if is_uneven else kernel.median


@dataclass
class TimedCase:
    """The verdict on a case, the times that could be measured, and how often the recorded program made the call."""

    verdict: Verdict
    kernel_timing: Timing | None = None
    reference_timing: Timing | None = None
    # The timed calls each had their own input values, and their results were right.
    were_timed_calls_right: bool = False
    call_count: int = 1
    record: Record | None = None  # the content of the case's file, if that could be read

    @property
    def total_seconds(self) -> float:
        """The time that the kernel would take for all the program's calls, or 0 if it was not timed."""
        return self.call_count * self.kernel_timing.median if self.kernel_timing else 0.0

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each input tensor, by name."""
        return {name: tensor.shape for name, tensor in self.record.tensors.items()} if self.record else {}

    @property
    def gigabytes_per_second(self) -> float | None:
        """The bytes that a call reads and writes, over its median time."""
        if self.kernel_timing is None or self.record is None:
            return None
        return bytes_moved(self.record) / self.kernel_timing.median / 1e9


def bytes_moved(record: Record) -> int:
    """Return the bytes that a call reads and writes. An updated input counts twice, and a workspace does not count.

    `record` is the content of a case. Each of its tensors has a role: "in", "out", "inout", or "scratch" for a
    workspace.
    """
    inputs = [tensor for tensor in record.tensors.values() if tensor.role not in ("out", "scratch")]
    written = {name: tensor for name, tensor in record.tensors.items() if tensor.role in ("out", "inout")}
    written |= {name: tensor for name, tensor in record.outputs.items() if tensor.role != "scratch"}
    # A result that is only a view of an input is not written. `group` names the tensor whose memory it shares.
    outputs = [
        tensor for name, tensor in written.items() if name in record.tensors or tensor.group not in record.tensors
    ]
    # `count_stored_elements` counts an element only once if it is broadcast.
    return sum(count_stored_elements(tensor, "memory") * tensor.itemsize for tensor in (*inputs, *outputs))


def total_seconds(cases: Iterable[TimedCase]) -> float:
    return sum(case.total_seconds for case in cases)


def speed_up(cases: Iterable[TimedCase]) -> float | None:
    """Return the reference's time divided by the kernel's, or None if no case counts.

    A case counts only if it passed, and its timed calls were right too.
    """
    kernel_seconds = reference_seconds = 0.0
    for case in cases:
        if case.kernel_timing and case.reference_timing and case.verdict.passed and case.were_timed_calls_right:
            kernel_seconds += case.call_count * kernel_seconds_for_speed_up(case.kernel_timing, case.reference_timing)
            reference_seconds += case.call_count * case.reference_timing.median
    return reference_seconds / kernel_seconds if kernel_seconds else None


def slowest_first(cases: Iterable[TimedCase]) -> list[TimedCase]:
    return sorted(cases, key=lambda case: -case.total_seconds)


def group_by_op(cases: Iterable[TimedCase]) -> dict[str, list[TimedCase]]:
    """Group the cases by op. The ops are ordered by their total time, and so are each op's cases, the slowest first."""
    by_op: dict[str, list[TimedCase]] = defaultdict(list)
    for case in slowest_first(cases):
        by_op[case.verdict.op].append(case)
    ops = sorted(by_op, key=lambda op: -total_seconds(by_op[op]))
    return {op: by_op[op] for op in ops}
