"""What a case, and the adapter of its framework, say about the results that an op may rightly give."""

from optrace.model.dtypes import DTYPES
from optrace.model.record import Record
from optrace.replay.checking.matching import Match
from optrace.replay.checking.observation import CallInputs
from optrace.replay.checking.ties import with_tied_indices_replaced


def declared_compute_dtype(record: Record, device: str | None) -> str | None:
    """Return the lowest precision in which the kernel or the recorded call was allowed to compute, if any is declared.

    `device` is where the kernel runs, if that is not the recorded device.
    """
    on_chip = [DTYPES[tensor.onchip_dtype] for _, tensor in record.all_tensors if tensor.onchip_dtype]
    floats = [dtype for dtype in on_chip if dtype.inexact]
    return max(floats, key=lambda dtype: dtype.eps).name if floats else None


def promises_new_tensors(op: str) -> bool:
    """Return whether the op's schema says that its results share no memory with its inputs."""
    return False


def with_equivalent_answers(record: Record, matches: list[Match], inputs: CallInputs) -> list[Match]:
    """Return the matches with the kernel's results changed, as far as the op allows, towards the expected ones."""
    asks_for_stable_order = dict(record.named_arguments).get("stable") is True
    return matches if asks_for_stable_order else with_tied_indices_replaced(matches, inputs)
