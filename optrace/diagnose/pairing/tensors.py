"""The tensors of a run, in the order in which the program had them.

A call's inputs come where the call began, and its outputs where it ended. A module's weights are left out. A *tap* is a
value that the program recorded with `optrace.tap`. A tensor *repeats* an earlier one if it has the same bytes, as when
one module's result is the next module's argument. A *sum* is a tensor that no process had: it adds up what several
ranks had at the same place, since a tensor-parallel layer leaves each rank with one term of its result.

An `Operand` is one recorded argument or result. Its `tensor` describes it, and is None for a plain number. Its
`stored_values_id` is a hash of its stored values, and its `fingerprint` is the few numbers that `--stats` logs instead.

A `RecordedCall` is one call as its run's log lists it. Its `context` has its op, its module's path, its process id,
and its *rank*, which numbers the processes of a distributed run. Its `number` counts the calls of its process, and
`parent` is the number of the call around it. Its `step` is the step of the program, such as one of training.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.differences import coarsest_dtype
from optrace.diagnose.fingerprinted_calls import describe_operands, read_fingerprinted
from optrace.diagnose.operands import CallOperands, Operand
from optrace.model.dtypes import DTYPES
from optrace.model.errors import CaseError
from optrace.runtime.layers import layer_or_tap_kind

_NUMBER = re.compile(r"\d+")
_KINDS_BY_FIRST_ARGUMENT = {"tapped": "tap", "gradient": "gradient", "hooked": "hooks", "self": "layer"}


@dataclass(eq=False)
class RunTensor:
    """One argument or result of one call."""

    call: RecordedCall
    # Of the call: "layer" (a module), "tap", "gradient" (a recorded gradient of a module), "hooks" (a module's result
    # after its forward hooks), or None for any other op.
    call_kind: str | None
    path_in_call: str  # where it lies among the call's arguments or results, such as `x` or `result[0]`
    operand: Operand  # its description, and its values or its fingerprint
    is_output: bool
    module: str  # the module whose code made it, as far as the log shows
    coarsest_dtype_so_far: str | None = None  # the coarsest float dtype that the run has used up to here
    position_in_run: int = 0  # its place in the run
    occurrence_of_name: int = 0  # how many earlier tensors of its rank have its name
    earlier_with_same_bytes: "RunTensor | None" = None  # the earlier tensor that it repeats
    later_with_same_bytes: list["RunTensor"] = field(default_factory=list)
    summed_tensors: list["RunTensor"] = field(
        default_factory=list
    )  # the ranks' tensors that it adds up, if it is a sum

    @property
    def first_with_same_bytes(self) -> "RunTensor":
        """The first tensor of the run that has these bytes."""
        return self.earlier_with_same_bytes or self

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
        # A dtype is `inexact` if it is a float or a complex one.
        return DTYPES[self.dtype].is_float_or_complex

    @property
    def rank(self) -> int:
        return self.call.context.rank

    @property
    def is_tap(self) -> bool:
        return self.call_kind == "tap"

    @property
    def is_from_framework_op(self) -> bool:
        """Whether its call is one of a framework's own ops, which have names such as `aten.mul.Tensor`."""
        return self.call_kind is None and self.call.context.op.count(".") >= 2

    @property
    def is_stored_in_argument(self) -> bool:
        """Whether a module put it into an argument, such as a KV cache. It was made earlier than its place says."""
        return self.call_kind == "layer" and self.is_output and not self.path_in_call.startswith("result")

    @property
    def has_values(self) -> bool:
        return self.operand.stored_values_id is not None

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
        return (
            self.call_name if self.path_in_call in ("result", "result[0]") else f"{self.call_name}:{self.path_in_call}"
        )

    @cached_property
    def name_without_numbers(self) -> str:
        """Its name without the numbers, which is the same in every layer."""
        return f"{_NUMBER.sub('#', self.call_name)}{self.name.removeprefix(self.call_name)}"

    @cached_property
    def numbered_layer(self) -> str:
        """The name of its call up to the first number, such as `model.layers.3`. It is empty if there is no number."""
        number = _NUMBER.search(self.call_name)
        return self.call_name[: number.end()] if number else ""


class TensorRun:
    """All the tensors of one run that have values or fingerprints."""

    def __init__(self, calls: list[RecordedCall]) -> None:
        """`calls` are in the order in which they ended."""
        self.tensors: list[RunTensor] = []
        self.unreadable_calls: list[
            tuple[RecordedCall, str]
        ] = []  # the calls whose results are not all known, with the reason
        self.weights: dict[RecordedCall, dict[str, Operand]] = {}  # each module call's attributes, by path
        self.empty_taps: set[str] = set()  # the names of the taps whose tensors have no elements
        self.ranks = sorted({call.context.rank for call in calls})
        self._calls = {(call.context.pid, call.number): call for call in calls}
        self._operands: dict[RecordedCall, CallOperands | None] = {}  # of the calls that have begun and not ended
        self._first_by_content: dict[Hashable, RunTensor] = {}
        self._weight_contents: set[str | None] = set()
        self._precision: str | None = None
        for call in calls:
            self._begin(call)
            self._end(call)
        self._number_occurrences()
        if len(self.ranks) > 1:
            self._insert_sums()
        for index, tensor in enumerate(self.tensors):
            tensor.position_in_run = index
        # Values are searched for only in these. A tap needs its own match in the other run, even if it is a repeat.
        self.unrepeated_tensors = [
            tensor for tensor in self.tensors if tensor.earlier_with_same_bytes is None or tensor.is_tap
        ]

    def parent_of(self, call: RecordedCall) -> RecordedCall | None:
        """Return the call inside which this one was made."""
        return None if call.parent_number is None else self._calls.get((call.context.pid, call.parent_number))

    def last_results(self) -> list[RunTensor]:
        """Return the results of the run's last call that has any, without those inside a cache or a like object."""
        outputs = [tensor for tensor in self.tensors if tensor.is_output and not tensor.summed_tensors]
        results = [tensor for tensor in outputs if tensor.call is outputs[-1].call]
        depths = [tensor.path_in_call.count(".") + tensor.path_in_call.count("[") for tensor in results]
        return [tensor for tensor, depth in zip(results, depths, strict=True) if depth == min(depths)]

    def _begin(self, call: RecordedCall) -> None:
        """Add the call's inputs, after those of the calls around it, unless that has been done."""
        if call in self._operands:
            return
        self._operands[call] = None
        parent = self.parent_of(call)
        if parent is not None:
            self._begin(parent)
        operands = self._operands[call] = self._read(call)
        if operands is None:
            return
        kind = kind_of_call(call, operands)
        if kind in ("tap", "gradient", "hooks"):  # Their argument is their result.
            return
        calling_module = self._module_of(parent if parent is not None and kind == "layer" else call)
        for path, operand in operands.inputs.items():
            if path.startswith("self.") or (operand.tensor and "parameter" in operand.tensor.traits):
                self.weights.setdefault(call, {})[path] = operand
                self._weight_contents.add(operand.stored_values_id)
            elif operand.tensor is not None:
                self._add(RunTensor(call, kind, path, operand, False, calling_module))

    def _end(self, call: RecordedCall) -> None:
        """Add the call's outputs, and note the call in `unread` if they are not all known."""
        operands = self._operands[call]
        self._operands[call] = None
        if call.status != "ok":
            self.unreadable_calls.append((call, "it raised" if call.status == "raised" else "it never finished"))
        if operands is None:
            return
        kind = kind_of_call(call, operands)
        if kind in ("layer", None):
            self._precision = coarsest_dtype(self._precision, *_autocast_dtypes(operands))
        for path, operand in operands.outputs.items():
            if path.startswith("self.") or (operand.tensor is None and kind != "tap") or not operand.is_numeric:
                continue
            if operand.stored_values_id is None and operand.fingerprint is None:
                self.unreadable_calls.append((call, "its values were not kept"))
            self._add(RunTensor(call, kind, path, operand, True, self._module_of(call)))

    def _module_of(self, call: RecordedCall) -> str:
        """Return the path of the call's module, or else its op. A module that has no path counts as its caller."""
        context = call.context
        parent = self.parent_of(call)
        if parent is not None and context.module == context.op:
            return self._module_of(parent)
        return context.module or context.op

    def _read(self, call: RecordedCall) -> CallOperands | None:
        """Return the call's operands, with fingerprints only if its results have no values."""
        try:
            operands = describe_operands(call)
            # `stats` has the fingerprints that were logged for the call.
            if operands is not None and call.logged_fingerprints is not None and not _has_result_values(operands):
                operands = read_fingerprinted(call)
        except CaseError as error:
            self.unreadable_calls.append((call, str(error)))
            return None
        if operands is None:
            self.unreadable_calls.append((call, "its case is missing"))
        return operands

    def _add(self, tensor: RunTensor) -> None:
        """Append the tensor to the run, unless it is empty, a view of a weight, or not recorded whole."""
        operand = tensor.operand
        content = operand.stored_values_id or (operand.fingerprint and operand.fingerprint.hash)
        # `rows` is set if the case has only some rows of the tensor.
        is_partly_kept = operand.tensor is not None and operand.tensor.rows is not None
        is_view_of_weight = tensor.is_from_framework_op and content in self._weight_contents
        if tensor.is_tap and not tensor.element_count:
            self.empty_taps.add(tensor.name)
        if not content or not tensor.element_count or is_partly_kept or is_view_of_weight:
            return
        self._precision = tensor.coarsest_dtype_so_far = coarsest_dtype(self._precision, tensor.dtype)
        first = self._first_by_content.setdefault(
            (tensor.rank, tensor.call.step, tensor.element_count, content), tensor
        )
        if first is not tensor:
            tensor.earlier_with_same_bytes = first
            first.later_with_same_bytes.append(tensor)
        self.tensors.append(tensor)

    def _number_occurrences(self) -> None:
        counts: Counter[Hashable] = Counter()
        for tensor in self.tensors:
            key = (tensor.rank, tensor.name, tensor.call_kind)
            tensor.occurrence_of_name = counts[key]
            counts[key] += 1

    def _insert_sums(self) -> None:
        """Put a sum after each group of results that every rank has, in one shape and with different values."""
        groups: dict[Hashable, list[RunTensor]] = defaultdict(list)
        tensors = []
        for tensor in self.tensors:
            tensors.append(tensor)
            if not (tensor.is_output and tensor.is_float and tensor.has_values):
                continue
            terms = groups[tensor.name, tensor.call_kind, tensor.occurrence_of_name, tensor.shape]
            terms.append(tensor)
            if len(terms) == len(self.ranks) and len({term.operand.stored_values_id for term in terms}) > 1:
                lowest = min(terms, key=lambda term: term.rank)
                total = RunTensor(
                    lowest.call, lowest.call_kind, lowest.path_in_call, lowest.operand, True, lowest.module
                )
                total.coarsest_dtype_so_far = lowest.coarsest_dtype_so_far
                total.occurrence_of_name = lowest.occurrence_of_name
                total.summed_tensors = terms
                tensors.append(total)
        self.tensors = tensors


def kind_of_call(call: RecordedCall, operands: CallOperands) -> str | None:
    """Return "layer" for a module's call, "tap", "gradient", "hooks", or None for any other op."""
    if (
        call.mode_3_signature is None
    ):  # The call has a case. Mode 3 logs only an `event`, which is a summary of the call.
        kind: str | None = layer_or_tap_kind(operands.record)
        return kind
    # An event log does not say the kind, but the name of the first argument shows it.
    names = {re.split(r"[.\[]", path)[0] for path in operands.inputs}
    return next((kind for name, kind in _KINDS_BY_FIRST_ARGUMENT.items() if name in names), None)


def _has_result_values(operands: CallOperands) -> bool:
    tensors = [operand for operand in operands.outputs.values() if operand.tensor]
    return bool(tensors) and all(operand.stored_values_id is not None for operand in tensors)


def _autocast_dtypes(operands: CallOperands) -> list[str]:
    """Return the dtypes in which autocast let a call compute, though its arguments and results may be float32."""
    # `record.state` has the framework settings that were in force during the call.
    dtype_by_device = operands.record.state.get("torch", {}).get("autocast")
    if not isinstance(dtype_by_device, dict):
        return []
    return [dtype for dtype in map(str, dtype_by_device.values()) if dtype in DTYPES]
