"""The inputs of one recorded call of a PyTorch op, while optrace decides how to generate their missing values.

ATen ops are PyTorch's built-in ops. A `Record` describes the recorded call, and a `Tensor` describes one of its
tensors. A `JsonNode` is an argument as JSON, in which `{"tensor": "x"}` stands for the tensor named x. A tensor whose
values were not recorded may have a `distribution`, such as `Uniform`, from which they are drawn at replay.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from torch._ops import OpOverload

from optrace.adapter_api import (
    DTYPES,
    Constant,
    JsonNode,
    Uniform,
    numpy_dtype,
    replace,
    tensor_names,
    with_inline_values,
)
from optrace.model.protocols import Array, Record, Tensor

from .schemas import name_of

Shape: TypeAlias = tuple[int, ...]
ValueMaker: TypeAlias = Callable[[Shape], Array]  # returns values that broadcast to the shape that it is given


class AtenInputs:
    """A record's arguments and input tensors. The methods decide the values of tensors that have none yet.

    `arguments` has each argument as JSON, by its name in the op's schema. `tensors` has the descriptions of the
    tensors, by their names in the record. `op_name` is the op's short name, such as `add` for `aten.add_.Tensor`.

    Only the first decision about a tensor counts, and recorded values are never replaced.
    """

    def __init__(self, record: Record, overload: OpOverload) -> None:
        defaults = {argument.name: argument.default_value for argument in overload._schema.arguments}
        positional = dict(zip(defaults, record.args, strict=False))
        self.arguments: dict[str, JsonNode] = defaults | positional | record.kwargs
        self.tensors = dict(record.tensors)
        self.op_name = name_of(overload).removesuffix("_")

    def tensor_at(self, node: JsonNode) -> Tensor:
        """Return the description of the tensor that an argument, or an item of a list argument, refers to."""
        return self.tensors[node["tensor"]]

    def shape(self, argument: str) -> Shape:
        """Return the shape of a tensor argument. A tensor with no dimensions counts as having one, of size 1."""
        return self.tensor_at(self.arguments[argument]).shape or (1,)

    def draw_integers(self, argument: str, distribution: Uniform | Constant) -> None:
        """Set the distribution from which replay draws the values of this argument's integer tensors."""
        for name, tensor in self._undecided_tensors(self.arguments.get(argument)).items():
            if DTYPES[tensor.dtype].kind in ("int", "uint"):
                self.tensors[name] = replace(tensor, distribution=distribution)

    def draw_floats(self, argument: str, distribution: Uniform | Constant) -> None:
        """Set the distribution from which replay draws the values of this argument's float and complex tensors."""
        for name, tensor in self._undecided_tensors(self.arguments.get(argument)).items():
            if DTYPES[tensor.dtype].is_float_or_complex:
                self.tensors[name] = replace(tensor, distribution=distribution)

    def set_values(self, node: JsonNode, make_values: ValueMaker) -> None:
        """Give each tensor in `node` the values that `make_values` returns for its shape."""
        for name, tensor in self._undecided_tensors(node).items():
            values = np.broadcast_to(make_values(tensor.shape), tensor.shape)
            # The values are put into the description itself.
            self.tensors[name] = with_inline_values(tensor, values.astype(numpy_dtype(tensor.dtype)))

    def _undecided_tensors(self, node: JsonNode) -> dict[str, Tensor]:
        """Return the tensors in `node` that can be rebuilt, and have neither values nor a distribution yet, by name."""
        undecided = {}
        for name in tensor_names(node):
            tensor = self.tensors[name]
            if not (tensor.has_values or tensor.distribution or tensor.unsupported):
                undecided[name] = tensor
        return undecided
