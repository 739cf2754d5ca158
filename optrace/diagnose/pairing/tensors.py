"""One tensor of a recorded run, with its name and its place in that run.

A *tap* is a value that the program recorded with `optrace.tap`. A *module* is a layer of the model. A *rank* is one
process of a distributed run.

A tensor here may also be a sum over ranks, which no process ever had. A tensor-parallel layer leaves each rank with one
term of its result, and only the sum of those terms can be compared with the result of a run on one process.
"""

import re
from dataclasses import dataclass, field
from functools import cached_property

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.operands import Operand
from optrace.model.dtypes import DTYPES

_NUMBER = re.compile(r"\d+")


@dataclass(eq=False)
class RunTensor:
    """One argument or result of one call."""

    call: RecordedCall
    # "layer" (a module's call), "tap", "gradient" (a recorded gradient of a module), "hooks" (a module's result after
    # its forward hooks), or None for a call of any other op.
    call_kind: str | None
    path_in_call: str  # where it lies among the call's arguments or results, such as `x` or `result[0]`
    operand: Operand  # its description, and its values or the few numbers that `--stats` logs in their place
    is_output: bool
    module: str  # the module whose code made it, as far as the log shows
    coarsest_dtype_so_far: str | None = None  # the coarsest float dtype that the run has used up to here
    position_in_run: int = 0  # its index among all the tensors of its run
    occurrence_of_name: int = 0  # how many earlier tensors of its rank have its name
    earlier_with_same_bytes: "RunTensor | None" = None
    later_with_same_bytes: list["RunTensor"] = field(default_factory=list)
    summed_tensors: list["RunTensor"] = field(default_factory=list)  # one from each rank, if this tensor is their sum
    # It was paired with a tensor of the other run as a mask or a constant. Its place in the run then says nothing.
    is_paired_as_constant: bool = False

    @property
    def first_with_same_bytes(self) -> "RunTensor":
        return self.earlier_with_same_bytes or self

    @property
    def is_sum_over_ranks(self) -> bool:
        return bool(self.summed_tensors)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.operand.shape

    @cached_property
    def element_count(self) -> int:
        return self.operand.tensor.count if self.operand.tensor else 1

    @property
    def dtype(self) -> str:
        return self.operand.tensor.dtype if self.operand.tensor else "float32"

    @property
    def is_float(self) -> bool:
        return DTYPES[self.dtype].is_float_or_complex

    @property
    def rank(self) -> int:
        """The rank of the process that had the tensor. This is not its number of dimensions."""
        return self.call.context.rank

    @property
    def is_tap(self) -> bool:
        return self.call_kind == "tap"

    @property
    def is_from_module_call(self) -> bool:
        return self.call_kind == "layer"

    @property
    def is_from_framework_op(self) -> bool:
        """Whether its call is of an op that is built into a framework. Those have names such as `aten.mul.Tensor`."""
        return self.call_kind is None and self.call.context.op.count(".") >= 2

    @property
    def is_stored_in_argument(self) -> bool:
        """Whether a module put it into an argument, such as a KV cache.

        Such a tensor is listed among the module's results, though it was made earlier, inside the module.
        """
        return self.is_from_module_call and self.is_output and not self.path_in_call.startswith("result")

    @property
    def has_values(self) -> bool:
        return self.operand.has_values

    @cached_property
    def call_name(self) -> str:
        """The name of its call: a tap's name, a module's path, or else the op after the path of its module."""
        context = self.call.context
        if self.call_kind in ("layer", "hooks", "gradient"):
            return context.module
        if self.is_tap or not context.module:
            return context.op
        return f"{context.module}/{context.op}"

    @cached_property
    def name(self) -> str:
        """The name of its call, followed by `:path` unless it is the call's first result."""
        is_first_result = self.path_in_call in ("result", "result[0]")
        return self.call_name if is_first_result else f"{self.call_name}:{self.path_in_call}"

    @cached_property
    def name_without_numbers(self) -> str:
        """The name with `#` for each number, such as `layers.#.mlp`. It is the same in every layer."""
        return f"{_NUMBER.sub('#', self.call_name)}{self.name.removeprefix(self.call_name)}"

    @cached_property
    def layer_name(self) -> str:
        """The name of its call up to the first number, such as `model.layers.3`. It is empty if there is no number."""
        number = _NUMBER.search(self.call_name)
        return self.call_name[: number.end()] if number else ""
