"""Comparing where a kernel put its results with where the recorded call put them: their strides, and their aliasing.

Each `OutputPair` here is a name, the kernel's output of that name, and the recorded one. An output's `description` is
its description, if it is a tensor. A `Record` is the content of a case: its `tensors` are the inputs, and its `outcome`
is what the recorded call did.
"""

from collections.abc import Container, Iterator

from optrace.model.record import Record, Tensor
from optrace.replay.checking.matching import OutputPair


def find_new_aliases(matches: list[OutputPair], record: Record, allowed_inputs: Container[str]) -> Iterator[str]:
    """Describe each result that lies in the memory of an input, although the recorded result was a new tensor."""
    for name, actual, recorded in matches:
        aliased = actual.input_sharing_memory  # the name of the input in whose memory the result lies
        if aliased is None or aliased in allowed_inputs or recorded.description is None:
            continue
        if not _shares_memory_with_an_input(recorded.description, record):
            yield f"{name} shares memory with the input {aliased}, and the recorded result did not"


def _shares_memory_with_an_input(output: Tensor, record: Record) -> bool:
    changed_inputs = record.outcome.changed.values() if record.outcome else ()
    is_an_input = any(output is tensor for tensor in (*record.tensors.values(), *changed_inputs))
    return is_an_input or output.group in record.tensors  # `group` names the tensor whose storage it shares


def find_other_strides(matches: list[OutputPair]) -> Iterator[str]:
    """Describe each result whose elements lie in another order in memory than those of the recorded result."""
    for name, actual, recorded in matches:
        if (
            actual.description is None
            or recorded.description is None
            or actual.description.framework != recorded.description.framework
        ):
            continue
        if actual.description.has_other_strides_than(recorded.description):
            yield f"{name} has other strides than the recorded result, which matters to a caller that assumes them"
