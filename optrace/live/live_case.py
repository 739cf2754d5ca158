"""Making a test case in memory from a call that has just run, without copying or hashing its tensors.

A *live* tensor is a framework's own object, and a `Tensor` is only its description. A *signature* describes a call's
inputs, or its outputs, without their values. A *record* is the content of a case, as its file would have it.

A *pool* is a large tensor of which a call touches only some rows, such as a paged KV cache. Its description has `rows`
set, and has their indices in `touched_rows` if they are known.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from optrace.live.live_call import DescribedInputs
from optrace.model.elements import Array
from optrace.model.record import CallOutcome, StoredValues, Tensor
from optrace.recording.signature.signatures import OutputSignature, Signature
from optrace.runtime import adapters
from optrace.runtime.flatten import ArgumentScanner
from optrace.runtime.rows.live import read_elements
from optrace.store.case import Case

_WRITE_ONLY = StoredValues(omitted="the op only writes it")


@dataclass
class CallOutputs:
    """The outputs of one run of a function: what it returned, and the tensors that it stored in its arguments."""

    signature: OutputSignature
    tensors: list[Any]  # a live tensor with the values of each of the signature's tensors

    @classmethod
    def describe(
        cls, inputs: DescribedInputs, given: list[Any], result: Any, stored: Mapping[str, Any] | None
    ) -> "CallOutputs":
        """Describe what a function returned, and the tensors that it stored in its arguments.

        `given` has the live tensor that the function got for each input: the program's tensor, or a copy of it.
        `stored` has the stored tensors by their paths, such as "cache.keys[0]".
        """
        given_by_id = dict(zip(map(id, inputs.tensors), given, strict=True))
        # In this list, a tensor that the call passes twice appears twice.
        tensors_in_arguments = inputs.scanner.tensors[: len(inputs.signature.descriptions)]
        # A scanner collects the tensors in nested values. It gets the inputs first, since an output may view an input.
        scanner = ArgumentScanner()
        scanner.scan([given_by_id[id(tensor)] for tensor in tensors_in_arguments])
        signature = inputs.signature.outputs_of(result, stored, scanner)
        tensors = signature.without_repeated_tensors(scanner.tensors)  # drops the repeats
        if inputs.rows is None:  # No input is a pool.
            return cls(signature, tensors)
        signature = inputs.rows.describe_outputs(signature, tensors)
        return cls(signature, list(map(_values_of_output, tensors, signature.tensors.values())))


def _values_of_output(live: Any, tensor: Tensor) -> Any:
    """Return the live tensor. For a pool, return a copy of its touched rows, which will soon be overwritten."""
    return live if tensor.touched_rows is None else read_elements(live, tensor)


@dataclass(frozen=True)
class _LiveValues:
    """A source of the values of a case's tensors. It reads them from live tensors, only when they are asked for."""

    # In a case on disk, `stored_values.file` names the file with a tensor's values. Here it is an index into this list.
    tensors: list[Any]

    def read(self, case_path: Path, name: str, tensor: Tensor) -> Array | None:
        index = tensor.stored_values.file
        if index is None:
            return None
        live = self.tensors[int(index)]
        return adapters.load(adapters.describe(live).framework).read(live)

    def add(self, tensor: Tensor, live: Any) -> Tensor:
        """Keep the live tensor, and return its description with a reference to it, or with why it cannot be read."""
        if tensor.unsupported:  # This names its kind, such as "a nested tensor".
            return replace(tensor, values=StoredValues(omitted=f"it is {tensor.unsupported}"))
        if tensor.rows is not None and tensor.touched_rows is None:
            return replace(tensor, values=StoredValues(omitted="it is not known which of its rows the call touches"))
        self.tensors.append(live)
        return replace(tensor, values=StoredValues(file=str(len(self.tensors) - 1)))


def case_without_values(signature: Signature) -> Case:
    """Return the unfinished case of a call whose values can no longer be read, since its device has faulted."""
    lost = StoredValues(omitted="the device faulted")
    tensors = {name: replace(tensor, values=lost) for name, tensor in signature.tensors.items()}
    record = replace(signature.record, tensors=tensors, outcome=CallOutcome(unfinished=True))
    return Case(record, Path(record.op), record.op)


def make_case(inputs: DescribedInputs, before: list[Any], outputs: CallOutputs | str, changed: dict[int, Any]) -> Case:
    """Return the case of a call. The case reads the live tensors, so it is valid only until they change.

    `before` has a live tensor with the values that each input had before the call. `changed` has the new values of the
    inputs that the call wrote, by their index. For a pool, both have only its touched rows. If the call raised,
    `outputs` is the exception as text.
    """
    signature = inputs.signature
    source = _LiveValues([])
    tensors = {}
    for (name, tensor), live in zip(signature.tensors.items(), before, strict=True):
        tensors[name] = replace(tensor, values=_WRITE_ONLY) if tensor.role == "out" else source.add(tensor, live)
    if isinstance(outputs, str):
        outcome = CallOutcome(raised=outputs)
    else:
        outcome = _describe_outcome(inputs, outputs, changed, source)
    record = replace(signature.record, tensors=tensors, outcome=outcome)
    return Case(record, Path(record.op), record.op, source=source)


def _describe_outcome(
    inputs: DescribedInputs, outputs: CallOutputs, changed: dict[int, Any], source: _LiveValues
) -> CallOutcome:
    """Return what the call returned and changed, as a case records it. Its live tensors are added to `source`."""
    described = outputs.signature.outcome
    new_tensors = zip(described.tensors.items(), outputs.tensors, strict=True)
    named_inputs = list(inputs.signature.tensors.items())
    changed_tensors = {}
    for index, live in changed.items():
        name, tensor = named_inputs[index]
        current = adapters.describe(live)
        if tensor.touched_rows is None and (current.shape, current.dtype) != (tensor.shape, tensor.dtype):
            changed_tensors[name] = source.add(current, live)  # The call has resized the input.
        else:
            changed_tensors[name] = source.add(tensor, live)
    tensors = {name: source.add(tensor, live) for (name, tensor), live in new_tensors}
    return replace(described, tensors=tensors, changed=changed_tensors)
