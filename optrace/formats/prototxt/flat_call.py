"""Putting a recorded call in the only form that a prototxt has: a list of inputs, a list of outputs, and named params.

A *prototxt* is a test case of Cambricon's mlu-ops library. Its *params* are the arguments that are not tensors.

A *node* is the JSON form in which optrace stores an argument or a result. Its *tag* names its type, as "tensor" does in
`{"tensor": "x"}`. A *note* tells the user of something that the prototxt loses. An *out buffer* is a tensor argument
that the call only writes.
"""

from collections.abc import Callable

import numpy as np

from optrace.formats.prototxt.params import field_lines
from optrace.model.errors import Unsupported
from optrace.model.inline import with_inline_values
from optrace.model.nodes import find_tagged, format_node, leaf_nodes, tag_of
from optrace.model.record import CallOutcome, JsonNode, Record, Tensor
from optrace.runtime.memory import storage_groups


class FlatCall:
    """The inputs, outputs and params of a recorded call. `add_note` is called for each thing that this form loses.

    A `Record` is the stored call. Its `tensors` describe the inputs, and its `outcome` says how the call ended: the
    `result`, the inputs that the call `changed`, and the tensors that the call `stored` in its arguments.
    """

    def __init__(self, record: Record, add_note: Callable[[str], None]) -> None:
        self._record = record
        self._outcome = record.outcome or CallOutcome()
        self._add_note = add_note
        self.inputs: list[str | None] = []  # the names of tensors; None is an absent tensor
        self.outputs: dict[str, Tensor] = {}
        self.params: dict[str, JsonNode] = {}  # only those whose name and value a prototxt field can hold

        # `record.names` has the names of the positional arguments.
        for position, node in enumerate(record.args):
            name = record.names[position] if position < len(record.names) else f"arg{position}"
            self._add_positional(name, node)
        for name, node in (record.params | record.kwargs).items():
            self._add_keyword(name, node)
        self._add_outputs()
        self._note_shared_memory()
        self._note_result_structure()
        self._note_call_context()

    def _is_out_buffer(self, tensor_name: str) -> bool:
        return self._record.tensors[tensor_name].role == "out"

    def _add_positional(self, name: str, node: JsonNode) -> None:
        if node is None:
            self.inputs.append(None)
        elif find_tagged(node, "tensor"):
            self._add_inputs(name, node)
        else:
            self._add_param(name, node)

    def _add_keyword(self, name: str, node: JsonNode) -> None:
        tensor_names = find_tagged(node, "tensor")
        if not tensor_names:
            self._add_param(name, node)
            return
        if not all(self._is_out_buffer(tensor_name) for tensor_name in tensor_names):
            self._add_note(f"the tensor {name} was passed by keyword, and will be passed by position")
        self._add_inputs(name, node)

    def _add_inputs(self, name: str, node: JsonNode) -> None:
        """Add each tensor in the argument `name` as an input, unless it is an out buffer."""
        for tensor_name in find_tagged(node, "tensor"):
            if not self._is_out_buffer(tensor_name):
                self.inputs.append(tensor_name)
        if tag_of(node) != "tensor":
            self._add_note(f"of the argument {name}, only the tensors are written, each as an input of its own")

    def _add_param(self, name: str, node: JsonNode) -> None:
        try:
            field_lines(name, node)  # The text is not needed here. This raises if no prototxt field can hold the value.
        except Unsupported as reason:
            self._add_note(f"the argument {name} is left out: {reason}")
            return
        self.params[name] = node
        if tag_of(node) in ("tuple", "type", "ordered_dict"):  # The only "type" that can be written is a NumPy scalar.
            self._add_note(f"the argument {name} will be read back as a plain list, number or dict")

    def _add_outputs(self) -> None:
        """Add the results, then the out buffers, then the inputs that the call changed."""
        record, outcome = self._record, self._outcome
        if record.status != "ok":
            self._add_note(f"the call raised {outcome.raised}" if outcome.raised else "the call never finished")
        tensors_after_call = record.tensors | record.outputs
        if outcome.result is not None:
            # The leaves are the values in the result that are not containers.
            for path, leaf in leaf_nodes(outcome.result, path="result"):
                self._add_result(path, leaf, tensors_after_call)
        out_buffers = [name for name in record.tensors if self._is_out_buffer(name)]
        changed_inputs = [name for name in record.tensors if name in outcome.changed]
        for name in out_buffers + changed_inputs:
            self.outputs[name] = tensors_after_call[name]

    def _add_result(self, path: str, leaf: JsonNode, tensors_after_call: dict[str, Tensor]) -> None:
        """Add a returned tensor or number as an output. `path` is its place in the result, such as `result[1]`."""
        if tag_of(leaf) == "tensor":
            name = leaf["tensor"]
            self.outputs[name] = tensors_after_call[name]
        elif isinstance(leaf, int | float):
            self._add_note(f"{path} is a Python number, and is written as a tensor")
            array = np.asarray(leaf)
            self.outputs[path] = with_inline_values(Tensor(dtype=array.dtype.name), array)
        else:
            self._add_note(f"{path} is left out: an output cannot hold {format_node(leaf)[:80]}")

    def _note_shared_memory(self) -> None:
        # Each group has tensors that share one block of memory.
        for group in storage_groups(self._record.tensors | self._outcome.tensors):
            if len(group) > 1:
                self._add_note(f"{' and '.join(group)} share memory, and are written as separate tensors")
        for name in self.inputs:
            if name and self.inputs.count(name) > 1:
                self._add_note(f"{name} is passed more than once, and is written as separate tensors")
            if name in self.outputs:
                self._add_note(f"{name} is both an input and an output, and is written as separate tensors")

    def _note_result_structure(self) -> None:
        returned_names = find_tagged(self._outcome.result, "tensor")
        for name in returned_names:
            if returned_names.count(name) > 1:
                self._add_note(f"{name} is returned more than once, and is written once")
        for path in self._outcome.stored:
            self._add_note(f"the tensor that the call put into {path} is left out")
        # In a path such as `result.loss`, a dot comes before each key of a dict.
        has_keys = any("." in path for path, _ in leaf_nodes(self._outcome.result))
        if has_keys:
            self._add_note("the result's keys are left out: outputs are matched by position")

    def _note_call_context(self) -> None:
        """Add notes on the call's settings, randomness, processes and devices, which a prototxt has no place for."""
        record = self._record
        if any(record.state.values()):  # `state` has each framework's settings, such as autocast.
            self._add_note(f"the framework's state is left out: {record.state}")
        if record.random or record.uninitialised:
            kind = "random" if record.random else "uninitialised"
            self._add_note(f"the result is {kind}: outputs get threshold_use: 0")
        if record.world_size:  # It is 0 unless several processes (ranks) make the call together.
            self._add_note(
                f"the format has no collectives: this is one of {record.world_size} ranks, as an ordinary case"
            )
        devices = {tensor.device for _, tensor in record.all_tensors} - {"cpu"}
        if devices:
            self._add_note(f"the device {', '.join(sorted(devices))} is left out: replay with --device")
