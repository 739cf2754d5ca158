"""Comparing where a kernel put its results with where the recorded call put them: their strides, and their aliasing.

Each `OutputPair` here is a name, the kernel's output of that name, and the recorded output. An output that is a tensor
has a `description`, with its shape and strides. A `Record` is the content of a case: its `tensors` are the inputs, and
its `outcome` is what the recorded call did.
"""

from collections.abc import Container, Iterator

from optrace.model.record import Record, Tensor
from optrace.replay.checking.matching import OutputPair


def find_new_aliases(pairs: list[OutputPair], record: Record, shareable_inputs: Container[str]) -> Iterator[str]:
    """Yield a message for each result that lies in an input's memory, although the recorded result did not."""
    for name, actual, recorded in pairs:
        aliased_input = actual.input_sharing_memory  # the name of the input in whose memory the result lies
        if aliased_input is None or aliased_input in shareable_inputs or recorded.description is None:
            continue
        if not _shares_memory_with_an_input(recorded.description, record):
            yield f"{name} shares memory with the input {aliased_input}, and the recorded result did not"


def _shares_memory_with_an_input(output: Tensor, record: Record) -> bool:
    changed_inputs = record.outcome.changed.values() if record.outcome else ()
    is_an_input = any(output is tensor for tensor in (*record.tensors.values(), *changed_inputs))
    return is_an_input or output.group in record.tensors  # `group` names the tensor whose storage it shares


def find_other_strides(pairs: list[OutputPair]) -> Iterator[str]:
    """Yield a message for each result whose elements lie in memory in another order than the recorded result's."""
    for name, actual, recorded in pairs:
        if (
            actual.description is None
            or recorded.description is None
            or actual.description.framework != recorded.description.framework
        ):
            continue
        if actual.description.has_other_strides_than(recorded.description):
            yield f"{name} has other strides than the recorded result, which matters to a caller that assumes them"
