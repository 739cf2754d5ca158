"""Choosing what to differentiate in a case: which inputs get a gradient, and into which outputs one is sent.

An `ObservedCall` holds all that one call returned or changed. The *leaves* of a result are the values in it that are
not containers, and each has a path such as `result[0]`. An output has a *graph* if a gradient can be sent back from it.
A `Record` is the content of a case file, and a `JsonNode` is one of its arguments as JSON.
"""

from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from optrace.model.dtypes import DTYPES
from optrace.model.nodes import container_items, find_tagged, tag_of
from optrace.model.record import JsonNode, Record, Tensor
from optrace.replay.calling.observing import observe_recording
from optrace.replay.checking.matching import FormMismatch, pair_results
from optrace.replay.checking.observation import ObservedCall, ObservedValue
from optrace.store.case import Case


@dataclass(frozen=True)
class GradientRequest:
    """The gradients to compute. The kernel and the reference get the same request."""

    inputs: tuple[str, ...]  # the tensors whose gradients are wanted
    # The outputs into which a gradient may be sent: leaves of the result by path, and inputs that the call updates in
    # place by name.
    outputs: dict[str, Tensor]
    result_paths: tuple[str, ...]  # the paths of all the leaves of the kernel's result
    sent_to: tuple[str, ...]  # those of `outputs` into which a gradient is really sent, if they have a graph

    def sending_only_to(self, outputs: Container[str]) -> Self:
        """Return the request with gradients sent into no other outputs than these."""
        return replace(self, sent_to=tuple(name for name in self.sent_to if name in outputs))


def inputs_needing_gradients(record: Record, includes_all_floats: bool) -> tuple[str, ...]:
    """Return the inputs that needed a gradient in the recorded call.

    `includes_all_floats` says that the user passed `--grad`. The other float inputs are then returned too.
    """
    # `traits` are a tensor's flags, and `state` has each framework's settings during the call.
    needed = [
        name
        for name, tensor in record.tensors.items()
        if "requires_grad" in tensor.traits and not record.state.get(tensor.framework or "", {}).get("no_grad")
    ]
    if not includes_all_floats:
        return tuple(needed)
    buffers = {name for _, argument in record.named_arguments for name in _layer_buffers(argument, record)}
    return tuple(
        name
        for name, tensor in record.tensors.items()
        if name in needed or (_can_have_gradient(tensor) and tensor.role != "out" and name not in buffers)
    )


def _layer_buffers(node: JsonNode, record: Record) -> Iterator[str]:
    """Yield the names of the tensors that a model's layer holds besides its parameters, such as running statistics."""
    # A layer is recorded as an object like `{"type": "<framework>.module", ...}`.
    if tag_of(node) == "type" and node["type"].endswith(".module"):
        yield from (name for name in find_tagged(node, "tensor") if "parameter" not in record.tensors[name].traits)
    else:
        for _, item in container_items(node) or ():
            yield from _layer_buffers(item, record)


def _can_have_gradient(tensor: Tensor) -> bool:
    dtype = DTYPES[tensor.dtype]
    return dtype.is_float_or_complex and dtype.size > 1 and tensor.role != "scratch" and not tensor.unsupported


def make_request(
    case: Case, inputs: tuple[str, ...], forward: ObservedCall, overwritable_inputs: set[str]
) -> GradientRequest:
    """Return the request for these inputs' gradients, given what the forward pass returned and changed.

    The kernel may use `overwritable_inputs` as its workspace, so a change does not make them outputs.
    """
    ids_without_graph = _ids_of_results_recorded_without_graph(case, forward)
    results = {path: output for path, output in forward.returned_values.items() if id(output) not in ids_without_graph}
    # `input_sharing_memory` names the input in whose memory a result lies.
    returned_inputs = {output.input_sharing_memory for output in forward.returned_values.values()}
    updated = {
        name: output
        for name, output in forward.changed_inputs.items()
        if name not in returned_inputs | overwritable_inputs
    }
    # A gradient gets the recorded framework and device of an input, so that replay moves both to the same place. An
    # input on an accelerator is preferred.
    recorded = [case.record.tensors[name] for name in inputs]
    sample_input = max(recorded, key=lambda tensor: tensor.device != "cpu")
    outputs = {
        name: Tensor(
            output.description.dtype,
            output.description.shape,
            device=sample_input.device,
            framework=sample_input.framework,
            rows=output.description.rows,
        )
        for name, output in (results | updated).items()
        if output.description and _is_float_tensor(output)
    }
    return GradientRequest(inputs, outputs, tuple(forward.returned_values), sent_to=tuple(outputs))


def _is_float_tensor(output: ObservedValue) -> bool:
    return output.description is not None and not output.is_python_number and _can_have_gradient(output.description)


def _ids_of_results_recorded_without_graph(case: Case, forward: ObservedCall) -> set[int]:
    """Return the `id` of each result that had no graph in the recorded call, although another result had one.

    The program could send no gradient into such a result, so a kernel need not be ready for one.
    """
    if case.record.outcome is None or case.status != "ok":
        return set()
    with suppress(FormMismatch):
        pairs = pair_results(forward, observe_recording(case, with_values=False))
        without_graph = [pair for pair in pairs if not _had_graph(pair.expected)]
        if len(without_graph) < len(pairs):
            return {id(pair.actual) for pair in without_graph}
    return set()


def _had_graph(recorded: ObservedValue) -> bool:
    return recorded.description is not None and "requires_grad" in recorded.description.traits
