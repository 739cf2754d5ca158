"""Reading a prototxt, which is a test case of the mlu-ops library. A *block* is a name and its fields in braces.

A file's *baseline* is the device that gives its expected values. If that is the CPU, mlu-ops' test program computes
them and ignores any stored outputs. *Remarks* are what a file says that optrace does not act on, but keeps for export.

A `Record` is the content of a case, and its `CallOutcome` has the outputs. *Params* are the op's arguments that are not
tensors. *Criteria* map each error metric to its threshold. A `JsonNode` is a value in the JSON form in which a case
stores arguments.
"""

from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from optrace.formats.flat_outcome import flat_outcome
from optrace.formats.prototxt import schema
from optrace.formats.prototxt.criteria import CriteriaReader, is_judged
from optrace.formats.prototxt.literals import parse_string
from optrace.formats.prototxt.params import read_field, read_fields
from optrace.formats.prototxt.read_tensor import read_tensor
from optrace.formats.prototxt.schema import Remarks
from optrace.formats.prototxt.syntax import PrototxtError, TextBlock, parse_text
from optrace.formats.spelling import intended_name
from optrace.model.dtypes import DTYPES
from optrace.model.errors import CaseError
from optrace.model.record import OLDEST_FORMAT_VERSION, CallOutcome, JsonNode, Record, StoredValues, Tensor
from optrace.store.case import Case
from optrace.store.case_file import read_text
from optrace.store.text_errors import NOT_UTF8_CAUSE, first_byte_not_utf8, line_of

# How similar a block's name must be to another to count as its misspelling. It is high, since all end with "_param".
_LEAST_BLOCK_SIMILARITY = 0.9
_NO_STORED_OUTPUT = StoredValues(omitted="the case stores no outputs; pass --ref")
_CPU_BASELINE_REASON = (
    "the case's baseline is CPU, so its stored outputs are not used; pass --ref, or give it device: GPU"
)


def read_prototxt(path: Path) -> Case:
    """Return the case in a file. Raises `CaseError`, with the line, if the file has a mistake."""
    text = read_text(path)
    try:
        record = _PrototxtReader(parse_text(text), path).read_record()
    except PrototxtError as error:
        raise CaseError(f"{path}:{line_of(text, error.position)}: {_describe_error(error, text)}") from error
    return Case(record, path, id=path.stem)


def _describe_error(error: PrototxtError, text: bytes) -> str:
    """Return the error's message, or another message if the real cause is text that is not UTF-8.

    Comments are not checked, since they may be in any encoding.
    """
    rest_of_line, _, _ = text[error.position :].partition(b"\n")
    before_comment, _, _ = rest_of_line.partition(b"#")
    if first_byte_not_utf8(before_comment + b"\n") is None:
        return str(error)
    return NOT_UTF8_CAUSE


class _ListedTensor(NamedTuple):
    """A tensor, with its unique name and the `input` or `output` block that it was read from."""

    name: str
    tensor: Tensor
    block: TextBlock


class _PrototxtReader:
    """Makes a record of one parsed file, and collects the file's remarks."""

    def __init__(self, root: TextBlock, path: Path) -> None:
        self._root = root
        self._path = path
        self._test_param = root.child("test_param")
        self._param_block_names = [name for name in root.fields if schema.is_param_block(name)]
        self._used_names: set[str] = set()
        self._last_suffix_by_id: dict[str, int] = {}
        self._remarks = Remarks(
            node=_read_present_fields(root, schema.TOP_LEVEL_REMARKS),  # the remarks at the top level
            test_param=_read_present_fields(self._test_param, schema.TEST_REMARKS),
        )

    def read_record(self) -> Record:
        self._check_field_names()
        op = self._root.value("op_name", parse_string, "")
        if not op:
            raise self._root.error("the case has no op_name")
        for name in self._param_block_names:
            if name != schema.param_block_name(op):
                _reject_misspelt_block(self._root.child(name))
        inputs = [self._read_tensor(block) for block in self._root.children("input")]
        outputs = self._read_present_outputs()
        has_complex_output = any(DTYPES[output.tensor.dtype].kind == "complex" for output in outputs)
        criteria = CriteriaReader(self._root, has_complex_output)
        baseline = self._read_baseline()
        params = self._read_params()
        return Record(
            format=OLDEST_FORMAT_VERSION,  # A prototxt needs nothing that later format versions added.
            op=op,
            # Each argument refers to one of `tensors` by its name, or is None if the file marks that input as absent.
            args=[{"tensor": listed.name} if listed else None for listed in inputs],
            params=params,
            criteria=criteria.common,  # the criteria that all outputs share
            flat=True,  # The call is known only as lists of inputs, outputs and params, and not as a Python call.
            meta=_remarks_as_meta(replace(self._remarks, baseline=baseline)),
            tensors={listed.name: listed.tensor for listed in inputs if listed},
            outcome=_make_outcome(outputs, criteria, baseline),
        )

    def _check_field_names(self) -> None:
        root = self._root
        for name in schema.UNSUPPORTED_FIELDS:
            if name in root:
                raise root.error(f"{name} is not supported; list its data and scale as ordinary tensors", name)
        root.reject_unknown_fields((*schema.TOP_LEVEL_FIELDS, *schema.TOP_LEVEL_REMARKS, *self._param_block_names))
        self._test_param.reject_unknown_fields((*schema.TEST_FIELDS, *schema.TEST_REMARKS))

    def _read_present_outputs(self) -> list[_ListedTensor]:
        """Read the outputs, and put the positions of the absent ones in the remarks."""
        outputs = []
        for position, block in enumerate(self._root.children("output")):
            output = self._read_tensor(block)
            if output is None:
                self._remarks.absent_outputs.append(position)
            else:
                outputs.append(output)
        return outputs

    def _read_tensor(self, block: TextBlock) -> _ListedTensor | None:
        """Read an `input` or `output` block. Return None if its id marks the tensor as absent."""
        tensor_id = block.value("id", parse_string, "") or block.name
        if schema.ABSENT_MARK in tensor_id:
            return None
        name = self._reserve_unique_name(tensor_id)
        return _ListedTensor(name, read_tensor(block, name, self._path, self._remarks), block)

    def _reserve_unique_name(self, tensor_id: str) -> str:
        """Return a name that no other tensor has: the id, or else the id followed by `_2`, `_3` and so on."""
        name = tensor_id
        while name in self._used_names:
            suffix = self._last_suffix_by_id.get(tensor_id, 1) + 1
            self._last_suffix_by_id[tensor_id] = suffix
            name = f"{tensor_id}_{suffix}"
        self._used_names.add(name)
        if name != tensor_id:
            self._remarks.ids[name] = tensor_id
        return name

    def _read_baseline(self) -> str:
        default = self._test_param.value("baseline_device", schema.parse_device, "CPU")
        return self._root.value("device", schema.parse_device, default)

    def _read_params(self) -> dict[str, JsonNode]:
        """Return the fields of all blocks of params together, and note in the remarks where each came from."""
        params: dict[str, JsonNode] = {}
        for block_name in self._param_block_names:
            block = self._root.child(block_name)
            block_params = read_fields(block)
            if block_name == "handle_param" and "round_mode" in block:
                block_params["round_mode"] = "ROUND_" + block.value("round_mode", schema.parse_round_mode, "")
            repeated = block_params.keys() & params.keys()
            if repeated:
                raise block.error(f"{min(repeated)} is in two blocks of params", min(repeated))
            params |= block_params
            self._remarks.blocks[block_name] = list(block_params)
        return params


def _reject_misspelt_block(block: TextBlock) -> None:
    """Raise `PrototxtError` if a block's name seems to be a misspelling of `test_param` or `handle_param`.

    mlu-ops reserves those two names for the settings of the test and of the library.
    """
    intended = intended_name(block.name, ("test_param", "handle_param"), _LEAST_BLOCK_SIMILARITY)
    if any(name in block for name in schema.TEST_FIELDS):
        intended = "test_param"
    if intended not in (None, block.name):
        raise block.error(f"the case has no field {block.name} (did you mean {intended}?)")


def _read_present_fields(block: TextBlock, names: tuple[str, ...]) -> dict[str, JsonNode]:
    return {name: read_field(block, name) for name in names if name in block}


def _remarks_as_meta(remarks: Remarks) -> dict[str, JsonNode]:
    """Return a record's `meta`, which holds free-form notes. It has one entry for the remarks, if there are any."""
    if remarks == Remarks():
        return {}
    return {schema.META_KEY: msgspec.to_builtins(remarks)}


def _make_outcome(outputs: list[_ListedTensor], criteria: CriteriaReader, baseline: str) -> CallOutcome | None:
    """Return the outputs as the call's result. Their stored values are marked as ignored if the baseline is the CPU."""
    tensors = {output.name: _output_with_criteria(output, criteria) for output in outputs}
    is_ignored = baseline == "CPU" and any(tensor.has_values for tensor in tensors.values())
    return flat_outcome(tensors, ignored=_CPU_BASELINE_REASON if is_ignored else None)


def _output_with_criteria(output: _ListedTensor, criteria: CriteriaReader) -> Tensor:
    """Return an output's tensor with its own criteria.

    If the file says not to compare the output, the tensor gets the role "scratch" instead, which has that meaning.
    """
    tensor = output.tensor
    if not tensor.has_values:
        tensor = replace(tensor, values=_NO_STORED_OUTPUT)
    if not is_judged(output.block):
        return replace(tensor, role="scratch")
    return replace(tensor, criteria=criteria.for_output(output.block))
