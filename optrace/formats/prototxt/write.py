"""Writing a case as a prototxt, the format of the test cases of the mlu-ops library.

A *note* tells the user of something in the case that the format cannot express. If the case was read from a prototxt,
its *remarks* are the facts in that file which optrace did not act on. They are written back. *Criteria* map each error
metric to its threshold. *Params* are the op's arguments that are not tensors. A *value file* has the raw bytes of one
tensor.

The *official* parser is that of mlu-ops' test program. An `OfficialWriter` writes fields in a form that it accepts.
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from optrace.formats.prototxt import schema
from optrace.formats.prototxt.criteria import distinct_metrics, nearest_writable_criteria, threshold_lines
from optrace.formats.prototxt.flat_call import FlatCall
from optrace.formats.prototxt.literals import quote
from optrace.formats.prototxt.official import TOP_LEVEL, OfficialWriter
from optrace.formats.prototxt.params import is_field_name
from optrace.formats.prototxt.schema import Remarks
from optrace.formats.prototxt.syntax import block_lines
from optrace.formats.prototxt.write_tensor import ABSENT_TENSOR_BODY, TensorBlockWriter
from optrace.model.criteria import Criteria
from optrace.model.errors import CaseError, Unsupported
from optrace.model.record import JsonNode, Tensor
from optrace.store.case import Case
from optrace.store.case_file import LFS_POINTER_START
from optrace.store.files import digest, safe_name, write_atomically
from optrace.store.values import Encoding


def write_prototxt(case: Case, root: Path, encoding: Encoding = "auto") -> tuple[Path, list[str]]:
    """Write the case and its value files to `root/<op>/`. Return the path of the prototxt, and the notes.

    `encoding` says whether values are written as numbers, as hex or in files. With "auto", their size decides.
    """
    try:
        with case.errors_as_unreadable():  # This turns most errors into a `CaseError` that names the case's file.
            writer = _PrototxtWriter(case, encoding)
            body = list(writer.lines())
    except Unsupported as reason:
        raise CaseError(f"{case.path}: cannot be written as a prototxt: {reason}") from reason
    comments = ["# " + " ".join(note.split()) for note in writer.notes]  # each on one line
    text = "\n".join([*comments, *body, ""]).encode()
    folder = root / safe_name(case.op)
    for name, data in writer.tensor_writer.value_files.items():
        write_atomically(str(folder / name), data)
    path = folder / f"{safe_name(case.id)}.prototxt"
    if _is_another_case(path, text):
        path = path.with_stem(f"{path.stem}_{digest(text)[:16]}")
    write_atomically(str(path), text)
    return path, writer.notes


def _is_another_case(path: Path, text: bytes) -> bool:
    """Return whether `path` has a different case, which must not be overwritten with `text`.

    A whole or truncated copy of `text` does not count as a different case, and neither does a Git LFS pointer.
    """
    if not path.exists():
        return False
    old_text = path.read_bytes()
    return not text.startswith(old_text) and not old_text.startswith(LFS_POINTER_START)


class _PrototxtWriter:
    """Makes the text of one case. Its notes and value files are complete once all of `lines()` has been read.

    The case's `record` is its content. A `FlatCall` is that call as a prototxt has it: inputs, outputs and params. A
    *body* is the lines between the braces of a block, such as `input { ... }`.
    """

    def __init__(self, case: Case, encoding: Encoding) -> None:
        for name, tensor in case.record.all_tensors:
            if tensor.rows is not None and tensor.has_values:  # `rows` is set if only some rows were recorded.
                raise Unsupported(f"the case has only some rows of {name}, and a prototxt needs all of them")
        self._record = case.record
        self.notes: list[str] = []
        self._remarks = msgspec.convert(case.record.meta.get(schema.META_KEY, {}), Remarks)
        self._call = FlatCall(case.record, self._add_note)
        self._official_writer = OfficialWriter(self._add_note)
        self._meta_fields = self._read_meta_fields()
        self.tensor_writer = TensorBlockWriter(case, self._remarks, encoding, self._add_note)
        self._criteria_by_output = self._criteria_of_judged_outputs()
        all_criteria = list(self._criteria_by_output.values())
        if not all_criteria:
            # mlu-ops needs criteria even if no output is compared. A bool tensor stands in for an output here, because
            # a float tensor would add a note about default thresholds.
            all_criteria = [nearest_writable_criteria(case.record.criteria, Tensor(dtype="bool"), self._add_note)]
        self._metrics = distinct_metrics(all_criteria)
        self._common_criteria = self._find_common_criteria(all_criteria)

    def _add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _criteria_of_judged_outputs(self) -> dict[str, Criteria]:
        """Return the criteria of each output whose values are to be compared, by its name."""
        record = self._record
        if record.random or record.uninitialised:  # The op's outputs differ from run to run, so none is compared.
            return {}
        criteria_by_output = {}
        for name, output in self._call.outputs.items():
            before_call = record.tensors.get(name, output)  # an output may be an argument that the call wrote
            # The values of a tensor whose role is "scratch" mean nothing.
            if "scratch" not in (output.role, before_call.role):
                criteria = output.criteria or before_call.criteria or record.criteria
                criteria_by_output[name] = nearest_writable_criteria(criteria, output, self._add_note)
        return criteria_by_output

    def _find_common_criteria(self, all_criteria: list[Criteria]) -> Criteria | None:
        """Return the criteria to write once for all outputs, or None if each output needs its own thresholds."""
        if any(output.criteria for output in self._call.outputs.values()):
            return None
        first = all_criteria[0]
        return first if all(criteria == first for criteria in all_criteria) else None

    def lines(self) -> Iterator[str]:
        yield f"op_name: {quote(self._record.op)}"
        yield from self._official_writer.accepted_field_lines(TOP_LEVEL, self._top_level_remarks())
        for name in self._call.inputs:
            yield from block_lines("input", self._input_body(name))
        for body in self._output_bodies():
            yield from block_lines("output", body)
        for block_name, params in self._params_by_block().items():
            yield from self._official_writer.accepted_block_lines(block_name, params)
        yield from self._criteria_and_baseline_lines()

    def _top_level_remarks(self) -> dict[str, JsonNode]:
        remarks = _allowed_remarks(self._meta_fields | self._remarks.node, schema.TOP_LEVEL_REMARKS)
        if isinstance(remarks.get("op_type"), str):
            remarks["op_type"] = remarks["op_type"].upper()  # The official parser accepts it only in capitals.
        return remarks

    def _input_body(self, name: str | None) -> list[str]:
        """Return the body of an input. `name` is None for an optional input that was not given."""
        if not name:
            return ABSENT_TENSOR_BODY
        return self.tensor_writer.body(name, self._record.tensors[name], is_input=True)

    def _output_bodies(self) -> list[list[str]]:
        bodies = [self._output_body(name, tensor) for name, tensor in self._call.outputs.items()]
        for position in self._remarks.absent_outputs:
            bodies.insert(position, ABSENT_TENSOR_BODY)
        return bodies

    def _output_body(self, name: str, tensor: Tensor) -> list[str]:
        body = self.tensor_writer.body(name, tensor, is_input=False)
        if self._common_criteria is None:
            criteria = self._criteria_by_output.get(name, {})
            body += block_lines("thresholds", threshold_lines("evaluation_threshold", self._metrics, criteria))
        if name not in self._criteria_by_output:
            body.append("threshold_use: 0")
        return body

    def _params_by_block(self) -> dict[str, dict[str, JsonNode]]:
        """Return the params of each block. A param goes to the block that it came from, or else to `<op>_param`."""
        unplaced = dict(self._call.params)
        blocks: dict[str, dict[str, JsonNode]] = {}
        for block_name, param_names in self._remarks.blocks.items():
            if is_field_name(block_name) and schema.is_param_block(block_name):
                blocks[block_name] = {name: unplaced.pop(name) for name in param_names if name in unplaced}
        if unplaced:
            blocks.setdefault(schema.param_block_name(self._record.op), {}).update(unplaced)
        if "round_mode" in self._meta_fields:
            blocks.setdefault("handle_param", {})["round_mode"] = self._meta_fields["round_mode"]
        return blocks

    def _read_meta_fields(self) -> dict[str, JsonNode]:
        """Return the entries of the case's free-form `meta` that a prototxt has fields for, and note the others.

        Those fields are `op_type` and `round_mode`.
        """
        fields: dict[str, JsonNode] = {}
        for key, value in self._record.meta.items():
            if key == "round_mode" and key not in self._call.params and _is_round_mode(value):
                fields[key] = f"ROUND_{schema.parse_round_mode(str(value))}"
            elif key == "op_type" and isinstance(value, str | int):
                fields[key] = value
            elif key != schema.META_KEY:
                self._add_note(f"the meta entry {key} is left out")
        return fields

    def _criteria_and_baseline_lines(self) -> Iterator[str]:
        remarks = _allowed_remarks(self._remarks.test_param, schema.TEST_REMARKS)
        remark_lines = self._official_writer.accepted_field_lines("test_param", remarks)
        if self._common_criteria is None:
            # If `test_param` had criteria, mlu-ops would ignore the outputs' own thresholds.
            yield f"device: {self._baseline_device()}"
            yield from (f"evaluation_criterion: {metric.upper()}" for metric in self._metrics)
            if remark_lines:
                yield from block_lines("test_param", remark_lines)
        else:
            body = [f"error_func: {metric.upper()}" for metric in self._metrics]
            body += threshold_lines("error_threshold", self._metrics, self._common_criteria)
            body += remark_lines
            body.append(f"baseline_device: {self._baseline_device()}")
            yield from block_lines("test_param", body)

    def _baseline_device(self) -> str:
        """Return the baseline: the device that gives the expected values.

        If it is the CPU, mlu-ops computes those values itself. For any other device, it uses the stored outputs.
        """
        record = self._record
        has_stored_outputs = any(tensor.has_values for tensor in self._call.outputs.values())
        # A case may have stored outputs, and yet say that they are not the expected ones.
        is_outcome_ignored = record.outcome is not None and record.outcome.ignored
        uses_stored_outputs = has_stored_outputs and record.has_exact_inputs and not is_outcome_ignored
        original = schema.parse_device(self._remarks.baseline)
        return "GPU" if original == "CPU" and uses_stored_outputs else original


def _allowed_remarks(remarks: dict[str, JsonNode], allowed_names: tuple[str, ...]) -> dict[str, JsonNode]:
    """Return the remarks that have an allowed name. Those of a hand-edited case could have any name."""
    return {name: remarks[name] for name in allowed_names if name in remarks}


def _is_round_mode(value: object) -> bool:
    try:
        schema.parse_round_mode(str(value))
    except ValueError:
        return False
    return True
