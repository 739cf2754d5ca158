"""An mlu-ops prototxt as a case."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from optrace.formats.prototxt import schema, syntax
from optrace.formats.prototxt.criteria import Thresholds
from optrace.formats.prototxt.params import read_block, read_field
from optrace.formats.prototxt.schema import Remarks
from optrace.formats.prototxt.syntax import Message, Misread
from optrace.formats.prototxt.tensors import read_tensor
from optrace.model.dtypes import DTYPES
from optrace.model.errors import CaseError
from optrace.model.record import FORMAT, Node, Outcome, Record, Tensor, Values
from optrace.store.case import Case
from optrace.store.case_file import line_of, read_text

_NO_VALUES = Values(omitted="the case stores no outputs; pass --ref")
_CPU_BASELINE = "the case's baseline is CPU, so its stored outputs are not used; pass --ref, or give it device: GPU"


def read_prototxt(path: Path) -> Case:
    text = read_text(path)
    try:
        return Case(_Reader(syntax.parse(text), path).record(), path, path.stem)
    except Misread as error:
        raise CaseError(f"{path}:{line_of(text, error.position)}: {error}") from error


class _Reader:
    def __init__(self, node: Message, path: Path) -> None:
        self._node, self._path = node, path
        self._test = node.block("test_param")
        self._param_blocks = [name for name in node.fields if name.endswith("_param") and name != "test_param"]
        self._tensors: dict[str, Tensor] = {}
        self._blocks: dict[str, Message] = {}
        self._repeats: dict[str, int] = {}
        self._remarks = Remarks(_remarks(node, schema.NODE_REMARKS), _remarks(self._test, schema.TEST_REMARKS))

    def record(self) -> Record:
        self._node.allow((*schema.NODE_FIELDS, *schema.NODE_REMARKS, *self._param_blocks))
        self._test.allow((*schema.TEST_FIELDS, *schema.TEST_REMARKS))
        if not (op := self._node.one("op_name", syntax.string, "")):
            raise self._node.error("the case has no op_name")
        inputs, outputs = ([self._tensor(block) for block in self._node.blocks(side)] for side in ("input", "output"))
        self._remarks.absent_outputs.extend(i for i, name in enumerate(outputs) if name is None)
        thresholds = Thresholds(self._node, any(DTYPES[self._tensors[n].dtype].kind == "complex" for n in outputs if n))
        baseline = self._node.one("device", schema.device, self._test.one("baseline_device", schema.device, "CPU"))
        params = self._params()
        remarks = replace(self._remarks, baseline=baseline)
        return Record(
            FORMAT,
            op,
            args=[name and {"tensor": name} for name in inputs],
            params=params,
            criteria=thresholds.common,
            flat=True,
            meta={} if remarks == Remarks() else {schema.META_KEY: msgspec.to_builtins(remarks)},
            tensors={name: self._tensors[name] for name in inputs if name},
            outcome=_outcome({name: self._output(name, thresholds) for name in outputs if name}, baseline),
        )

    def _tensor(self, block: Message) -> str | None:
        """Reads the tensor, and gives its name: its id, made unique. None for an absent one."""
        name = given = block.one("id", syntax.string, "") or block.name
        if schema.ABSENT in given:
            return None
        while name in self._tensors:
            self._repeats[given] = self._repeats.get(given, 1) + 1
            name = f"{given}_{self._repeats[given]}"
        self._tensors[name], self._blocks[name] = read_tensor(block, name, self._path, self._remarks), block
        if name != given:
            self._remarks.ids[name] = given
        return name

    def _output(self, name: str, thresholds: Thresholds) -> Tensor:
        tensor, block = self._tensors[name], self._blocks[name]
        tensor = tensor if tensor.has_values else replace(tensor, values=_NO_VALUES)
        if not block.one("threshold_use", syntax.integer, 1):
            return replace(tensor, role="scratch")
        return replace(tensor, criteria=thresholds.of_output(block))

    def _params(self) -> dict[str, Node]:
        params: dict[str, Node] = {}
        for block in map(self._node.block, self._param_blocks):
            own = read_block(block)
            if block.name == "handle_param" and "round_mode" in block:
                own["round_mode"] = f"ROUND_{block.one('round_mode', schema.round_mode, '')}"
            if twice := own.keys() & params.keys():
                raise block.error(f"{min(twice)} is in two blocks of params", min(twice))
            params |= own
            self._remarks.blocks[block.name] = list(own)
        return params


def _remarks(block: Message, names: tuple[str, ...]) -> dict[str, Node]:
    return {name: read_field(block, name) for name in names if name in block}


def _outcome(outputs: dict[str, Tensor], baseline: str) -> Outcome | None:
    if not outputs:
        return None
    leaves = [{"tensor": name} for name in outputs]
    is_ignored = baseline == "CPU" and any(tensor.has_values for tensor in outputs.values())
    result = leaves[0] if len(leaves) == 1 else {"tuple": leaves}
    return Outcome(result, outputs, ignored=_CPU_BASELINE if is_ignored else None)
