"""Listing the tensors of a recorded run, in the order in which the program had them.

A call's inputs come where the call began, and its outputs where it ended. The weights of a *module*, which is a layer
of the model, are kept apart. An *operand* is one argument or result of a call, and its *path* is its name there, such
as `result[0]` or `self.weight`. A *fingerprint* is the few numbers that `--stats` logs in place of a tensor's values. A
*rank* is one process of a distributed run.

A call's *kind* is "layer" (a module's call), "tap" (a value that the program recorded with `optrace.tap`), "gradient"
(a recorded gradient), "hooks" (a module's result after its forward hooks), or None for any other op.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace

from optrace.diagnose.call_kinds import kind_of_call
from optrace.diagnose.compact_calls import RecordedCall
from optrace.diagnose.diff.differences import coarsest_dtype
from optrace.diagnose.fingerprinted_calls import describe_operands, read_fingerprinted
from optrace.diagnose.operands import CallOperands, Operand
from optrace.diagnose.pairing.tensors import RunTensor
from optrace.model.dtypes import DTYPES
from optrace.model.errors import CaseError


class TensorRun:
    """All the tensors of one run that have values or fingerprints."""

    def __init__(self, calls: list[RecordedCall]) -> None:
        """`calls` are in the order in which they ended."""
        self.tensors: list[RunTensor] = []
        self.unreadable_calls: list[tuple[RecordedCall, str]] = []  # each with the reason
        self.weights: dict[RecordedCall, dict[str, Operand]] = {}  # each module call's attributes, by path
        self.empty_taps: set[str] = set()  # the names of the taps whose tensors have no elements
        self.ranks = sorted({call.context.rank for call in calls})
        self._calls = {(call.context.pid, call.number): call for call in calls}
        # Every call whose inputs have been added. Its operands are kept only until its outputs have been added too.
        self._operands: dict[RecordedCall, CallOperands | None] = {}
        self._first_by_content: dict[Hashable, RunTensor] = {}
        self._value_ids_of_weights: set[str | None] = set()
        self._coarsest_dtype_so_far: str | None = None
        for call in calls:
            self._add_inputs(call)
            self._add_outputs(call)
        self._number_occurrences()
        if len(self.ranks) > 1:
            self._insert_sums()
        for index, tensor in enumerate(self.tensors):
            tensor.position_in_run = index
        # The tensors that do not repeat the bytes of an earlier one. Only these are sought in the other run by their
        # values. Every tap is included, since each needs its own match there.
        self.unrepeated_tensors = [
            tensor for tensor in self.tensors if tensor.earlier_with_same_bytes is None or tensor.is_tap
        ]

    def parent_of(self, call: RecordedCall) -> RecordedCall | None:
        """Return the call inside which this one was made."""
        return None if call.parent_number is None else self._calls.get((call.context.pid, call.parent_number))

    def last_results(self) -> list[RunTensor]:
        """Return the results of the run's last call that has any. Only the least deeply nested ones are returned.

        That leaves out the tensors inside a returned object such as a KV cache. A tap of a mask or of a constant is not
        what the run computed, so it counts only if there is nothing else.
        """
        outputs = [tensor for tensor in self.tensors if tensor.is_output and not tensor.is_sum_over_ranks]
        outputs = [tensor for tensor in outputs if not (tensor.is_tap and tensor.is_paired_as_constant)] or outputs
        results = [tensor for tensor in outputs if tensor.call is outputs[-1].call]
        depths = [tensor.path_in_call.count(".") + tensor.path_in_call.count("[") for tensor in results]
        return [tensor for tensor, depth in zip(results, depths, strict=True) if depth == min(depths)]

    def list_same_result_in_each_step(self, result: RunTensor) -> list[RunTensor]:
        """Return, for each turn of the program's main loop, the last result that has this one's name and rank."""
        by_step = {
            tensor.call.step: tensor
            for tensor in self.tensors
            if tensor.is_output
            and not tensor.is_sum_over_ranks
            and (tensor.name, tensor.rank) == (result.name, result.rank)
        }
        return list(by_step.values())

    def _add_inputs(self, call: RecordedCall) -> None:
        """Add the call's inputs, after the inputs of the calls that enclose it. Do nothing if they have been added."""
        if call in self._operands:
            return
        self._operands[call] = None
        parent = self.parent_of(call)
        if parent is not None:
            self._add_inputs(parent)
        operands = self._operands[call] = self._read(call)
        if operands is None:
            return
        kind = kind_of_call(call, operands)
        if kind in ("tap", "gradient", "hooks"):  # Such a call only returns its argument, which is added as a result.
            return
        calling_module = self._module_of(parent if parent is not None and kind == "layer" else call)
        for path, operand in operands.inputs.items():
            if path.startswith("self.") or (operand.tensor and "parameter" in operand.tensor.traits):
                self.weights.setdefault(call, {})[path] = operand
                self._value_ids_of_weights.add(operand.stored_values_id)
            elif operand.tensor is not None:
                self._add(RunTensor(call, kind, path, operand, is_output=False, module=calling_module))

    def _add_outputs(self, call: RecordedCall) -> None:
        """Add the call's outputs, and note the call as unreadable if they are not all known."""
        operands = self._operands[call]
        self._operands[call] = None
        if call.status != "ok":
            self.unreadable_calls.append((call, "it raised" if call.status == "raised" else "it never finished"))
        if operands is None:
            return
        kind = kind_of_call(call, operands)
        if kind in ("layer", None):
            self._coarsest_dtype_so_far = coarsest_dtype(self._coarsest_dtype_so_far, *_autocast_dtypes(operands))
        for path, operand in operands.outputs.items():
            if path.startswith("self.") or (operand.tensor is None and kind != "tap") or not operand.is_numeric:
                continue
            if not operand.has_values and operand.fingerprint is None:
                self.unreadable_calls.append((call, "its values were not kept"))
            self._add(RunTensor(call, kind, path, operand, is_output=True, module=self._module_of(call)))

    def _module_of(self, call: RecordedCall) -> str:
        """Return the dotted path of the call's module, or else the call's op.

        A module that has no path is logged under its op's name. For such a module, return the path of its caller.
        """
        context = call.context
        parent = self.parent_of(call)
        if parent is not None and context.module == context.op:
            return self._module_of(parent)
        return context.module or context.op

    def _read(self, call: RecordedCall) -> CallOperands | None:
        """Return the call's operands, with fingerprints only if its results have no values."""
        try:
            operands = describe_operands(call)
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
        # `rows` is set if only some rows of the tensor were recorded.
        is_partly_kept = operand.tensor is not None and operand.tensor.rows is not None
        is_view_of_weight = tensor.is_from_framework_op and content in self._value_ids_of_weights
        if tensor.is_tap and not tensor.element_count:
            self.empty_taps.add(tensor.name)
        if not content or not tensor.element_count or is_partly_kept or is_view_of_weight:
            return
        self._coarsest_dtype_so_far = coarsest_dtype(self._coarsest_dtype_so_far, tensor.dtype)
        tensor.coarsest_dtype_so_far = self._coarsest_dtype_so_far
        key = (tensor.rank, tensor.call.step, tensor.element_count, content)
        first = self._first_by_content.setdefault(key, tensor)
        if first is not tensor:
            tensor.earlier_with_same_bytes = first
            first.later_with_same_bytes.append(tensor)
        self.tensors.append(tensor)

    def _number_occurrences(self) -> None:
        """Set each tensor's `occurrence_of_name`: how many earlier tensors of its rank and kind have its name."""
        counts: Counter[Hashable] = Counter()
        for tensor in self.tensors:
            key = (tensor.rank, tensor.name, tensor.call_kind)
            tensor.occurrence_of_name = counts[key]
            counts[key] += 1

    def _insert_sums(self) -> None:
        """Insert a sum over ranks after each result that every rank has in the same shape, but with other values.

        In a tensor-parallel layer, only that sum equals the result of a run on one process.
        """
        groups: dict[Hashable, list[RunTensor]] = defaultdict(list)
        tensors = []
        for tensor in self.tensors:
            tensors.append(tensor)
            if not (tensor.is_output and tensor.is_float and tensor.has_values):
                continue
            terms = groups[tensor.name, tensor.call_kind, tensor.occurrence_of_name, tensor.shape]
            terms.append(tensor)
            if len(terms) == len(self.ranks) and len({term.operand.stored_values_id for term in terms}) > 1:
                tensors.append(_make_sum(terms))
        self.tensors = tensors


def _make_sum(terms: list[RunTensor]) -> RunTensor:
    """Return the tensor that stands for the sum of the ranks' tensors. It has the lowest rank's name and call."""
    lowest = min(terms, key=lambda term: term.rank)
    return replace(lowest, summed_tensors=terms, earlier_with_same_bytes=None, later_with_same_bytes=[])


def _has_result_values(operands: CallOperands) -> bool:
    tensors = [operand for operand in operands.outputs.values() if operand.tensor]
    return bool(tensors) and all(operand.has_values for operand in tensors)


def _autocast_dtypes(operands: CallOperands) -> list[str]:
    """Return the dtypes in which autocast let a call compute, though its arguments and results may be float32."""
    # `record.state` has each framework's settings during the call.
    dtype_by_device = operands.record.state.get("torch", {}).get("autocast")
    if not isinstance(dtype_by_device, dict):
        return []
    return [dtype for dtype in map(str, dtype_by_device.values()) if dtype in DTYPES]
