"""A call in the only form that a prototxt has: a list of inputs, a list of outputs, and params by name."""

from collections.abc import Callable, Iterator

import numpy as np

from optrace.formats.prototxt.params import write_field
from optrace.model.errors import Unsupported
from optrace.model.inline import with_inline_values
from optrace.model.nodes import find_tagged, format_node, leaves, tag_of
from optrace.model.record import Node, Outcome, Record, Tensor
from optrace.runtime.memory import storage_groups


class FlatCall:
    """`note` is told each thing that this form loses."""

    def __init__(self, record: Record, note: Callable[[str], None]) -> None:
        self._record, self._note = record, note
        self.inputs: list[str | None] = []  # None is an absent tensor
        self.params: dict[str, list[str]] = {}  # as lines
        names = [*record.names, *(f"arg{i}" for i in range(len(record.names), len(record.args)))]
        for name, node in zip(names, record.args, strict=False):
            self._argument(name, node)
        for name, node in (record.params | record.kwargs).items():
            self._keyword(name, node)
        self.outputs = dict(self._outputs(record.outcome or Outcome()))
        self._note_aliasing()
        self._note_surroundings()

    def _argument(self, name: str, node: Node) -> None:
        if node is None:
            self.inputs.append(None)
        elif tensors := find_tagged(node, "tensor"):
            self.inputs += [tensor for tensor in tensors if self._record.tensors[tensor].role != "out"]
            if tag_of(node) != "tensor":
                self._note(f"of the argument {name}, only the tensors are written, each as an input of its own")
        else:
            self._param(name, node)

    def _keyword(self, name: str, node: Node) -> None:
        tensors = find_tagged(node, "tensor")
        if any(self._record.tensors[tensor].role != "out" for tensor in tensors):
            self._note(f"the tensor {name} was passed by keyword, and will be passed by position")
        (self._argument if tensors else self._param)(name, node)

    def _param(self, name: str, node: Node) -> None:
        try:
            self.params[name] = write_field(name, node)
        except Unsupported as reason:
            self._note(f"the argument {name} is left out: {reason}")
        else:
            if tag_of(node) in ("tuple", "type", "ordered_dict"):
                self._note(f"the argument {name} will be read back as a plain list, number or dict")

    def _outputs(self, outcome: Outcome) -> Iterator[tuple[str, Tensor]]:
        """The results, then the buffers that the call wrote, then the inputs that it changed."""
        record = self._record
        if record.status != "ok":
            self._note(f"the call {'raised ' + outcome.raised if outcome.raised else 'never finished'}")
        after = record.tensors | record.outputs
        for path, leaf in () if outcome.result is None else leaves(outcome.result, "result"):
            if tag_of(leaf) == "tensor":
                yield leaf["tensor"], after[leaf["tensor"]]
            elif isinstance(leaf, int | float):
                self._note(f"{path} is a Python number, and is written as a tensor")
                yield path, with_inline_values(Tensor(np.asarray(leaf).dtype.name), np.asarray(leaf))
            else:
                self._note(f"{path} is left out: an output cannot hold {format_node(leaf)[:80]}")
        for name, tensor in sorted(record.tensors.items(), key=lambda item: item[1].role != "out"):
            if tensor.role == "out" or name in outcome.changed:
                yield name, after[name]

    def _note_aliasing(self) -> None:
        record = self._record
        results = find_tagged(record.outcome and record.outcome.result, "tensor")
        for group in storage_groups(record.tensors | (record.outcome.tensors if record.outcome else {})):
            if len(group) > 1:
                self._note(f"{' and '.join(group)} share memory, and are written as separate tensors")
        for name in self.inputs:
            if name and self.inputs.count(name) > 1:
                self._note(f"{name} is passed more than once, and is written as separate tensors")
            if name in self.outputs:
                self._note(f"{name} is both an input and an output, and is written as separate tensors")
        for name in results:
            if results.count(name) > 1:
                self._note(f"{name} is returned more than once, and is written once")
        if record.outcome and any("." in path for path, _ in leaves(record.outcome.result)):
            self._note("the result's keys are left out: outputs are matched by position")

    def _note_surroundings(self) -> None:
        record = self._record
        if any(record.state.values()):
            self._note(f"the framework's state is left out: {record.state}")
        if record.random or record.uninitialised:
            self._note(f"the result is {'random' if record.random else 'uninitialised'}: outputs get threshold_use: 0")
        if record.world_size:
            self._note(f"the format has no collectives: this is one of {record.world_size} ranks, as an ordinary case")
        if devices := {tensor.device for _, tensor in record.all_tensors} - {"cpu"}:
            self._note(f"the device {', '.join(sorted(devices))} is left out: replay with --device")
